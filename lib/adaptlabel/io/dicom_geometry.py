"""Stacking DICOM frames. SimpleITK's series reader would even out gaps and tilt silently, so it is not used."""

from collections.abc import Sequence

import numpy as np

from adaptlabel.data.scan import check_size
from adaptlabel.data.slice_geometry import SliceGeometry
from adaptlabel.io.dicom_volumes import DEFAULT_ORIENTATION, Frame, group_parallel_frames
from adaptlabel.utils.errors import InputError

MIN_GAP_MM = 1e-3
# A missing slice doubles a gap, so that this ratio of the largest gap to the smallest excludes it.
MAX_GAP_RATIO = 1.8
# CT gantries tilt by up to 30 degrees.
MAX_TILT_DEGREES = 35
MAX_MISALIGNMENT_PIXELS = 0.5
MAX_POSITION_ERROR_MM = 0.5
_RESAMPLING_ADVICE = "resample it to a regular grid, for example with dcm2niix, and use that NIfTI file"


def build_slice_geometry(frames: Sequence[Frame], name: str) -> SliceGeometry:
    """Sort `frames` along their normal, and check that they form one volume.

    Args:
        frames: The slices in file order. The first one gives the orientation and the pixel spacing.
        name: Names the volume in error messages.

    Raises:
        InputError: If the frames form no volume, or it is too large.
    """
    first_header = frames[0].header
    has_position = all(frame.header.position for frame in frames)
    if len(frames) > 1 and not has_position:
        raise InputError(f"The images of {name} have no position, so they cannot be stacked. Export it as NIfTI.")
    if len(group_parallel_frames(frames)) > 1:
        raise InputError(f"The images of {name} differ in size or are not parallel.")
    orientation = np.array(first_header.orientation or DEFAULT_ORIENTATION)
    normal = np.cross(orientation[:3], orientation[3:])
    if not np.isclose(np.linalg.norm(normal), 1, atol=0.1):
        raise InputError(f"{name} has an invalid ImageOrientationPatient: {orientation.tolist()}.")
    positions = np.array([frame.header.position or (0, 0, 0) for frame in frames], float)
    order = np.argsort(positions @ normal, kind="stable")
    geometry = SliceGeometry(
        frames=tuple((frames[index].file.path, frames[index].frame_index) for index in order),
        positions=positions[order],
        orientation=orientation,
        pixel_spacing=_get_pixel_spacing(frames, name),
        slice_shape=frames[0].file.header.slice_shape,
        slice_thickness=first_header.slice_thickness or 1.0,
        has_position=has_position and first_header.orientation is not None,
    )
    check_size(geometry.original_shape, name)
    if len(frames) > 1:
        _check_gaps(geometry, name)
        _check_alignment(geometry, name)
        check_size(geometry.grid_shape, name)
    return geometry


def _get_pixel_spacing(frames: Sequence[Frame], name: str) -> np.ndarray:
    spacings = np.array([frame.header.pixel_spacing or (1, 1) for frame in frames], float)
    if spacings.min() <= 0:
        raise InputError(f"{name} has no usable voxel spacing: PixelSpacing is {spacings.min():g} mm.")
    relative_spread = np.ptp(spacings, axis=0) / spacings[0]
    if relative_spread.max() * max(frames[0].file.header.slice_shape) > MAX_MISALIGNMENT_PIXELS:
        spacing_range = (
            f"{spacings[:, relative_spread.argmax()].min():g} to {spacings[:, relative_spread.argmax()].max():g}"
        )
        raise InputError(
            f"The images of {name} differ in pixel spacing (PixelSpacing is {spacing_range} mm). "
            "Keep the images of one reconstruction."
        )
    return spacings[0]


def _check_gaps(geometry: SliceGeometry, name: str) -> None:
    smallest_gap = geometry.gaps.min()
    largest_gap = geometry.gaps.max()
    if smallest_gap < MIN_GAP_MM:
        raise InputError(
            f"{name} has several images at one position, and no attribute separates them into complete echoes or "
            "time points. Keep one volume."
        )
    if geometry.has_uneven_gaps and largest_gap > MAX_GAP_RATIO * smallest_gap:
        raise InputError(
            f"{name} has uneven gaps between slices ({smallest_gap:g} to {largest_gap:g} mm). "
            f"Add any missing slices. Otherwise, {_RESAMPLING_ADVICE}."
        )


def _check_alignment(geometry: SliceGeometry, name: str) -> None:
    """Raise `InputError` unless the positions lie on a straight line that a gantry tilt can explain."""
    depth_fractions = (geometry.depths - geometry.depths[0]) / geometry.gaps.sum()
    expected_offsets = np.outer(depth_fractions, geometry.pixel_offsets[-1])
    pixel_errors = np.abs(geometry.pixel_offsets - expected_offsets)
    largest_error_mm = (pixel_errors * geometry.pixel_spacing[::-1]).max()
    if pixel_errors.max() > MAX_MISALIGNMENT_PIXELS and largest_error_mm > MAX_POSITION_ERROR_MM:
        raise InputError(
            f"Some slices of {name} are shifted sideways by up to {largest_error_mm:.3g} mm: their positions "
            "(ImagePositionPatient) do not lie on one line. Keep the images of one acquisition."
        )
    if geometry.tilt_degrees > MAX_TILT_DEGREES:
        raise InputError(
            f"{name} has a gantry tilt of {geometry.tilt_degrees:.1f} degrees, past the limit of {MAX_TILT_DEGREES}. "
            f"If its positions are correct, {_RESAMPLING_ADVICE}."
        )
