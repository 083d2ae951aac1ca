"""Sources of scans, and the labeled cases of a studies directory."""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.io.dicom_index import DicomIndexer
from adaptlabel.io.images import read_scan
from adaptlabel.io.label_index import LabelIndex
from adaptlabel.io.labels import read_label
from adaptlabel.io.locations import DicomSeries, ScanLocation, compute_signature
from adaptlabel.io.scan_index import ScanIndex, SkippedFile, index_directory
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.utils.errors import InputError, NotFoundError, get_choice

FINAL_LABEL_DIRECTORY = Path("labels/final")
# A change below a subdirectory does not change the studies directory's time, so an index also expires.
INDEX_LIFETIME_SECONDS = 30
# An index that took longer than this to build is kept for its whole lifetime, unless a new case is requested.
SLOW_INDEX_SECONDS = 1


class ScanSource(ABC):
    """A collection of scans, each known by a case id."""

    @abstractmethod
    def list_case_ids(self) -> list[str]:
        """Return the id of every case, including those that cannot be read."""

    @abstractmethod
    def locate(self, case_id: str) -> ScanLocation:
        """Return the argument for `read_scan`.

        Raises:
            InputError: If `case_id` is unknown, or that case is known to be unreadable.
        """

    def get_file_signature(self, case_id: str) -> str:
        """Return a string that changes when the scan of `case_id` does."""
        return compute_signature(self.locate(case_id))

    def refresh(self) -> None:  # noqa: B027
        """Look for new cases now."""

    def refresh_case(self, case_id: str) -> None:  # noqa: B027
        """Look for changes to `case_id` now, in a source where `get_file_signature` does not."""

    def get_details(self, case_id: str) -> dict[str, str]:
        """Return the DICOM attributes of `case_id` by keyword. They identify a patient, and must not be logged."""
        return {}

    def list_skipped_files(self) -> list[SkippedFile]:
        """Return the files that belong to no case."""
        return []


class FileListSource(ScanSource):
    """A fixed collection of `locations` by case id."""

    def __init__(self, locations: Mapping[str, ScanLocation]) -> None:
        self._locations = locations

    def list_case_ids(self) -> list[str]:
        return list(self._locations)

    def locate(self, case_id: str) -> ScanLocation:
        return get_choice("case", case_id, self._locations)


class IndexedSource(ScanSource):
    """The cases of a fixed `index`."""

    def __init__(self, index: ScanIndex) -> None:
        self._index = index

    def list_case_ids(self) -> list[str]:
        return list(self._get_index().cases)

    def locate(self, case_id: str) -> ScanLocation:
        return self._get_index(case_id).locate(case_id)

    def get_details(self, case_id: str) -> dict[str, str]:
        return self._get_index(case_id).get_case(case_id).details

    def list_skipped_files(self) -> list[SkippedFile]:
        return self._get_index().skipped_files

    def _get_index(self, case_id: str | None = None) -> ScanIndex:
        return self._index


class DirectorySource(IndexedSource):
    """The cases of a studies directory, as files come and go. The arguments are those of `index_directory`."""

    def __init__(self, directory: Path, *, channels: int = 1, series_filter: SeriesFilter | None = None) -> None:
        self.directory = directory
        self.series_filter = series_filter
        self._channels = channels
        self._root = directory.resolve()
        self._indexer = DicomIndexer(self._root)
        self._lock = threading.RLock()
        self.refresh()
        # The first index may have read every header, which says nothing about the cost of the next one.
        self._is_slow = False

    def refresh(self) -> None:
        with self._lock:
            start_time = time.monotonic()
            self._index = index_directory(
                self.directory,
                channels=self._channels,
                series_filter=self.series_filter,
                indexer=self._indexer,
            )
            self._index_time = time.monotonic()
            self._is_slow = self._index_time - start_time > SLOW_INDEX_SECONDS

    def _get_index(self, case_id: str | None = None) -> ScanIndex:
        with self._lock:
            has_expired = time.monotonic() - self._index_time > INDEX_LIFETIME_SECONDS
            if has_expired or self._needs_refresh(case_id):
                self.refresh()
            index = self._index
        if case_id is not None and case_id not in index.cases:
            raise NotFoundError(f"Unknown case {case_id!r}. An image file's case id is its name without the suffix.")
        return index

    def _needs_refresh(self, case_id: str | None) -> bool:
        if case_id is not None and case_id not in self._index.cases:
            return not self._is_slow or self._was_modified(self._root)
        paths = [self._root]
        if case_id is not None and isinstance(location := self._index.cases[case_id].location, DicomSeries):
            first_path, _ = location.frames[0]
            paths += [first_path, first_path.parent]
        return not self._is_slow and any(map(self._was_modified, paths))

    def _was_modified(self, path: Path) -> bool:
        try:
            return path.stat().st_mtime_ns != self._index.modification_times[path]
        except OSError:
            return True


@dataclass(frozen=True)
class LabeledCase:
    """A scan and its ground truth."""

    id: str
    image_path: ScanLocation
    label_path: Path

    def read(
        self, labels: Mapping[str, int], *, channels: int = 1, ignored_labels: Mapping[str, int] | None = None
    ) -> tuple[Scan, Mask]:
        """Return the scan with `channels` channels and its label. See `read_label` for the other arguments."""
        scan = read_scan(self.image_path, channels=channels)
        return scan, read_label(self.label_path, scan, labels, ignored_labels=ignored_labels)


def find_labeled_cases(
    directory: Path,
    case_ids: Sequence[str] = (),
    *,
    channels: int = 1,
    series_filter: SeriesFilter | None = None,
    skip_unlabeled: bool = False,
) -> list[LabeledCase]:
    """Pair the scans of a studies directory with their labels in `labels/final`.

    Args:
        directory: The studies directory.
        case_ids: The cases to return, in that order. By default all of them.
        channels: The number of numbered files, from CASE_0000, that form one case.
        series_filter: Selects DICOM series.
        skip_unlabeled: Whether to leave out cases without a label, unless `case_ids` names them.

    Raises:
        InputError: If there is no case, or a required case is unknown, unreadable or unlabeled.
    """
    index = index_directory(directory, channels=channels, series_filter=series_filter)
    index.check_not_empty(directory)
    label_directory = directory / FINAL_LABEL_DIRECTORY
    label_index = LabelIndex(label_directory)
    cases = []
    for case_id in case_ids or index.cases:
        series_uid = index.get_case(case_id).details.get("SeriesInstanceUID", "")
        if label_path := label_index.find(case_id, series_uid):
            cases.append(LabeledCase(case_id, index.locate(case_id), label_path))
        elif case_ids or not skip_unlabeled:
            raise InputError(f"Case {case_id!r} has no label in {label_directory}.")
    if not cases:
        raise InputError(f"No case has a label in {label_directory}. Name each label after its case id.")
    return cases
