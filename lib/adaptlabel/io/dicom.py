"""Reading one DICOM volume as a scan."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from scipy import ndimage

from adaptlabel.data.scan import LPS_RAS, Scan
from adaptlabel.data.slice_geometry import FrameReference, SliceGeometry
from adaptlabel.io.dicom_geometry import build_slice_geometry
from adaptlabel.io.dicom_headers import FileHeader, read_dataset, read_header, read_image_header
from adaptlabel.io.dicom_volumes import Frame, ImageFile, list_frames, split_series
from adaptlabel.io.locations import DicomSeries, ScanLocation, list_files
from adaptlabel.io.read_errors import translate_read_errors
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

AIR_HU = -1000
# The lowest value of the common 12-bit CT scale, which scanners also store for air.
MIN_AIR_HU = -1024
_RESCALE_KEYWORDS = (
    "RescaleSlope",
    "RescaleIntercept",
    "SharedFunctionalGroupsSequence",
    "PerFrameFunctionalGroupsSequence",
)


def read_series(location: ScanLocation) -> Scan:
    """Read the volume at `location`. Gantry tilt and small uneven gaps are resampled, and padding becomes air.

    Args:
        location: A selection of frames, a file, or a directory. Files of a directory that are no part of a volume
            are ignored.

    Raises:
        InputError: If `location` does not hold exactly one volume.
    """
    frames = _read_selected_frames(location) if isinstance(location, DicomSeries) else _find_only_volume(location)
    geometry = build_slice_geometry(frames, location.name)
    headers = {frame.file.path: frame.file.header for frame in frames}
    voxels = _read_slices(geometry, headers)
    affine = LPS_RAS @ geometry.grid_affine
    file_fingerprint = None
    if any(header.padding_range for header in headers.values()):
        # Stores identify a scan by the voxels in its files, padding included.
        file_fingerprint = Scan(voxels, affine).fingerprint
        for slice_index, (path, frame_index) in enumerate(geometry.frames):
            _replace_padding(voxels[:, :, slice_index], headers[path], frame_index)
    return Scan(geometry.resample_image(voxels), affine, slice_geometry=geometry, file_fingerprint=file_fingerprint)


def _read_selected_frames(series: DicomSeries) -> list[Frame]:
    files = [ImageFile(path, read_image_header(path)) for path in list_files(series)]
    frames: dict[FrameReference, Frame] = {}
    for file in files:
        frames |= {(file.path, frame.frame_index): frame for frame in list_frames(file)}
    series_uids = {file.header.series.series_uid for file in files}
    if len(series_uids) > 1 or not frames.keys() >= set(series.frames):
        raise InputError(f"The files of {series.name} have changed since they were listed. Try again.")
    return [frames[reference] for reference in series.frames]


def _find_only_volume(path: Path) -> list[Frame]:
    if path.is_dir():
        headers = {child: read_header(child) for child in sorted(path.glob("[!.]*")) if child.is_file()}
    else:
        headers = {path: read_image_header(path)}
    files = [ImageFile(child, header) for child, header in headers.items() if isinstance(header, FileHeader)]
    series_count = len({file.header.series.series_uid for file in files})
    if series_count > 1:
        raise InputError(f"{path.name} holds {series_count} DICOM series, and each is a case of its own.")
    reasons = {header for header in headers.values() if isinstance(header, str)}
    volumes = []
    if files:
        series = split_series(files)
        volumes = series.volumes
        reasons.update(series.skip_reasons.values())
    if not volumes:
        raise InputError(f"{path.name} holds no DICOM volume. It holds: {'; '.join(sorted(reasons)) or 'no file'}.")
    if len(volumes) > 1:
        names = [volume.suffix.lstrip("_") for volume in volumes]
        noun = "echoes" if all(name.startswith(("echo", "te")) for name in names) else "volumes"
        raise InputError(f"{path.name} holds {len(volumes)} {noun} ({format_list(names)}). Keep one in a series.")
    return volumes[0].frames


def _read_slices(geometry: SliceGeometry, headers: Mapping[Path, FileHeader]) -> np.ndarray:
    """Return the rescaled values of the slices, shape (columns, rows, N)."""
    pixels = {path: _read_rescaled_pixels(path, header) for path, header in headers.items()}
    return np.stack([pixels[path][frame_index] for path, frame_index in geometry.frames]).T


def _read_rescaled_pixels(path: Path, header: FileHeader) -> np.ndarray:
    """Return all frames of the file at `path`, shape (frames, rows, columns)."""
    from adaptlabel.io.itk import read_dicom_pixels

    with translate_read_errors(path.name):
        pixels = read_dicom_pixels(path)
    expected_shape = (len(header.frames), *header.slice_shape[::-1])
    if pixels.shape != expected_shape:
        raise InputError(f"Cannot read {path.name}: its pixels have shape {pixels.shape}, not {expected_shape}.")
    slopes = np.array([frame.rescale_slope for frame in header.frames], np.float32)
    intercepts = np.array([frame.rescale_intercept for frame in header.frames], np.float32)
    if not header.is_enhanced or ((slopes == 1).all() and not intercepts.any()):
        return pixels
    # GDCM applies one frame's rescale to all frames. Where that is right, its data type is part of the fingerprint.
    rescaled = _read_stored_pixels(path).astype(np.float32) * slopes[:, None, None] + intercepts[:, None, None]
    return pixels if np.allclose(pixels, rescaled, rtol=1e-5, atol=1e-3 * np.abs(slopes).min()) else rescaled


def _read_stored_pixels(path: Path) -> np.ndarray:
    """Decode a copy of an enhanced file without its rescale, since GDCM has more codecs than pydicom."""
    from adaptlabel.io.itk import read_dicom_pixels

    dataset = read_dataset(path, with_pixels=True)
    for keyword in _RESCALE_KEYWORDS:
        dataset.pop(keyword, None)
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_path = Path(temporary_directory, "stored.dcm")
        dataset.save_as(copy_path)
        return read_dicom_pixels(copy_path)


def _replace_padding(pixels: np.ndarray, header: FileHeader, frame_index: int) -> None:
    """Set the padding in one rescaled slice, `pixels`, to the value of air, in place."""
    if header.padding_range is None:
        return
    frame = header.frames[frame_index]
    lowest, highest = sorted(limit * frame.rescale_slope + frame.rescale_intercept for limit in header.padding_range)
    is_ct = header.series.modality == "CT"
    if is_ct and lowest >= MIN_AIR_HU and highest <= AIR_HU:
        return
    half_step = abs(frame.rescale_slope) / 2
    has_padding_value = (pixels > lowest - half_step) & (pixels < highest + half_step)
    if not has_padding_value.any():
        return
    # Tissue may have the padding value too, but padding touches the image border.
    components, _ = ndimage.label(has_padding_value)
    border_components = np.concatenate([components[[0, -1]].ravel(), components[:, [0, -1]].ravel()])
    is_padding = has_padding_value & np.isin(components, border_components)
    pixels[is_padding] = AIR_HU if is_ct and pixels.dtype.kind != "u" else 0
