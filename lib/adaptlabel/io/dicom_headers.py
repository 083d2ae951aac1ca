"""The DICOM attributes that select, group and position images. Pixel data is never read here."""

import math
from pathlib import Path
from typing import NamedTuple

import pydicom
from pydicom import Dataset, uid
from pydicom.multival import MultiValue

from adaptlabel.utils.errors import InputError

NOT_A_SCAN = "not a DICOM, NIfTI, NRRD or MHA file"
SCREEN_CAPTURE = "a screen capture without a position, such as a dose report"

_PREAMBLE_LENGTH = 128
# Old exports lack the preamble, and start with a tag of group 0002 or 0008.
_BARE_FILE_PREFIXES = (b"\x02\x00", b"\x08\x00")
_FRAME_MACROS = (
    "PixelMeasuresSequence",
    "PlaneOrientationSequence",
    "PlanePositionSequence",
    "PixelValueTransformationSequence",
    "FrameContentSequence",
    "CardiacSynchronizationSequence",
    "MREchoSequence",
    "MRDiffusionSequence",
    "MRImageFrameTypeSequence",
    "CTImageFrameTypeSequence",
    "SegmentIdentificationSequence",
)


class SeriesHeader(NamedTuple):
    """The attributes that all files of a series share. A missing one is empty."""

    patient_id: str
    study_uid: str
    series_uid: str
    study_date: str
    study_time: str
    modality: str
    series_number: str
    description: str

    def get_details(self) -> dict[str, str]:
        """Return the attributes by DICOM keyword. They identify a patient, so they must not be logged."""
        return dict(zip(SERIES_KEYWORDS, self, strict=True))


# In the order of the fields of `SeriesHeader`.
SERIES_KEYWORDS = (
    "PatientID",
    "StudyInstanceUID",
    "SeriesInstanceUID",
    "StudyDate",
    "StudyTime",
    "Modality",
    "SeriesNumber",
    "SeriesDescription",
)


class FrameHeader(NamedTuple):
    """The attributes of one 2D image. A missing one is None. Lengths and positions are in LPS millimeters."""

    position: tuple[float, ...] | None
    orientation: tuple[float, ...] | None
    pixel_spacing: tuple[float, ...] | None
    slice_thickness: float | None
    rescale_slope: float
    rescale_intercept: float
    image_type: str
    echo_number: float | None
    echo_time: float | None
    b_value: float | None
    temporal_position: float | None
    acquisition_number: float | None
    trigger_time: float | None


class FileHeader(NamedTuple):
    """A DICOM file that holds gray-value images.

    Attributes:
        slice_shape: The number of columns and of rows.
        padding_range: The lowest and highest stored value of pixels outside the field of view.
    """

    series: SeriesHeader
    instance_uid: str
    instance_number: float | None
    slice_shape: tuple[int, int]
    padding_range: tuple[int, int] | None
    is_enhanced: bool
    is_secondary_capture: bool
    frames: tuple[FrameHeader, ...]


def is_dicom_file(path: Path) -> bool:
    """Return whether the file at `path` starts like DICOM."""
    with path.open("rb") as file:
        prefix = file.read(_PREAMBLE_LENGTH + 4)
    return prefix[_PREAMBLE_LENGTH:] == b"DICM" or prefix.startswith(_BARE_FILE_PREFIXES)


def read_dataset(path: Path, *, with_pixels: bool = False) -> Dataset:
    """Read the DICOM file at `path`, with or without a preamble."""
    return pydicom.dcmread(path, stop_before_pixels=not with_pixels, force=True)


def read_header(path: Path) -> FileHeader | str:
    """Return the header of the file at `path`, or the reason why that file is no part of a volume.

    Raises:
        OSError: If the file cannot be opened.
    """
    if path.name.upper() == "DICOMDIR":
        return "a DICOMDIR, which is not needed because every file's own header is read"
    if not is_dicom_file(path):
        return NOT_A_SCAN
    try:
        dataset = read_dataset(path)
        return _find_skip_reason(dataset) or _parse_header(dataset)
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        # pydicom raises many types on damaged files, and its messages may quote patient details.
        return f"a damaged DICOM file ({type(error).__name__})"


def read_image_header(path: Path) -> FileHeader:
    """Like `read_header`, but raise `InputError` if the file at `path` is no part of a volume."""
    header = read_header(path)
    if isinstance(header, str):
        raise InputError(f"Cannot read {path.name}: it is {header}.")
    return header


def collect_frame_attributes(dataset: Dataset) -> list[Dataset]:
    """Return the attributes of each frame of `dataset`. An enhanced file keeps them in functional groups."""
    if not dataset.get("PerFrameFunctionalGroupsSequence"):
        return [dataset]
    shared_attributes = Dataset()
    for keyword in ("ImageType", "PixelSpacing", "ImageOrientationPatient", "RescaleSlope", "RescaleIntercept"):
        if keyword in dataset:
            shared_attributes.add(dataset[keyword])
    for group in dataset.get("SharedFunctionalGroupsSequence", []):
        _copy_macros(group, shared_attributes)
    all_attributes = []
    for group in dataset.PerFrameFunctionalGroupsSequence:
        attributes = Dataset()
        attributes.update(shared_attributes)
        _copy_macros(group, attributes)
        all_attributes.append(attributes)
    return all_attributes


def parse_frame_header(attributes: Dataset) -> FrameHeader:
    """Convert the `attributes` of one frame, as `collect_frame_attributes` returns them."""
    return FrameHeader(
        position=_get_numbers(attributes, "ImagePositionPatient", 3),
        orientation=_get_numbers(attributes, "ImageOrientationPatient", 6),
        pixel_spacing=_get_numbers(attributes, "PixelSpacing", 2) or _get_numbers(attributes, "ImagerPixelSpacing", 2),
        slice_thickness=_get_number(attributes, "SliceThickness"),
        rescale_slope=_get_number(attributes, "RescaleSlope") or 1.0,
        rescale_intercept=_get_number(attributes, "RescaleIntercept") or 0.0,
        image_type=_get_text(attributes, "FrameType") or _get_text(attributes, "ImageType"),
        echo_number=_get_number(attributes, "EchoNumbers"),
        echo_time=_get_number(attributes, "EchoTime", "EffectiveEchoTime"),
        b_value=_get_number(attributes, "DiffusionBValue"),
        temporal_position=_get_number(attributes, "TemporalPositionIdentifier", "TemporalPositionIndex"),
        acquisition_number=_get_number(attributes, "AcquisitionNumber", "FrameAcquisitionNumber"),
        trigger_time=_get_number(attributes, "TriggerTime", "NominalCardiacTriggerDelayTime"),
    )


def _find_skip_reason(dataset: Dataset) -> str | None:
    sop_class = uid.UID(_get_text(dataset, "SOPClassUID") or _get_text(dataset.file_meta, "MediaStorageSOPClassUID"))
    modality = _get_text(dataset, "Modality")
    image_types = _get_text(dataset, "ImageType").split("\\")
    if modality == "SEG":
        return "a DICOM SEG, which is a label, not a scan"
    if modality == "RTDOSE":
        return "an RT dose grid, not a scan"
    if not (dataset.get("Rows") and dataset.get("Columns") and dataset.get("BitsAllocated")):
        if not sop_class:
            return NOT_A_SCAN
        if "Image Storage" in sop_class.name:
            return "a damaged DICOM file (truncated header)"
        return f"a DICOM object without an image ({sop_class.name})"
    if dataset.get("SamplesPerPixel", 1) != 1 or dataset.get("PhotometricInterpretation") == "PALETTE COLOR":
        return "a color image, not a gray-value scan"
    if "LOCALIZER" in image_types:
        return "a localizer"
    if "MOSAIC" in image_types:
        return "a mosaic of several slices, which dcm2niix can convert to NIfTI"
    if _is_secondary_capture(dataset) and "SECONDARY" in image_types and not dataset.get("ImagePositionPatient"):
        return SCREEN_CAPTURE
    frame_count = int(dataset.get("NumberOfFrames") or 1)
    if frame_count > 1 and len(dataset.get("PerFrameFunctionalGroupsSequence", [])) != frame_count:
        return "a multi-frame image with no position for each frame"
    return None


def _parse_header(dataset: Dataset) -> FileHeader:
    return FileHeader(
        series=SeriesHeader(*(_get_text(dataset, keyword) for keyword in SERIES_KEYWORDS)),
        instance_uid=_get_text(dataset, "SOPInstanceUID"),
        instance_number=_get_number(dataset, "InstanceNumber"),
        slice_shape=(dataset.Columns, dataset.Rows),
        padding_range=_get_padding_range(dataset),
        is_enhanced="PerFrameFunctionalGroupsSequence" in dataset,
        is_secondary_capture=_is_secondary_capture(dataset),
        frames=tuple(parse_frame_header(attributes) for attributes in collect_frame_attributes(dataset)),
    )


def _is_secondary_capture(dataset: Dataset) -> bool:
    return dataset.get("SOPClassUID") == uid.SecondaryCaptureImageStorage


def _get_padding_range(dataset: Dataset) -> tuple[int, int] | None:
    limits = []
    for keyword in ("PixelPaddingValue", "PixelPaddingRangeLimit"):
        limit = _get_number(dataset, keyword)
        if limit is None:
            break
        # Some scanners declare the value unsigned although the pixels are signed.
        if dataset.get("PixelRepresentation") == 1 and limit >= 1 << 15:
            limit -= 1 << 16
        limits.append(int(limit))
    return (min(limits), max(limits)) if limits else None


def _copy_macros(group: Dataset, attributes: Dataset) -> None:
    for macro in _FRAME_MACROS:
        for item in group.get(macro, [])[:1]:
            attributes.update(item)


def _get_text(dataset: Dataset, keyword: str) -> str:
    value = dataset.get(keyword)
    if isinstance(value, MultiValue):
        return "\\".join(map(str, value))
    return "" if value is None else str(value).strip()


def _get_numbers(dataset: Dataset, keyword: str, count: int) -> tuple[float, ...] | None:
    """Return the `count` finite numbers of an attribute, or None if it holds anything else."""
    try:
        value = dataset.get(keyword)
        values = value if isinstance(value, MultiValue) else [value]
        numbers = tuple(float(number) for number in values)
    except (TypeError, ValueError):
        return None
    return numbers if len(numbers) == count and all(map(math.isfinite, numbers)) else None


def _get_number(dataset: Dataset, *keywords: str) -> float | None:
    """Return the number in the first of `keywords` that holds one."""
    for keyword in keywords:
        if numbers := _get_numbers(dataset, keyword, 1):
            return numbers[0]
    return None
