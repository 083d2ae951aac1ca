"""A 3D image with its geometry."""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from adaptlabel.data.slice_geometry import SliceGeometry
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_shape

Mask = NDArray[np.uint8]

# Converts LPS coordinates to RAS, and back.
LPS_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
MAX_VOXEL_COUNT = 512 * 512 * 2048
MAX_AXIS_LENGTH = 16384


@dataclass(frozen=True, eq=False)
class Scan:
    """A 3D image on its file's grid.

    Attributes:
        voxels: Intensities of the first channel, shape (I, J, K), in NIfTI order.
        affine: Maps voxel indices to RAS millimeters, shape (4, 4).
        header: A NIfTI file's header, kept so that every reader positions a mask exactly as it does the image.
        extra_channels: Further channels on the same grid, for a model that takes several.
        itk_affine: Like `affine`, but as ITK-based tools read the file. None if they agree with `affine`.
        slice_geometry: The original slices of a DICOM volume.
        file_fingerprint: Replaces the computed `fingerprint` if the reader changed voxel values, such as padding.
    """

    voxels: np.ndarray
    affine: np.ndarray
    header: object | None = None
    extra_channels: tuple[np.ndarray, ...] = ()
    itk_affine: np.ndarray | None = None
    slice_geometry: SliceGeometry | None = None
    file_fingerprint: str | None = None

    @property
    def channels(self) -> tuple[np.ndarray, ...]:
        """All channels, each of shape (I, J, K)."""
        return self.voxels, *self.extra_channels

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis in voxels."""
        return self.voxels.shape

    @property
    def spacing(self) -> np.ndarray:
        """The voxel size in millimeters, shape (3,)."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def warning(self) -> str | None:
        """A sentence for the user if `voxels` were resampled on reading."""
        return self.slice_geometry.describe_resampling() if self.slice_geometry else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the voxels and the geometry, which distinguishes scans that share a name. It is stored."""
        if self.file_fingerprint:
            return self.file_fingerprint
        digest = hashlib.sha256()
        for channel in self.channels:
            digest.update(np.ascontiguousarray(channel.T).data)
        # Adding 0 turns -0.0 into 0.0.
        rounded_affine = self.affine.round(3) + 0
        digest.update(f"{self.shape} {rounded_affine.tolist()}".encode())
        return digest.hexdigest()[:32]

    @cached_property
    def is_blank(self) -> bool:
        """Whether every channel is constant."""
        return all(channel.min() == channel.max() for channel in self.channels)


def check_size(shape: Iterable[int], subject: str) -> None:
    """Raise `InputError`, naming `subject`, if an image of `shape` exceeds the size limits."""
    sizes = [int(size) for size in shape]
    if math.prod(sizes) > MAX_VOXEL_COUNT or max(sizes) > MAX_AXIS_LENGTH:
        limits = f"{MAX_VOXEL_COUNT:,} voxels and {MAX_AXIS_LENGTH:,} per axis"
        raise InputError(f"{subject} is {format_shape(sizes)}, past the limit of {limits}.")
