"""The files below a studies directory, sorted by what they may be. No file is opened."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from adaptlabel.io.file_names import IMAGE_SUFFIXES

LABEL_DIRECTORY_NAME = "labels"
UNREADABLE = "unreadable"

# A file's size, modification time and status change time.
FileSignature = tuple[int, int, int]


@dataclass(frozen=True)
class DirectoryListing:
    """The contents of a studies directory, except for its labels.

    Attributes:
        image_names: The NIfTI, NRRD and MHA files directly in the directory.
        candidate_files: The files at any depth that may be DICOM. Their paths are strings, which are faster to make.
        skip_reasons: Why each remaining file or directory is no scan.
        directory_times: The modification time of each listed directory, in nanoseconds.
    """

    image_names: list[str] = field(default_factory=list)
    candidate_files: dict[str, FileSignature] = field(default_factory=dict)
    skip_reasons: dict[Path, str] = field(default_factory=dict)
    directory_times: dict[Path, int] = field(default_factory=dict)


def list_directory(directory: Path) -> DirectoryListing:
    """List `directory` recursively in the order of names, following symbolic links.

    Raises:
        OSError: If `directory` itself is unreadable.
    """
    listing = DirectoryListing()
    _add_directory(listing, directory, ancestors=())
    return listing


def describe_os_error(error: OSError) -> str:
    """Return the reason to skip a file or directory that raised `error`."""
    return f"{UNREADABLE} ({error.strerror})"


def _add_directory(listing: DirectoryListing, directory: Path, ancestors: tuple[os.stat_result, ...]) -> None:
    directory_status = directory.stat()
    if any(os.path.samestat(directory_status, ancestor) for ancestor in ancestors):
        listing.skip_reasons[directory] = "a link to a directory that contains it"
        return
    with os.scandir(directory) as iterator:
        entries = sorted(iterator, key=lambda entry: entry.name)
    is_root = not ancestors
    listing.directory_times[directory] = directory_status.st_mtime_ns
    for entry in entries:
        has_image_suffix = entry.name.lower().endswith(IMAGE_SUFFIXES)
        try:
            if entry.name.startswith("."):
                listing.skip_reasons[Path(entry)] = "hidden"
            elif entry.is_dir():
                if not (is_root and entry.name == LABEL_DIRECTORY_NAME):
                    _add_directory(listing, Path(entry), (*ancestors, directory_status))
            elif has_image_suffix and is_root:
                listing.image_names.append(entry.name)
            elif has_image_suffix:
                listing.skip_reasons[Path(entry)] = "an image file in a subdirectory, which is searched only for DICOM"
            elif entry.is_file():
                status = entry.stat()
                listing.candidate_files[entry.path] = status.st_size, status.st_mtime_ns, status.st_ctime_ns
            else:
                listing.skip_reasons[Path(entry)] = "a broken link or a special file"
        except OSError as error:
            listing.skip_reasons[Path(entry)] = describe_os_error(error)
