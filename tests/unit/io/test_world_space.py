"""However a scan and its label are saved, they are the same in world space."""

import itertools

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from adaptlabel.io.images import read_scan, write_mask
from adaptlabel.io.scan_sources import DirectorySource, find_labeled_cases
from support import scan_files
from support.scan_files import AFFINE, LABELS, MASK, VOXELS, reorient

OBLIQUE_AFFINE = AFFINE.copy()
OBLIQUE_AFFINE[:3] = Rotation.from_euler("xz", [10, 15], degrees=True).as_matrix() @ AFFINE[:3]
AXIS_CODES = [
    "".join(codes) for axes in itertools.permutations(["LR", "PA", "IS"]) for codes in itertools.product(*axes)
]
UNITS_BY_SUFFIX = {".nii.gz": ["mm", "m", "um"], ".nrrd": ["mm", "m", "cm", "um"], ".mha": ["mm", "cm", "um"]}


def save_random_image(draw, stem, voxels, affine, dtypes):
    suffix = draw(st.sampled_from(list(UNITS_BY_SUFFIX)))
    unit = draw(st.sampled_from(UNITS_BY_SUFFIX[suffix]))
    typed_voxels = voxels.astype(draw(st.sampled_from(dtypes)))
    # nibabel stores floats as 16-bit integers with a slope and an intercept.
    stored_dtype = draw(st.sampled_from([None, np.int16]))
    path = stem.with_name(stem.name + suffix)
    scan_files.save_image(path, typed_voxels, affine, unit=unit, dtype=stored_dtype)


def save_random_series(draw, studies_directory, voxels, affine):
    datasets = []
    series_uid = "2.25.10"
    for index in range(voxels.shape[2]):
        slope = draw(st.sampled_from([1, 0.5, 0.25]))
        attributes = {"SeriesInstanceUID": series_uid, "RescaleSlope": slope, "RescaleIntercept": -100}
        slice_affine = affine.copy()
        slice_affine[:, 3] = affine @ [0, 0, index, 1]
        stored_values = (voxels[:, :, index : index + 1] + 100) / slope
        datasets += scan_files.create_series(stored_values, slice_affine, InstanceNumber=index + 1, **attributes)
    datasets = draw(st.permutations(datasets))
    if draw(st.booleans()):
        datasets = [scan_files.create_enhanced(datasets)]
    depth = draw(st.integers(0, 3))
    scan_files.save_series(studies_directory.joinpath(*["level"] * depth), datasets)


def save_random_label(draw, stem, mask, affine):
    regions = dict(draw(st.permutations(list(scan_files.split_classes(mask).items()))))
    label_format = draw(st.sampled_from(["label map", "slicer", "class files", "dicom seg"]))
    if label_format == "label map":
        save_random_image(draw, stem, mask, affine, [np.uint8, np.int16, np.float32])
    elif label_format == "slicer":
        scan_files.save_slicer_segmentation(stem.with_name(f"{stem.name}.seg.nrrd"), regions, affine)
    elif label_format == "class files":
        for name, region in regions.items():
            foreground_value = draw(st.sampled_from([1, 255]))
            save_random_image(draw, stem / name, region * foreground_value, affine, [np.uint8, np.float32])
    else:
        seg = scan_files.create_seg(scan_files.create_series(mask, affine), regions)
        scan_files.save_dataset(stem.with_name(f"{stem.name}.dcm"), seg)


@settings(max_examples=40)
@given(data=st.data())
def test_saved_form_does_not_matter(tmp_path_factory, data):
    draw = data.draw
    studies_directory = tmp_path_factory.mktemp("studies")
    affine = draw(st.sampled_from([AFFINE, OBLIQUE_AFFINE]))
    voxels, scan_affine = reorient(VOXELS, affine, draw(st.sampled_from(AXIS_CODES)))
    if draw(st.booleans()):
        save_random_series(draw, studies_directory, voxels, scan_affine)
    else:
        save_random_image(draw, studies_directory / "a", voxels, scan_affine, [np.int16, np.uint16, np.float32])
    [case_id] = DirectorySource(studies_directory).list_case_ids()
    label_stem = studies_directory / "labels/final" / case_id
    save_random_label(draw, label_stem, *reorient(MASK, affine, draw(st.sampled_from(AXIS_CODES))))

    scan, mask = find_labeled_cases(studies_directory)[0].read(LABELS)
    mask_path = studies_directory / draw(st.sampled_from(["mask.nii.gz", "mask.nrrd"]))
    write_mask(mask_path, mask, scan)

    written = read_scan(mask_path)
    world_mask, world_affine = reorient(written.voxels, written.affine, "LPS")
    np.testing.assert_array_equal(world_mask, MASK)
    np.testing.assert_allclose(world_affine, affine, atol=1e-3)
    np.testing.assert_allclose(reorient(scan.voxels, scan.affine, "LPS")[0], VOXELS, atol=0.01)
