"""Query selection: class by class, on borders that may be far from their true position."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from adaptlabel.methods.interactive.config import AcquisitionConfig
from adaptlabel.methods.interactive.heatmaps import GaussianKernels, iterate_smoothed_across_slices
from adaptlabel.methods.interactive.points import AnnotatedPoints
from adaptlabel.ops import compact_maps
from adaptlabel.ops.class_maps import SPATIAL_DIMS, argmax_one_hot
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.filters import compute_window_mean
from adaptlabel.transforms.volume import PreprocessedVolume


def iterate_smoothed_probabilities(
    half_logits: ClassMaps, volume: PreprocessedVolume, config: AcquisitionConfig, *, temperature: float = 1
) -> Iterator[Tensor]:
    """Blend the probabilities with those of the neighboring slices, against overconfidence.

    Args:
        half_logits: Half-resolution logits, shape (D, C, h, w).
        volume: The scan.
        config: Hyperparameters.
        temperature: Of the softmax.

    Yields:
        One slab for each of `half_logits`.
    """
    probabilities = half_logits.map(lambda slab: (slab / temperature).softmax(1))
    return iterate_smoothed_across_slices(probabilities, volume, config.neighbor_distance, config.neighbor_weight)


def select_query_classes(
    class_confidences: Tensor,
    half_logits: ClassMaps,
    config: AcquisitionConfig,
    *,
    is_queryable: Tensor,
    is_confirmed: Tensor,
) -> Tensor:
    """Select the classes that a round asks about: all, or the neediest if their dense maps would be too many or large.

    A class's need is its expected loss of Dice: 1 minus its confidence, times the probability that the scan contains
    it. A confirmed class has had its turn, and counts half.

    Args:
        class_confidences: The confidence of each foreground class, shape (C - 1,).
        half_logits: Half-resolution logits, shape (D, C, h, w).
        config: Hyperparameters.
        is_queryable: Whether each foreground class may get queries, shape (C - 1,).
        is_confirmed: Whether each has an annotated point, shape (C - 1,).

    Returns:
        Indices into the foreground classes, shape (K,). If they are not all, the neediest comes first.
    """
    slice_count, _, height, width = half_logits.shape
    affordable_count = max(1, compact_maps.MAX_DENSE_ELEMENTS // (slice_count * height * width))
    selected_count = min(config.max_class_count, affordable_count)
    if selected_count >= len(class_confidences):
        return torch.arange(len(class_confidences), device=class_confidences.device)
    slab_peaks = [slab.softmax(1).amax(SPATIAL_DIMS) for slab in half_logits.iterate_slabs()]
    presence = torch.where(is_confirmed, 0.5, torch.stack(slab_peaks).amax(0)[1:])
    needs = torch.where(is_queryable, (1 - class_confidences) * presence, -1)
    return needs.argsort(descending=True, stable=True)[:selected_count]


def select_foreground(maps: ClassMaps, foreground_indices: Tensor) -> ClassMaps:
    """Return dense maps of shape (D, K + 1, h, w): the maximum of all other classes, then `foreground_indices`."""
    class_indices = foreground_indices + 1

    def select_classes(slab: Tensor) -> Tensor:
        background = slab.index_fill(1, class_indices, -torch.inf).amax(1, keepdim=True)
        return torch.cat([background, slab.index_select(1, class_indices)], dim=1)

    return ClassMaps(maps.reduce_classes(select_classes))


def select_query_coordinates(
    half_logits: Tensor,
    probabilities: Tensor,
    volume: PreprocessedVolume,
    points: AnnotatedPoints,
    config: AcquisitionConfig,
    *,
    is_queryable: Tensor,
    is_undetected: Tensor,
    query_count: int,
) -> Tensor:
    """Select queries greedily: first each class's quota, and then wherever an error costs most Dice.

    Args:
        half_logits: Half-resolution logits, shape (D, C, h, w).
        probabilities: Smoothed probabilities of the same shape.
        volume: The scan.
        points: The annotations so far.
        config: Hyperparameters.
        is_queryable: Whether each foreground class gets queries, shape (C - 1,).
        is_undetected: Whether a class's queries go to its most probable position, however improbable, and not to its
            border, shape (C - 1,).
        query_count: The greatest number of queries.

    Returns:
        Full-resolution (slice, row, column) positions, best first, shape (N, 3).
    """
    if not is_queryable.any():
        return probabilities.new_empty(0, 3)
    scores = _compute_acquisition_scores(half_logits, probabilities, volume, is_undetected, config)
    _discount_annotated_regions(scores, volume, points, config)

    class_sizes = probabilities[:, 1:].sum(SPATIAL_DIMS) + 1
    class_priorities = is_queryable * ~is_undetected / class_sizes + 1e-9 * is_queryable
    has_full_quota = is_undetected & (probabilities[:, 1:].amax(SPATIAL_DIMS) < config.detection_probability)
    full_quota = query_count / max(1, int(is_queryable.sum()))
    quotas = (torch.where(has_full_quota, full_quota, config.quota_fraction * full_quota) * is_queryable).cpu().numpy()

    kernels = GaussianKernels.from_sigma(volume, config.query_sigma)
    coordinates = _select_greedily(scores.cpu(), class_priorities.cpu(), quotas, kernels.to_cpu(), query_count)
    return probabilities.new_tensor(coordinates).view(-1, 3)


def _select_greedily(
    scores: Tensor, class_priorities: Tensor, quotas: np.ndarray, kernels: GaussianKernels, query_count: int
) -> list[list[float]]:
    """Return positions, suppressing `scores` around each. Every step needs the last one's result, so a CPU does it."""
    class_query_counts = np.zeros(len(quotas))
    slice_peaks = scores.amax((2, 3))
    coordinates = []
    for _ in range(query_count):
        best_scores, best_slices = slice_peaks.max(dim=1)
        is_under_quota = class_query_counts < quotas
        if is_under_quota.any():
            class_index = int(np.where(is_under_quota, class_query_counts / quotas.clip(1e-6), np.inf).argmin())
        else:
            class_index = int((best_scores * class_priorities).argmax())
        if best_scores[class_index] <= 0:
            break
        class_query_counts[class_index] += 1
        slice_index = int(best_slices[class_index])
        row, column = divmod(int(scores[class_index, slice_index].numpy().argmax()), scores.shape[3])
        coordinates.append([slice_index, 2 * row + 0.5, 2 * column + 0.5])
        slice_range, gaussian = kernels.compute_gaussian(slice_index, row, column)
        scores[:, slice_range] *= 1 - gaussian
        slice_peaks[:, slice_range] = scores[:, slice_range].amax((2, 3))
    return coordinates


def _compute_acquisition_scores(
    half_logits: Tensor,
    probabilities: Tensor,
    volume: PreprocessedVolume,
    is_undetected: Tensor,
    config: AcquisitionConfig,
) -> Tensor:
    """Return positive scores of shape (C - 1, D, h, w)."""
    local_maps = ClassMaps(compute_window_mean(probabilities[:, 1:], config.probability_window))
    blended_slabs = iterate_smoothed_across_slices(
        local_maps, volume, config.neighbor_distance, config.search_neighbor_weight
    )
    scores = probabilities.new_empty(len(is_undetected), len(probabilities), *probabilities.shape[2:])
    for slice_range, blended_probabilities in zip(local_maps.list_slab_ranges(), blended_slabs, strict=True):
        local_probabilities = local_maps[slice_range]
        errors = (probabilities[slice_range] - argmax_one_hot(half_logits[slice_range]))[:, 1:].abs()
        local_errors = compute_window_mean(errors, config.error_window)
        slab_scores = local_errors * local_probabilities * (1 - local_probabilities)
        if is_undetected.any():
            slab_scores[:, is_undetected] = compute_window_mean(
                blended_probabilities[:, is_undetected], config.error_window
            )
        scores[:, slice_range] = slab_scores.transpose(0, 1) + 1e-12
    return scores


def _discount_annotated_regions(
    scores: Tensor, volume: PreprocessedVolume, points: AnnotatedPoints, config: AcquisitionConfig
) -> None:
    """Zero `scores` at `points`. The discount around them is limited, so that they still outrank the far background."""
    if not len(points):
        return
    discount_kernels = GaussianKernels.from_sigma(volume, config.annotation_sigma)
    density = discount_kernels.compute_heatmap(points.coordinates, points.cell_point_counts**-1)
    scores *= torch.exp(-config.annotation_discount * density.clamp_max(config.max_annotation_density))

    exclusion_kernels = GaussianKernels.from_sigma(volume, config.exclusion_sigma)
    proximity = exclusion_kernels.compute_heatmap(points.coordinates, scores.new_ones(len(points)))
    scores *= 1 - (config.exclusion_amplitude * proximity).clamp_max(1)
