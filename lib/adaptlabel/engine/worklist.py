"""The list of cases, and which one to serve next: the new case that is most shifted from the source domain."""

import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from adaptlabel.engine.arguments import check_annotator_id
from adaptlabel.engine.background_worker import BackgroundThreads
from adaptlabel.engine.case_catalog import CaseCatalog, CaseStatus, CaseSummary
from adaptlabel.engine.leases import Lease, LeaseTable
from adaptlabel.engine.round_timer import RoundTimer
from adaptlabel.engine.shift_scorer import ShiftScorer
from adaptlabel.engine.volumetry import compute_stored_volumes_ml
from adaptlabel.io.scan_sources import ScanSource
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import InputError, NotFoundError, ServiceUnavailableError, get_choice

__all__ = ["CaseStatus", "CaseSummary", "CaseVolumes", "Lease", "NextCase", "Worklist"]

# A request waits for up to this many scans to be read. More are left to the background.
MAX_SYNCHRONOUS_SCANS = 12
# One series may still be arriving. This many unavailable ones are taken for an outage.
MAX_UNAVAILABLE_SCANS = 3


@dataclass(frozen=True)
class NextCase:
    """A case to work on, with its domain shift and its slices, the most shifted first."""

    case_id: str
    score: float | None
    slice_indices: tuple[int, ...]


@dataclass(frozen=True)
class CaseVolumes:
    """A case's volumes in mL by class name: those of its label if `is_approved`, and else of its annotated mask."""

    case_id: str
    status: CaseStatus
    is_approved: bool
    volumes_ml: dict[str, float]


class Worklist:
    """The cases of an engine. A `client_key` defaults to the `annotator_id`.

    Attributes:
        leases: Who is working on which case.
    """

    def __init__(
        self,
        stores: Stores,
        scan_source: ScanSource,
        labels: Mapping[str, int],
        catalog: CaseCatalog,
        scorer: ShiftScorer,
        leases: LeaseTable,
        threads: BackgroundThreads,
        timer: RoundTimer,
    ) -> None:
        self.leases = leases
        self._stores = stores
        self._scan_source = scan_source
        self._labels = labels
        self._catalog = catalog
        self._scorer = scorer
        self._threads = threads
        self._timer = timer
        self._selection_lock = threading.Lock()
        self._background_queue: list[str] = []
        # The background leaves these until a client next asks for a case.
        self._unavailable_case_ids: set[str] = set()

    def list_cases(self) -> list[CaseSummary]:
        """Return all cases by status, and within a status the most shifted first."""
        summaries = self._summarize_all(MAX_SYNCHRONOUS_SCANS)
        if any(summary.needs_synchronization for summary in summaries):
            self._threads.idle.wake()
        status_order = list(CaseStatus)
        return sorted(summaries, key=lambda summary: (status_order.index(summary.status), *_get_rank(summary)))

    def get_case(self, case_id: str) -> CaseSummary:
        """Return the summary of `case_id`. It reads the scan only if a file has changed, so it can be polled."""
        self._check_exists(case_id)
        return self._catalog.summarize([case_id], max_scan_reads=None)[0]

    def list_volumes(self) -> list[CaseVolumes]:
        """Return the volumes of the cases that have a label or a trained mask. It works while the archive is down."""
        try:
            self._scan_source.refresh()
            summaries = self._summarize_all(max_scan_reads=None)
        except ServiceUnavailableError:
            summaries = self._catalog.summarize_offline()
        rows = []
        for summary in summaries:
            if summary.scan_id is None or summary.status == CaseStatus.FAILED:
                continue
            if volumes_ml := compute_stored_volumes_ml(self._stores, summary.scan_id, self._labels):
                rows.append(CaseVolumes(summary.case_id, summary.status, summary.label is not None, volumes_ml))
        return rows

    def select_next_case(
        self,
        annotator_id: str = "",
        *,
        client_key: str | None = None,
        status: CaseStatus | str = CaseStatus.NEW,
        skip_current: bool = False,
    ) -> NextCase | None:
        """End the client's lease, and lease to it the most shifted case that nobody else has.

        Args:
            annotator_id: Who asks.
            client_key: Their client.
            status: The status of the case to choose.
            skip_current: Whether to choose the case after the client's present one, even if that still qualifies.

        Returns:
            The case, or None if there is none.
        """
        check_annotator_id(annotator_id)
        status = get_choice("status", status, {choice.value: choice for choice in CaseStatus})
        client_key = annotator_id if client_key is None else client_key
        self._scan_source.refresh()
        self._unavailable_case_ids.clear()
        with self._threads.prioritize_request(), self._selection_lock:
            previous_lease = self.leases.release(client_key)
            candidates = self._list_candidates(status)
            case_ids = [summary.case_id for summary in candidates]
            if skip_current and previous_lease is not None and previous_lease.case_id in case_ids:
                index = case_ids.index(previous_lease.case_id)
                candidates = candidates[index + 1 :] + candidates[:index]
            next_case = self._lease_first(candidates, annotator_id, client_key)
        self._threads.idle.wake()
        return next_case

    def acquire_lease(
        self, case_id: str, annotator_id: str = "", *, client_key: str | None = None, force: bool = False
    ) -> Lease:
        """Lease `case_id` to `annotator_id` at `client_key`, or renew that lease, and return the case's lease.

        That is another client's if it came first, unless `force` is set.
        """
        check_annotator_id(annotator_id)
        self._check_exists(case_id)
        return self.leases.acquire(
            case_id, annotator_id, annotator_id if client_key is None else client_key, force=force
        )

    def release_lease(self, client_key: str) -> None:
        """End the lease of `client_key`, if it has one."""
        self.leases.release(client_key)

    def process_next_scan(self) -> bool:
        """Synchronize or score one case that needs it, as a background job. Return whether there was one."""
        if not self._background_queue:
            with suppress(ServiceUnavailableError):
                case_ids = [summary.case_id for summary in self._summarize_all(0) if _needs_reading(summary)]
                self._background_queue = [name for name in reversed(case_ids) if name not in self._unavailable_case_ids]
        if not self._background_queue:
            return False
        case_id = self._background_queue.pop()
        self._unavailable_case_ids.add(case_id)
        with suppress(ServiceUnavailableError):
            summary = self._catalog.summarize([case_id], max_scan_reads=None)[0]
            if _needs_score(summary):
                self._scorer.score_case(case_id, summary.file_signature)
            if not summary.needs_synchronization:
                self._unavailable_case_ids.discard(case_id)
        return True

    def predict_next_case_id(self) -> str | None:
        """Return the case that `select_next_case` would choose among those that are scored."""
        with suppress(ServiceUnavailableError):
            summaries = _select_scored_new_cases(self._summarize_all(max_scan_reads=0))
            return summaries[0].case_id if summaries else None
        return None

    def _summarize_all(self, max_scan_reads: int | None) -> list[CaseSummary]:
        return self._catalog.summarize(sorted(self._scan_source.list_case_ids()), max_scan_reads=max_scan_reads)

    def _list_candidates(self, status: CaseStatus) -> list[CaseSummary]:
        summaries = self._summarize_all(MAX_SYNCHRONOUS_SCANS)
        if status != CaseStatus.NEW:
            return sorted((summary for summary in summaries if summary.status == status), key=_get_rank)
        unscored = [summary for summary in summaries if _needs_score(summary) and summary.status == CaseStatus.NEW]
        has_candidate = bool(_select_scored_new_cases(summaries))
        errors: list[ServiceUnavailableError] = []
        # If scoring all would take long, the best case that was scored so far is served.
        is_scoring_slow = len(unscored) > MAX_SYNCHRONOUS_SCANS or self._timer.is_slow
        for summary in unscored:
            if (has_candidate and is_scoring_slow) or len(errors) == MAX_UNAVAILABLE_SCANS:
                break
            try:
                has_candidate |= self._scorer.score_case(summary.case_id, summary.file_signature)
            except ServiceUnavailableError as error:
                errors.append(error)
        if errors and not has_candidate:
            raise errors[0]
        return _select_scored_new_cases(self._summarize_all(max_scan_reads=0) if unscored else summaries)

    def _lease_first(self, candidates: list[CaseSummary], annotator_id: str, client_key: str) -> NextCase | None:
        for summary in candidates:
            if self.leases.acquire(summary.case_id, annotator_id, client_key).client_key == client_key:
                shift = self._scorer.find_score(summary.case_id, summary.file_signature)
                return NextCase(summary.case_id, summary.score, shift.slice_indices if shift else ())
        return None

    def _check_exists(self, case_id: str) -> None:
        if not isinstance(case_id, str):
            raise InputError(f"case_id must be a string, got {case_id!r:.80}.")
        try:
            self._scan_source.get_file_signature(case_id)
        except NotFoundError:
            raise
        except InputError:
            # The case exists, and its summary says what is wrong with it.
            return


def _get_rank(summary: CaseSummary) -> tuple[bool, float]:
    return summary.score is None, -(summary.score or 0)


def _needs_score(summary: CaseSummary) -> bool:
    return summary.score is None and summary.status not in (CaseStatus.APPROVED, CaseStatus.FAILED)


def _needs_reading(summary: CaseSummary) -> bool:
    return summary.needs_synchronization or _needs_score(summary)


def _select_scored_new_cases(summaries: list[CaseSummary]) -> list[CaseSummary]:
    scored = [summary for summary in summaries if summary.status == CaseStatus.NEW and summary.score is not None]
    return sorted(scored, key=_get_rank)
