"""Spline resampling along one axis. A spline is separable, so three matrix products resample a volume."""

from functools import lru_cache

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from adaptlabel.ops.interpolation import interpolate_axis


def resample_spline(maps: Tensor, dim: int, positions: np.ndarray, order: int) -> Tensor:
    """Resample one dimension as `scipy.ndimage.map_coordinates` does with `mode="nearest"`.

    Args:
        maps: A floating-point tensor.
        dim: The non-negative index of the dimension to resample.
        positions: Where to sample it, in index units, shape (N,).
        order: The spline's order: 0 for nearest, 1 for linear, 3 for cubic.
    """
    size = maps.shape[dim]
    if np.array_equal(positions, np.arange(size)):
        return maps
    if order == 1:
        return interpolate_axis(maps, dim, maps.new_tensor(positions.clip(0, size - 1)))
    matrix = _build_spline_matrix(size, tuple(positions), order).to(maps)
    return (maps.movedim(dim, -1) @ matrix).movedim(-1, dim)


@lru_cache(maxsize=32)
def _build_spline_matrix(size: int, positions: tuple[float, ...], order: int) -> Tensor:
    """Return the matrix of shape (size, N) whose row i is the response to a unit impulse at index i."""
    rows = [ndimage.map_coordinates(impulse, [positions], order=order, mode="nearest") for impulse in np.eye(size)]
    # Distant taps would be denormal in float32, which slows a CPU down.
    return torch.from_numpy(np.array(rows).round(12)).float()
