"""The series of a DICOMweb archive as cases. A case's id is its SeriesInstanceUID."""

import hashlib
import io
import logging
import os
import threading
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.io.dicom_output import ResultProvenance
from adaptlabel.io.dicomweb_client import ArchiveClient, ArchiveSettings, IncompleteSeriesError, RejectedRequestError
from adaptlabel.io.dicomweb_search import UID_PATTERN, ArchiveSeries, SeriesSearch, find_series
from adaptlabel.io.images import translate_read_errors
from adaptlabel.io.scan_sources import ScanSource
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.utils.errors import InputError, NotFoundError, ServiceUnavailableError
from adaptlabel.utils.filesystem import evict_oldest, replace_atomically

logger = logging.getLogger(__name__)

DEFAULT_MODALITIES = ("MR", "CT")
MAX_CACHED_SERIES_COUNT = 32
DOWNLOAD_ATTEMPT_COUNT = 2
# A series in use is checked for new instances this often. Those checks must not delay work on a cached scan.
CHECK_INTERVAL_SECONDS = 5
CHECK_TIMEOUT_SECONDS = 3
CHECK_PAUSE_AFTER_FAILURE_SECONDS = 60
CAPPED_SEARCH_WARNING = (
    "If the archive caps its search results, series may be missing from the worklist. Raise that limit "
    "(LimitFindResults and LimitFindInstances in Orthanc). A missing series still opens by its UID."
)
INVALID_UID_WARNING = "Some series of the archive are left out of the worklist, because their UIDs are invalid."


class DicomWebSource(ScanSource):
    """Downloads a series when it is needed, and keeps the most recent ones. The constructor sends no request.

    Args:
        url: The archive's DICOMweb root.
        cache_directory: Holds one directory for each complete series.
        series_filter: Selects the series that are cases. Without a modality, those are MR and CT.
        settings: Credentials, prefixes and timeouts. By default they are read from the environment.

    Attributes:
        client: Sends the requests.

    Raises:
        InputError: If `url` or an environment variable is invalid.
    """

    def __init__(
        self,
        url: str,
        cache_directory: Path,
        *,
        series_filter: SeriesFilter | None = None,
        settings: ArchiveSettings | None = None,
    ) -> None:
        settings = settings or ArchiveSettings.from_environment()
        self.client = ArchiveClient(url, settings)
        self._check_client = ArchiveClient(url, replace(settings, timeout_seconds=CHECK_TIMEOUT_SECONDS, retry_count=0))
        self._cache_directory = cache_directory
        series_filter = series_filter or SeriesFilter()
        self._modalities = series_filter.modality.upper().replace(",", " ").split() or list(DEFAULT_MODALITIES)
        self._series_filter = series_filter.model_copy(update={"modality": ",".join(self._modalities)})
        # The mapping is replaced and never modified, so that readers need no lock.
        self._series: dict[str, ArchiveSeries] = {}
        self._check_times: dict[str, float] = {}
        self._checks_resume_time = 0.0
        self._logged_warnings: set[str] = set()
        self._lock = threading.Lock()
        self._download_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def list_case_ids(self) -> list[str]:
        """Return the series as of the last `refresh`, so that it never waits for the network."""
        return list(self._series)

    def refresh(self) -> None:
        """List the archive again.

        Raises:
            ServiceUnavailableError: If that fails. The previous list stays.
        """
        searches = [SeriesSearch(self.client, modality) for modality in self._modalities]
        listed_series = [series for search in searches for series in search.list_series()]
        may_be_incomplete = any(search.may_be_incomplete for search in searches)
        if may_be_incomplete:
            self._warn_once(CAPPED_SEARCH_WARNING)
        if not all(series.has_valid_uids for series in listed_series):
            self._warn_once(INVALID_UID_WARNING)
        with self._lock:
            # A series that was opened by its UID stays a case, although a capped search does not find it.
            selected_series = dict(self._series) if may_be_incomplete else {}
            for series in filter(self._is_case, listed_series):
                case_id = series.header.series_uid
                if series.instance_count is None and case_id in self._series:
                    series = replace(series, instance_count=self._series[case_id].instance_count)
                selected_series[case_id] = series
            self._series = selected_series

    def refresh_case(self, case_id: str) -> None:
        """Notice whether the series `case_id` has grown. If the archive is down, what is known about it stays."""
        now = time.monotonic()
        last_check_time = self._check_times.get(case_id, -CHECK_INTERVAL_SECONDS)
        is_due = now >= max(last_check_time + CHECK_INTERVAL_SECONDS, self._checks_resume_time)
        if case_id not in self._series or not is_due:
            return
        try:
            self._update_series(case_id, self._check_client)
        except NotFoundError:
            self._check_times[case_id] = now
        except ServiceUnavailableError:
            self._checks_resume_time = time.monotonic() + CHECK_PAUSE_AFTER_FAILURE_SECONDS

    def get_details(self, case_id: str) -> dict[str, str]:
        """Return the DICOM attributes of `case_id` by keyword. They identify a patient, and must not be logged."""
        return self._get_series(case_id).header.get_details()

    def get_file_signature(self, case_id: str) -> str:
        """Return the instance count of `case_id` as last seen, or an empty string if it is unknown."""
        return str(self._get_series(case_id).instance_count or "")

    def locate(self, case_id: str) -> Path:
        """Return a directory with all instances of the series `case_id`, downloading them if they are not cached.

        Raises:
            InputError: If the series is unknown, or the archive refuses to send it.
            IncompleteSeriesError: If the archive sends only a part of it.
            ServiceUnavailableError: If the archive is down.
        """
        self._get_series(case_id)
        self.refresh_case(case_id)
        with self._lock:
            download_lock = self._download_locks[case_id]
        with download_lock:
            directory = self._get_series_directory(self._get_series(case_id))
            if not directory.is_dir():
                directory = self._download_with_retries(case_id)
        with self._lock:
            os.utime(directory)
            evict_oldest(self._cache_directory, MAX_CACHED_SERIES_COUNT)
        return directory

    def store_label(
        self, case_id: str, mask: Mask, scan: Scan, labels: Mapping[str, int], provenance: ResultProvenance
    ) -> None:
        """Store a mask of `scan`, the series `case_id`, as a DICOM SEG. See `build_dicom_seg` for the other arguments.

        Raises:
            InputError: If no DICOM SEG can exist for it. A retry will fail too.
            ServiceUnavailableError: If the archive is down or does not store it.
        """
        from adaptlabel.io.dicom_seg import build_dicom_seg  # highdicom takes seconds to import.

        self.locate(case_id)  # The files of `scan` may have left the cache.
        self.client.store_instance(build_dicom_seg(mask, scan, labels, provenance))

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            logger.warning(message)

    def _is_case(self, series: ArchiveSeries) -> bool:
        return series.has_valid_uids and not self._series_filter.find_skip_reason(series.header)

    def _get_series(self, case_id: str) -> ArchiveSeries:
        return self._series.get(case_id) or self._update_series(case_id, self.client)

    def _update_series(self, case_id: str, client: ArchiveClient) -> ArchiveSeries:
        series = find_series(client, case_id) if UID_PATTERN.fullmatch(case_id) else None
        if series is None or not self._is_case(series):
            raise NotFoundError(
                f"Unknown case {case_id!r:.140}. A case's id is the UID of a series in the archive that passes the "
                f"filter modality={self._series_filter.modality!r}, "
                f"series_description={self._series_filter.series_description!r}."
            )
        with self._lock:
            self._series = {**self._series, case_id: series}
            self._check_times[case_id] = time.monotonic()
        return series

    def _get_series_directory(self, series: ArchiveSeries) -> Path:
        return self._cache_directory / f"{series.header.series_uid}-{series.instance_count or 0}"

    def _download_with_retries(self, case_id: str) -> Path:
        for _ in range(DOWNLOAD_ATTEMPT_COUNT - 1):
            with suppress(IncompleteSeriesError):
                return self._download_series(case_id)
        return self._download_series(case_id)

    def _download_series(self, case_id: str) -> Path:
        series = self._update_series(case_id, self.client)
        directory = self._get_series_directory(series)
        if directory.is_dir():
            return directory
        with replace_atomically(directory) as temporary_directory:
            temporary_directory.mkdir()
            received_count = self._save_instances(series, temporary_directory)
            # Counting again reveals a series that grew during the download.
            expected_count = self._update_series(case_id, self.client).instance_count
            if expected_count != series.instance_count or received_count < (expected_count or 1):
                raise IncompleteSeriesError(
                    f"The archive sent {received_count} of the {expected_count} instances of this series, which may "
                    "still be arriving. It is fetched again at its next use."
                )
        return directory

    def _save_instances(self, series: ArchiveSeries, directory: Path) -> int:
        """Return the number of distinct instances. File names depend on their UIDs alone, and so survive eviction."""
        paths: set[Path] = set()
        try:
            for instance in self.client.retrieve_series(series.header.study_uid, series.header.series_uid):
                uid_digest = hashlib.sha256(str(instance.get("SOPInstanceUID", len(paths))).encode()).hexdigest()
                path = directory / f"{uid_digest[:24]}.dcm"
                with translate_read_errors("an instance of this series"):
                    content = io.BytesIO()
                    instance.save_as(content)
                path.write_bytes(content.getbuffer())
                paths.add(path)
        except RejectedRequestError as error:
            raise InputError(str(error)) from None
        return len(paths)
