"""The one reader of labels, as viewers and other tools save them."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.io.dicom_labels import is_dicom_seg, read_dicom_segments
from adaptlabel.io.file_names import SEGMENTATION_SUFFIX, parse_case_id
from adaptlabel.io.images import read_scan, read_unvalidated_scan, validate_scan
from adaptlabel.io.label_alignment import align_label
from adaptlabel.io.locations import list_files
from adaptlabel.io.read_errors import translate_read_errors
from adaptlabel.io.segments import MaskBuilder, Segment, match_class
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

UNLABELED = 255
# The foreground value of a binary mask that was saved as an 8-bit picture.
WHITE = 255
# Integers that were stored with a scale factor come back this far from their value.
INTEGER_TOLERANCE = 0.02


class _SlicerSegment(NamedTuple):
    name: str
    layer: int
    value: int


def read_label(
    path: Path,
    scan: Scan,
    labels: Mapping[str, int],
    *,
    ignored_labels: Mapping[str, int] | None = None,
    allow_unlabeled: bool = False,
) -> Mask:
    """Read the label of `scan`.

    Args:
        path: A label map, a Slicer segmentation, a DICOM SEG, or a directory with one mask for each class.
        scan: The image that the label belongs to.
        labels: The value of each class by name. Named segments are matched by name, and label maps by value.
        ignored_labels: Further classes that the label may hold. They become background.
        allow_unlabeled: Whether a label map may hold `UNLABELED`, which is then returned as it is.

    Returns:
        The values of `labels` on the grid of `scan`, shape (I, J, K).

    Raises:
        InputError: If the label is unreadable, lies on another grid, or holds anything that matches no class.
    """
    all_labels = {**labels, **(ignored_labels or {})}
    segments = _read_class_directory(path, scan, labels) if path.is_dir() else read_named_segments(path, scan)
    if segments is not None:
        builder = MaskBuilder(scan.shape, labels, ignored_labels)
        for segment in segments:
            builder.add_segment(segment)
        return builder.build_mask()
    known_values = {*all_labels.values(), UNLABELED} if allow_unlabeled else set(all_labels.values())
    binary_value = next(iter(all_labels.values())) if len(all_labels) == 1 else None
    mask = read_label_map(path, scan, known_values, binary_value=binary_value)
    ignored_values = set(all_labels.values()) - set(labels.values())
    return np.where(np.isin(mask, list(ignored_values)), np.uint8(0), mask) if ignored_values else mask


def read_named_segments(path: Path, scan: Scan) -> Iterator[Segment] | None:
    """Return the segments of the file at `path` on the grid of `scan`, or None if its format does not name them."""
    if path.name.lower().endswith(".nrrd"):
        descriptions = _read_slicer_header(path)
        return _read_slicer_segments(path, scan, descriptions) if descriptions else None
    if not parse_case_id(path) and is_dicom_seg(path):
        return read_dicom_segments(path, scan)
    return None


def read_label_map(
    path: Path, scan: Scan, known_values: Collection[int], *, binary_value: int | None, may_be_cropped: bool = False
) -> Mask:
    """Read a label whose voxel values are its classes.

    Args:
        path: An image of any data type.
        scan: The image that the label belongs to.
        known_values: The values that may occur besides 0.
        binary_value: The class of a mask of 0 and 255, or of probabilities. None if that class is ambiguous.
        may_be_cropped: See `align_label`.

    Returns:
        The values on the grid of `scan`, shape (I, J, K).
    """
    subject = f"The label {path.name}"
    label = read_scan(path)
    voxels = label.voxels
    highest_value = voxels.max()
    if highest_value >= WHITE - 1 and (np.isin(voxels.round(), (0, WHITE))).all():
        if binary_value is None:
            raise InputError(
                f"{subject} holds only 0 and {WHITE}, which does not say which class it shows. Give it the class's "
                "value, or name it after the class in a directory that is named after the case."
            )
        voxels = (voxels > WHITE / 2) * np.uint8(binary_value)
    elif binary_value is not None and _holds_probabilities(voxels):
        voxels = (voxels >= 0.5) * np.uint8(binary_value)
    mask = _convert_values(voxels, known_values, subject).astype(np.uint8, copy=False)
    return align_label(replace(label, voxels=mask), scan, subject, may_be_cropped=may_be_cropped)


def _holds_probabilities(voxels: np.ndarray) -> bool:
    return voxels.dtype.kind == "f" and voxels.min() > -INTEGER_TOLERANCE and voxels.max() < 1 + INTEGER_TOLERANCE


def _convert_values(voxels: np.ndarray, known_values: Collection[int], subject: str) -> np.ndarray:
    """Return `voxels` as integers, or raise `InputError` if any is neither 0 nor in `known_values`."""
    values = sorted({0, *known_values})
    if voxels.dtype.kind == "f":
        rounded = voxels.round()
        voxels = np.where(np.abs(voxels - rounded) < INTEGER_TOLERANCE, rounded, voxels)
    is_known = np.isin(voxels.T, values).T
    if not is_known.all():
        unknown_values = format_list(f"{value:g}" for value in np.unique(voxels[~is_known]))
        raise InputError(f"{subject} holds unknown values: {unknown_values}. Known: {format_list(values)}.")
    return voxels.astype(np.result_type(*map(np.min_scalar_type, (values[0], values[-1]))), copy=False)


def _read_slicer_header(path: Path) -> list[_SlicerSegment]:
    from adaptlabel.io.itk import read_metadata

    with translate_read_errors(path.name):
        metadata = read_metadata(path)
    descriptions: list[_SlicerSegment] = []
    for segment_index in range(len(metadata)):
        prefix = f"Segment{segment_index}_"
        if f"{prefix}Name" not in metadata:
            continue
        try:
            # Before Slicer 4.11, each segment had a layer of its own with the value 1.
            layer = int(metadata.get(f"{prefix}Layer", len(descriptions)))
            value = int(metadata.get(f"{prefix}LabelValue", 1))
        except ValueError as error:
            raise InputError(f"The list of segments in {path.name} is not valid: {error}") from None
        descriptions.append(_SlicerSegment(metadata[f"{prefix}Name"], layer, value))
    return descriptions


def _read_slicer_segments(path: Path, scan: Scan, descriptions: list[_SlicerSegment]) -> Iterator[Segment]:
    subject = f"The label {path.name}"
    image = read_unvalidated_scan(path)
    label = validate_scan(image, path.name, channels=int(np.prod(image.shape[3:])))
    layers = []
    for layer_index, voxels in enumerate(label.channels):
        values = [description.value for description in descriptions if description.layer == layer_index]
        layer = replace(label, voxels=_convert_values(voxels, values, subject), extra_channels=())
        layers.append(align_label(layer, scan, subject, may_be_cropped=True))
    for description in descriptions:
        if not 0 <= description.layer < len(layers):
            raise InputError(f"A segment lies in layer {description.layer}, and {path.name} has {len(layers)}.")
        yield Segment(description.name, layers[description.layer] == description.value)


def _read_class_directory(directory: Path, scan: Scan, labels: Mapping[str, int]) -> Iterator[Segment] | None:
    """Return the segments of all files below `directory`, or None if it holds a label map as a DICOM series."""
    paths = list_files(directory)
    names = {path: name.removesuffix(SEGMENTATION_SUFFIX) for path in paths if (name := parse_case_id(path))}
    if not names:
        seg_paths = [path for path in paths if is_dicom_seg(path)]
        return itertools.chain(*(read_dicom_segments(path, scan) for path in seg_paths)) if seg_paths else None
    matches = {path: match_class(name, labels) for path, name in names.items()}
    # TotalSegmentator writes a hundred structures. While a class lacks its file, another name may be a misspelling.
    if set(matches.values()) >= set(labels):
        names = {path: name for path, name in names.items() if matches[path]}
    return (Segment(name, _read_binary_mask(path, scan)) for path, name in names.items())


def _read_binary_mask(path: Path, scan: Scan) -> np.ndarray:
    label = read_scan(path)
    if _holds_probabilities(label.voxels):
        region = label.voxels >= 0.5
    else:
        rounded = label.voxels.round()
        region = rounded != 0
        if len(values := np.unique(rounded[region])) > 1:
            raise InputError(f"The mask {path.name} is named after one class, and holds values {format_list(values)}.")
    mask = replace(label, voxels=region.astype(np.uint8))
    return align_label(mask, scan, f"The label {path.name}", may_be_cropped=False) > 0
