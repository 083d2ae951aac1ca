"""Each case's status, derived from its files, annotations, label revisions and lease."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum

from adaptlabel.engine.label_files import LabelFiles
from adaptlabel.engine.label_synchronizer import LabelSynchronizer
from adaptlabel.engine.learning_progress import LearningProgress
from adaptlabel.engine.leases import Lease, LeaseTable
from adaptlabel.engine.scan_cache import ScanCache
from adaptlabel.engine.shift_scorer import CASE_ERRORS, ShiftScorer
from adaptlabel.engine.trainer import Trainer
from adaptlabel.io.label_index import LabelIndex
from adaptlabel.storage.label_store import LabelFileRecord, LabelRevision
from adaptlabel.storage.scan_store import CaseRecord
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import InputError, ServiceUnavailableError


class CaseStatus(StrEnum):
    """Where a case stands, in the order of the worklist."""

    IN_PROGRESS = "in_progress"
    NEW = "new"
    NEEDS_APPROVAL = "needs_approval"
    FAILED = "failed"
    APPROVED = "approved"


@dataclass(frozen=True)
class CaseSummary:
    """One row of the worklist.

    Attributes:
        case_id: The case.
        status: Its status.
        score: Its domain shift, or None if it was not scored.
        error_message: Why its scan or its label file cannot be used, or an empty string.
        lease: Who is working on it.
        label: Its label. It is None for a label file that has yet to be imported.
        revision_id: The newest entry in the label's history, or 0.
        annotation_count: The number of its annotations that are in effect.
        has_unapproved_changes: Whether it has a label and later annotations.
        learning: The progress on the annotations that have yet to be learned, or None if there are none.
        learned_annotation_id: The newest annotation that its prediction has learned, or 0.
        scan_id: The store's row id of its scan, if it has annotations or a label.
        file_signature: The signature of its scan's file.
        needs_synchronization: Whether its scan or its label file has changed since it was last read.
    """

    case_id: str
    status: CaseStatus
    score: float | None = None
    error_message: str = ""
    lease: Lease | None = None
    label: LabelRevision | None = None
    revision_id: int = 0
    annotation_count: int = 0
    has_unapproved_changes: bool = False
    learning: LearningProgress | None = None
    learned_annotation_id: int = 0
    scan_id: int | None = None
    file_signature: str = ""
    needs_synchronization: bool = False


class CaseCatalog:
    """Derives case summaries. It reads a scan only to synchronize a case whose files have changed."""

    def __init__(
        self,
        stores: Stores,
        scans: ScanCache,
        files: LabelFiles | None,
        synchronizer: LabelSynchronizer,
        trainer: Trainer,
        scorer: ShiftScorer,
        leases: LeaseTable,
    ) -> None:
        self._stores = stores
        self._scans = scans
        self._files = files
        self._synchronizer = synchronizer
        self._trainer = trainer
        self._scorer = scorer
        self._leases = leases

    def summarize(self, case_ids: Sequence[str], *, max_scan_reads: int | None) -> list[CaseSummary]:
        """Return the summaries of `case_ids`.

        Changed cases are synchronized first, unless there are more than `max_scan_reads`, or the archive is down.
        """
        summaries = self._summarize_stored(case_ids)
        changed_cases = [summary for summary in summaries if summary.needs_synchronization]
        if not changed_cases or (max_scan_reads is not None and len(changed_cases) > max_scan_reads):
            return summaries
        with suppress(ServiceUnavailableError):
            for summary in changed_cases:
                self._synchronize(summary)
        return self._summarize_stored(case_ids)

    def summarize_offline(self) -> list[CaseSummary]:
        """Return the cases with annotations or a label as last seen, without contacting the scan source."""
        leases = self._leases.list_active()
        summaries = []
        for case_id, record in sorted(self._stores.scans.list_cases().items()):
            summary = self._add_stored_facts(CaseSummary(case_id, CaseStatus.NEW, lease=leases.get(case_id)), record)
            summaries.append(replace(summary, status=_derive_status(summary, has_label=summary.label is not None)))
        return summaries

    def _synchronize(self, summary: CaseSummary) -> None:
        """Read the scan and the label file of the case of `summary`, or record why that fails."""
        try:
            self._synchronizer.synchronize(self._scans.load(summary.case_id))
        except CASE_ERRORS as error:
            self._scorer.record_failure(summary.case_id, summary.file_signature, error)

    def _summarize_stored(self, case_ids: Sequence[str]) -> list[CaseSummary]:
        only_case_id = case_ids[0] if len(case_ids) == 1 else None
        with self._stores.lock:
            records = self._stores.scans.list_cases(only_case_id)
            file_records = self._stores.labels.list_file_records(only_case_id)
        label_index = self._files.get_index() if self._files else None
        leases = self._leases.list_active()
        return [
            self._summarize_case(case_id, records.get(case_id), file_records.get(case_id), label_index, leases)
            for case_id in case_ids
        ]

    def _summarize_case(
        self,
        case_id: str,
        record: CaseRecord | None,
        file_record: LabelFileRecord | None,
        label_index: LabelIndex | None,
        leases: dict[str, Lease],
    ) -> CaseSummary:
        try:
            file_signature = self._scans.scan_source.get_file_signature(case_id)
            label_path = self._files.find(case_id, index=label_index) if self._files else None
            is_file_known = label_index is None or self._synchronizer.is_up_to_date(label_path, file_record)
        except (InputError, OSError) as error:
            return CaseSummary(case_id, CaseStatus.FAILED, error_message=str(error))

        shift = self._scorer.find_score(case_id, file_signature)
        scan_error = self._scorer.get_error_message(case_id, file_signature)
        file_error = file_record.error_message if file_record and label_path and is_file_known else ""
        summary = CaseSummary(
            case_id,
            CaseStatus.NEW,
            score=shift.score if shift else None,
            error_message=file_error or scan_error,
            lease=leases.get(case_id),
            file_signature=file_signature,
        )
        is_scan_known = record is None or record.file_signature == file_signature
        if record is not None:
            summary = self._add_stored_facts(summary, record)
        lacks_file = label_index is not None and label_path is None and summary.label is not None
        is_changed = not is_scan_known or not is_file_known or lacks_file
        # Until a changed case is read, its label file decides. If it cannot be read, no label is known to fit it.
        has_label = (label_path is not None and not scan_error) if is_changed else summary.label is not None
        status = _derive_status(summary, has_label=has_label and not file_error)
        return replace(summary, status=status, needs_synchronization=is_changed and not scan_error)

    def _add_stored_facts(self, summary: CaseSummary, record: CaseRecord) -> CaseSummary:
        revision = self._stores.labels.find_latest(record.scan_id)
        label = revision if revision and revision.has_mask else None
        return replace(
            summary,
            label=label,
            revision_id=revision.id if revision else 0,
            annotation_count=record.annotation_count,
            has_unapproved_changes=label is not None and record.last_annotation_id > label.last_annotation_id,
            learning=self._trainer.get_progress(record.scan_id),
            learned_annotation_id=self._stores.versions.get_last_learned_id(record.scan_id),
            scan_id=record.scan_id,
        )


def _derive_status(summary: CaseSummary, *, has_label: bool) -> CaseStatus:
    if has_label:
        return CaseStatus.APPROVED
    if summary.error_message:
        return CaseStatus.FAILED
    if summary.lease is not None:
        return CaseStatus.IN_PROGRESS
    return CaseStatus.NEEDS_APPROVAL if summary.annotation_count else CaseStatus.NEW
