"""The augmentations. Slices have shape (N, I, H, W) and are scaled to [0, 1]. A parameter has one value per slice."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.transforms.spatial import AffineTransform2D, build_rotation_matrices, compute_slice_centers

BLUR_RADIUS = 3


def adjust_gamma(slices: Tensor, theta: Tensor) -> Tensor:
    """Return u^(1 + θ) for u = `slices` and θ = `theta`. A floor on u keeps the gradient finite at 0."""
    return slices.clamp_min(1e-4) ** (1 + theta.view(-1, 1, 1, 1))


def apply_gaussian_blur(slices: Tensor, sigma: Tensor) -> Tensor:
    """Filter `slices` with a 7 x 7 Gaussian and reflected edges. The mean of `sigma`, in pixels, serves all slices."""
    row_matrix = _build_blur_matrix(slices.shape[2], sigma.mean())
    column_matrix = _build_blur_matrix(slices.shape[3], sigma.mean())
    return row_matrix @ slices @ column_matrix.T


def adjust_contrast(slices: Tensor, theta: Tensor) -> Tensor:
    """Return u·(1 + θ) for u = `slices` and θ = `theta`."""
    return slices * (1 + theta.view(-1, 1, 1, 1))


def adjust_brightness(slices: Tensor, theta: Tensor) -> Tensor:
    """Return u + θ for u = `slices` and θ = `theta`."""
    return slices + theta.view(-1, 1, 1, 1)


def build_resize_crop(slices: Tensor, crop_fractions: Tensor, shifts: Tensor, radians: Tensor) -> AffineTransform2D:
    """Return the transform under which position t in [−1, 1] of each axis reads (1 − δ)·t + δ·ε/2.

    Args:
        slices: The slices that it will resample.
        crop_fractions: δ for rows and columns, shape (N, 2).
        shifts: ε in [−1, 1] for rows and columns, shape (N, 2).
        radians: A small rotation that shares the resampling, shape (N,).
    """
    centers = compute_slice_centers(slices)
    linear = build_rotation_matrices(torch.rad2deg(radians)) * (1 - crop_fractions)[:, None]
    shifted_centers = centers + centers * crop_fractions * shifts / 2
    return AffineTransform2D(linear, shifted_centers, slices.shape[2:])


@dataclass(frozen=True)
class DihedralTransform:
    """Optional flips followed by an optional rotation by 90 degrees. It needs no interpolation."""

    flips_columns: bool = False
    flips_rows: bool = False
    rotates: bool = False

    def apply(self, maps: Tensor) -> Tensor:
        """Transform `maps`, shape (N, C, H, W)."""
        flipped = self._flip(maps)
        return flipped.rot90(1, (2, 3)) if self.rotates else flipped

    def invert(self, maps: Tensor) -> Tensor:
        """Undo `apply` on `maps`."""
        unrotated = maps.rot90(-1, (2, 3)) if self.rotates else maps
        return self._flip(unrotated)

    def _flip(self, maps: Tensor) -> Tensor:
        dims = [dim for dim, is_flipped in ((2, self.flips_rows), (3, self.flips_columns)) if is_flipped]
        return maps.flip(dims) if dims else maps


IDENTITY_TRANSFORM = DihedralTransform()
# Stored policies refer to these by index.
DIHEDRAL_TRANSFORMS = tuple(
    DihedralTransform(flips_columns=bool(index & 1), flips_rows=bool(index & 2), rotates=bool(index & 4))
    for index in range(8)
)


def _build_blur_matrix(size: int, sigma: Tensor) -> Tensor:
    offsets = torch.arange(-BLUR_RADIUS, BLUR_RADIUS + 1, device=sigma.device)
    source_indices = torch.arange(size, device=sigma.device)[:, None] + offsets
    last_index = size - 1
    reflected_indices = (last_index - (last_index - source_indices.abs()).abs()).clamp_min(0)
    kernel = functional.softmax(-(offsets**2) / (2 * sigma**2), dim=0)
    truncated_kernel = kernel * (kernel > 1e-12)
    return sigma.new_zeros(size, size).scatter_add(1, reflected_indices, truncated_kernel.expand(size, -1))
