"""In-plane filters. Each equals a pooling call, and is several times faster on a CPU."""

import torch
from torch import Tensor
from torch.nn import functional


def compute_window_mean(maps: Tensor, window_size: int) -> Tensor:
    """Average `maps`, shape (..., H, W), over a centered square of odd `window_size` that is clipped at the edges.

    It equals `avg_pool2d` with stride 1 and `count_include_pad=False`.
    """
    pixel_counts = _compute_window_sum(maps.new_ones(maps.shape[-2:]), window_size)
    return _compute_window_sum(maps, window_size) / pixel_counts


def downsample_2x(maps: Tensor) -> Tensor:
    """Average `maps`, shape (..., H, W), over 2 x 2 pixels, giving shape (..., ceil(H / 2), ceil(W / 2)).

    It equals `avg_pool2d` with `ceil_mode=True`.
    """
    height, width = maps.shape[-2:]
    if height % 2 or width % 2:
        maps = functional.pad(maps, (0, width % 2, 0, height % 2), mode="replicate")
    even_rows, odd_rows = maps.unflatten(-2, (-1, 2)).unbind(-2)
    even_columns, odd_columns = (even_rows + odd_rows).unflatten(-1, (-1, 2)).unbind(-1)
    return torch.add(even_columns, odd_columns).div_(4).contiguous()


def to_half_resolution(coordinates: Tensor) -> Tensor:
    """Return the pixel of a `downsample_2x` map that contains each of `coordinates`, (slice, row, column) rows."""
    return (coordinates / coordinates.new_tensor([1, 2, 2])).floor()


def to_half_resolution_indices(coordinates: Tensor) -> tuple[Tensor, ...]:
    """Return the index into a `downsample_2x` map (D, H, W) of the pixels nearest to `coordinates`, shape (N, 3)."""
    return tuple(to_half_resolution(coordinates.round()).long().T)


def _compute_window_sum(maps: Tensor, window_size: int) -> Tensor:
    for dim in (-1, -2):
        total = maps.clone()
        size = maps.shape[dim]
        for shift in range(1, min(window_size // 2 + 1, size)):
            total.narrow(dim, shift, size - shift).add_(maps.narrow(dim, 0, size - shift))
            total.narrow(dim, 0, size - shift).add_(maps.narrow(dim, shift, size - shift))
        maps = total
    return maps
