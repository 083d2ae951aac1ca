"""Reading scans and writing masks, in every supported format."""

from dataclasses import replace
from pathlib import Path

import nrrd
import numpy as np

from adaptlabel.data.scan import LPS_RAS, Mask, Scan
from adaptlabel.io.dicom import read_series
from adaptlabel.io.file_names import NIFTI_SUFFIXES, find_channel_files, parse_case_id
from adaptlabel.io.locations import DicomSeries, ScanLocation
from adaptlabel.io.nifti import read_nifti, write_nifti
from adaptlabel.io.read_errors import translate_read_errors
from adaptlabel.io.units import find_unit
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import replace_atomically
from adaptlabel.utils.formatting import format_shape

GRID_TOLERANCE_VOXELS = 0.01


def read_scan(location: ScanLocation, *, channels: int = 1) -> Scan:
    """Read a 3D scan.

    Args:
        location: A NIfTI, NRRD, MHA or DICOM file, a directory with one DICOM volume, or an indexed series.
        channels: The number of channels. Several come from numbered files, or from one file's fourth axis.

    Raises:
        InputError: If the scan is unreadable, ambiguous or too large.
    """
    paths = [] if isinstance(location, DicomSeries) else find_channel_files(location, channels)
    if len(paths) <= 1:
        return validate_scan(read_unvalidated_scan(location), location.name, channels)
    scan, *further_scans = (read_scan(path) for path in paths)
    for path, further_scan in zip(paths[1:], further_scans, strict=True):
        if not is_same_grid(further_scan, scan):
            raise InputError(
                f"The channel {path.name} is on another grid than {location.name}: its size "
                f"({format_shape(further_scan.shape)}, against {format_shape(scan.shape)}), spacing, origin and axes "
                "must all be the same. Resample it to the first channel."
            )
    return replace(scan, extra_channels=tuple(further_scan.voxels for further_scan in further_scans))


def read_unvalidated_scan(location: ScanLocation) -> Scan:
    """Read the image at `location` as it is, with any further axes last."""
    with translate_read_errors(location.name):
        if isinstance(location, DicomSeries) or location.is_dir():
            return read_series(location)
        if location.name.lower().endswith(NIFTI_SUFFIXES):
            return read_nifti(location)
        if parse_case_id(location):
            from adaptlabel.io.itk import read_nrrd_or_mha

            return read_nrrd_or_mha(location)
        return read_series(location)


def validate_scan(scan: Scan, name: str, channels: int) -> Scan:
    """Return `scan` with 3D voxels, and with a fourth axis split into channels.

    Args:
        scan: An image with any number of axes.
        name: Names the image in error messages.
        channels: The expected number of channels.

    Raises:
        InputError: If `scan` is not a finite gray-value volume with `channels` channels and an invertible affine.
    """
    channel_count = np.prod(scan.shape[3:])
    if channels > 1 and channel_count != channels:
        raise InputError(
            f"The model takes {channels} channels, and {name} is {scan.shape}. "
            f"Give them on a fourth axis, or as CASE_0000 to CASE_{channels - 1:04}."
        )
    if channel_count != channels:
        raise InputError(f"{name} is {scan.voxels.ndim}D {scan.shape}. Save the 3D volume to segment as its own file.")
    if scan.voxels.dtype.kind not in "iuf" or not scan.voxels.size:
        raise InputError(f"{name} does not hold a gray-value image.")
    if scan.voxels.dtype.kind == "f" and not np.isfinite(scan.voxels).all():
        raise InputError(f"{name} holds NaN or infinite voxels. Replace them, for example with the background value.")
    if not np.isfinite(scan.affine).all() or np.linalg.matrix_rank(scan.affine[:3, :3]) < 3:
        raise InputError(f"{name} has no usable voxel spacing or axes in its header.")
    spatial_shape = (*scan.shape, 1, 1)[:3]
    first_channel, *extra_channels = np.moveaxis(scan.voxels.reshape(*spatial_shape, channels), 3, 0)
    return replace(scan, voxels=first_channel, extra_channels=tuple(extra_channels))


def is_same_grid(image: Scan, scan: Scan) -> bool:
    """Return whether `image` has the shape and the affine of `scan`."""
    tolerance = GRID_TOLERANCE_VOXELS * scan.spacing.min()
    return image.shape[:3] == scan.shape and np.allclose(image.affine, scan.affine, atol=tolerance)


def write_volume(path: Path, voxels: np.ndarray, scan: Scan) -> None:
    """Write `voxels`, shape (I, J, K), on the grid of `scan`, as NRRD or NIfTI by the suffix of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".nrrd":
        _write_nrrd(path, voxels, scan)
    else:
        write_nifti(path, voxels, scan)


def write_volume_atomically(path: Path, voxels: np.ndarray, scan: Scan) -> None:
    """Like `write_volume`, but a crash leaves the earlier file or the new one, never a part."""
    with replace_atomically(path) as temporary_path:
        write_volume(temporary_path, voxels, scan)


def write_mask(path: Path, mask: Mask, scan: Scan) -> None:
    """Write `mask`, of the shape of `scan`, atomically. A resampled DICOM series gets it on its original slices."""
    geometry = scan.slice_geometry
    if geometry and geometry.is_resampled:
        mask = geometry.restore_mask(mask)
        scan = Scan(mask, LPS_RAS @ geometry.original_affine)
    write_volume_atomically(path, mask, scan)


def _write_nrrd(path: Path, voxels: np.ndarray, scan: Scan) -> None:
    """NRRD holds one position and is read by ITK-based tools, so it gets the position at which they show `scan`."""
    affine = scan.affine if scan.itk_affine is None else scan.itk_affine
    lps_affine = LPS_RAS @ affine
    header = {
        "space": "left-posterior-superior",
        "space directions": lps_affine[:3, :3].T,
        "space origin": lps_affine[:3, 3],
        "kinds": ["domain"] * 3,
    }
    if (unit := find_unit(affine, scan.affine)) != "mm":
        header["space units"] = [unit] * 3
    nrrd.write(str(path), voxels, header, compression_level=1)
