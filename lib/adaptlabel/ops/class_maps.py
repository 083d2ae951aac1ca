"""Operations on per-class maps of shape (D, C, H, W). Class 0 is the background."""

from collections.abc import Iterable

import torch
from torch import Tensor

SPATIAL_DIMS = (0, 2, 3)


def argmax_classes(scores: Tensor) -> Tensor:
    """Return `scores.argmax(1)` as uint8. On a CPU, looping over the classes is several times faster."""
    best_scores, *other_scores = scores.detach().contiguous().unbind(1)
    class_indices = torch.zeros_like(best_scores, dtype=torch.uint8)
    for class_index, class_scores in enumerate(other_scores, start=1):
        is_better = (class_scores > best_scores).view(torch.uint8)
        class_indices = class_indices.maximum(is_better * class_index)
        best_scores = best_scores.maximum(class_scores)
    return class_indices


def encode_one_hot(class_indices: Tensor, like: Tensor) -> Tensor:
    """Encode `class_indices`, shape (D, H, W), with the shape (D, C, H, W), type and memory layout of `like`."""
    return torch.zeros_like(like).scatter_(1, class_indices[:, None].long(), 1)


def argmax_one_hot(scores: Tensor) -> Tensor:
    """Return the one-hot encoding of the best class in `scores`, shape (D, C, H, W)."""
    return encode_one_hot(argmax_classes(scores), scores)


def prepend_background(foreground_probabilities: Tensor) -> Tensor:
    """Extend `foreground_probabilities`, shape (D, C - 1, H, W), by the remainder as class 0."""
    background = 1 - foreground_probabilities.sum(dim=1, keepdim=True)
    return torch.cat([background.clamp_min(0), foreground_probabilities], dim=1)


def compute_overlap_sums(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the terms of Dice for each class of `first` and `second`: Σ a·b and Σ a + Σ b, both of shape (C,)."""
    intersection = (first * second).sum(SPATIAL_DIMS)
    total = first.sum(SPATIAL_DIMS) + second.sum(SPATIAL_DIMS)
    return intersection, total


def compute_soft_dice(first: Tensor, second: Tensor, *, smoothing: float = 1e-6) -> Tensor:
    """Return the soft Dice between `first` and `second` for each foreground class, shape (C - 1,).

    `smoothing` is added to the denominator only, so a large value lowers the score of a class of few pixels.
    """
    return compute_soft_dice_of_slabs([(first, second)], smoothing=smoothing)


def compute_soft_dice_of_slabs(slab_pairs: Iterable[tuple[Tensor, Tensor]], *, smoothing: float = 1e-6) -> Tensor:
    """Return `compute_soft_dice` with `smoothing` of two maps, given as `slab_pairs` of the same slices of both."""
    terms = [torch.stack(compute_overlap_sums(first[:, 1:], second[:, 1:])) for first, second in slab_pairs]
    intersection, total = torch.stack(terms).sum(0)
    return 2 * intersection / (total + smoothing)


def compute_label_map_dice(first: Tensor, second: Tensor, class_count: int) -> Tensor:
    """Return the Dice between the class indices `first` and `second`, both of shape (D, H, W).

    The result has shape (`class_count` - 1,), and is NaN for a foreground class that neither contains.
    """
    intersection = count_class_voxels(first * (first == second), class_count)
    return 2 * intersection / (count_class_voxels(first, class_count) + count_class_voxels(second, class_count))


def count_class_voxels(label_map: Tensor, class_count: int) -> Tensor:
    """Return how many voxels of `label_map` have each foreground class, shape (`class_count` - 1,)."""
    return torch.bincount(label_map.flatten(), minlength=class_count)[1:]
