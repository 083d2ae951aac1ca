"""A mask as a DICOM RT Structure Set."""

from collections.abc import Mapping

import numpy as np
from pydicom import Dataset
from pydicom.dataset import FileMetaDataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from adaptlabel.data.colors import get_label_color
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.io.anatomy import ANATOMICAL_STRUCTURE, find_coded_anatomy
from adaptlabel.io.contours import trace_polygons
from adaptlabel.io.dicom_output import (
    PRODUCT_NAME,
    ResultProvenance,
    SourceSeries,
    build_anatomy_attributes,
    build_common_attributes,
    format_long_string,
    list_foreground_values,
)
from adaptlabel.utils.errors import InputError

# The class by which a structure set conventionally refers to its study: Detached Study Management.
STUDY_SOP_CLASS_UID = "1.2.840.10008.3.1.2.3.1"
COORDINATE_DECIMALS = 4


def build_rtstruct(mask: Mask, scan: Scan, labels: Mapping[str, int], provenance: ResultProvenance) -> Dataset:
    """Encode a mask as contours on the original slices of a DICOM scan.

    There is one ROI for each label that the mask contains, numbered by its value. An empty mask gets an ROI without
    contours for every label.

    Args:
        mask: Label values on the grid of `scan`, shape (I, J, K).
        scan: A scan that was read from DICOM files, which must still exist.
        labels: The model's label values by name.
        provenance: The origin of `mask`.

    Raises:
        InputError: If `scan` is not DICOM or has no patient coordinates, or `mask` does not fit `scan` or `labels`.
    """
    source = SourceSeries.read(scan, "An RTSTRUCT")
    frame_of_reference_uid = source.header.get("FrameOfReferenceUID")
    if not frame_of_reference_uid or not source.geometry.has_position:
        missing_keyword = "FrameOfReferenceUID" if source.geometry.has_position else "ImagePositionPatient"
        raise InputError(
            f"An RTSTRUCT needs patient coordinates, and the images have no {missing_keyword}. "
            "Use the format dicom-seg or nifti."
        )
    slices = source.restore_slices(mask, labels)
    present_values = list_foreground_values(slices)

    dataset = build_common_attributes(source, mask, labels, provenance, "RTSTRUCT")
    dataset.SOPClassUID = RTStructureSetStorage
    dataset.OperatorsName = ""
    dataset.FrameOfReferenceUID = frame_of_reference_uid
    dataset.PositionReferenceIndicator = ""
    dataset.StructureSetLabel = PRODUCT_NAME
    dataset.StructureSetName = dataset.SeriesDescription
    dataset.StructureSetDescription = provenance.model_description
    dataset.StructureSetDate = dataset.SeriesDate
    dataset.StructureSetTime = dataset.SeriesTime
    # This attribute means approval for treatment, which approving a label is not.
    dataset.ApprovalStatus = "UNAPPROVED"
    dataset.ReferencedFrameOfReferenceSequence = [_build_frame_of_reference_item(source)]
    dataset.StructureSetROISequence = []
    dataset.ROIContourSequence = []
    dataset.RTROIObservationsSequence = []
    for label_index, (label_name, label_value) in enumerate(labels.items()):
        if label_value in present_values or not present_values:
            dataset.StructureSetROISequence.append(_build_roi_item(label_name, label_value, source, provenance))
            dataset.ROIContourSequence.append(_build_roi_contour_item(slices, label_value, label_index, source))
            dataset.RTROIObservationsSequence.append(_build_observation_item(label_name, label_value))

    dataset.preamble = bytes(128)
    dataset.file_meta = FileMetaDataset()
    # With explicit value representations, one contour could not exceed 64 kB.
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    dataset.is_little_endian = True
    dataset.is_implicit_VR = True
    dataset.fix_meta_info()
    return dataset


def _build_frame_of_reference_item(source: SourceSeries) -> Dataset:
    series_item = Dataset()
    series_item.SeriesInstanceUID = source.header.SeriesInstanceUID
    series_item.ContourImageSequence = [reference.to_dataset() for reference in source.references]
    study_item = Dataset()
    study_item.ReferencedSOPClassUID = STUDY_SOP_CLASS_UID
    study_item.ReferencedSOPInstanceUID = source.header.StudyInstanceUID
    study_item.RTReferencedSeriesSequence = [series_item]
    item = Dataset()
    item.FrameOfReferenceUID = source.header.FrameOfReferenceUID
    item.RTReferencedStudySequence = [study_item]
    return item


def _build_roi_item(label_name: str, label_value: int, source: SourceSeries, provenance: ResultProvenance) -> Dataset:
    item = Dataset()
    item.ROINumber = label_value
    item.ROIName = format_long_string(label_name)
    item.ReferencedFrameOfReferenceUID = source.header.FrameOfReferenceUID
    item.ROIGenerationAlgorithm = provenance.algorithm_type
    item.ROIGenerationDescription = provenance.model_description
    return item


def _build_roi_contour_item(slices: Mask, label_value: int, label_index: int, source: SourceSeries) -> Dataset:
    contours = []
    for slice_index, slice_labels in enumerate(slices):
        for polygon in trace_polygons(slice_labels == label_value):
            pixel_to_patient = source.geometry.get_slice_affine(slice_index)
            points = polygon @ pixel_to_patient[:3, :2].T + pixel_to_patient[:3, 3]
            contour = Dataset()
            contour.ContourImageSequence = [source.references[slice_index].to_dataset()]
            contour.ContourGeometricType = "CLOSED_PLANAR"
            contour.NumberOfContourPoints = len(points)
            contour.ContourData = np.round(points, COORDINATE_DECIMALS).ravel().tolist()
            contours.append(contour)
    item = Dataset()
    item.ReferencedROINumber = label_value
    item.ROIDisplayColor = list(get_label_color(label_index))
    if contours:
        item.ContourSequence = contours
    return item


def _build_observation_item(label_name: str, label_value: int) -> Dataset:
    anatomy = find_coded_anatomy(label_name)
    item = Dataset()
    item.ObservationNumber = label_value
    item.ReferencedROINumber = label_value
    item.RTROIInterpretedType = "ORGAN" if anatomy.category == ANATOMICAL_STRUCTURE else ""
    item.ROIInterpreter = ""
    item.update(build_anatomy_attributes(anatomy, "RTROIIdentificationCodeSequence"))
    return item
