import os

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from pydicom import uid

from adaptlabel.data.scan import LPS_RAS, Scan
from adaptlabel.data.slice_geometry import SliceGeometry
from adaptlabel.io.images import read_scan, write_mask
from adaptlabel.utils.errors import InputError
from support.scan_files import AFFINE, MASK, VOXELS, create_enhanced, create_series, save_dataset, save_series

TILTED_POSITIONS = [(-20, -30 + 2 * index, 4 * index) for index in range(5)]
UNEVEN_POSITIONS = [(-20, -30, depth) for depth in (0, 4.5, 8, 12.5, 16)]
DRIFTING_POSITIONS = [(-20, -30, depth) for depth in (0, 3, 6, 11, 16)]
IRREGULAR_POSITIONS = {"tilted": TILTED_POSITIONS, "uneven": UNEVEN_POSITIONS, "drifting": DRIFTING_POSITIONS}
RAMP_GRADIENT = np.array([4, 10, 20])


def create_ramp(positions):
    """Return slices whose intensity is a linear function of the LPS position."""
    columns, rows = np.mgrid[: MASK.shape[0], : MASK.shape[1]]
    in_plane = RAMP_GRADIENT[0] * 1.5 * columns + RAMP_GRADIENT[1] * 2 * rows
    return np.stack([in_plane + RAMP_GRADIENT @ position for position in positions], axis=2).round()


def create_padded_ct(stored_padding, **attributes):
    stored_values = VOXELS + 1024
    stored_values[:2, :2] = stored_padding
    return create_series(stored_values, Modality="CT", RescaleSlope=1, RescaleIntercept=-1024, **attributes)


def declare_padding(datasets, value, value_representation="SS"):
    for dataset in datasets:
        dataset.add_new("PixelPaddingValue", value_representation, value)
    return datasets


@pytest.mark.parametrize("has_preamble", [True, False])
def test_slices_are_sorted_by_position(tmp_path, has_preamble):
    scan = read_scan(save_series(tmp_path, create_series()[::-1], has_preamble=has_preamble))
    assert scan.fingerprint == Scan(VOXELS, AFFINE).fingerprint


def test_non_utf8_directory_name(tmp_path):
    directory = save_series(tmp_path / os.fsdecode(b"M\xfcller"), create_series())
    np.testing.assert_array_equal(read_scan(directory).voxels, VOXELS)


@pytest.mark.parametrize("modality", ["MR", "CT"])
@pytest.mark.parametrize("slopes", [(1, 2.5, 0.5, 4, 3), (2,) * 5])
@pytest.mark.parametrize("is_enhanced", [True, False])
def test_each_frame_gets_its_own_rescale(tmp_path, modality, slopes, is_enhanced):
    datasets = create_series(Modality=modality)
    for dataset, slope in zip(datasets, slopes, strict=True):
        dataset.update({"RescaleSlope": slope, "RescaleIntercept": -10 * slope})
    save_series(tmp_path, [create_enhanced(datasets[::-1])] if is_enhanced else datasets)
    np.testing.assert_allclose(read_scan(tmp_path).voxels, (VOXELS - 10) * slopes)


@pytest.mark.parametrize(("declared_value", "value_representation"), [(-2000, "SS"), (63536, "US")])
def test_ct_padding_becomes_air(tmp_path, declared_value, value_representation):
    datasets = declare_padding(create_padded_ct(-2000), declared_value, value_representation)
    expected = VOXELS.copy()
    expected[:2, :2] = -1000
    np.testing.assert_array_equal(read_scan(save_series(tmp_path, datasets)).voxels, expected)


def test_padding_range_becomes_air(tmp_path):
    datasets = declare_padding(create_padded_ct(-1700), -2000)
    for dataset in datasets:
        dataset.add_new("PixelPaddingRangeLimit", "SS", -1500)
    assert read_scan(save_series(tmp_path, datasets)).voxels.min() == -1000


def test_tissue_with_padding_value_is_kept(tmp_path):
    tissue_value = int(VOXELS[3, 2, 2])
    datasets = declare_padding(create_padded_ct(tissue_value + 1024), tissue_value + 1024)
    assert read_scan(save_series(tmp_path, datasets)).voxels[3, 2, 2] == tissue_value


def test_padding_keeps_fingerprint(tmp_path):
    declared = read_scan(save_series(tmp_path / "declared", declare_padding(create_padded_ct(-2000), -2000)))
    undeclared = read_scan(save_series(tmp_path / "undeclared", create_padded_ct(-2000)))
    assert declared.fingerprint == undeclared.fingerprint


@pytest.mark.parametrize("positions", IRREGULAR_POSITIONS.values(), ids=IRREGULAR_POSITIONS)
class TestResampledSeries:
    def test_intensities_keep_world_position(self, tmp_path, positions):
        scan = read_scan(save_series(tmp_path, create_series(create_ramp(positions), positions=positions)))
        interior_indices = np.argwhere(np.ones((8, 4, scan.shape[2]))) + np.array([2, 4, 0])
        expected = nibabel.affines.apply_affine(LPS_RAS @ scan.affine, interior_indices) @ RAMP_GRADIENT
        np.testing.assert_allclose(scan.voxels[*interior_indices.T], expected, atol=0.51)

    def test_mask_returns_to_original_slices(self, tmp_path, positions):
        scan = read_scan(save_series(tmp_path / "series", create_series(positions=positions)))
        write_mask(tmp_path / "mask.nii", scan.slice_geometry.resample_mask(MASK), scan)
        np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "mask.nii")).T, MASK)

    def test_mask_spans_original_positions(self, tmp_path, positions):
        scan = read_scan(save_series(tmp_path / "series", create_series(positions=positions)))
        write_mask(tmp_path / "mask.nii", np.zeros(scan.shape, np.uint8), scan)
        lps_affine = LPS_RAS @ nibabel.load(tmp_path / "mask.nii").affine
        end_positions = nibabel.affines.apply_affine(lps_affine, [[0, 0, 0], [0, 0, 4]])
        np.testing.assert_allclose(end_positions, [positions[0], positions[-1]], atol=1e-4)

    def test_resampling_is_reported(self, tmp_path, positions):
        assert "resampled" in read_scan(save_series(tmp_path, create_series(positions=positions))).warning


def test_tilt_errs_by_at_most_half_a_pixel(tmp_path):
    positions = [(-20, -30 + 1.3 * index, 4 * index) for index in range(5)]
    scan = read_scan(save_series(tmp_path, create_series(create_ramp(positions), positions=positions)))
    interior_indices = np.argwhere(np.ones((8, 4, 5))) + np.array([2, 4, 0])
    expected = nibabel.affines.apply_affine(LPS_RAS @ scan.affine, interior_indices) @ RAMP_GRADIENT
    np.testing.assert_allclose(scan.voxels[*interior_indices.T], expected, atol=RAMP_GRADIENT[1] * scan.spacing[1] / 2)


@given(
    gaps=st.lists(st.floats(3, 5.4), min_size=1, max_size=30),
    shear=st.tuples(st.floats(-0.4, 0.4), st.floats(-0.4, 0.4)),
)
def test_mask_resampling_is_lossless(gaps, shear):
    positions = np.outer(np.cumsum([0, *gaps]), [*shear, 1])
    frames = tuple((None, index) for index in range(len(positions)))
    geometry = SliceGeometry(frames, positions, np.array([1, 0, 0, 0, 1, 0]), np.array([2, 1.5]), (4, 3))
    mask = np.arange(12 * len(positions)).reshape(geometry.original_shape)
    np.testing.assert_array_equal(geometry.restore_mask(geometry.resample_mask(mask)), mask)


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"PixelSpacing": [2.5, 1.5]}, "differ in pixel spacing .* 2 to 2.5 mm"),
        ({"ImagePositionPatient": [-10, -30, -2]}, "shifted sideways by up to 10 mm"),
        ({"ImagePositionPatient": [-20, -30, -6]}, "several images at one position"),
        ({"ImagePositionPatient": [-20, -30, 10]}, "uneven gaps between slices .4 to 8 mm"),
        ({"ImagePositionPatient": None}, "no position"),
        ({"SeriesInstanceUID": "2.25.9"}, "2 DICOM series"),
    ],
)
def test_inconsistent_slice_is_refused(tmp_path, attributes, cause):
    datasets = create_series()
    datasets[2].update(attributes)
    with pytest.raises(InputError, match=cause):
        read_scan(save_series(tmp_path, datasets))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "localizer"),
        ({"SeriesDescription": "AAScout"}, "localizer"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "M", "ND", "MOSAIC"]}, "mosaic"),
        ({"SamplesPerPixel": 3}, "color"),
        ({"PixelSpacing": [0, 0]}, "no usable voxel spacing"),
        ({"ImageOrientationPatient": [0] * 6}, "invalid ImageOrientationPatient"),
    ],
)
def test_single_image_is_refused(tmp_path, attributes, cause):
    with pytest.raises(InputError, match=cause):
        read_scan(save_dataset(tmp_path / "a.dcm", create_series(**attributes)[0]))


def test_image_without_geometry_is_read(tmp_path):
    dataset = create_series(SOPClassUID=uid.SecondaryCaptureImageStorage)[0]
    del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
    np.testing.assert_array_equal(read_scan(save_dataset(tmp_path / "a.dcm", dataset)).voxels, VOXELS[:, :, :1])


def test_truncated_pixels_are_named(tmp_path):
    path = save_series(tmp_path, create_series()) / "IM002"
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(InputError, match="Cannot read IM002"):
        read_scan(tmp_path)
