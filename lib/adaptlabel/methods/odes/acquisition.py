"""Acquisition scores, and the choice of the best pixels or patches.

Probabilities have shape (D, C, H, W), and scores (D, H, W). N(v) is the square window centered on pixel v.
"""

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.ops.class_maps import argmax_classes
from adaptlabel.ops.filters import compute_window_mean
from adaptlabel.ops.uncertainty import compute_entropy

# The side of N(v) when single pixels are queried.
PIXEL_WINDOW_SIZE = 5


def compute_impurity(probabilities: Tensor, window_size: int) -> Tensor:
    """Return I(v) = −Σ_c f_c ln f_c, where f_c is the fraction of N(v) that `probabilities` assigns to class c.

    N(v) has the side `window_size`.
    """
    class_indices = argmax_classes(probabilities).long()
    one_hot = functional.one_hot(class_indices, probabilities.shape[1]).permute(0, 3, 1, 2)
    class_fractions = compute_window_mean(one_hot.float(), window_size)
    return compute_entropy(class_fractions)


def compute_pixel_scores(probabilities: Tensor, window_size: int = PIXEL_WINDOW_SIZE) -> Tensor:
    """Return H(v)·I(v) for `probabilities`, with N(v) of side `window_size`. See `break_ties_by_entropy`."""
    entropy = compute_entropy(probabilities)
    scores = entropy * compute_impurity(probabilities, window_size)
    return break_ties_by_entropy(scores, entropy)


def compute_patch_scores(probabilities: Tensor, patch_size: int) -> Tensor:
    """Return (mean of H over N(v))·I(v) for `probabilities`, with N(v) of side `patch_size`."""
    entropy = compute_entropy(probabilities)
    scores = compute_window_mean(entropy, patch_size) * compute_impurity(probabilities, patch_size)
    return break_ties_by_entropy(scores, entropy)


def break_ties_by_entropy(scores: Tensor, entropy: Tensor) -> Tensor:
    """Replace the zeros of `scores`, where N(v) holds one class, by negative values that rise with `entropy`."""
    return torch.where(scores > 0, scores, -1 / (entropy + 1e-30))


def compute_least_confidence(probabilities: Tensor) -> Tensor:
    """Return 1 − max_c P_c(v) for `probabilities`."""
    return 1 - probabilities.amax(dim=1)


def select_top_pixels(scores: Tensor, count: int) -> Tensor:
    """Select the `count` pixels with the highest `scores` in each slice. Among equals, the lower index wins.

    Returns:
        (slice, row, column) indices, shape (N, 3).
    """
    flat_indices = scores.flatten(1).argsort(dim=1, descending=True, stable=True)[:, :count]
    return _unravel_indices(flat_indices, scores.shape[2]).flatten(0, 1)


def select_top_patches(scores: Tensor, count: int, patch_size: int) -> Tensor:
    """Greedily select the centers of up to `count` disjoint patches of side `patch_size` in each slice of `scores`.

    Returns:
        (slice, row, column) indices, shape (N, 3). A slice that has no room left gives fewer than `count`.
    """
    slice_count, height, width = scores.shape
    remaining_scores = scores.clone()
    slice_indices = torch.arange(slice_count, device=scores.device)[:, None, None]
    overlapping_offsets = torch.arange(1 - patch_size, patch_size, device=scores.device)
    selected_scores = []
    selected_indices = []
    for _ in range(count):
        best_scores, flat_indices = remaining_scores.flatten(1).max(dim=1)
        selected_scores.append(best_scores)
        selected_indices.append(flat_indices)
        rows = (flat_indices[:, None] // width + overlapping_offsets).clamp(0, height - 1)
        columns = (flat_indices[:, None] % width + overlapping_offsets).clamp(0, width - 1)
        remaining_scores[slice_indices, rows[:, :, None], columns[:, None]] = -torch.inf
    is_valid = torch.stack(selected_scores, dim=1) > -torch.inf
    return _unravel_indices(torch.stack(selected_indices, dim=1), width)[is_valid]


def _unravel_indices(flat_indices: Tensor, width: int) -> Tensor:
    """Convert in-plane indices of shape (D, N) to (slice, row, column) indices of shape (D, N, 3)."""
    slice_indices = torch.arange(len(flat_indices), device=flat_indices.device)[:, None].expand_as(flat_indices)
    return torch.stack([slice_indices, flat_indices // width, flat_indices % width], dim=2)
