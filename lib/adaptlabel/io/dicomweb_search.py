"""Listing all series of an archive whose searches may be capped.

Some archives cut off a result without saying so, and apply `offset` only within the part that they kept. Others ignore
`offset`. Unless a listing is proven complete, its length is therefore taken as a possible cap, and every search that
reaches that length is narrowed: by date, then by study, and at last by listing instances.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any, Self

from pydicom.tag import Tag

from adaptlabel.io.dicom_headers import SERIES_KEYWORDS, SeriesHeader
from adaptlabel.io.dicomweb_client import ArchiveClient, RejectedRequestError, SearchLevel

COUNT_KEYWORD = "NumberOfSeriesRelatedInstances"
UID_KEYWORDS: dict[SearchLevel, str] = {
    "studies": "StudyInstanceUID",
    "series": "SeriesInstanceUID",
    "instances": "SOPInstanceUID",
}
UID_PATTERN = re.compile(r"[0-9][0-9.]{0,127}")
# Range matching is limited to these, so that a day can be added or subtracted.
EARLIEST_DATE = date(1001, 1, 1)
LATEST_DATE = date(9998, 12, 31)

SearchResult = dict[str, Any]


@dataclass(frozen=True)
class ArchiveSeries:
    """A series with its `header`, and its `instance_count` if the archive reports one."""

    header: SeriesHeader
    instance_count: int | None

    @classmethod
    def from_result(cls, result: SearchResult) -> Self:
        """Parse one `result` of a series search."""
        header = SeriesHeader(*(_get_text(result, keyword) for keyword in SERIES_KEYWORDS))
        count_text = _get_text(result, COUNT_KEYWORD)
        return cls(header, int(count_text) if count_text.isdecimal() else None)

    @property
    def has_valid_uids(self) -> bool:
        """Whether the UIDs are safe to use in URLs and file names."""
        return all(UID_PATTERN.fullmatch(uid) for uid in (self.header.study_uid, self.header.series_uid))


class SeriesSearch:
    """One search for all series of `modality`, through `client`.

    Attributes:
        may_be_incomplete: After `list_series`, whether a search that could not be narrowed reached the possible cap.
    """

    def __init__(self, client: ArchiveClient, modality: str) -> None:
        self._client = client
        self._filters = {"Modality": modality}
        self._series: dict[str, ArchiveSeries] = {}
        self._searched_study_uids: set[str] = set()
        self._possible_cap = 0
        self._supports_offset = True
        self.may_be_incomplete = False

    def list_series(self) -> list[ArchiveSeries]:
        """Run the search."""
        first_results = self._search_series({})
        self._possible_cap = len(first_results)
        if first_results and not self._check_complete(first_results):
            self._narrow_by_date(first_results, EARLIEST_DATE, LATEST_DATE)
            # No date range matches a series without a date.
            has_undated_series = any(_parse_date(series) is None for series in first_results)
            is_complete = self._check_complete(list(self._series.values()))
            if is_complete is False or (is_complete is None and has_undated_series):
                self._narrow_by_study({})
            self.may_be_incomplete &= not is_complete
        return list(self._series.values())

    def _narrow_by_date(self, capped_results: list[ArchiveSeries], first_date: date, last_date: date) -> None:
        """Search before, on and after the median date of `capped_results`, which came from the given range."""
        dates = sorted(day for day in map(_parse_date, capped_results) if day and first_date <= day <= last_date)
        if not dates:
            return
        median_date = dates[len(dates) // 2]
        one_day = timedelta(days=1)
        ranges = [(first_date, median_date - one_day), (median_date, median_date), (median_date + one_day, last_date)]
        for start_date, end_date in ranges:
            if start_date > end_date:
                continue
            filters = {"StudyDate": f"{start_date:%Y%m%d}-{end_date:%Y%m%d}"}
            results = self._search_series(filters)
            if len(results) != self._possible_cap:
                continue
            if start_date == end_date:
                self._narrow_by_study(filters)
            else:
                self._narrow_by_date(results, start_date, end_date)

    def _narrow_by_study(self, filters: Mapping[str, str]) -> None:
        study_uids = self._search_all_pages("studies", filters)
        for study_uid in sorted(study_uids.keys() - self._searched_study_uids):
            self._searched_study_uids.add(study_uid)
            study_filters = {"StudyInstanceUID": study_uid}
            if UID_PATTERN.fullmatch(study_uid) and len(self._search_series(study_filters)) == self._possible_cap:
                self._search_through_instances(study_filters)
        if len(study_uids) == self._possible_cap:
            self._search_through_instances(filters)

    def _search_through_instances(self, filters: Mapping[str, str]) -> None:
        """Archives cap instance searches separately, and usually higher."""
        try:
            instances = self._search_all_pages("instances", {**self._filters, **filters})
        except RejectedRequestError:
            self.may_be_incomplete = True
            return
        series_uids = {_get_text(instance, "SeriesInstanceUID") for instance in instances.values()}
        for series_uid in sorted(series_uids - self._series.keys() - {""}):
            self._search_series({"SeriesInstanceUID": series_uid})
        matching_series = [self._series[series_uid] for series_uid in series_uids & self._series.keys()]
        expected_count = sum(series.instance_count or 0 for series in matching_series)
        if len(instances) != expected_count or len(instances) == self._possible_cap:
            self.may_be_incomplete = True

    def _check_complete(self, known_series: list[ArchiveSeries]) -> bool | None:
        """Return whether the archive's matching instances end with those of `known_series`, or None if unknown."""
        counts = [series.instance_count for series in known_series if series.instance_count]
        if not self._supports_offset or len(counts) < len(known_series):
            return None
        # With one instance in each series, both searches may end at the same cap.
        if sum(counts) == self._possible_cap:
            return None
        try:
            last_instances = self._client.search("instances", self._filters, offset=sum(counts) - 1, limit=2)
        except RejectedRequestError:
            return None
        # An empty result shows that instance searches are capped too.
        return len(last_instances) == 1 if last_instances else None

    def _search_series(self, filters: Mapping[str, str]) -> list[ArchiveSeries]:
        """Add the matching series to those known, and return them."""
        results = self._search_all_pages("series", {**self._filters, **filters})
        matching_series = [_parse_series(result, filters) for result in results.values()]
        for series in matching_series:
            self._series.setdefault(series.header.series_uid, series)
        return matching_series

    def _search_all_pages(self, level: SearchLevel, filters: Mapping[str, str]) -> dict[str, SearchResult]:
        results, supports_offset = search_all_pages(self._client, level, filters)
        self._supports_offset &= supports_offset
        return results


def find_series(client: ArchiveClient, series_uid: str) -> ArchiveSeries | None:
    """Return the series `series_uid` as `client` finds it now, or None. Its instances are counted if need be."""
    filters = {"SeriesInstanceUID": series_uid}
    results = client.search("series", filters, keywords=(*SERIES_KEYWORDS, COUNT_KEYWORD))
    for series in map(ArchiveSeries.from_result, results):
        if series.header.series_uid == series_uid and series.has_valid_uids:
            if series.instance_count is not None:
                return series
            with suppress(RejectedRequestError):
                instances, _ = search_all_pages(client, "instances", filters)
                return replace(series, instance_count=len(instances))
            return series
    return None


def search_all_pages(
    client: ArchiveClient, level: SearchLevel, filters: Mapping[str, str]
) -> tuple[dict[str, SearchResult], bool]:
    """Search through `client` for `filters` at `level`, until a page brings nothing new.

    Returns:
        The results by UID, and whether the archive honored `offset`.
    """
    keywords = {"studies": (), "series": (*SERIES_KEYWORDS, COUNT_KEYWORD), "instances": ("SeriesInstanceUID",)}[level]
    results: dict[str, SearchResult] = {}
    offset = 0
    while page := client.search(level, filters, keywords=keywords, offset=offset):
        page_results = {_get_text(result, UID_KEYWORDS[level]): result for result in page}
        if page_results.keys() <= results.keys():
            return results, False
        results |= page_results
        offset += len(page)
    return results, True


def _parse_series(result: SearchResult, filters: Mapping[str, str]) -> ArchiveSeries:
    series = ArchiveSeries.from_result(result)
    # A search within one study need not repeat its UID.
    study_uid = series.header.study_uid or filters.get("StudyInstanceUID", "")
    return replace(series, header=series.header._replace(study_uid=study_uid))


def _get_text(result: SearchResult, keyword: str) -> str:
    """Read an attribute without pydicom's validation, whose warnings would quote patient details."""
    values = result.get(f"{Tag(keyword):08X}", {}).get("Value") or [None]
    return "" if values[0] is None else str(values[0]).strip()


def _parse_date(series: ArchiveSeries) -> date | None:
    try:
        study_date = date.fromisoformat(series.header.study_date)
    except ValueError:
        return None
    return study_date if EARLIEST_DATE <= study_date <= LATEST_DATE else None
