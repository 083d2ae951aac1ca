"""Scores of a mask against the ground truth, on the scan's grid, for each foreground class.

Dice and HD95 equal MONAI's metrics. They work on label maps, so they need neither a one-hot volume nor MONAI's import.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from adaptlabel.data.scan import Mask

RELIABILITY_BIN_COUNT = 15
# The voxel count, the summed confidence, and the count of correct voxels.
ReliabilityBin = tuple[int, float, int]


def compute_dice(mask: Mask, ground_truth: Mask, labels: Mapping[str, int]) -> dict[str, float | None]:
    """Return 2|A∩G| / (|A| + |G|) in percent for each of `labels`, or None if `mask` and `ground_truth` lack it."""
    scores: dict[str, float | None] = {}
    for name, value in labels.items():
        predicted = mask == value
        expected = ground_truth == value
        total = np.count_nonzero(predicted) + np.count_nonzero(expected)
        scores[name] = 200 * np.count_nonzero(predicted & expected) / total if total else None
    return scores


def compute_mean_dice(mask: Mask, ground_truth: Mask, labels: Mapping[str, int]) -> float | None:
    """Return the mean of `compute_dice` over the `labels` that `mask` or `ground_truth` contains."""
    return compute_mean_score(compute_dice(mask, ground_truth, labels).values())


def compute_hd95(
    mask: Mask, ground_truth: Mask, labels: Mapping[str, int], spacing: np.ndarray
) -> dict[str, float | None]:
    """Return the larger of the two directed 95th percentiles of surface distance, in millimeters.

    Args:
        mask: The prediction, shape (I, J, K).
        ground_truth: The reference, of the same shape.
        labels: Label values by name. One that either mask lacks gets None.
        spacing: The voxel size in millimeters, shape (3,).
    """
    scores: dict[str, float | None] = dict.fromkeys(labels)
    predicted_boxes = ndimage.find_objects(mask, max(labels.values()))
    expected_boxes = ndimage.find_objects(ground_truth, max(labels.values()))
    for name, value in labels.items():
        predicted_box = predicted_boxes[value - 1]
        expected_box = expected_boxes[value - 1]
        if predicted_box and expected_box:
            predicted = _find_surface(mask, value, predicted_box) * spacing
            expected = _find_surface(ground_truth, value, expected_box) * spacing
            scores[name] = max(_compute_directed_hd95(predicted, expected), _compute_directed_hd95(expected, predicted))
    return scores


def compute_reliability_bins(confidence: np.ndarray, mask: Mask, ground_truth: Mask) -> list[ReliabilityBin]:
    """Group the voxels that are foreground in `mask` or `ground_truth` into equal-width bins of `confidence`."""
    is_foreground = (mask > 0) | (ground_truth > 0)
    confidences = confidence[is_foreground]
    is_correct = mask[is_foreground] == ground_truth[is_foreground]
    bin_indices = (confidences * RELIABILITY_BIN_COUNT).astype(int).clip(0, RELIABILITY_BIN_COUNT - 1)
    columns = [
        np.bincount(bin_indices, weights, RELIABILITY_BIN_COUNT).tolist() for weights in (None, confidences, is_correct)
    ]
    return list(zip(*columns, strict=True))


def compute_calibration_error(bins: Sequence[ReliabilityBin]) -> float | None:
    """Return ECE = Σ (n_k / n)·|accuracy_k − confidence_k| over `bins`, or None if they are empty."""
    voxel_count = sum(count for count, _, _ in bins)
    if not voxel_count:
        return None
    return sum(abs(correct_count - confidence_sum) for _, confidence_sum, correct_count in bins) / voxel_count


def compute_mean_score(scores: Iterable[float | None]) -> float | None:
    """Return the mean of the `scores` that are not None, or None if there is none."""
    valid_scores = [score for score in scores if score is not None]
    return float(np.mean(valid_scores)) if valid_scores else None


def _find_surface(mask: Mask, label_value: int, box: tuple[slice, ...]) -> np.ndarray:
    region = mask[box] == label_value
    surface = region & ~ndimage.binary_erosion(region)
    return np.argwhere(surface) + [axis_slice.start for axis_slice in box]


def _compute_directed_hd95(points: np.ndarray, targets: np.ndarray) -> float:
    tree = KDTree(targets, balanced_tree=False, compact_nodes=False)
    distances, _ = tree.query(points)
    return float(np.percentile(distances, 95))
