"""In-plane affine augmentation, shared by all training loops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.ops.device import to_device_of
from adaptlabel.ops.sampling import sample_uniform

DEGREES_PER_MAGNITUDE = 100


@dataclass(frozen=True)
class AffineTransform2D:
    """One affine view of each of N slices.

    At the (row, column) offset v from its center, view n shows the pixel `centers[n] + linear[n] @ v` of slice n.

    Attributes:
        linear: Shape (N, 2, 2).
        centers: Shape (N, 2).
        size: Height and width of the views.
    """

    linear: Tensor
    centers: Tensor
    size: tuple[int, ...]

    @classmethod
    def random(
        cls, centers: Tensor, size: tuple[int, ...], generator: torch.Generator, *, magnitude: float = 0.1
    ) -> Self:
        """Draw a rotation, a scale for each axis and a translation for each view.

        Args:
            centers: The (row, column) that each view is centered on before translation, shape (N, 2).
            size: Height and width of the views.
            generator: Source of randomness.
            magnitude: The largest relative scale change, and the largest translation as a fraction of half of `size`.
                Rotations reach `magnitude` × 100 degrees.
        """
        view_count = len(centers)
        degrees = sample_uniform(generator, view_count) * magnitude * DEGREES_PER_MAGNITUDE
        scales = 1 + magnitude * sample_uniform(generator, view_count, 1, 2)
        translations = sample_uniform(generator, view_count, 2) * torch.tensor(size) * magnitude / 2
        return cls(build_rotation_matrices(degrees) * scales, centers + translations, size)

    def __call__(self, maps: Tensor, *, mode: str = "bilinear", padding: str = "border") -> Tensor:
        """Resample `maps`, shape (N, C, H, W), to (N, C, *size). `mode` and `padding` are those of `grid_sample`."""
        return functional.grid_sample(maps, self.build_grid(maps), mode, padding, align_corners=False)

    def build_grid(self, maps: Tensor) -> Tensor:
        """Return the `grid_sample` grid for `maps` of shape (N, C, H, W). Its shape is (N, *size, 2)."""
        input_size, output_size = to_device_of(torch.tensor([maps.shape[2:], self.size]), self.linear)
        linear = self.linear * output_size / input_size[:, None]
        translations = (2 * self.centers + 1) / input_size - 1
        theta = torch.cat([linear.flip(1, 2), translations.flip(1)[..., None]], dim=2)
        theta = to_device_of(theta, maps)[..., None, None]
        rows, columns = ((2 * torch.arange(size, device=maps.device) + 1) / size - 1 for size in self.size)
        # On a CPU, broadcasting two vectors is several times faster than the matrix product of `affine_grid`.
        grid = (theta[:, :, 0] * columns + theta[:, :, 2]) + theta[:, :, 1] * rows[:, None]
        return grid.permute(0, 2, 3, 1)

    def inverse(self) -> "AffineTransform2D":
        """Return the transform from the views back to the slices, which must have the views' size."""
        view_center = to_device_of(compute_center(self.size), self.linear)
        linear = torch.linalg.inv_ex(self.linear).inverse
        offsets = linear @ (view_center - self.centers)[..., None]
        return AffineTransform2D(linear, view_center + offsets[..., 0], self.size)

    def to_half_resolution(self) -> "AffineTransform2D":
        """Return the same transform for inputs and outputs at half the resolution."""
        half_size = tuple((size + 1) // 2 for size in self.size)
        return AffineTransform2D(self.linear, (self.centers - 0.5) / 2, half_size)

    def transform_coordinates(self, coordinates: Tensor) -> Tensor:
        """Map `coordinates`, (view index, row, column) rows of shape (P, 3), from the slices into the views."""
        view_indices = coordinates[:, 0].long()
        slice_offsets = coordinates[:, 1:] - self.centers[view_indices]
        view_offsets = self.linear.inverse()[view_indices] @ slice_offsets[..., None]
        return torch.cat([coordinates[:, :1], view_offsets[..., 0] + compute_center(self.size)], dim=1)


def build_rotation_matrices(degrees: Tensor) -> Tensor:
    """Return the rotations by `degrees`, shape (N,), as matrices of shape (N, 2, 2)."""
    radians = degrees * math.pi / 180
    cos = torch.cos(radians)
    sin = torch.sin(radians)
    return torch.stack([cos, -sin, sin, cos], dim=1).view(-1, 2, 2)


def compute_center(size: Sequence[int]) -> Tensor:
    """Return the pixel coordinates of the center of an image of `size`."""
    return (torch.tensor(size) - 1) / 2


def compute_slice_centers(slices: Tensor) -> Tensor:
    """Return the (row, column) center of each of `slices`, shape (D, C, H, W), as a tensor of shape (D, 2)."""
    return compute_center(slices.shape[-2:]).expand(len(slices), 2)


def pad_to_size(maps: Tensor, size: tuple[int, ...]) -> Tensor:
    """Pad `maps`, shape (D, C, H, W), symmetrically to the height and width `size`, by replicating the edges."""
    return functional.pad(maps, compute_symmetric_padding(maps.shape[-2:], size), mode="replicate")


def compute_symmetric_padding(size: Sequence[int], min_size: Sequence[int]) -> list[int]:
    """Return the argument of `functional.pad` that centers an image of `size` in one of at least `min_size`."""
    padding = []
    for length, min_length in zip(reversed(size), reversed(min_size), strict=True):
        missing_count = max(0, min_length - length)
        padding += [missing_count // 2, missing_count - missing_count // 2]
    return padding
