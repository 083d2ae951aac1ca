"""Smoothing and Gaussian heatmaps. A half-resolution map has shape (D, ..., ceil(H / 2), ceil(W / 2))."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.filters import to_half_resolution_indices
from adaptlabel.transforms.volume import PreprocessedVolume

# Products of Gaussians that reach farther are denormal numbers, on which a CPU is very slow.
MAX_STANDARD_DEVIATIONS = 6


def normalize_per_class(maps: ClassMaps) -> ClassMaps:
    """Scale each class of `maps`, shape (D, C, H, W), to a peak of 1, and take the square root to lift low values."""
    peaks = maps.compute_class_peaks().clamp_min(1e-12)[:, None, None]
    return maps.map(lambda slab: (slab / peaks).sqrt())


def iterate_with_neighbor_mean(
    maps: ClassMaps, volume: PreprocessedVolume, distance: float
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each slab of `maps`, with the mean of the two slices that lie `distance` pixels before and after each.

    The distance should be small enough for the anatomy of `volume` to be similar, and large enough for errors to be
    independent.
    """
    offset = max(1, round(distance * volume.spacing[1] / volume.spacing[0]))
    slice_indices = torch.arange(len(maps), device=volume.slices.device)
    for slice_range in maps.list_slab_ranges():
        previous_slices = maps[(slice_indices[slice_range] - offset).clamp_min(0)]
        next_slices = maps[(slice_indices[slice_range] + offset).clamp_max(len(maps) - 1)]
        yield maps[slice_range], (previous_slices + next_slices).div_(2)


def iterate_smoothed_across_slices(
    maps: ClassMaps, volume: PreprocessedVolume, distance: float, weight: float
) -> Iterator[Tensor]:
    """Yield each slab of `maps` of `volume`, moved by `weight` toward the mean of the slices at `distance` pixels."""
    for slab, neighbor_mean in iterate_with_neighbor_mean(maps, volume, distance):
        yield slab.lerp(neighbor_mean, weight)


@dataclass(frozen=True)
class GaussianKernels:
    """A separable Gaussian on the half-resolution grid. Row i of each square matrix has its peak of 1 at index i."""

    slice_matrix: Tensor
    row_matrix: Tensor
    column_matrix: Tensor

    @classmethod
    def from_sigma(cls, volume: PreprocessedVolume, sigma: float) -> Self:
        """Build kernels for `volume` with `sigma` full-resolution pixels in plane, and half that distance across."""
        slice_count, _, height, width = volume.slices.shape
        sizes = (slice_count, (height + 1) // 2, (width + 1) // 2)
        axis_sigmas = np.full(3, sigma / 2) * volume.spacing[1] / volume.spacing
        matrices = [
            _build_gaussian_matrix(size, float(axis_sigma), volume.slices.device)
            for size, axis_sigma in zip(sizes, axis_sigmas, strict=True)
        ]
        return cls(*matrices)

    def compute_heatmap(self, coordinates: Tensor, amplitudes: Tensor) -> Tensor:
        """Sum one Gaussian per point.

        Args:
            coordinates: Full-resolution (slice, row, column) positions, shape (N, 3).
            amplitudes: Peak value of each Gaussian, shape (N,).

        Returns:
            A half-resolution map without a class dimension.
        """
        impulses = amplitudes.new_zeros(len(self.slice_matrix), len(self.row_matrix), len(self.column_matrix))
        impulses.index_put_(to_half_resolution_indices(coordinates), amplitudes, accumulate=True)
        blurred_in_plane = self.row_matrix @ impulses @ self.column_matrix
        return torch.tensordot(self.slice_matrix, blurred_in_plane, dims=1)

    def compute_covariance(self, coordinates: Tensor) -> Tensor:
        """Return the Gaussian of each pair of full-resolution `coordinates`, shape (N, 3), as shape (N, N)."""
        slice_indices, rows, columns = to_half_resolution_indices(coordinates)
        covariance = self.slice_matrix[slice_indices][:, slice_indices]
        covariance *= self.row_matrix[rows][:, rows]
        covariance *= self.column_matrix[columns][:, columns]
        return covariance

    def compute_gaussian(self, slice_index: int, row: int, column: int) -> tuple[slice, Tensor]:
        """Return the slices that a Gaussian at the half-resolution (`slice_index`, `row`, `column`) reaches, and it."""
        reached_slices = self.slice_matrix[slice_index].nonzero()
        slice_range = slice(int(reached_slices[0]), int(reached_slices[-1]) + 1)
        in_plane = self.row_matrix[row, :, None] * self.column_matrix[column]
        return slice_range, self.slice_matrix[slice_index, slice_range, None, None] * in_plane

    def to_cpu(self) -> "GaussianKernels":
        """Return the same kernels on the CPU."""
        return GaussianKernels(self.slice_matrix.cpu(), self.row_matrix.cpu(), self.column_matrix.cpu())


def _build_gaussian_matrix(size: int, sigma: float, device: torch.device) -> Tensor:
    indices = torch.arange(size, device=device)
    standardized_distances = (indices[:, None] - indices) / sigma
    return torch.exp(-(standardized_distances**2) / 2) * (standardized_distances.abs() < MAX_STANDARD_DEVIATIONS)
