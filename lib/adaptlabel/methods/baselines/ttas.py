"""TTAS (Bateson et al., MICCAI 2022): entropy minimization, constrained by class sizes and centroids."""

import torch
from pydantic import Field, field_validator
from torch import Tensor

from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.norm_adaptation import LearningRate, NormAdaptationMethod, OptimizerConfig
from adaptlabel.ops.class_maps import SPATIAL_DIMS, prepend_background
from adaptlabel.utils.errors import InputError

EPSILON = 1e-6


class TtasConfig(OptimizerConfig):
    """Hyperparameters of TTAS."""

    learning_rate: LearningRate = 5e-4
    class_areas: tuple[float, ...] = Field(
        default=(),
        alias="areas",
        description="Typical area of each label in a slice that shows it, in mm². By default, the predicted median.",
    )
    background_weight: float = Field(default=0.1, ge=0, description="Weight of the background's entropy.")
    foreground_weight: float = Field(default=0.9, ge=0, description="Weight of each foreground class's entropy.")
    centroid_weight: float = Field(default=1e-4, ge=0, description="Weight of the centroid penalty, per square pixel.")

    @field_validator("class_areas", mode="before")
    @classmethod
    def _split_commas(cls, class_areas: object) -> object:
        return class_areas.split(",") if isinstance(class_areas, str) else class_areas


def compute_weighted_entropy(probabilities: Tensor, background_weight: float, foreground_weight: float) -> Tensor:
    """Return the pixel mean of −Σ_c w_c p_c ln p_c for `probabilities`, shape (D, C, H, W).

    w_0 is `background_weight`, and every other w_c is `foreground_weight`.
    """
    class_entropies = -(probabilities * probabilities.clamp_min(EPSILON).log()).mean(SPATIAL_DIMS)
    return background_weight * class_entropies[0] + foreground_weight * class_entropies[1:].sum()


def compute_size_divergence(class_fractions: Tensor, prior_fractions: Tensor) -> Tensor:
    """Return KL(`class_fractions`‖`prior_fractions`), both of shape (D, C), averaged over slices."""
    log_ratios = ((class_fractions + EPSILON) / (prior_fractions + EPSILON)).log()
    return (class_fractions * log_ratios).sum(dim=1).mean()


def compute_soft_centroids(probabilities: Tensor) -> Tensor:
    """Return the (row, column) center of mass of each map in `probabilities`, (D, C, H, W), as shape (D, C, 2)."""
    row_masses = probabilities.sum(3)
    column_masses = probabilities.sum(2)
    first_moments = [
        (masses * torch.arange(masses.shape[2], device=masses.device)).sum(2) for masses in (row_masses, column_masses)
    ]
    return torch.stack(first_moments, dim=2) / (row_masses.sum(2, keepdim=True) + EPSILON)


def compute_centroid_penalty(foreground_probabilities: Tensor, is_present: Tensor) -> Tensor:
    """Return the mean squared distance in pixels of a class's centroid in a slice from its mean over slices.

    Args:
        foreground_probabilities: Shape (D, C - 1, H, W).
        is_present: Whether each slice shows each class, shape (D, C - 1). Only those pairs count.
    """
    centroids = compute_soft_centroids(foreground_probabilities)
    slice_counts = is_present.sum(0).clamp_min(1)
    mean_centroids = (centroids.detach() * is_present[..., None]).sum(0) / slice_counts[:, None]
    squared_distances = ((centroids - mean_centroids) ** 2).sum(2)
    return (squared_distances * is_present).sum() / is_present.sum().clamp_min(1)


class Ttas(NormAdaptationMethod[TtasConfig]):
    """Test-time adaptation with shape moments. From the annotations it reads only which classes each slice shows."""

    name = "ttas"
    config_type = TtasConfig

    def compute_loss(self, logits: Tensor, case: CaseInput) -> Tensor:
        """Return entropy + size divergence + weight·centroid penalty for `logits` of `case`, shape (D, C, H, W).

        Raises:
            InputError: If the option `areas` does not have one value per label.
        """
        config = self.config
        probabilities = logits.softmax(1)
        coordinates, class_indices = case.get_annotated_points()
        is_tagged = torch.zeros(probabilities.shape[:2], dtype=torch.bool, device=logits.device)
        is_tagged[coordinates[:, 0].round().long(), class_indices] = True
        is_present = is_tagged[:, 1:]

        class_fractions = probabilities.mean((2, 3))
        typical_fractions = self._estimate_typical_fractions(class_fractions[:, 1:].detach(), is_present, case)
        prior_fractions = prepend_background(is_present * typical_fractions)

        centroid_penalty = compute_centroid_penalty(probabilities[:, 1:], is_present)
        entropy = compute_weighted_entropy(probabilities, config.background_weight, config.foreground_weight)
        size_divergence = compute_size_divergence(class_fractions, prior_fractions)
        return entropy + size_divergence + config.centroid_weight * centroid_penalty

    def _estimate_typical_fractions(self, foreground_fractions: Tensor, is_present: Tensor, case: CaseInput) -> Tensor:
        """Return the fraction of a slice that each foreground class covers where it is present, shape (C - 1,)."""
        class_areas = self.config.class_areas
        if not class_areas:
            return foreground_fractions.where(is_present, torch.nan).nanmedian(dim=0).values.nan_to_num()
        label_count = len(self.model.labels)
        if len(class_areas) != label_count:
            raise InputError(f"Option 'areas' needs {label_count} values, one for each label, not {len(class_areas)}.")
        slice_area = case.volume.slices[0, 0].numel() * case.volume.spacing[1:].prod()
        return foreground_fractions.new_tensor(class_areas) / slice_area
