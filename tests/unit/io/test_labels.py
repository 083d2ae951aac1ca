import nibabel
import numpy as np
import pytest
import SimpleITK

from adaptlabel.data.scan import Scan
from adaptlabel.io.images import read_scan, write_mask, write_volume
from adaptlabel.io.labels import UNLABELED, read_label
from adaptlabel.io.viewer_segmentation import read_viewer_segmentation
from adaptlabel.utils.errors import InputError
from support.scan_files import (
    AFFINE,
    LABELS,
    MASK,
    VOXELS,
    create_dataset,
    create_seg,
    create_series,
    reorient,
    save_dataset,
    save_image,
    save_series,
    save_slicer_segmentation,
    split_classes,
)

SCAN = Scan(VOXELS, AFFINE)
LIVER = MASK == 1
KIDNEY = MASK == 2
CORNER = np.zeros_like(LIVER)
CORNER[0, 0, 0] = True


def shift_affine(affine, voxel_offset):
    return affine @ nibabel.affines.from_matvec(np.eye(3), voxel_offset)


def read_submitted_mask(path, scan, labels):
    return read_viewer_segmentation(path, scan, labels, []).mask


def save_class_files(directory, regions):
    for name, region in regions.items():
        save_image(directory / f"{name}.nii.gz", region.astype(np.uint8))
    return directory


@pytest.mark.parametrize("read", [read_label, read_submitted_mask])
class TestEveryCaller:
    def test_segments_are_matched_by_name(self, tmp_path, read):
        path = save_slicer_segmentation(tmp_path / "a.seg.nrrd", {"Kidney_Left": KIDNEY, " Liver": LIVER})
        np.testing.assert_array_equal(read(path, SCAN, LABELS), MASK, strict=True)

    def test_non_ascii_name(self, tmp_path, read):
        path = save_slicer_segmentation(tmp_path / "a.seg.nrrd", {"肾": KIDNEY, "肝": LIVER})
        np.testing.assert_array_equal(read(path, SCAN, {"肝": 1, "肾": 2}), MASK)

    def test_unknown_segment_is_refused(self, tmp_path, read):
        path = save_slicer_segmentation(tmp_path / "a.seg.nrrd", split_classes() | {"tumor": CORNER})
        with pytest.raises(InputError, match="no label 'tumor'"):
            read(path, SCAN, LABELS)

    @pytest.mark.parametrize("axis_codes", ["LAS", "RAI", "SLP"])
    def test_other_axis_order(self, tmp_path, read, axis_codes):
        path = save_image(tmp_path / "a.nii", *reorient(MASK, AFFINE, axis_codes))
        np.testing.assert_array_equal(read(path, SCAN, LABELS), MASK, strict=True)

    def test_cropped_label(self, tmp_path, read):
        path = save_image(tmp_path / "a.nii", MASK[2:10, 1:9, 1:], shift_affine(AFFINE, [2, 1, 1]))
        np.testing.assert_array_equal(read(path, SCAN, LABELS), MASK)

    @pytest.mark.parametrize("stored_dtype", [np.float32, np.int16, np.uint8])
    def test_float_label(self, tmp_path, read, stored_dtype):
        path = save_image(tmp_path / "a.nii", MASK.astype(float), dtype=stored_dtype)
        np.testing.assert_array_equal(read(path, SCAN, LABELS), MASK, strict=True)

    @pytest.mark.parametrize("voxels", [np.uint8(255 * LIVER), 255.0 * LIVER, 0.1 + 0.8 * LIVER])
    def test_binary_mask_is_the_only_class(self, tmp_path, read, voxels):
        np.testing.assert_array_equal(read(save_image(tmp_path / "a.nii", voxels), SCAN, {"liver": 3}), 3 * LIVER)

    @pytest.mark.parametrize(
        ("voxels", "affine", "cause"),
        [
            (MASK, shift_affine(AFFINE, [0.5, 0, 0]), "another grid"),
            (MASK, shift_affine(AFFINE, [0, 0, 1]), "another grid"),
            (MASK, AFFINE @ np.diag([1.2, 1, 1, 1]), "another grid"),
            (4 * MASK, AFFINE, "unknown values: 4, 8"),
            (0.75 * MASK, AFFINE, "unknown values: 0.75, 1.5"),
            (np.uint8(255 * LIVER), AFFINE, "only 0 and 255"),
        ],
    )
    def test_unfitting_label_is_refused(self, tmp_path, read, voxels, affine, cause):
        with pytest.raises(InputError, match=cause):
            read(save_image(tmp_path / "a.nii", voxels, affine), SCAN, LABELS)

    @pytest.mark.parametrize("segmentation_type", ["BINARY", "FRACTIONAL", "LABELMAP"])
    def test_dicom_seg(self, tmp_path, read, segmentation_type):
        seg = create_seg(create_series(), {"left kidney": KIDNEY, "liver": LIVER}, segmentation_type)
        np.testing.assert_array_equal(read(save_dataset(tmp_path / "a.dcm", seg), SCAN, LABELS), MASK)


def test_other_size_with_same_origin_is_refused(tmp_path):
    with pytest.raises(InputError, match="another grid"):
        read_label(save_image(tmp_path / "a.nii", MASK[:11]), SCAN, LABELS)


def test_reversed_axis_with_stale_origin(tmp_path):
    path = save_image(tmp_path / "a.nii", MASK[:, ::-1], AFFINE @ np.diag([1, -1, 1, 1]))
    scan = Scan(VOXELS + 300 * (np.indices(MASK.shape)[0] > 3) * LIVER[:, ::-1], AFFINE)
    np.testing.assert_array_equal(read_label(path, scan, LABELS), MASK)


def test_reversed_header_with_unchanged_voxels_is_refused(tmp_path):
    with pytest.raises(InputError, match="another grid"):
        read_label(save_image(tmp_path / "a.nii", MASK, AFFINE @ np.diag([1, -1, 1, 1])), SCAN, LABELS)


def test_unlabeled_voxels_are_kept(tmp_path):
    expected = np.where(CORNER, UNLABELED, MASK).astype(np.uint8)
    mask = read_label(save_image(tmp_path / "a.nii", expected), SCAN, LABELS, allow_unlabeled=True)
    np.testing.assert_array_equal(mask, expected)


def test_binary_mask_is_not_unlabeled(tmp_path):
    path = save_image(tmp_path / "a.nii", np.uint8(255 * LIVER))
    np.testing.assert_array_equal(read_label(path, SCAN, {"liver": 1}, allow_unlabeled=True), LIVER)


def test_ignored_class_becomes_background(tmp_path):
    paths = save_image(tmp_path / "a.nii", MASK), save_slicer_segmentation(tmp_path / "a.nrrd", split_classes())
    masks = [read_label(path, SCAN, {"left kidney": 2}, ignored_labels={"liver": 1}) for path in paths]
    np.testing.assert_array_equal(masks, [2 * KIDNEY] * 2)


class TestClassDirectory:
    def test_further_structures_are_ignored(self, tmp_path):
        save_class_files(tmp_path / "segmentations", {"liver": LIVER, "kidney_left": KIDNEY, "aorta": CORNER})
        np.testing.assert_array_equal(read_label(tmp_path, SCAN, LABELS), MASK)

    def test_class_without_file_is_absent(self, tmp_path):
        np.testing.assert_array_equal(read_label(save_class_files(tmp_path, {"liver": LIVER}), SCAN, LABELS), LIVER)

    @pytest.mark.parametrize(
        ("regions", "cause"),
        [
            ({"liver": LIVER, "left kidny": KIDNEY}, "no label 'left kidny'"),
            ({"liver": LIVER, "left kidney": MASK > 0}, "overlap in 36 voxels"),
            ({"liver": MASK}, "holds values 1, 2"),
        ],
    )
    def test_ambiguous_files_are_refused(self, tmp_path, regions, cause):
        with pytest.raises(InputError, match=cause):
            read_label(save_class_files(tmp_path, regions), SCAN, LABELS)


class TestDifferingForms:
    """The forms are a whole voxel apart, so that the wrong one would fit too."""

    @pytest.fixture
    def scan(self, tmp_path):
        image = nibabel.Nifti1Image(VOXELS, shift_affine(AFFINE, [1, 0, 0]))
        image.header.set_qform(AFFINE, code=1)
        nibabel.save(image, tmp_path / "image.nii")
        return read_scan(tmp_path / "image.nii")

    @pytest.mark.parametrize("name", ["a.nii", "a.nrrd"])
    @pytest.mark.parametrize("margin", [0, 1])
    def test_label_saved_by_itk(self, tmp_path, scan, name, margin):
        label = SimpleITK.GetImageFromArray(MASK.T)
        label.CopyInformation(SimpleITK.ReadImage(tmp_path / "image.nii"))
        SimpleITK.WriteImage(label[margin:, margin:, :], tmp_path / name)
        np.testing.assert_array_equal(read_label(tmp_path / name, scan, LABELS), MASK)

    def test_label_saved_by_nibabel(self, tmp_path, scan):
        path = save_image(tmp_path / "a.nii", *reorient(MASK, scan.affine, "RAS"))
        np.testing.assert_array_equal(read_label(path, scan, LABELS), MASK)

    def test_untouched_submission(self, tmp_path, scan):
        write_volume(tmp_path / "served.nrrd", MASK, scan)
        np.testing.assert_array_equal(read_submitted_mask(tmp_path / "served.nrrd", scan, LABELS), MASK)


class TestTiltedSeries:
    @pytest.fixture
    def datasets(self):
        return create_series(positions=[(-20, -30 + 1.3 * depth / 4, depth) for depth in (0, 3, 6, 11, 16)])

    @pytest.fixture
    def scan(self, tmp_path, datasets):
        return read_scan(save_series(tmp_path / "series", datasets))

    @pytest.mark.parametrize("write", [write_mask, write_volume])
    def test_written_mask_reads_back(self, tmp_path, scan, write):
        expected = scan.slice_geometry.resample_mask(MASK)
        write(tmp_path / "a.nii", expected, scan)
        np.testing.assert_array_equal(read_label(tmp_path / "a.nii", scan, LABELS), expected)

    def test_label_saved_by_itk(self, tmp_path, scan):
        label = SimpleITK.GetImageFromArray(MASK.T)
        label.CopyInformation(SimpleITK.ReadImage(sorted((tmp_path / "series").iterdir())))
        SimpleITK.WriteImage(label, tmp_path / "a.nii")
        mask = read_label(tmp_path / "a.nii", scan, LABELS)
        np.testing.assert_array_equal(scan.slice_geometry.restore_mask(mask), MASK)

    def test_dicom_seg(self, tmp_path, scan, datasets):
        mask = read_label(save_dataset(tmp_path / "a.dcm", create_seg(datasets, split_classes())), scan, LABELS)
        np.testing.assert_array_equal(scan.slice_geometry.restore_mask(mask), MASK)


def test_seg_is_matched_by_anatomy_code(tmp_path):
    seg = create_seg(create_series(), {"Segment 1": KIDNEY})
    laterality = create_dataset(CodeMeaning="Left")
    anatomy = create_dataset(CodeMeaning="Kidney", SegmentedPropertyTypeModifierCodeSequence=[laterality])
    seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence = [anatomy]
    np.testing.assert_array_equal(read_label(save_dataset(tmp_path / "a.dcm", seg), SCAN, LABELS), 2 * KIDNEY)


def test_seg_between_slices_is_refused(tmp_path):
    seg = create_seg(create_series(affine=shift_affine(AFFINE, [0, 0, 0.5])), split_classes())
    with pytest.raises(InputError, match="another grid"):
        read_label(save_dataset(tmp_path / "a.dcm", seg), SCAN, LABELS)
