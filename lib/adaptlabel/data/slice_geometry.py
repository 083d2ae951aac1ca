"""The original slices of a DICOM volume, and the regular grid that stands in for them."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

# A file, and the zero-based index of a frame in it.
FrameReference = tuple[Path, int]

# Within these limits, the slices are used as they are.
MAX_REGULAR_TILT_DEGREES = 0.5
MAX_REGULAR_GAP_SPREAD = 0.05
POSITION_ROUNDING_MM = 0.02
# If no slice is farther than this fraction of a gap from an even spacing, each slice gets exactly one grid plane.
MAX_PLANE_OFFSET = 0.4


@dataclass(frozen=True, eq=False)
class SliceGeometry:
    """Parallel slices, sorted along their normal.

    Slices with gantry tilt or uneven gaps are resampled to an orthogonal, evenly spaced grid with the same axes and
    pixel size. That grid is padded so that it contains every slice. Within its plane, a slice moves by whole pixels:
    that errs by at most half a pixel, whereas interpolation would blur the edges that a network relies on. Between
    uneven slices, images are interpolated linearly. `restore_mask(resample_mask(mask))` equals `mask`.

    Attributes:
        frames: The source of each of the N slices.
        positions: ImagePositionPatient of each slice in LPS millimeters, shape (N, 3).
        orientation: ImageOrientationPatient, shape (6,).
        pixel_spacing: PixelSpacing in millimeters, between rows and then between columns, shape (2,).
        slice_shape: The number of columns and of rows.
        slice_thickness: In millimeters. Only a single slice uses it.
        has_position: False if the tags are missing, so that `positions` and `orientation` hold defaults.
    """

    frames: tuple[FrameReference, ...]
    positions: np.ndarray
    orientation: np.ndarray
    pixel_spacing: np.ndarray
    slice_shape: tuple[int, int]
    slice_thickness: float = 1.0
    has_position: bool = True

    @cached_property
    def normal(self) -> np.ndarray:
        """The direction in which the slices are sorted, shape (3,)."""
        return np.cross(self.orientation[:3], self.orientation[3:])

    @cached_property
    def depths(self) -> np.ndarray:
        """The coordinate of each slice along `normal` in millimeters, shape (N,)."""
        return self.positions @ self.normal

    @cached_property
    def gaps(self) -> np.ndarray:
        """The distances between consecutive slices in millimeters, shape (N - 1,)."""
        return np.diff(self.depths)

    @cached_property
    def pixel_offsets(self) -> np.ndarray:
        """The in-plane offset of each slice from the first, in (column, row) pixels, shape (N, 2)."""
        in_plane_axes = self.orientation.reshape(2, 3)
        return (self.positions - self.positions[0]) @ in_plane_axes.T / self.pixel_spacing[::-1]

    @cached_property
    def tilt_degrees(self) -> float:
        """The angle between `normal` and the line from the first slice to the last."""
        in_plane_distance = np.linalg.norm(self.pixel_offsets[-1] * self.pixel_spacing[::-1])
        return math.degrees(math.atan2(in_plane_distance, self.depths[-1] - self.depths[0]))

    @property
    def is_tilted(self) -> bool:
        """Whether the tilt requires resampling."""
        return self.tilt_degrees > MAX_REGULAR_TILT_DEGREES

    @property
    def has_uneven_gaps(self) -> bool:
        """Whether the gaps require resampling."""
        if not len(self.gaps):
            return False
        return bool(np.ptp(self.gaps) > MAX_REGULAR_GAP_SPREAD * self.gaps.mean() + POSITION_ROUNDING_MM)

    @property
    def is_resampled(self) -> bool:
        """Whether the grid differs from the slices."""
        return self.is_tilted or self.has_uneven_gaps

    @property
    def original_shape(self) -> tuple[int, int, int]:
        """The number of columns, rows and slices."""
        return *self.slice_shape, len(self.frames)

    @property
    def original_affine(self) -> np.ndarray:
        """The map from indices of the original slices to LPS, shape (4, 4): sheared by the tilt, with the mean gap."""
        affine = self.get_slice_affine(0)
        if len(self.gaps):
            affine[:3, 2] = (self.positions[-1] - self.positions[0]) / len(self.gaps)
        return affine

    @property
    def grid_shape(self) -> tuple[int, int, int]:
        """The shape (I, J, K) of the regular grid."""
        column_count, row_count = self._grid_corners.max(axis=0) + self.slice_shape
        return int(column_count), int(row_count), len(self._grid_depths)

    @property
    def grid_affine(self) -> np.ndarray:
        """The map from indices of the regular grid to LPS, shape (4, 4)."""
        affine = self.get_slice_affine(0)
        if self.is_resampled:
            affine[:3, 2] = self.normal * (self._grid_depths[1] - self._grid_depths[0])
            affine[:3, 3] -= affine[:3, :2] @ self._grid_corners[0]
        return affine

    def get_slice_affine(self, slice_index: int) -> np.ndarray:
        """Return the map from (column, row, 0) of the slice at `slice_index` to LPS, shape (4, 4)."""
        mean_gap = self.gaps.mean() if len(self.gaps) else self.slice_thickness
        affine = np.eye(4)
        affine[:3, 0] = self.orientation[:3] * self.pixel_spacing[1]
        affine[:3, 1] = self.orientation[3:] * self.pixel_spacing[0]
        affine[:3, 2] = self.normal * mean_gap
        affine[:3, 3] = self.positions[slice_index]
        return affine

    def resample_image(self, voxels: np.ndarray) -> np.ndarray:
        """Move `voxels`, shape (columns, rows, N), to the grid. Padding gets their minimum."""
        if not self.is_resampled:
            return voxels
        aligned = np.full((*self.grid_shape[:2], len(self.frames)), voxels.min(), voxels.dtype, order="F")
        for slice_index in range(len(self.frames)):
            aligned[*self._get_grid_region(slice_index), slice_index] = voxels[:, :, slice_index]
        if not self.has_uneven_gaps:
            return aligned
        resampled = np.empty(self.grid_shape, np.float32, order="F")
        for plane_index, slice_coordinate in enumerate(self._slice_coordinates):
            lower_index = min(int(slice_coordinate), len(self.frames) - 2)
            weight = slice_coordinate - lower_index
            lower_part = (1 - weight) * aligned[:, :, lower_index]
            resampled[:, :, plane_index] = lower_part + weight * aligned[:, :, lower_index + 1]
        return resampled

    def resample_mask(self, mask: np.ndarray) -> np.ndarray:
        """Move `mask`, shape (columns, rows, N), to the grid by nearest neighbor. Padding gets 0."""
        if not self.is_resampled:
            return mask
        slice_indices = self._slice_coordinates.round().astype(int)
        slice_indices[self._plane_indices] = np.arange(len(self.frames))
        resampled = np.zeros(self.grid_shape, mask.dtype, order="F")
        for plane_index, slice_index in enumerate(slice_indices):
            resampled[*self._get_grid_region(slice_index), plane_index] = mask[:, :, slice_index]
        return resampled

    def restore_mask(self, mask: np.ndarray) -> np.ndarray:
        """Move `mask`, of shape `grid_shape`, to the original slices, shape (columns, rows, N)."""
        if not self.is_resampled:
            return mask
        restored = np.empty(self.original_shape, mask.dtype, order="F")
        for slice_index, plane_index in enumerate(self._plane_indices):
            restored[:, :, slice_index] = mask[*self._get_grid_region(slice_index), plane_index]
        return restored

    @cached_property
    def _grid_corners(self) -> np.ndarray:
        """The in-plane grid index of each slice's first pixel, shape (N, 2)."""
        if not self.is_resampled:
            return np.zeros((len(self.frames), 2), int)
        rounded_offsets = self.pixel_offsets.round().astype(int)
        return rounded_offsets - rounded_offsets.min(axis=0)

    @cached_property
    def _grid_depths(self) -> np.ndarray:
        """The coordinate of each grid plane along `normal`, shape (K,)."""
        even_depths = np.linspace(self.depths[0], self.depths[-1], len(self.frames))
        if not self.has_uneven_gaps or np.abs(even_depths - self.depths).max() < MAX_PLANE_OFFSET * self.gaps.mean():
            return even_depths
        # No two slices share a plane if the grid is as fine as the smallest gap.
        gap_count = math.ceil(self.gaps.sum() / self.gaps.min())
        return np.linspace(self.depths[0], self.depths[-1], gap_count + 1)

    @cached_property
    def _slice_coordinates(self) -> np.ndarray:
        """The fractional slice index of each grid plane, shape (K,)."""
        return np.interp(self._grid_depths, self.depths, np.arange(len(self.frames)))

    @cached_property
    def _plane_indices(self) -> np.ndarray:
        """The grid plane of each slice, shape (N,)."""
        plane_indices = np.arange(len(self._grid_depths))
        if len(plane_indices) == len(self.frames):
            return plane_indices
        return np.interp(self.depths, self._grid_depths, plane_indices).round().astype(int)

    def _get_grid_region(self, slice_index: int) -> tuple[slice, slice]:
        column, row = self._grid_corners[slice_index]
        return slice(column, column + self.slice_shape[0]), slice(row, row + self.slice_shape[1])

    def describe_resampling(self) -> str | None:
        """Return a sentence that says why the slices are resampled, or None if they are not."""
        causes = []
        if self.is_tilted:
            causes.append(f"a gantry tilt of {self.tilt_degrees:.1f} degrees")
        if self.has_uneven_gaps:
            causes.append(f"uneven gaps between slices ({self.gaps.min():.3g} to {self.gaps.max():.3g} mm)")
        if not causes:
            return None
        return f"The series has {' and '.join(causes)}, and is resampled to a regular grid."
