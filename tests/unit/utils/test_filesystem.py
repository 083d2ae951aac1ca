import os

import pytest

from adaptlabel.utils.filesystem import evict_oldest, replace_atomically


def test_successful_write_replaces_file(tmp_path):
    path = tmp_path / "mask.nii.gz"
    path.write_text("old")

    with replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")

    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir()} == {"mask.nii.gz": "new"}


def test_failed_write_keeps_old_file(tmp_path):
    path = tmp_path / "mask.nii.gz"
    path.write_text("old")

    with pytest.raises(OSError, match="disk full"), replace_atomically(path) as temporary_path:
        temporary_path.write_text("partial")
        raise OSError("disk full")

    assert {entry.name: entry.read_text() for entry in tmp_path.iterdir()} == {"mask.nii.gz": "old"}


def test_eviction_keeps_newest_entries(tmp_path):
    for modification_time, name in enumerate([".hidden", "c", "a", "b"]):
        (tmp_path / name).mkdir()
        os.utime(tmp_path / name, (modification_time, modification_time))

    evict_oldest(tmp_path, 2)

    assert sorted(path.name for path in tmp_path.iterdir()) == [".hidden", "a", "b"]
