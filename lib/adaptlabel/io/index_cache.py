"""Files in the user's cache directory that spare the next process the indexing of a large directory."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

from platformdirs import user_cache_path
from pydantic import TypeAdapter

from adaptlabel.utils.filesystem import evict_oldest, replace_atomically

T = TypeVar("T")

# Increment this when the same files would give other headers, volumes or case ids.
CACHE_VERSION = 1
MAX_CACHE_FILE_COUNT = 64


def get_cache_directory() -> Path:
    """Return the directory of all cache files. Only its owner can read it, since headers hold patient details."""
    return user_cache_path("adaptlabel") / "dicom-index"


class CacheFile(Generic[T]):
    """A JSON value of `value_type`, stored under `name` for `directory`. It only saves time, so nothing raises."""

    def __init__(self, directory: Path, name: str, value_type: type[T]) -> None:
        digest = hashlib.sha256(os.fsencode(directory)).hexdigest()[:32]
        self._path = get_cache_directory() / f"{digest}-{name}-{CACHE_VERSION}.json"
        self._adapter = TypeAdapter(value_type)

    def load(self) -> T | None:
        """Return the stored value, or None if it is missing or damaged."""
        try:
            return self._adapter.validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            return None

    def save(self, value: T) -> None:
        """Store `value`, unless the disk is read-only or full, or `value` holds a path that is not valid Unicode."""
        with suppress(OSError, ValueError):
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replace_atomically(self._path) as temporary_path:
                temporary_path.write_bytes(self._adapter.dump_json(value))
            evict_oldest(self._path.parent, MAX_CACHE_FILE_COUNT)

    def delete(self) -> None:
        """Remove the stored value."""
        with suppress(OSError):
            self._path.unlink()
