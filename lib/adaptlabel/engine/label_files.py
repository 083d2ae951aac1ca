"""The files under `labels/`. Nothing here overwrites or deletes a file without being told that it has a copy."""

import hashlib
import shutil
from datetime import UTC, datetime
from pathlib import Path

from cachetools.func import lru_cache

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.io.images import write_volume_atomically
from adaptlabel.io.label_index import LabelIndex
from adaptlabel.io.locations import compute_signature, list_files
from adaptlabel.io.scan_sources import ScanSource
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import compute_file_digest, remove_path

FINAL_TAG = "final"
REPLACED_DIRECTORY = "replaced"
WRITABLE_SUFFIXES = (".nii.gz", ".nii", ".nrrd")
MAX_FILE_NAME_BYTES = 200


class LabelFiles:
    """Labels lie in `directory/TAG/`, and replaced ones in `directory/replaced/TAG/TIME/`.

    `scan_source` gives the series UIDs by which a DICOM SEG is matched to its case.
    """

    def __init__(self, directory: Path, scan_source: ScanSource) -> None:
        self._directory = directory
        self._scan_source = scan_source

    def get_index(self, tag: str = FINAL_TAG) -> LabelIndex:
        """Return a snapshot of the files with `tag`."""
        tag_directory = self._get_tag_directory(tag)
        names = frozenset(path.name for path in tag_directory.glob("[!.]*"))
        return _build_index(tag_directory, names)

    def find(self, case_id: str, tag: str = FINAL_TAG, *, index: LabelIndex | None = None) -> Path | None:
        """Return the label of `case_id` with `tag`, if it has one. Pass the tag's `index` to look up many cases.

        Raises:
            InputError: If several files claim the case.
        """
        series_uid = self._scan_source.get_details(case_id).get("SeriesInstanceUID", "")
        return (index or self.get_index(tag)).find(case_id, series_uid)

    def write(self, case_id: str, mask: Mask, scan: Scan, tag: str = FINAL_TAG, *, keep_existing: bool) -> Path:
        """Write `mask`, on the grid of `scan`, as the label of `case_id` with `tag`, and return its path.

        With `keep_existing`, the file that it replaces is kept under `replaced`.
        """
        existing_path = self.find(case_id, tag)
        writable_paths = [self._get_tag_directory(tag) / f"{case_id}{suffix}" for suffix in WRITABLE_SUFFIXES]
        path = existing_path if existing_path in writable_paths else writable_paths[0]
        if existing_path is not None and keep_existing:
            self._copy_to_replaced(existing_path)
        write_volume_atomically(path, mask, scan)
        if existing_path is not None and existing_path != path:
            remove_path(existing_path)
        return path

    def remove(self, path: Path, *, keep_copy: bool) -> None:
        """Remove the label at `path`. With `keep_copy`, it is kept under `replaced`."""
        if keep_copy:
            self._copy_to_replaced(path)
        remove_path(path)

    def _get_tag_directory(self, tag: str) -> Path:
        if validate_file_name(tag) == REPLACED_DIRECTORY:
            raise InputError(f"The tag {tag!r} is reserved for copies of replaced labels.")
        return self._directory / tag

    def _copy_to_replaced(self, path: Path) -> None:
        timestamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")
        copy_path = self._directory / REPLACED_DIRECTORY / path.parent.name / timestamp / path.name
        copy_path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            shutil.copytree(path, copy_path)
        else:
            shutil.copy2(path, copy_path)


def validate_file_name(name: str) -> str:
    """Return `name` if it can be a visible file's name, and raise `InputError` otherwise."""
    has_valid_length = name.isprintable() and 0 < len(name.encode()) <= MAX_FILE_NAME_BYTES
    if not has_valid_length or name.startswith(".") or set(name) & set("/\\"):
        raise InputError(f"{name!r:.80} is not a plain file name.")
    return name


def compute_label_signature(path: Path) -> str:
    """Return a string that changes when the label at `path` is touched, without reading it."""
    return f"{path.name} {compute_signature(path)}"


def compute_label_digest(path: Path) -> str:
    """Return a hash of the content of the label at `path`, which may be a directory."""
    file_digests = " ".join(compute_file_digest(file) for file in list_files(path))
    return hashlib.sha256(file_digests.encode()).hexdigest()


@lru_cache(4)
def _build_index(directory: Path, names: frozenset[str]) -> LabelIndex:
    """`names`, the directory's entries, only keys the cache."""
    return LabelIndex(directory)
