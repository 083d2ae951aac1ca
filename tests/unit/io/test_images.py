import os

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from adaptlabel.io.images import read_scan, write_mask
from adaptlabel.io.itk import convert_itk_image
from adaptlabel.utils.errors import InputError
from support.scan_files import AFFINE, MASK, VOXELS, save_image

OBLIQUE_AXES = Rotation.from_euler("xz", [20, 35], degrees=True).as_matrix() * [0.7, -0.9, 3]
OBLIQUE_AFFINE = nibabel.affines.from_matvec(OBLIQUE_AXES, [5, -8, 2])
UNITS = [("a.nii", "m"), ("a.nii", "um"), ("a.nrrd", "cm"), ("a.nrrd", "um"), ("a.mha", "cm"), ("a.mha", "um")]


def read_itk_affine(path):
    return convert_itk_image(SimpleITK.ReadImage(path)).affine


def save_two_forms(path, qform_code, sform_code):
    image = nibabel.Nifti1Image(VOXELS, None)
    image.header.set_qform(AFFINE, code=qform_code)
    image.header.set_sform(nibabel.affines.from_matvec(np.eye(3), [3, -2, 5]) @ AFFINE, code=sform_code)
    nibabel.save(image, path)
    return path


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd"])
def test_mask_overlays_image_in_itk(tmp_path, suffix):
    image_path = save_image(tmp_path / "image.nii.gz", affine=OBLIQUE_AFFINE)
    write_mask(tmp_path / f"mask{suffix}", MASK, read_scan(image_path))
    np.testing.assert_allclose(read_itk_affine(tmp_path / f"mask{suffix}"), read_itk_affine(image_path), atol=1e-5)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd"])
def test_mask_keeps_uint8_voxels(tmp_path, suffix):
    write_mask(tmp_path / f"mask{suffix}", MASK, read_scan(save_image(tmp_path / "image.nii")))
    voxels = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / f"mask{suffix}")).T
    np.testing.assert_array_equal(voxels, MASK, strict=True)


@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_itk_formats_read_like_nifti(tmp_path, suffix):
    nifti_path = save_image(tmp_path / "a.nii", affine=OBLIQUE_AFFINE)
    SimpleITK.WriteImage(SimpleITK.ReadImage(nifti_path), tmp_path / f"a{suffix}")
    scan = read_scan(tmp_path / f"a{suffix}")
    np.testing.assert_array_equal(scan.voxels, VOXELS)
    np.testing.assert_allclose(scan.affine, OBLIQUE_AFFINE, atol=1e-4)


@pytest.mark.parametrize("codes", [(1, 2), (1, 1), (2, 4), (0, 2), (1, 0), (0, 0)])
class TestDifferingForms:
    @pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
    def test_mask_overlays_in_itk(self, tmp_path, codes, suffix):
        image_path = save_two_forms(tmp_path / "a.nii", *codes)
        write_mask(tmp_path / f"mask{suffix}", MASK, read_scan(image_path))
        np.testing.assert_allclose(read_itk_affine(tmp_path / f"mask{suffix}"), read_itk_affine(image_path), atol=1e-5)

    def test_mask_overlays_in_nibabel(self, tmp_path, codes):
        image_path = save_two_forms(tmp_path / "a.nii", *codes)
        write_mask(tmp_path / "mask.nii", MASK, read_scan(image_path))
        np.testing.assert_allclose(nibabel.load(tmp_path / "mask.nii").affine, nibabel.load(image_path).affine)


def test_sheared_mask_overlays_in_itk(tmp_path):
    image = nibabel.Nifti1Image(VOXELS, AFFINE @ (np.eye(4) + np.diag([0, 0.5, 0], k=1)))
    image.header.set_qform(AFFINE, code=1)
    nibabel.save(image, tmp_path / "a.nii")
    write_mask(tmp_path / "mask.nrrd", MASK, read_scan(tmp_path / "a.nii"))
    np.testing.assert_allclose(read_itk_affine(tmp_path / "mask.nrrd"), read_itk_affine(tmp_path / "a.nii"), atol=1e-5)


def test_sform_positions_scan(tmp_path):
    scan = read_scan(save_two_forms(tmp_path / "a.nii", 1, 2))
    np.testing.assert_allclose(scan.affine[:3, 3], [23, 28, -5])


@pytest.mark.parametrize(("name", "unit"), UNITS)
def test_declared_unit_is_converted(tmp_path, name, unit):
    np.testing.assert_allclose(read_scan(save_image(tmp_path / name, unit=unit)).affine, AFFINE, atol=1e-4)


@pytest.mark.parametrize(("name", "unit"), UNITS)
@pytest.mark.parametrize("suffix", [".nii", ".nrrd"])
def test_mask_keeps_world_position_under_unit(tmp_path, name, unit, suffix):
    write_mask(tmp_path / f"mask{suffix}", MASK, read_scan(save_image(tmp_path / name, unit=unit)))
    np.testing.assert_allclose(read_scan(tmp_path / f"mask{suffix}").affine, AFFINE, atol=1e-4)


def test_micro_sign_is_not_meters(tmp_path):
    path = save_image(tmp_path / "a.nrrd", unit="um")
    path.write_bytes(path.read_bytes().replace(b'"um"', '"µm"'.encode()))
    np.testing.assert_allclose(read_scan(path).affine, AFFINE, atol=1e-4)


def test_meter_sized_voxels_are_millimeters(tmp_path):
    path = save_image(tmp_path / "a.nii", affine=np.diag([1000, 1000, 1000, 1]) @ AFFINE, unit="m")
    np.testing.assert_allclose(read_scan(path).affine, AFFINE)


def test_non_utf8_file_name(tmp_path):
    path = save_image(tmp_path / "a.nrrd").rename(tmp_path / os.fsdecode(b"M\xfcller.nrrd"))
    np.testing.assert_array_equal(read_scan(path).voxels, VOXELS)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.nrrd", "a.mha", "a.dcm"])
@pytest.mark.parametrize("content", [b"", b"not an image" * 50], ids=["empty", "text"])
def test_unreadable_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"Cannot read {name}"):
        read_scan(tmp_path / name)


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nii", "a.nrrd", "a.mha"])
def test_truncated_file_is_named(tmp_path, name):
    path = save_image(tmp_path / name)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match=f"Cannot read {name}"):
        read_scan(path)


@pytest.mark.parametrize(("voxels", "cause"), [(np.ones((3, 3, 3, 2)), "4D"), (np.full((3, 3, 3), np.nan), "NaN")])
def test_ambiguous_image_is_refused(tmp_path, voxels, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(save_image(tmp_path / "a.nii", voxels))


def test_channel_on_another_grid_is_refused(tmp_path):
    save_image(tmp_path / "a_0001.nii", affine=OBLIQUE_AFFINE)
    with pytest.raises(InputError, match=r"a_0001\.nii is on another grid"):
        read_scan(save_image(tmp_path / "a_0000.nii"), channels=2)
