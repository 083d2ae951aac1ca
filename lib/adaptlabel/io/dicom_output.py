"""What the DICOM SEG and RTSTRUCT writers share: the source images, the provenance and the common attributes."""

import hashlib
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Self

import numpy as np
from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.sr.coding import Code

from adaptlabel import __version__
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.data.slice_geometry import SliceGeometry
from adaptlabel.io.anatomy import CodedAnatomy
from adaptlabel.io.dicom_headers import read_dataset
from adaptlabel.io.images import translate_read_errors
from adaptlabel.utils.errors import InputError

PRODUCT_NAME = "adaptlabel"
# OHIF opens the series with the lowest number, even if it is a SEG, so ours must be above those of all images.
MIN_SERIES_NUMBER = 100_000
MAX_SERIES_NUMBER = 2**31 - 1
MAX_LONG_STRING_BYTES = 64
REQUIRED_PATIENT_KEYWORDS = (
    "PatientName",
    "PatientID",
    "PatientBirthDate",
    "PatientSex",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
    "ReferringPhysicianName",
)
_OPTIONAL_PATIENT_KEYWORDS = ("IssuerOfPatientID", "StudyDescription")
_IDENTIFYING_KEYWORDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")


@dataclass(frozen=True)
class ResultProvenance:
    """The origin of a mask. Together with the mask it determines the UIDs, so sending a result twice stores it once.

    Attributes:
        model_name: The source model.
        model_version: The adapted version that made the mask. 0 is the unadapted model.
        revision: Increases with each approval of a case. It is 0 for a mask that nobody approved.
        approved: Whether a person approved the mask.
        created_at: When the mask was made or approved.
    """

    model_name: str
    model_version: int = 0
    revision: int = 0
    approved: bool = False
    created_at: datetime = field(default_factory=datetime.now)

    @property
    def algorithm_type(self) -> str:
        """DICOM's term for the part that a person had in the mask."""
        return "SEMIAUTOMATIC" if self.approved else "AUTOMATIC"

    @property
    def model_description(self) -> str:
        """The model's version and name, as a DICOM long string."""
        return format_long_string(f"Version {self.model_version} of {self.model_name}")


@dataclass(frozen=True)
class ImageReference:
    """One source slice. `frame_number` counts from 1, and is None for a single-frame image."""

    sop_class_uid: str
    sop_instance_uid: str
    frame_number: int | None

    def to_dataset(self, *, with_frame: bool = True) -> Dataset:
        """Return a sequence item that references the slice, or its whole image unless `with_frame`."""
        item = Dataset()
        item.ReferencedSOPClassUID = self.sop_class_uid
        item.ReferencedSOPInstanceUID = self.sop_instance_uid
        if with_frame and self.frame_number is not None:
            item.ReferencedFrameNumber = self.frame_number
        return item


@dataclass(frozen=True)
class SourceSeries:
    """The images that a scan was read from.

    Attributes:
        header: The attributes of the first image.
        geometry: The original slices.
        references: One for each slice of `geometry`.
    """

    header: Dataset
    geometry: SliceGeometry
    references: tuple[ImageReference, ...]

    @classmethod
    def read(cls, scan: Scan, format_name: str) -> Self:
        """Read the headers of the files of `scan`.

        Raises:
            InputError: If there are none, or they lack a UID. The message names the output `format_name`.
        """
        geometry = scan.slice_geometry
        if geometry is None:
            raise InputError(f"{format_name} refers to DICOM images, and this scan is not DICOM. Use the format nifti.")
        headers = {}
        for path in dict.fromkeys(path for path, _ in geometry.frames):
            with translate_read_errors(path.name):
                headers[path] = read_dataset(path)
            for keyword in _IDENTIFYING_KEYWORDS:
                if not headers[path].get(keyword):
                    raise InputError(f"{format_name} cannot refer to the image {path.name}, which has no {keyword}.")
        references = []
        for path, frame_index in geometry.frames:
            header = headers[path]
            frame_number = frame_index + 1 if int(header.get("NumberOfFrames") or 1) > 1 else None
            references.append(ImageReference(header.SOPClassUID, header.SOPInstanceUID, frame_number))
        return cls(headers[geometry.frames[0][0]], geometry, tuple(references))

    def restore_slices(self, mask: Mask, labels: Mapping[str, int]) -> Mask:
        """Return `mask`, which is on the scan's grid, on the original slices as shape (N, rows, columns).

        Raises:
            InputError: If `mask` has another shape than the scan, or a value that is not among `labels`.
        """
        if mask.shape != self.geometry.grid_shape:
            raise InputError(f"The mask has shape {mask.shape}, and its scan {self.geometry.grid_shape}.")
        unknown_values = list_foreground_values(mask) - set(labels.values())
        if unknown_values:
            raise InputError(f"The mask has the value {min(unknown_values)}, which is none of labels={dict(labels)}.")
        return self.geometry.restore_mask(mask).T

    def list_image_items(self) -> list[Dataset]:
        """Return one reference item for each distinct image."""
        references = {reference.sop_instance_uid: reference for reference in self.references}
        return [reference.to_dataset(with_frame=False) for reference in references.values()]


def list_foreground_values(mask: Mask) -> set[int]:
    """Return the non-zero values that occur in `mask`."""
    return set(np.unique(mask[mask > 0]).tolist())


def format_long_string(text: str) -> str:
    """Return `text` as one DICOM long string: without backslashes or control characters, and short enough."""
    single_value = re.sub(r"[\x00-\x1f\x7f]", " ", text).replace("\\", "/")
    return single_value.encode()[:MAX_LONG_STRING_BYTES].decode(errors="ignore").strip()


def build_anatomy_attributes(anatomy: CodedAnatomy, type_keyword: str) -> Dataset:
    """Return the code sequences of `anatomy`, with its property type in the sequence named `type_keyword`."""
    attributes = Dataset()
    attributes.SegmentedPropertyCategoryCodeSequence = [_build_code_item(anatomy.category)]
    type_item = _build_code_item(anatomy.property_type)
    setattr(attributes, type_keyword, [type_item])
    if anatomy.region:
        region_item = _build_code_item(anatomy.region)
        attributes.AnatomicRegionSequence = [region_item]
        if anatomy.laterality:
            region_item.AnatomicRegionModifierSequence = [_build_code_item(anatomy.laterality)]
    elif anatomy.laterality:
        type_item.SegmentedPropertyTypeModifierCodeSequence = [_build_code_item(anatomy.laterality)]
    return attributes


def build_common_attributes(
    source: SourceSeries, mask: Mask, labels: Mapping[str, int], provenance: ResultProvenance, modality: str
) -> Dataset:
    """Return the patient, study, series, equipment and instance attributes of a result.

    Args:
        source: The segmented images, whose patient and study the result joins.
        mask: The result. It only enters the UIDs.
        labels: Label values by name. They only enter the UIDs.
        provenance: The origin of `mask`.
        modality: SEG or RTSTRUCT.
    """
    header = source.header
    attributes = Dataset()
    attributes.SpecificCharacterSet = "ISO_IR 192"
    for keyword in (*REQUIRED_PATIENT_KEYWORDS, *_OPTIONAL_PATIENT_KEYWORDS, "StudyInstanceUID"):
        value = header.get(keyword)
        if value or keyword in REQUIRED_PATIENT_KEYWORDS:
            # Values are copied as they are. A validation warning would quote patient details.
            text = "" if value is None else str(value)
            attributes.add(DataElement(keyword, dictionary_VR(keyword), text, validation_mode=config.IGNORE))

    mask_digest = hashlib.sha256(np.ascontiguousarray(mask.T).data).hexdigest()
    result_key = repr((source.references[0], modality, provenance, dict(labels), mask_digest))
    attributes.SeriesInstanceUID = _derive_uid(f"series {result_key}")
    attributes.SOPInstanceUID = _derive_uid(f"instance {result_key}")

    local_time = provenance.created_at.astimezone()
    source_series_number = int(header.get("SeriesNumber") or 0)
    series_number = max(MIN_SERIES_NUMBER, source_series_number + 1) + provenance.revision
    status = f"rev {provenance.revision} approved" if provenance.approved else "automatic"
    description = f"{PRODUCT_NAME} {status} {local_time:%Y-%m-%d %H:%M}, series {source_series_number}"
    attributes.Modality = modality
    attributes.SeriesNumber = min(series_number, MAX_SERIES_NUMBER)
    attributes.SeriesDescription = format_long_string(description)
    attributes.SeriesDate = attributes.InstanceCreationDate = f"{local_time:%Y%m%d}"
    attributes.SeriesTime = attributes.InstanceCreationTime = f"{local_time:%H%M%S}"
    attributes.InstanceNumber = 1
    attributes.Manufacturer = PRODUCT_NAME
    attributes.ManufacturerModelName = format_long_string(provenance.model_name)
    attributes.SoftwareVersions = __version__
    return attributes


def _derive_uid(key: str) -> str:
    return f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, key).int}"


def _build_code_item(code: Code) -> Dataset:
    item = Dataset()
    item.CodeValue = code.value
    item.CodingSchemeDesignator = code.scheme_designator
    item.CodeMeaning = format_long_string(code.meaning)
    return item
