"""Where a scan is stored, and whether its files have changed."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from adaptlabel.data.slice_geometry import FrameReference
from adaptlabel.io.file_names import get_channel_path


@dataclass(frozen=True)
class DicomSeries:
    """The DICOM frames of one volume, which may share their files or directories with other volumes.

    Attributes:
        name: The case id.
        frames: The absolute path and frame index of each slice.
    """

    name: str
    frames: tuple[FrameReference, ...]

    def __str__(self) -> str:
        """Return the path of a single file, or else the first directory."""
        paths = list_files(self)
        return str(paths[0] if len(paths) == 1 else paths[0].parent)


# A path is an image file, a DICOM file, or a directory that holds one DICOM volume.
ScanLocation = Path | DicomSeries


def list_files(location: ScanLocation) -> list[Path]:
    """Return the files of `location`, including further channels and the visible files below a directory."""
    if isinstance(location, DicomSeries):
        return list(dict.fromkeys(path for path, _ in location.frames))
    if location.is_dir():
        return sorted(path for path in location.rglob("[!.]*") if path.is_file())
    paths = [location]
    while (channel_path := get_channel_path(location, len(paths))) and channel_path.exists():
        paths.append(channel_path)
    return paths


def compute_signature(location: ScanLocation) -> str:
    """Return a string that changes when any file of `location` does. No file is opened.

    Raises:
        OSError: If a file is missing.
    """
    statuses = [path.stat() for path in list_files(location)]
    signatures = [f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}" for status in statuses]
    if len(signatures) == 1:
        return signatures[0]
    return hashlib.sha256("\n".join(signatures).encode()).hexdigest()[:32]
