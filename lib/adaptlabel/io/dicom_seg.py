"""A mask as a binary DICOM SEG.

highdicom encodes the frames. It takes one multi-frame source only, with its geometry in the shared functional groups,
and rejects irregular patient attributes. It is therefore given one placeholder image per slice, and the references
and patient attributes of the real images are set afterwards.
"""

from collections.abc import Mapping

import highdicom
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import MRImageStorage, SecondaryCaptureImageStorage
from pydicom.valuerep import format_number_as_ds
from skimage.color import rgb2lab

from adaptlabel.data.colors import get_label_color
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.data.slice_geometry import SliceGeometry
from adaptlabel.io.anatomy import find_coded_anatomy
from adaptlabel.io.dicom_output import (
    PRODUCT_NAME,
    REQUIRED_PATIENT_KEYWORDS,
    ResultProvenance,
    SourceSeries,
    build_anatomy_attributes,
    build_common_attributes,
    format_long_string,
    list_foreground_values,
)

ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
_PLACEHOLDER_UID = "2.25.1"


def build_dicom_seg(mask: Mask, scan: Scan, labels: Mapping[str, int], provenance: ResultProvenance) -> Dataset:
    """Encode a mask on the original slices of a DICOM scan.

    There is one segment for each label that the mask contains. An empty mask gets an empty segment for every label.

    Args:
        mask: Label values on the grid of `scan`, shape (I, J, K).
        scan: A scan that was read from DICOM files, which must still exist.
        labels: The model's label values by name.
        provenance: The origin of `mask`.

    Raises:
        InputError: If `scan` is not DICOM, or `mask` does not fit `scan` or `labels`.
    """
    source = SourceSeries.read(scan, "A DICOM SEG")
    slices = source.restore_slices(mask, labels)
    present_values = list_foreground_values(slices)
    if not present_values:
        slices = slices[:1]

    segments: list[highdicom.seg.SegmentDescription] = []
    segment_numbers = np.zeros(256, np.uint8)
    for label_index, (label_name, label_value) in enumerate(labels.items()):
        if label_value in present_values or not present_values:
            segments.append(_describe_segment(len(segments) + 1, label_name, label_index, provenance))
            segment_numbers[label_value] = len(segments)

    attributes = build_common_attributes(source, mask, labels, provenance, "SEG")
    segmentation = highdicom.seg.Segmentation(
        source_images=[_build_placeholder(source.geometry, slice_index) for slice_index in range(len(slices))],
        pixel_array=segment_numbers[slices],
        segmentation_type=highdicom.seg.SegmentationTypeValues.BINARY,
        segment_descriptions=segments,
        series_instance_uid=attributes.SeriesInstanceUID,
        series_number=attributes.SeriesNumber,
        sop_instance_uid=attributes.SOPInstanceUID,
        instance_number=attributes.InstanceNumber,
        manufacturer=attributes.Manufacturer,
        manufacturer_model_name=attributes.ManufacturerModelName,
        software_versions=attributes.SoftwareVersions,
        device_serial_number=PRODUCT_NAME,
        content_label="APPROVED" if provenance.approved else "AUTOMATIC",
        content_description=provenance.model_description,
        content_creator_name=f"{PRODUCT_NAME}^",
        omit_empty_frames=bool(present_values),
    )
    segmentation.update(attributes)
    segmentation.ContentDate = attributes.SeriesDate
    segmentation.ContentTime = attributes.SeriesTime
    _replace_placeholders(segmentation, source)
    return segmentation


def _describe_segment(
    segment_number: int, label_name: str, label_index: int, provenance: ResultProvenance
) -> highdicom.seg.SegmentDescription:
    anatomy = find_coded_anatomy(label_name)
    algorithm = highdicom.AlgorithmIdentificationSequence(
        name=format_long_string(f"{PRODUCT_NAME} {provenance.model_name}"),
        family=ARTIFICIAL_INTELLIGENCE,
        version=str(provenance.model_version),
    )
    segment = highdicom.seg.SegmentDescription(
        segment_number=segment_number,
        segment_label=format_long_string(label_name),
        segmented_property_category=anatomy.category,
        segmented_property_type=anatomy.property_type,
        algorithm_type=provenance.algorithm_type,
        algorithm_identification=algorithm,
    )
    segment.update(build_anatomy_attributes(anatomy, "SegmentedPropertyTypeCodeSequence"))
    lab_color = rgb2lab(np.array(get_label_color(label_index)) / 255)
    segment.RecommendedDisplayCIELabValue = list(highdicom.color.CIELabColor(*lab_color).value)
    return segment


def _build_placeholder(geometry: SliceGeometry, slice_index: int) -> Dataset:
    """Return an image header with the geometry of a slice, and a UID that ends in `slice_index`."""
    image = Dataset()
    for keyword in REQUIRED_PATIENT_KEYWORDS:
        setattr(image, keyword, "")
    image.StudyInstanceUID = _PLACEHOLDER_UID
    image.SeriesInstanceUID = _PLACEHOLDER_UID
    image.SOPInstanceUID = f"{_PLACEHOLDER_UID}.{slice_index}"
    image.Modality = "OT"
    image.Columns, image.Rows = geometry.slice_shape
    image.PixelSpacing = _format_decimals(geometry.pixel_spacing)
    image.SliceThickness = format_number_as_ds(float(geometry.slice_thickness))
    if not geometry.has_position:
        image.SOPClassUID = SecondaryCaptureImageStorage
        return image
    image.SOPClassUID = MRImageStorage
    image.FrameOfReferenceUID = _PLACEHOLDER_UID
    image.ImagePositionPatient = _format_decimals(geometry.positions[slice_index])
    image.ImageOrientationPatient = _format_decimals(geometry.orientation)
    # Readers need the spacing to restore the slices that are omitted for being empty.
    if len(geometry.gaps) and not geometry.has_uneven_gaps:
        image.SpacingBetweenSlices = format_number_as_ds(round(float(geometry.gaps.mean()), 6))
    return image


def _format_decimals(values: np.ndarray) -> list[str]:
    return [format_number_as_ds(float(value)) for value in values]


def _replace_placeholders(segmentation: Dataset, source: SourceSeries) -> None:
    for frame in segmentation.PerFrameFunctionalGroupsSequence:
        [source_item] = frame.DerivationImageSequence[0].SourceImageSequence
        slice_index = int(source_item.ReferencedSOPInstanceUID.rpartition(".")[2])
        source_item.update(source.references[slice_index].to_dataset())
    segmentation.SourceImageSequence = source.list_image_items()
    [series_item] = segmentation.ReferencedSeriesSequence
    series_item.SeriesInstanceUID = source.header.SeriesInstanceUID
    series_item.ReferencedInstanceSequence = source.list_image_items()
    segmentation.LossyImageCompression = "01" if source.header.get("LossyImageCompression") == "01" else "00"
    if not source.geometry.has_position:
        segmentation.PatientOrientation = source.header.get("PatientOrientation", "")
    elif source.header.get("FrameOfReferenceUID"):
        segmentation.FrameOfReferenceUID = source.header.FrameOfReferenceUID
    else:
        del segmentation.FrameOfReferenceUID
        del segmentation.PositionReferenceIndicator
