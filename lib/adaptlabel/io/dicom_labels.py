"""Reading the segments of a DICOM SEG: binary, fractional or label map."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from pydicom import Dataset

from adaptlabel.data.scan import LPS_RAS, Scan, check_size
from adaptlabel.io.dicom_headers import (
    FrameHeader,
    collect_frame_attributes,
    is_dicom_file,
    parse_frame_header,
    read_dataset,
)
from adaptlabel.io.dicom_volumes import DEFAULT_ORIENTATION
from adaptlabel.io.read_errors import translate_read_errors
from adaptlabel.io.segments import Segment
from adaptlabel.utils.errors import InputError

# Writers round positions, and some use the mean gap of slightly uneven slices.
PIXEL_TOLERANCE = 0.3


def is_dicom_seg(path: Path) -> bool:
    """Return whether `path` is a DICOM SEG file."""
    with translate_read_errors(path.name):
        return path.is_file() and is_dicom_file(path) and read_dataset(path).get("Modality") == "SEG"


def read_referenced_series(path: Path) -> set[str]:
    """Return the UIDs of the series that the DICOM SEG at `path` segments. Any other file has none."""
    try:
        if not is_dicom_seg(path):
            return set()
        with translate_read_errors(path.name):
            return {str(item.SeriesInstanceUID) for item in read_dataset(path).get("ReferencedSeriesSequence", [])}
    except InputError:
        return set()


def read_dicom_segments(path: Path, scan: Scan) -> Iterator[Segment]:
    """Yield the segments of the DICOM SEG at `path` on the grid of `scan`.

    Raises:
        InputError: If the file is damaged, or a frame lies on no slice of `scan`.
    """
    geometry = scan.slice_geometry
    with translate_read_errors(path.name):
        dataset = read_dataset(path, with_pixels=True)
        all_attributes = collect_frame_attributes(dataset)
        check_size([dataset.Columns, dataset.Rows], path.name)
        frames = dataset.pixel_array.reshape(len(all_attributes), dataset.Rows, dataset.Columns)
        for description in dataset.SegmentSequence:
            if description.SegmentNumber == 0:
                continue
            region = np.zeros(geometry.original_shape if geometry else scan.shape, bool, order="F")
            for pixels, attributes in zip(frames, all_attributes, strict=True):
                selected = _select_pixels(pixels, attributes, description.SegmentNumber, dataset)
                if selected is not None and selected.any():
                    _add_frame(region, selected.T, parse_frame_header(attributes), scan, path.name)
            region = geometry.resample_mask(region) if geometry else region
            yield Segment(str(description.get("SegmentLabel", "")), region, _get_coded_name(description))


def _select_pixels(pixels: np.ndarray, attributes: Dataset, segment_number: int, dataset: Dataset) -> np.ndarray | None:
    """Return the pixels of one frame that belong to a segment, or None if the frame is another segment's."""
    if dataset.SegmentationType == "LABELMAP":
        return pixels == segment_number
    if attributes.ReferencedSegmentNumber != segment_number:
        return None
    return pixels > (dataset.get("MaximumFractionalValue") or 1) / 2


def _get_coded_name(description: Dataset) -> str:
    codes = list(description.get("SegmentedPropertyTypeCodeSequence", []))
    for code in codes[:1]:
        codes += code.get("SegmentedPropertyTypeModifierCodeSequence", [])
    return " ".join(str(code.get("CodeMeaning", "")) for code in codes)


def _add_frame(region: np.ndarray, selected: np.ndarray, frame: FrameHeader, scan: Scan, file_name: str) -> None:
    """Set the voxels of `region` at the positions of the `selected` pixels, shape (columns, rows), of `frame`."""
    column_axis, row_axis = np.reshape(frame.orientation or DEFAULT_ORIENTATION, (2, 3))
    row_spacing, column_spacing = frame.pixel_spacing or scan.spacing[1::-1]
    position = np.array(frame.position or (0, 0, 0))
    frame_to_lps = np.eye(4)[:, [0, 1, 3]]
    frame_to_lps[:3] = np.stack([column_axis * column_spacing, row_axis * row_spacing, position], axis=1)
    frame_to_voxel = _get_lps_to_voxel(scan, position) @ frame_to_lps
    columns, rows = np.nonzero(selected)
    coordinates = frame_to_voxel[:3] @ [columns, rows, np.ones(len(rows))]
    indices = coordinates.round().astype(int)
    has_voxel_size = np.allclose(np.abs(frame_to_voxel[:3, :2]).sum(axis=0), 1, atol=0.01)
    is_inside = indices.min() >= 0 and (indices.max(axis=1) < region.shape).all()
    if not (has_voxel_size and is_inside) or np.abs(coordinates - indices).max() > PIXEL_TOLERANCE:
        raise InputError(
            f"The label {file_name} is on another grid than its image: its frame at {position.round(1).tolist()} mm "
            "does not coincide with the image's voxels. Export it with the image as reference volume."
        )
    region[tuple(indices)] = True


def _get_lps_to_voxel(scan: Scan, position: np.ndarray) -> np.ndarray:
    """Return the map from LPS to voxel indices. For a DICOM scan it is exact on the slice nearest to `position`."""
    geometry = scan.slice_geometry
    if geometry is None:
        return np.linalg.inv(LPS_RAS @ (scan.affine if scan.itk_affine is None else scan.itk_affine))
    slice_index = int(np.abs(geometry.depths - position @ geometry.normal).argmin())
    lps_to_voxel = np.linalg.inv(geometry.get_slice_affine(slice_index))
    lps_to_voxel[2, 3] += slice_index
    return lps_to_voxel
