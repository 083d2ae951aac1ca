"""DICOM SEG and RTSTRUCT output, validated by dciodvfy and read back by independent libraries."""

import gzip
import subprocess
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pydicom
import pydicom_seg
import pytest
import SimpleITK
from dcmrtstruct2nii.adapters.convert.rtstructcontour2mask import DcmPatientCoords2Mask
from dcmrtstruct2nii.adapters.input.contours.rtstructinputadapter import RtStructInputAdapter
from scipy.spatial.transform import Rotation
from skimage.color import lab2rgb

from adaptlabel.data.scan import Scan
from adaptlabel.io.dicom_output import ResultProvenance
from adaptlabel.io.dicom_seg import build_dicom_seg
from adaptlabel.io.images import read_scan
from adaptlabel.io.labels import read_label
from adaptlabel.io.rtstruct import build_rtstruct
from adaptlabel.utils.errors import InputError
from support.helpers import require_program
from support.scan_files import AFFINE, MASK, VOXELS, create_enhanced, create_series, save_series

# The values have gaps, and the first label is absent from every mask.
LABELS = {"spleen": 9, "liver": 3, "left kidney": 7, "right kidney tumor": 12}
PROVENANCE = ResultProvenance("abdomen-t1", 17, 2, True, datetime(2020, 2, 3, 12, tzinfo=UTC))
OBLIQUE_AFFINE = AFFINE.copy()
OBLIQUE_AFFINE[:3, :3] = Rotation.from_euler("xyz", [70, 20, -35], degrees=True).as_matrix() @ AFFINE[:3, :3]
TILTED_POSITIONS = [(0, 2.7 * index, 4 * index) for index in range(5)]
UNEVEN_POSITIONS = [(0, 0, depth) for depth in (0, 4, 8, 13, 18)]
SERIES = {
    "classic": create_series,
    "reversed": lambda: create_series()[::-1],
    "oblique": lambda: create_series(affine=OBLIQUE_AFFINE),
    "odd size": lambda: create_series(VOXELS[:11, :9]),
    "one slice": lambda: create_series(VOXELS[:, :, :1]),
    "enhanced": lambda: [create_enhanced(create_series()[::-1])],
    "enhanced in two files": lambda: list(map(create_enhanced, np.split(np.fromiter(create_series(), object), [2]))),
    "tilted": lambda: create_series(positions=TILTED_POSITIONS, Modality="CT"),
    "uneven": lambda: create_series(positions=UNEVEN_POSITIONS),
}
REGULAR_SERIES = ["classic", "reversed", "oblique", "odd size", "enhanced", "enhanced in two files"]
REAL_SERIES = ["chaos/dicom/2/T1DUAL/DICOM_anon/OutPhase", "formats/dicom/ct_tilt", "formats/dicom/MR_small.dcm"]
for_each_writer = pytest.mark.parametrize("build_result", [build_dicom_seg, build_rtstruct])


def create_mask(shape):
    """Return a mask with a hole, an island in that hole, a voxel at the border, and an empty slice if there is room."""
    mask = np.zeros(shape, np.uint8)
    mask[1:8, 1:8, 0] = 3
    mask[2:7, 2:7, 0] = 0
    mask[4, 4, 0] = 3
    mask[8:10, 2:5, -1] = 7
    mask[-1, -1, -1] = 12
    return mask


def load_series(directory, datasets):
    """Return the scan, and a mask on its grid that lies within the original slices."""
    scan = read_scan(save_series(directory / "series", datasets))
    return scan, scan.slice_geometry.resample_mask(create_mask(scan.slice_geometry.original_shape))


def write_result(build_result, directory, scan, mask, labels=LABELS, provenance=PROVENANCE):
    path = directory / "result.dcm"
    build_result(mask, scan, labels, provenance).save_as(path, write_like_original=False)
    return path


def list_validation_errors(path):
    report = subprocess.run([require_program("dciodvfy"), path], capture_output=True, errors="replace").stderr
    assert {"Segmentation", "RTStructureSet"} & set(report.splitlines()), report
    return [line for line in report.splitlines() if "Error" in line]


def create_reference_image(scan):
    image = SimpleITK.Image(scan.shape, SimpleITK.sitkUInt8)
    lps_affine = np.diag([-1, -1, 1, 1]) @ scan.affine
    image.SetOrigin(lps_affine[:3, 3])
    image.SetSpacing(scan.spacing)
    image.SetDirection((lps_affine[:3, :3] / scan.spacing).ravel())
    return image


def read_seg_independently(path, scan):
    result = pydicom_seg.MultiClassReader().read(pydicom.dcmread(path))
    image = SimpleITK.Resample(result.image, create_reference_image(scan), interpolator=SimpleITK.sitkNearestNeighbor)
    label_values = [0, *(LABELS[segment.SegmentLabel] for segment in result.segment_infos.values())]
    return np.take(label_values, SimpleITK.GetArrayFromImage(image).T)


def read_rtstruct_independently(path, scan):
    mask = np.zeros(scan.shape, np.uint8)
    for roi in RtStructInputAdapter().ingest(path):
        image = DcmPatientCoords2Mask().convert(roi["sequence"], create_reference_image(scan), 0, LABELS[roi["name"]])
        mask += SimpleITK.GetArrayFromImage(image).T
    return mask


for_each_reader = pytest.mark.parametrize(
    ("build_result", "read_result"),
    [(build_dicom_seg, read_seg_independently), (build_rtstruct, read_rtstruct_independently)],
)


def get_referenced_position(reference, datasets):
    [image] = [dataset for dataset in datasets if dataset.SOPInstanceUID == reference.ReferencedSOPInstanceUID]
    if "ReferencedFrameNumber" in reference:
        image = image.PerFrameFunctionalGroupsSequence[reference.ReferencedFrameNumber - 1].PlanePositionSequence[0]
    return np.array(image.ImagePositionPatient, float)


@pytest.fixture(scope="module")
def classic_case(tmp_path_factory):
    return load_series(tmp_path_factory.mktemp("classic"), create_series(SeriesNumber=801))


@pytest.fixture(scope="module")
def segmentation(classic_case):
    scan, mask = classic_case
    return build_dicom_seg(mask, scan, LABELS, PROVENANCE)


@pytest.fixture(scope="module")
def structure_set(classic_case):
    scan, mask = classic_case
    return build_rtstruct(mask, scan, LABELS, PROVENANCE)


@for_each_writer
@pytest.mark.parametrize("series_name", SERIES)
def test_result_is_valid(tmp_path, build_result, series_name):
    path = write_result(build_result, tmp_path, *load_series(tmp_path, SERIES[series_name]()))

    assert list_validation_errors(path) == []


@for_each_writer
@pytest.mark.parametrize("relative_path", REAL_SERIES)
def test_result_of_real_series_is_valid(data_directory, tmp_path, build_result, relative_path):
    scan = read_scan(data_directory / relative_path)
    mask = scan.slice_geometry.resample_mask(create_mask(scan.slice_geometry.original_shape))

    assert list_validation_errors(write_result(build_result, tmp_path, scan, mask)) == []


@for_each_writer
def test_empty_result_is_valid(classic_case, tmp_path, build_result):
    scan, mask = classic_case

    assert list_validation_errors(write_result(build_result, tmp_path, scan, 0 * mask)) == []


@for_each_reader
@pytest.mark.parametrize("series_name", REGULAR_SERIES)
def test_independent_reader_gets_mask(tmp_path, build_result, read_result, series_name):
    scan, mask = load_series(tmp_path, SERIES[series_name]())

    assert np.array_equal(read_result(write_result(build_result, tmp_path, scan, mask), scan), mask)


@pytest.fixture(scope="module")
def real_enhanced_scan(data_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("enhanced") / "mprage.dcm"
    path.write_bytes(gzip.decompress((data_directory / "formats/dicom/philips_mprage.dcm.gz").read_bytes()))
    return read_scan(path)


@for_each_reader
def test_real_enhanced_scan_is_read_back(real_enhanced_scan, tmp_path, build_result, read_result):
    mask = create_mask(real_enhanced_scan.shape)

    path = write_result(build_result, tmp_path, real_enhanced_scan, mask)

    assert np.array_equal(read_result(path, real_enhanced_scan), mask)


@pytest.mark.parametrize("series_name", SERIES)
def test_seg_is_read_as_label(tmp_path, series_name):
    scan, mask = load_series(tmp_path, SERIES[series_name]())

    assert np.array_equal(read_label(write_result(build_dicom_seg, tmp_path, scan, mask), scan, LABELS), mask)


@pytest.mark.parametrize("series_name", SERIES)
def test_seg_frames_lie_on_referenced_slices(tmp_path, series_name):
    datasets = SERIES[series_name]()
    scan, mask = load_series(tmp_path, datasets)

    frames = build_dicom_seg(mask, scan, LABELS, PROVENANCE).PerFrameFunctionalGroupsSequence

    positions = [frame.PlanePositionSequence[0].ImagePositionPatient for frame in frames]
    references = [frame.DerivationImageSequence[0].SourceImageSequence[0] for frame in frames]
    assert np.allclose(positions, [get_referenced_position(reference, datasets) for reference in references])


@pytest.mark.parametrize("series_name", ["classic", "enhanced", "enhanced in two files", "tilted", "uneven"])
def test_contour_lies_on_referenced_slice(tmp_path, series_name):
    datasets = SERIES[series_name]()
    scan, mask = load_series(tmp_path, datasets)

    [contour] = build_rtstruct(mask, scan, LABELS, PROVENANCE).ROIContourSequence[1].ContourSequence

    center = np.reshape(contour.ContourData, (-1, 3)).mean(axis=0)
    offset = center - get_referenced_position(contour.ContourImageSequence[0], datasets)
    # The kidney is centered on column 8.5 and row 3, and a pixel measures 1.5 x 2 mm.
    assert offset == pytest.approx([8.5 * 1.5, 3 * 2, 0])


def test_image_without_geometry_gets_valid_seg(data_directory, tmp_path):
    scan = read_scan(data_directory / "formats/dicom/CR1_6154.dcm")

    assert list_validation_errors(write_result(build_dicom_seg, tmp_path, scan, create_mask(scan.shape))) == []


def test_series_without_frame_of_reference_gets_valid_seg(tmp_path):
    scan, mask = load_series(tmp_path, create_series(FrameOfReferenceUID=""))

    assert list_validation_errors(write_result(build_dicom_seg, tmp_path, scan, mask)) == []


def test_rtstruct_needs_frame_of_reference(tmp_path):
    scan, mask = load_series(tmp_path, create_series(FrameOfReferenceUID=""))

    with pytest.raises(InputError, match="no FrameOfReferenceUID"):
        build_rtstruct(mask, scan, LABELS, PROVENANCE)


@for_each_writer
def test_other_scan_format_is_refused(build_result):
    with pytest.raises(InputError, match="not DICOM"):
        build_result(MASK, Scan(VOXELS, AFFINE), LABELS, PROVENANCE)


@for_each_writer
@pytest.mark.parametrize(("mask", "expected_message"), [(MASK, "the value 1"), (MASK[1:], "has shape")])
def test_mismatched_mask_is_refused(classic_case, build_result, mask, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_result(mask, classic_case[0], LABELS, PROVENANCE)


def test_segments_have_coded_anatomy(segmentation):
    types = [segment.SegmentedPropertyTypeCodeSequence[0].CodeMeaning for segment in segmentation.SegmentSequence]

    assert types == ["Liver", "Kidney", "Neoplasm"]


def test_segment_has_laterality(segmentation):
    [kidney] = segmentation.SegmentSequence[1].SegmentedPropertyTypeCodeSequence

    assert kidney.SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning == "Left"


def test_lesion_has_lateral_region(segmentation):
    [region] = segmentation.SegmentSequence[2].AnatomicRegionSequence

    assert (region.CodeMeaning, region.AnatomicRegionModifierSequence[0].CodeMeaning) == ("Kidney", "Right")


def test_roi_has_laterality(structure_set):
    [kidney] = structure_set.RTROIObservationsSequence[1].RTROIIdentificationCodeSequence

    assert kidney.SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning == "Left"


def test_formats_share_colors(segmentation, structure_set):
    encoded_colors = np.array([segment.RecommendedDisplayCIELabValue for segment in segmentation.SegmentSequence])

    colors = 255 * lab2rgb(encoded_colors / 65535 * [100, 255, 255] - [0, 128, 128])

    assert np.allclose(colors, [roi.ROIDisplayColor for roi in structure_set.ROIContourSequence], atol=1)


def test_segment_names_model_version(segmentation):
    [algorithm] = segmentation.SegmentSequence[0].SegmentationAlgorithmIdentificationSequence

    assert (algorithm.AlgorithmName, algorithm.AlgorithmVersion) == ("adaptlabel abdomen-t1", "17")


def test_roi_names_model_version(structure_set):
    assert structure_set.StructureSetROISequence[0].ROIGenerationDescription == "Version 17 of abdomen-t1"


@pytest.mark.parametrize("source_series_number", [801, 250_000])
def test_series_number_exceeds_source(tmp_path, source_series_number):
    scan, mask = load_series(tmp_path, create_series(SeriesNumber=source_series_number))

    assert build_dicom_seg(mask, scan, LABELS, ResultProvenance("model")).SeriesNumber > source_series_number


def test_different_results_have_different_uids(classic_case, segmentation, structure_set):
    scan, mask = classic_case
    other_mask = build_dicom_seg(0 * mask, scan, LABELS, PROVENANCE)
    other_revision = build_dicom_seg(mask, scan, LABELS, replace(PROVENANCE, revision=3))

    results = [segmentation, structure_set, other_mask, other_revision]

    assert len({uid for result in results for uid in (result.SeriesInstanceUID, result.SOPInstanceUID)}) == 8


@for_each_writer
@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_patient_attributes_are_kept(tmp_path, build_result):
    attributes = {"PatientName": "Müller^Zoë", "PatientSex": "unknown", "PatientBirthDate": "1950", "PatientID": "é1"}
    scan, mask = load_series(tmp_path, create_series(SpecificCharacterSet="ISO_IR 100", **attributes))

    result = pydicom.dcmread(write_result(build_result, tmp_path, scan, mask))

    assert {keyword: str(result.get(keyword)) for keyword in attributes} == attributes


@for_each_writer
def test_unusual_names_stay_valid(classic_case, tmp_path, build_result):
    labels = {"肝臓" * 30: 3, "back\\slash": 7, "two\nlines": 12}
    provenance = replace(PROVENANCE, model_name="modèle\\" * 20)

    assert list_validation_errors(write_result(build_result, tmp_path, *classic_case, labels, provenance)) == []
