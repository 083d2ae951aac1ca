"""SaTTCA (Li et al., MICCAI 2023): a click in an object's center labels a ball, sized by the predicted object."""

import math

import numpy as np
import torch
from pydantic import Field
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.norm_adaptation import LearningRate, NormAdaptationMethod, OptimizerConfig
from adaptlabel.ops.class_maps import argmax_classes, compute_overlap_sums


class SattcaConfig(OptimizerConfig):
    """Hyperparameters of SaTTCA."""

    learning_rate: LearningRate = 1e-5
    cross_entropy_weight: float = Field(default=0.5, ge=0, description="Weight of the cross-entropy beside Dice.")


def compute_shortest_extent(class_mask: np.ndarray, spacing: np.ndarray) -> float:
    """Return m, the shortest side in millimeters of the largest component's bounding box, or 0 if there is none.

    Args:
        class_mask: Boolean, shape (D, H, W).
        spacing: The voxel size in millimeters, shape (3,).
    """
    component_ids, component_count = ndimage.label(class_mask)
    if not component_count:
        return 0.0
    largest_id = np.bincount(component_ids[class_mask]).argmax()
    bounding_box = ndimage.find_objects(component_ids)[largest_id - 1]
    voxel_counts = np.array([axis_slice.stop - axis_slice.start for axis_slice in bounding_box])
    return float((voxel_counts * spacing).min())


def compute_ball_diameter(shortest_extent: float) -> int:
    """Return max(1, min(⌊0.8m⌋, ⌊0.02m²⌋)) in millimeters, for m = `shortest_extent`."""
    return max(1, min(math.floor(0.8 * shortest_extent), math.floor(0.02 * shortest_extent**2)))


def build_ball_mask(shape: tuple[int, ...], center: np.ndarray, diameter: float, spacing: np.ndarray) -> np.ndarray:
    """Return a boolean array of `shape` that marks a ball of `diameter` millimeters.

    The voxel index `center` and the voxel size `spacing` have shape (3,).
    """
    axes = zip(np.indices(shape, sparse=True), center, spacing, strict=True)
    squared_distances = sum(((indices - center_index) * size) ** 2 for indices, center_index, size in axes)
    return np.asarray(squared_distances) <= diameter**2 / 4


def compute_ball_loss(probabilities: Tensor, cross_entropy_weight: float) -> Tensor:
    """Return 1 − Dice + `cross_entropy_weight`·binary cross-entropy, where every target is 1.

    `probabilities` are those of the clicked class inside the ball, shape (N,).
    """
    targets = torch.ones_like(probabilities)
    intersection, total = compute_overlap_sums(probabilities.view(1, 1, 1, -1), targets.view(1, 1, 1, -1))
    dice = (2 * intersection / total).squeeze()
    return 1 - dice + cross_entropy_weight * functional.binary_cross_entropy(probabilities, targets)


class Sattca(NormAdaptationMethod[SattcaConfig]):
    """Scale-aware test-time click adaptation of the normalization layers."""

    name = "sattca"
    config_type = SattcaConfig

    def compute_loss(self, logits: Tensor, case: CaseInput) -> Tensor | None:
        """Return the mean ball loss of `logits`, shape (D, C, H, W), or None if `case` has no foreground click."""
        coordinates, class_indices = case.get_annotated_points()
        spacing = case.volume.spacing
        predicted_classes = argmax_classes(logits).cpu().numpy()
        probabilities = logits.softmax(1)
        class_losses = []
        for class_index in class_indices[class_indices > 0].unique().tolist():
            center = coordinates[class_indices == class_index].median(dim=0).values.round().cpu().numpy()
            diameter = compute_ball_diameter(compute_shortest_extent(predicted_classes == class_index, spacing))
            ball_mask = torch.from_numpy(build_ball_mask(predicted_classes.shape, center, diameter, spacing))
            ball_probabilities = probabilities[:, class_index][ball_mask]
            class_losses.append(compute_ball_loss(ball_probabilities, self.config.cross_entropy_weight))
        if not class_losses:
            return None
        return torch.stack(class_losses).mean()
