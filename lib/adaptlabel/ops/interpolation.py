"""Linear interpolation at given positions. It equals `grid_sample`, without building a dense grid."""

import torch
from torch import Tensor


def select_indices(maps: Tensor, dim: int, indices: Tensor) -> Tensor:
    """Return `maps.index_select(dim, indices)`. On the last dimension, `gather` is five times as fast on a CPU."""
    if dim % maps.ndim == maps.ndim - 1:
        return maps.gather(dim, indices.expand(*maps.shape[:-1], -1))
    return maps.index_select(dim, indices)


def interpolate_axis(maps: Tensor, dim: int, positions: Tensor) -> Tensor:
    """Resample dimension `dim` of `maps` at `positions`, shape (N,), which must lie inside it."""
    lower_indices = positions.long()
    upper_indices = (lower_indices + 1).clamp_max(maps.shape[dim] - 1)
    trailing_dims = [1] * (maps.ndim - dim - 1)
    fractions = (positions - lower_indices).view(-1, *trailing_dims)
    return select_indices(maps, dim, lower_indices).lerp_(select_indices(maps, dim, upper_indices), fractions)


def sample_bilinear(maps: Tensor, coordinates: Tensor) -> Tensor:
    """Sample `maps` bilinearly within the nearest slice.

    Args:
        maps: Shape (D, C, H, W).
        coordinates: (slice, row, column) positions inside the maps, shape (N, 3).

    Returns:
        Values of shape (N, C).
    """
    slice_indices = coordinates[:, 0].round().long()
    corners = coordinates[:, 1:].floor()
    row_fractions, column_fractions = (coordinates[:, 1:] - corners).T[..., None]
    top, left = corners.long().T
    bottom = (top + 1).clamp_max(maps.shape[2] - 1)
    right = (left + 1).clamp_max(maps.shape[3] - 1)

    def sample_row(row_indices: Tensor) -> Tensor:
        left_values = maps[slice_indices, :, row_indices, left]
        right_values = maps[slice_indices, :, row_indices, right]
        return torch.lerp(left_values, right_values, column_fractions)

    return torch.lerp(sample_row(top), sample_row(bottom), row_fractions)
