import os
import pickle

import numpy as np
import pytest
from pydantic import TypeAdapter

from adaptlabel.io.images import read_scan
from adaptlabel.io.locations import ScanLocation, compute_signature
from adaptlabel.io.scan_sources import DirectorySource, find_labeled_cases
from adaptlabel.utils.errors import InputError, NotFoundError
from support.scan_files import (
    LABELS,
    MASK,
    VOXELS,
    create_seg,
    create_series,
    save_dataset,
    save_image,
    save_series,
    save_slicer_segmentation,
    split_classes,
)


def backdate(directory):
    """Make the next change visible, however coarse the file system's clock is."""
    for path in [directory, *directory.rglob("*")]:
        os.utime(path, (0, 0))


@pytest.fixture
def clashing_source(tmp_path):
    for name in ("a.nii.gz", "a.nrrd", "b.nii"):
        save_image(tmp_path / name)
    return DirectorySource(tmp_path)


def test_name_clash_fails_its_case(clashing_source):
    with pytest.raises(InputError, match=r"a\.nii\.gz and a\.nrrd would both be case 'a'"):
        clashing_source.locate("a")


def test_name_clash_spares_other_cases(clashing_source, tmp_path):
    assert clashing_source.locate("b") == tmp_path / "b.nii"


def test_unknown_case(clashing_source):
    with pytest.raises(NotFoundError, match="Unknown case 'c'"):
        clashing_source.locate("c")


def test_overwriting_one_slice_changes_signature(tmp_path):
    datasets = create_series()
    backdate(save_series(tmp_path / "a", datasets))
    source = DirectorySource(tmp_path)
    signatures = source.get_file_signature("a"), compute_signature(tmp_path / "a")
    save_dataset(tmp_path / "a/IM002", datasets[2])
    assert {source.get_file_signature("a"), compute_signature(tmp_path / "a")}.isdisjoint(signatures)


def test_overwriting_second_channel_changes_signature(tmp_path):
    save_image(tmp_path / "a_0000.nii")
    backdate(save_image(tmp_path / "a_0001.nii").parent)
    source = DirectorySource(tmp_path, channels=2)
    signature = source.get_file_signature("a_0000")
    save_image(tmp_path / "a_0001.nii", VOXELS + 1)
    assert source.get_file_signature("a_0000") != signature


def test_overwritten_series_updates_details(tmp_path):
    backdate(save_series(tmp_path / "a", create_series()))
    source = DirectorySource(tmp_path)
    save_series(tmp_path / "a", create_series(PatientID="another patient"))
    assert source.get_details("a")["PatientID"] == "another patient"


def test_growing_series_is_followed(tmp_path):
    datasets = create_series()
    backdate(save_series(tmp_path / "a", datasets[:3]))
    source = DirectorySource(tmp_path)
    save_series(tmp_path / "a", datasets[3:], prefix="LATE")
    np.testing.assert_array_equal(read_scan(source.locate("a")).voxels, VOXELS)


def test_new_file_is_listed(tmp_path):
    backdate(tmp_path)
    source = DirectorySource(tmp_path)
    save_image(tmp_path / "a.nii")
    assert source.list_case_ids() == ["a"]


def test_location_survives_serialization(tmp_path):
    location = DirectorySource(save_series(tmp_path / "a", create_series())).locate("a")
    adapter = TypeAdapter(ScanLocation)
    assert pickle.loads(pickle.dumps(adapter.validate_json(adapter.dump_json(location)))) == location


def test_slicer_label_is_found(tmp_path):
    save_image(tmp_path / "a.nii")
    save_slicer_segmentation(tmp_path / "labels/final/a.seg.nrrd", split_classes())
    np.testing.assert_array_equal(find_labeled_cases(tmp_path)[0].read(LABELS)[1], MASK)


def test_seg_is_found_by_referenced_series(tmp_path):
    datasets = create_series()
    save_series(tmp_path / "PA1/ST1/SE1", datasets)
    save_series(tmp_path / "PA2/ST1/SE1", create_series())
    save_dataset(tmp_path / "labels/final/export-1", create_seg(datasets, split_classes()))
    [case] = find_labeled_cases(tmp_path, skip_unlabeled=True)
    np.testing.assert_array_equal(case.read(LABELS)[1], MASK)


def test_nnunet_label_has_no_channel_number(tmp_path):
    for name in ("a_0000.nii", "a_0001.nii", "labels/final/a.nii"):
        save_image(tmp_path / name)
    assert [case.label_path.name for case in find_labeled_cases(tmp_path, channels=2)] == ["a.nii"]


@pytest.mark.parametrize(("label_names", "cause"), [([], "has no label"), (["a.nii", "a.seg.nrrd"], "both labels")])
def test_case_needs_one_label(tmp_path, label_names, cause):
    save_image(tmp_path / "a.nii")
    for name in label_names:
        save_image(tmp_path / "labels/final" / name, MASK)
    with pytest.raises(InputError, match=cause):
        find_labeled_cases(tmp_path)
