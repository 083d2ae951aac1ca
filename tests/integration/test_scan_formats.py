"""Public test files and real DICOM, against ITK and dcm2niix."""

import gzip
import shutil
import subprocess

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from scipy import ndimage

from adaptlabel.data.scan import LPS_RAS, Scan
from adaptlabel.io.images import read_scan, read_unvalidated_scan, write_mask
from adaptlabel.io.itk import convert_itk_image
from adaptlabel.io.labels import read_label
from adaptlabel.io.scan_index import index_directory, index_inputs
from adaptlabel.io.scan_sources import find_labeled_cases
from adaptlabel.io.viewer_segmentation import read_viewer_segmentation
from adaptlabel.utils.errors import InputError
from support import scan_files
from support.helpers import ABDOMEN_LABELS, require_program

REFUSED_FILES = {
    "nifti/resampled_anat_moved.nii": "NaN",
    "nifti/functional.nii": "4D",
    "nifti/example_nifti2.nii.gz": "4D",
    "nrrd/SegmentationOverlapping.seg.nrrd": "4D",
    "nrrd/test_simple4d_raw.nrrd": "Cannot read",
    "nrrd/BallBinary30x30x30_bz2.nrrd": "bzip2",
    "mha/image10x11x12x13.mha": "4D",
    "dicom/ct_gap_series": "uneven gaps",
    "dicom/emri_small.dcm": "no position",
    "dicom/philips_mprage.dcm.gz": "Cannot read",
    "dicom/seg_image_ct_binary_overlap.dcm": "label, not a scan",
}
READABLE_FILES = [
    "nifti/standard.nii.gz",
    "nifti/image10x11x12.nii.gz",
    "nifti/BallBinary30x30x30.nii.gz",
    "nifti/anatomical.nii",
    "nrrd/Segmentation.seg.nrrd",
    "nrrd/BallBinary30x30x30_gz.nrrd",
    "mha/image10x10x10.mha",
    "dicom/CR1_6154.dcm",
    "dicom/MR_small.dcm",
]
# Stores of state format 1 hold these.
RELEASED_FINGERPRINTS = {
    "chaos/dicom/2/T1DUAL/DICOM_anon/OutPhase": "c07d748c847b8f4911a21ddcf3554a24",
    "faults/nested_dicom_folders/scans/flat": "ad44a7f193a6c3508987a17927a632de",
    "faults/label_saved_by_itk/scans/case.nii.gz": "06a5b2c0e148543a004e90ffed838240",
    "formats/dicom/CR1_6154.dcm": "b9b43d844b132d56c53fc6afb9a35bcc",
    "formats/dicom/MR_small.dcm": "b2044141ba5a5d224d521353da08c170",
    "formats/dicom/ct_gap_series/17106": "8329fb9244bff3b85fa55bdf3f5811f6",
    "formats/nifti/anatomical.nii": "35898fbfa465ba83c5f5f39a17474573",
    "formats/nrrd/BallBinary30x30x30_gz.nrrd": "4c7634dda011cd32ae618ebc8fe05217",
    "formats/mha/image10x10x10.mha": "3ccb22d44ccf3ae85122b28a88f799b6",
}
SLICER_SEGMENT_NAMES = [
    "ribs",
    "cervical vertebral column",
    "thoracic vertebral column",
    "lumbar vertebral column",
    "right lung",
    "left lung",
    "tissue",
    "overlapping sphere",
]
SLICER_LABELS = {name: 20 - index for index, name in enumerate(SLICER_SEGMENT_NAMES)}


@pytest.fixture(scope="module")
def formats(data_directory):
    return data_directory / "formats"


@pytest.fixture(scope="module")
def enhanced_path(formats, tmp_path_factory):
    path = tmp_path_factory.mktemp("enhanced") / "mprage.dcm"
    path.write_bytes(gzip.decompress((formats / "dicom/philips_mprage.dcm.gz").read_bytes()))
    return path


def convert_with_dcm2niix(input_directory, output_directory):
    """Return the paths that dcm2niix writes. `-p n` turns off Philips' private scaling."""
    output_directory.mkdir()
    command = [require_program("dcm2niix"), "-b", "n", "-p", "n", "-o", output_directory, input_directory]
    subprocess.run(command, check=True, capture_output=True)
    return sorted(output_directory.glob("*.nii"))


def read_in_ras(scan):
    return Scan(*scan_files.reorient(scan.voxels, scan.affine, "RAS"))


def assert_same_volumes(scans, expected_scans):
    sorted_scans, sorted_expected = (
        sorted(map(read_in_ras, group), key=lambda scan: scan.voxels.sum(dtype=float))
        for group in (scans, expected_scans)
    )
    for scan, expected in zip(sorted_scans, sorted_expected, strict=True):
        np.testing.assert_allclose(scan.affine, expected.affine, atol=0.01)
        np.testing.assert_allclose(scan.voxels, expected.voxels, rtol=1e-5)


@pytest.mark.parametrize(("name", "cause"), REFUSED_FILES.items())
def test_ambiguous_file_is_refused(formats, name, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(formats / name)


@pytest.mark.parametrize("name", READABLE_FILES)
def test_mask_overlays_public_file(formats, tmp_path, name):
    scan = read_scan(formats / name)
    write_mask(tmp_path / "mask.nii.gz", np.zeros(scan.shape, np.uint8), scan)
    mask, image = (convert_itk_image(SimpleITK.ReadImage(path)) for path in (tmp_path / "mask.nii.gz", formats / name))
    assert mask.shape == image.shape
    np.testing.assert_allclose(mask.affine[:, [0, 1, 3]], image.affine[:, [0, 1, 3]], atol=1e-3)


@pytest.mark.parametrize(("name", "expected"), RELEASED_FINGERPRINTS.items())
def test_fingerprint_is_stable(data_directory, name, expected):
    index = index_inputs([data_directory / name])
    assert [read_scan(case.location).fingerprint for case in index.cases.values()] == [expected]


@pytest.mark.parametrize("name", ["chaos/dicom/1", "chaos/dicom/2", "faults/nested_dicom_folders/scans"])
def test_export_matches_dcm2niix(data_directory, tmp_path, name):
    scans = [read_scan(case.location) for case in index_directory(data_directory / name).cases.values()]
    assert_same_volumes(scans, map(read_scan, convert_with_dcm2niix(data_directory / name, tmp_path / "nifti")))


def test_single_slice_matches_dcm2niix(formats, tmp_path):
    (tmp_path / "dicom").mkdir()
    shutil.copy(formats / "dicom/MR_small.dcm", tmp_path / "dicom")
    expected_paths = convert_with_dcm2niix(tmp_path / "dicom", tmp_path / "nifti")
    assert_same_volumes([read_scan(tmp_path / "dicom")], map(read_scan, expected_paths))


def test_enhanced_file_matches_dcm2niix(enhanced_path, tmp_path):
    # The public file's pixels are blank, which would hide a wrong order.
    dataset = pydicom.dcmread(enhanced_path)
    dataset.PixelData = np.random.default_rng(0).integers(0, 4000, len(dataset.PixelData) // 2, np.uint16).tobytes()
    (tmp_path / "dicom").mkdir()
    dataset.save_as(tmp_path / "dicom/mprage.dcm")
    expected_paths = convert_with_dcm2niix(tmp_path / "dicom", tmp_path / "nifti")
    assert_same_volumes([read_scan(tmp_path / "dicom")], map(read_scan, expected_paths))


def test_enhanced_file_keeps_fingerprint(enhanced_path):
    assert read_scan(enhanced_path).fingerprint == "7582f3b41f525288f4957e19c07ee444"


def test_tilt_correction_matches_dcm2niix(formats, tmp_path):
    scan = read_scan(formats / "dicom/ct_tilt")
    paths = convert_with_dcm2niix(formats / "dicom/ct_tilt", tmp_path / "nifti")
    [reference] = [read_scan(path) for path in paths if "Tilt" in path.name]
    to_reference = np.linalg.inv(reference.affine) @ scan.affine
    expected = ndimage.affine_transform(
        reference.voxels.astype(float), to_reference, output_shape=scan.shape, order=1, mode="nearest"
    )
    # dcm2niix interpolates the fraction of a pixel that the grid rounds away.
    offsets = scan.slice_geometry.pixel_offsets
    for index, remainder in enumerate(offsets - offsets.round()):
        pixels = ndimage.shift(scan.voxels[:, :, index].astype(float), remainder, order=1, mode="nearest")
        np.testing.assert_allclose(pixels[:, 8:-8], expected[:, 8:-8, index], atol=1)


def test_tilted_mask_lies_at_slice_positions(formats, tmp_path):
    scan = read_scan(formats / "dicom/ct_tilt")
    write_mask(tmp_path / "mask.nii", np.zeros(scan.shape, np.uint8), scan)
    mask = nibabel.load(tmp_path / "mask.nii")
    positions = nibabel.affines.apply_affine(LPS_RAS @ mask.affine, [[0, 0, index] for index in range(mask.shape[2])])
    expected = [pydicom.dcmread(path).ImagePositionPatient for path in sorted((formats / "dicom/ct_tilt").iterdir())]
    np.testing.assert_allclose(positions, np.array(expected, float), atol=1e-3)


def test_monochrome1_is_inverted(formats, tmp_path):
    dataset = pydicom.dcmread(formats / "dicom/CR1_6154.dcm")
    dataset.PixelData = (2**dataset.BitsStored - 1 - dataset.pixel_array).astype(dataset.pixel_array.dtype).tobytes()
    dataset.PhotometricInterpretation = "MONOCHROME2"
    dataset.save_as(tmp_path / "inverted.dcm")
    scans = read_scan(formats / "dicom/CR1_6154.dcm"), read_scan(tmp_path / "inverted.dcm")
    assert np.corrcoef(*(scan.voxels.ravel() for scan in scans))[0, 1] > 0.9999


class TestDualEchoDirectory:
    @pytest.fixture(scope="class")
    def directory(self, data_directory, tmp_path_factory):
        directory = tmp_path_factory.mktemp("studies") / "Série 2.1"
        for phase in ("InPhase", "OutPhase"):
            shutil.copytree(data_directory / "chaos/dicom/2/T1DUAL/DICOM_anon" / phase, directory, dirs_exist_ok=True)
        (directory / "notes.txt").write_text("stray")
        shutil.copy(min(directory.glob("*.dcm")), directory / "copy")
        return directory

    @pytest.mark.parametrize(("case_id", "sequence"), [("Série 2.1_echo1", "t1_out"), ("Série 2.1_echo2", "t1_in")])
    def test_each_echo_is_its_nifti(self, data_directory, directory, case_id, sequence):
        scan = read_scan(index_directory(directory.parent).locate(case_id))
        expected = read_scan(data_directory / "chaos" / sequence / "chaos_02.nii.gz")
        np.testing.assert_allclose(scan.voxels, expected.voxels, atol=0.51)
        np.testing.assert_allclose(scan.affine, expected.affine, atol=1e-3)

    def test_directory_is_not_one_scan(self, directory):
        with pytest.raises(InputError, match="2 echoes"):
            read_scan(directory)


def test_slicer_file_is_decoded_by_name(formats):
    path = formats / "nrrd/Segmentation.seg.nrrd"
    scan = read_scan(path)
    mask = read_viewer_segmentation(path, scan, SLICER_LABELS, []).mask
    np.testing.assert_array_equal(mask, np.where(scan.voxels, 21 - scan.voxels, 0))


def test_overlapping_slicer_layers_are_refused(formats):
    path = formats / "nrrd/SegmentationOverlapping.seg.nrrd"
    layers = read_unvalidated_scan(path)
    with pytest.raises(InputError, match="'overlapping sphere' overlap"):
        read_label(path, Scan(layers.voxels[..., 0], layers.affine), SLICER_LABELS)


def test_public_seg_lands_on_its_slices(formats, tmp_path):
    path = formats / "dicom/seg_image_ct_binary_overlap.dcm"
    slices = np.zeros((16, 16, 165), np.int16)
    affine = nibabel.affines.from_matvec(np.diag([-0.488281, -0.488281, 1.25]), [125, 128.100006, -99.480003])
    mask = read_label(path, Scan(slices, affine), {"first segment": 1}, ignored_labels={"second segment": 2})
    np.testing.assert_array_equal(mask[:, :, [0, 162, 163, 164]].T, pydicom.dcmread(path).pixel_array[:4])


def test_units_give_one_scan(data_directory):
    index = index_directory(data_directory / "faults/nifti_units/scans")
    spacings = [read_scan(case.location).spacing for case in index.cases.values()]
    np.testing.assert_allclose(spacings, [[1.7, 1.7, 9]] * 4, rtol=1e-5)


def test_binary_mask_is_the_only_class(data_directory):
    case = find_labeled_cases(data_directory / "faults/binary_mask_255/scans")[0]
    np.testing.assert_array_equal(case.read({"lesion": 1})[1], read_scan(case.label_path).voxels == 255)


@pytest.mark.parametrize("name", ["label_flipped_axis", "label_saved_by_itk"])
def test_label_with_another_header_is_aligned(data_directory, name):
    [case] = find_labeled_cases(data_directory / "faults" / name / "scans")
    expected = read_scan(data_directory / "faults/label_saved_by_itk/scans/labels/final/case.nii.gz").voxels
    np.testing.assert_array_equal(case.read(ABDOMEN_LABELS)[1], expected)
