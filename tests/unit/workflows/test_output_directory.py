import hashlib
import os
from pathlib import Path

import pytest

from adaptlabel.workflows.output_directory import JOURNAL_FILE, OutputDirectory, ProtectedFileError

FILE_NAME = "a.nii.gz"


def write_legacy_output(directory):
    (directory / FILE_NAME).write_bytes(b"old")
    (directory / JOURNAL_FILE).write_text(f"{hashlib.sha256(b'a').hexdigest()[:20]}-{'0' * 20}\n")


def test_recorded_file_is_replaced(tmp_path):
    OutputDirectory(tmp_path).write_file(FILE_NAME, b"old")

    assert OutputDirectory(tmp_path).write_file(FILE_NAME, b"new").read_bytes() == b"new"


def test_unknown_file_is_protected(tmp_path):
    (tmp_path / FILE_NAME).write_bytes(b"manual")

    with pytest.raises(ProtectedFileError, match=FILE_NAME):
        OutputDirectory(tmp_path).write_file(FILE_NAME, b"new")


def test_edited_file_is_protected(tmp_path):
    directory = OutputDirectory(tmp_path)
    directory.write_file(FILE_NAME, b"old").write_bytes(b"manual")

    with pytest.raises(ProtectedFileError):
        directory.write_file(FILE_NAME, b"new")


def test_edited_file_is_never_removed(tmp_path):
    directory = OutputDirectory(tmp_path, overwrite=True)
    directory.write_file(FILE_NAME, b"old").write_bytes(b"manual")

    directory.remove_file(FILE_NAME)

    assert (tmp_path / FILE_NAME).exists()


def test_failed_rename_keeps_earlier_entry(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    OutputDirectory(tmp_path).write_file(FILE_NAME, b"old", input_digest="first")
    monkeypatch.setattr(Path, "replace", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        OutputDirectory(tmp_path).write_file(FILE_NAME, b"new", input_digest="second")

    assert OutputDirectory(tmp_path).find_entry(FILE_NAME).input_digest == "first"


def test_truncated_line_spoils_no_later_entry(tmp_path):
    (tmp_path / JOURNAL_FILE).write_text('{"file_name": "b.ni')

    OutputDirectory(tmp_path).write_file(FILE_NAME, b"new", input_digest="inputs")

    assert OutputDirectory(tmp_path).find_entry(FILE_NAME).input_digest == "inputs"


def test_legacy_mask_stays_recorded_after_other_writes(tmp_path):
    write_legacy_output(tmp_path)
    OutputDirectory(tmp_path).write_file("b.nii.gz", b"other")

    assert OutputDirectory(tmp_path).write_file(FILE_NAME, b"new").read_bytes() == b"new"


def test_legacy_mask_newer_than_its_journal_is_protected(tmp_path):
    write_legacy_output(tmp_path)
    os.utime(tmp_path / JOURNAL_FILE, (0, 0))

    with pytest.raises(ProtectedFileError):
        OutputDirectory(tmp_path).write_file(FILE_NAME, b"new")
