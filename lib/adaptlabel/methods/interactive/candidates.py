"""Candidate outlines: a few distinct ways to draw a query's class, so that one key labels hundreds of voxels.

A *margin* is a class's logit minus the highest other logit. Distances are in pixels of the network's input.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from pydantic import Field
from scipy import ndimage
from skimage.segmentation import watershed
from torch import Tensor

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.candidate_outlines import MAX_ALTERNATIVE_COUNT, CandidateOutlines
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask
from adaptlabel.methods.base import CaseInput
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.interpolation import sample_bilinear
from adaptlabel.utils.config import BaseConfig


class CandidateConfig(BaseConfig):
    """How the outlines are made."""

    window_radius: float = Field(default=32, gt=0, description="Half the side of the window, in pixels.")
    max_window_radius: int = Field(default=64, ge=1, description="Its upper limit, in the scan's voxels.")
    context_width: float = Field(default=8, ge=0, description="Shown around the outlines' differences, in pixels.")
    neighbor_distance: float = Field(default=4, gt=0, description="Distance to the neighboring slices, in pixels.")
    neighbor_weight: float = Field(default=0.15, ge=0, le=0.5, description="Each one's weight in the choice of class.")
    mean_margin_levels: tuple[float, ...] = Field(default=(-3, 1), description="Levels of the slices' mean margin.")
    margin_levels: tuple[float, ...] = Field(default=(-2, 2, -5), description="Levels of the slice's own margin.")
    inside_margin: float = Field(default=2, description="Above this margin, a voxel seeds the watershed's inside.")
    outside_margin: float = Field(default=-6, description="Below this margin, it seeds the outside.")
    seed_radius: float = Field(default=1.5, ge=0, description="So near the query, a voxel seeds the inside, in pixels.")
    gradient_sigma: float = Field(default=0.8, gt=0, description="Sigma of the image's gradient, in pixels.")
    min_difference: float = Field(
        default=2, ge=0, description="Two outlines differ in more voxels than this times the root of the larger area."
    )


@dataclass(frozen=True)
class _Neighborhood:
    """What is known inside one query's window. Arrays have the window's in-plane shape (h, w).

    Attributes:
        label_value: The class in question.
        labels: The mask.
        other_labels: The most probable label but `label_value`.
        margins: In the previous, the same and the next slice, shape (3, h, w).
        image: The network's input, shape (I, h, w).
        is_editable: Whether a voxel is in the network's field of view, and not annotated.
        is_in_box: Whether it is in the query's box.
        center_distances: Its distance from the query's center, in pixels.
        voxels_per_pixel: The scan's in-plane resolution relative to the network's.
    """

    label_value: int
    labels: Mask
    other_labels: Mask
    margins: np.ndarray
    image: np.ndarray
    is_editable: np.ndarray
    is_in_box: np.ndarray
    center_distances: np.ndarray
    voxels_per_pixel: float

    @property
    def drawn_region(self) -> np.ndarray:
        """Where the mask has the class."""
        return self.labels == self.label_value


def build_candidate_outlines(
    case: CaseInput, logits: ClassMaps, mask: Mask, patch: QueryPatch, config: CandidateConfig | None = None
) -> CandidateOutlines | None:
    """Return the outlines around `patch` of the class that is most probable in it.

    It is None if rounding to the scan's grid has moved `patch` out of the network's field of view.

    Args:
        case: The scan and its annotations, whose voxels no outline changes.
        logits: The prediction, shape (D, C, H, W).
        mask: The served mask, shape (I, J, K).
        patch: The query.
        config: Hyperparameters.
    """
    config = config or CandidateConfig()
    volume = case.volume
    _, is_in_field = volume.locate_voxels(patch.points)
    if not is_in_field.any():
        return None
    voxels_per_pixel = float(1 / np.abs(volume.to_slices[1:3, :3]).max())
    box_radius = int(np.subtract(*patch.box[::-1]).max())
    radius = max(box_radius, min(round(config.window_radius * voxels_per_pixel), config.max_window_radius))
    window = QueryPatch.from_center(
        patch.center, patch_size=2 * radius + 1, slice_axis=volume.axes[0], shape=mask.shape
    )
    neighborhood = _sample_neighborhood(case, logits, mask, patch, window, voxels_per_pixel, config)
    regions = [neighborhood.drawn_region, *_select_alternatives(neighborhood, config)]
    is_disputed = np.any(regions, axis=0) & ~np.all(regions, axis=0)
    as_drawn, *alternatives = [_build_answer(region, is_disputed, neighborhood, window) for region in regions]
    context_width = round(config.context_width * voxels_per_pixel)
    displayed_window = _crop_window(window, np.concatenate([as_drawn.points, patch.points]), context_width)
    return CandidateOutlines(neighborhood.label_value, displayed_window, as_drawn, tuple(alternatives))


def _crop_window(window: QueryPatch, points: np.ndarray, context_width: int) -> QueryPatch:
    """Return the part of `window` in a square around `points`, shape (N, 3), so that small outlines appear large."""
    middle = (points.min(axis=0) + points.max(axis=0)) // 2
    radius = (points.max(axis=0) - middle).max() + context_width
    low, high = np.clip([middle - radius, middle + radius], *window.box).tolist()
    return QueryPatch(window.center, (tuple(low), tuple(high)))


def _sample_neighborhood(
    case: CaseInput,
    logits: ClassMaps,
    mask: Mask,
    patch: QueryPatch,
    window: QueryPatch,
    voxels_per_pixel: float,
    config: CandidateConfig,
) -> _Neighborhood:
    volume = case.volume
    points = window.points
    labels = mask[window.region].squeeze(volume.axes[0])
    coordinates, is_in_field = volume.locate_voxels(points)
    slice_index = round(float(coordinates[0, 0]))
    offset = max(1, round(config.neighbor_distance * volume.spacing[1] / volume.spacing[0]))
    slice_indices = (slice_index + torch.tensor([-offset, 0, offset], device=coordinates.device)).clamp(
        0, len(logits) - 1
    )

    # With many classes, only the crop under the window is worth reducing.
    origin = coordinates.amin(0).long()
    stop = coordinates.amax(0).long() + 2
    crop = (..., slice(int(origin[1]), int(stop[1])), slice(int(origin[2]), int(stop[2])))
    crop_coordinates = (coordinates - origin) * coordinates.new_tensor([0, 1, 1])
    crop_logits = logits[slice_indices][crop]
    crop_pixels = crop_coordinates[:, 1:].round().long()

    is_in_box = patch.contains(points)
    class_index = _select_class(crop_logits, crop_pixels[torch.from_numpy(is_in_box[is_in_field])], case, config)
    other_logits = crop_logits.clone()
    other_logits[:, class_index] = -torch.inf
    highest_other_logits, other_classes = other_logits.max(1)
    margins = crop_logits[:, class_index] - highest_other_logits

    def embed_in_window(samples: np.ndarray, fill_value: float) -> np.ndarray:
        """Convert `samples` of the points in the field of view, shape (N, M), to shape (M, h, w)."""
        values = np.full((len(points), samples.shape[1]), fill_value, samples.dtype)
        values[is_in_field] = samples
        return values.T.reshape(-1, *labels.shape)

    margin_samples = sample_bilinear(margins[None], crop_coordinates).cpu().numpy()
    image_samples = sample_bilinear(volume.slices[slice_index, None][crop], crop_coordinates).cpu().numpy()
    other_label_samples = volume.to_label_values(other_classes[1][*crop_pixels.T].byte())
    is_annotated = case.annotations.find_annotated(points)
    return _Neighborhood(
        label_value=volume.values[class_index],
        labels=labels,
        other_labels=embed_in_window(other_label_samples[:, None], 0)[0],
        margins=embed_in_window(margin_samples, -np.inf),
        image=embed_in_window(image_samples, float(image_samples.min())),
        is_editable=(is_in_field & ~is_annotated).reshape(labels.shape),
        is_in_box=is_in_box.reshape(labels.shape),
        center_distances=np.linalg.norm(points - patch.center, axis=1).reshape(labels.shape) / voxels_per_pixel,
        voxels_per_pixel=voxels_per_pixel,
    )


def _select_class(logits: Tensor, pixels: Tensor, case: CaseInput, config: CandidateConfig) -> int:
    """Return the foreground class index that `logits`, shape (3, C, h, w), favor at `pixels`, shape (N, 2)."""
    probabilities = logits[:, :, *pixels.T].softmax(1).mean(2)
    slice_weights = logits.new_tensor([config.neighbor_weight, 1 - 2 * config.neighbor_weight, config.neighbor_weight])
    is_excluded = [value == 0 or value in case.annotations.absent for value in case.volume.values]
    scores = (slice_weights @ probabilities).masked_fill(logits.new_tensor(is_excluded).bool(), -1)
    return int(scores.argmax())


def _propose_regions(neighborhood: _Neighborhood, config: CandidateConfig) -> Iterator[np.ndarray]:
    """Yield boolean regions of the class, in the order of how much each adds to those before it."""
    drawn_region = neighborhood.drawn_region
    previous_margins, margins, next_margins = neighborhood.margins
    yield np.zeros_like(drawn_region)
    for level in config.mean_margin_levels:
        yield neighborhood.margins.mean(0) > level
    yield _follow_image_edges(neighborhood, config)
    yield drawn_region & ~ndimage.binary_propagation(drawn_region & neighborhood.is_in_box, mask=drawn_region)
    yield drawn_region | (previous_margins > 0)
    yield drawn_region | (next_margins > 0)
    for level in config.margin_levels:
        yield margins > level


def _follow_image_edges(neighborhood: _Neighborhood, config: CandidateConfig) -> np.ndarray:
    """Return the watershed region of the image's gradient that grows from the query and the confident voxels."""
    sigma = config.gradient_sigma * neighborhood.voxels_per_pixel
    gradient = sum(ndimage.gaussian_gradient_magnitude(channel, sigma) for channel in neighborhood.image)
    margins = neighborhood.margins[1]
    is_inside = (margins > config.inside_margin) | (neighborhood.center_distances <= config.seed_radius)
    markers = np.select([is_inside, margins < config.outside_margin], [1, 2])
    return watershed(gradient, markers) == 1


def _select_alternatives(neighborhood: _Neighborhood, config: CandidateConfig) -> list[np.ndarray]:
    """Return the first proposals that differ visibly from the mask and from each other, by ascending area."""
    drawn_region = neighborhood.drawn_region
    anchor = drawn_region | neighborhood.is_in_box
    alternatives: list[np.ndarray] = []
    for proposal in _propose_regions(neighborhood, config):
        connected_region = ndimage.binary_propagation(proposal & anchor, mask=proposal)
        region = np.where(neighborhood.is_editable, connected_region, drawn_region)
        if all(_are_distinct(region, other, config) for other in [drawn_region, *alternatives]):
            alternatives.append(region)
        if len(alternatives) == MAX_ALTERNATIVE_COUNT:
            break
    return sorted(alternatives, key=np.count_nonzero)


def _are_distinct(region: np.ndarray, other_region: np.ndarray, config: CandidateConfig) -> bool:
    """The root of an area is about a quarter of its perimeter, so the limit is a shift of the whole border."""
    if region.any() != other_region.any():
        return True
    larger_area = max(np.count_nonzero(region), np.count_nonzero(other_region))
    return bool(np.count_nonzero(region != other_region) > config.min_difference * np.sqrt(larger_area))


def _build_answer(
    region: np.ndarray, is_disputed: np.ndarray, neighborhood: _Neighborhood, window: QueryPatch
) -> Annotations:
    """Label the voxels of `window` that are in some outlines and not in others, `is_disputed`, as `region` does.

    The choice says nothing about the rest. With only the changed voxels, training would not learn where to stop.
    """
    outside_labels = np.where(neighborhood.drawn_region, neighborhood.other_labels, neighborhood.labels)
    labels = np.where(region, neighborhood.label_value, outside_labels).astype(np.uint8)
    return Annotations(window.points[is_disputed.ravel()], labels[is_disputed])
