"""File operations that several packages share."""

import hashlib
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from adaptlabel.utils.errors import InputError


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path that is renamed to `path` if the block succeeds.

    A crash therefore leaves the old content or the new, never a part. The block may create a file or a directory.
    The temporary path has the same suffixes, since writers choose their format by those.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    suffixes = "".join(path.suffixes[-2:])
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{suffixes[-32:]}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        remove_path(temporary_path)


def remove_path(path: Path) -> None:
    """Delete the file or directory tree at `path`, if there is one."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def evict_oldest(directory: Path, max_count: int) -> None:
    """Delete all but the `max_count` most recently modified entries of `directory`. Hidden entries are ignored."""
    paths = sorted(directory.glob("[!.]*"), key=lambda path: path.stat().st_mtime_ns)
    for path in paths[:-max_count]:
        remove_path(path)


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def check_empty_directory(output_directory: Path) -> None:
    """Raise `InputError` unless `output_directory` is missing or an empty directory."""
    if not output_directory.exists():
        return
    if not output_directory.is_dir() or any(output_directory.iterdir()):
        raise InputError(f"The output directory {output_directory} already exists. Give a new or empty directory.")
