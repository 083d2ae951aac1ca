"""The DICOM volumes below a directory. A header is read once, and again only when its file changes."""

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from adaptlabel.io.dicom_cases import group_dicom_cases, name_series
from adaptlabel.io.dicom_geometry import build_slice_geometry
from adaptlabel.io.dicom_headers import FileHeader, SeriesHeader, read_header
from adaptlabel.io.dicom_volumes import ImageFile, Volume
from adaptlabel.io.directory_listing import UNREADABLE, FileSignature, describe_os_error
from adaptlabel.io.index_cache import CacheFile
from adaptlabel.io.locations import DicomSeries
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.progress import track_progress

# Fewer headers are read within a second, which justifies neither a progress bar nor patient details in a cache file.
MIN_CACHED_FILE_COUNT = 500

# By encoded path: the file's signature, and its header or the reason why it has none.
_Headers = dict[str, tuple[FileSignature, FileHeader | str]]


@dataclass(frozen=True)
class IndexedVolume:
    """What its headers say about a volume. See `IndexedCase` for the attributes."""

    location: DicomSeries
    series: SeriesHeader
    series_id: str
    error: str | None
    warning: str | None


@dataclass(frozen=True)
class DicomIndex:
    """The volumes and the skipped files of the directory listing that has `listing_digest`."""

    volumes: list[IndexedVolume]
    skip_reasons: list[tuple[Path, str]]
    listing_digest: str


def index_volume(case_id: str, volume: Volume) -> IndexedVolume:
    """Check the geometry of `volume`, and describe it under `case_id`."""
    error = warning = None
    try:
        warning = build_slice_geometry(volume.frames, case_id).describe_resampling()
    except InputError as geometry_error:
        error = str(geometry_error)
    first_file = volume.frames[0].file
    location = DicomSeries(case_id, tuple((frame.file.path, frame.frame_index) for frame in volume.frames))
    return IndexedVolume(location, first_file.header.series, name_series(first_file) + volume.suffix, error, warning)


class DicomIndexer:
    """Indexes the studies directory `root`, an absolute path, as often as it is asked to."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._index_file = CacheFile(root, "index", DicomIndex)
        self._header_file = CacheFile(root, "headers", _Headers)
        self._index = self._index_file.load()
        self._headers: _Headers = {}

    def build_index(self, signatures: Mapping[str, FileSignature]) -> DicomIndex:
        """Return the index of the files with these `signatures`, by absolute path in sorted order."""
        listing_digest = hashlib.sha256(repr(signatures).encode()).hexdigest()
        if self._index and self._index.listing_digest == listing_digest:
            return self._index
        files_by_directory: dict[str, list[ImageFile]] = {}
        skip_reasons = {}
        for path, header in self._read_headers(signatures).items():
            if isinstance(header, FileHeader):
                directory, _, _ = path.rpartition(os.sep)
                files_by_directory.setdefault(directory, []).append(ImageFile(Path(path), header))
            else:
                skip_reasons[Path(path)] = header
        cases = group_dicom_cases(self._root, {Path(name): files for name, files in files_by_directory.items()})
        volumes = [index_volume(case_id, volume) for case_id, volume in cases.volumes]
        index = DicomIndex(volumes, [*skip_reasons.items(), *cases.skip_reasons.items()], listing_digest)
        # A file on a network share may become readable without changing.
        if not any(reason.startswith(UNREADABLE) for reason in skip_reasons.values()):
            self._index = index
            if len(signatures) >= MIN_CACHED_FILE_COUNT:
                self._index_file.save(index)
        if len(signatures) < MIN_CACHED_FILE_COUNT:
            self._index_file.delete()
            self._header_file.delete()
        return index

    def _read_headers(self, signatures: Mapping[str, FileSignature]) -> dict[str, FileHeader | str]:
        known_headers = self._headers or self._header_file.load() or {}
        current_headers: _Headers = {}
        stale_paths = []
        for path, signature in signatures.items():
            key = _encode_path(path)
            if key in known_headers and known_headers[key][0] == signature:
                current_headers[key] = known_headers[key]
            else:
                stale_paths.append(path)
        shows_progress = len(stale_paths) >= MIN_CACHED_FILE_COUNT
        errors = {}
        try:
            for path in track_progress(stale_paths, "Reading DICOM headers") if shows_progress else stale_paths:
                try:
                    current_headers[_encode_path(path)] = signatures[path], read_header(Path(path))
                except OSError as error:
                    errors[path] = describe_os_error(error)
        finally:
            # An interrupted run keeps what it has read.
            self._headers = current_headers
            if len(signatures) >= MIN_CACHED_FILE_COUNT:
                self._header_file.save(current_headers)
        return {path: errors.get(path) or current_headers[_encode_path(path)][1] for path in signatures}


def _encode_path(path: str) -> str:
    """JSON needs valid Unicode, which a file name need not be."""
    return path if path.isascii() else os.fsencode(path).decode("latin-1")
