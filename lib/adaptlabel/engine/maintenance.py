"""Rebuilding the weights from the stored annotations, and forgetting. Each is one transaction, training included."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from adaptlabel.engine.scan_cache import ScanCache
from adaptlabel.engine.trainer import Trainer
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import AdaptationError, InputError
from adaptlabel.utils.formatting import format_list
from adaptlabel.utils.progress import track_progress


@dataclass(frozen=True)
class ForgetResult:
    """The number of annotations that were erased, and the cases that the rebuild skipped since their scans are gone."""

    annotation_count: int
    missing_case_ids: list[str]


class Maintenance:
    """Operations on `stores` that retrain with `trainer` on `scans`."""

    def __init__(self, stores: Stores, scans: ScanCache, trainer: Trainer) -> None:
        self._stores = stores
        self._scans = scans
        self._trainer = trainer

    def rebuild(self, *, skip_missing: bool) -> list[str]:
        """Retrain from the source model, and return the skipped cases. `AdaptationEngine` describes `skip_missing`."""
        with self._run_atomically():
            self._stores.delete_damaged_derived_rows()
            return self._retrain(skip_missing=skip_missing)

    def forget(self, case_id: str | None, annotator_id: str | None, *, skip_missing: bool) -> ForgetResult:
        """Erase `case_id` or `annotator_id`, and retrain. `AdaptationEngine` describes `skip_missing`."""
        with self._run_atomically():
            if case_id is not None and annotator_id is None:
                annotation_count = self._stores.erase_case(case_id)
            elif annotator_id is not None and case_id is None:
                annotation_count = self._stores.erase_annotator(annotator_id)
            else:
                raise InputError(f"Give either case_id or annotator_id, got {case_id=} and {annotator_id=}.")
            self._stores.erase_weights()
            missing_case_ids = self._retrain(skip_missing=skip_missing)
        self._stores.compact()
        return ForgetResult(annotation_count, missing_case_ids)

    def _retrain(self, *, skip_missing: bool) -> list[str]:
        boundaries = self._stores.annotations.list_round_boundaries()
        records = {boundary.scan for boundary in boundaries}
        available_records = {record for record in records if self._scans.load_if_unchanged(record) is not None}
        missing_case_ids = sorted({record.case_id for record in records - available_records})
        if records and not available_records and not skip_missing:
            raise InputError(
                f"None of the annotated scans ({format_list(missing_case_ids)}) is in the studies, "
                "so nothing was changed. Give the studies' present location, or choose to skip missing scans."
            )
        self._stores.versions.start_rebuild([record.scan_id for record in available_records])
        available_boundaries = [boundary for boundary in boundaries if boundary.scan in available_records]
        for boundary in track_progress(available_boundaries, "Learning"):
            self._trainer.adapt(self._scans.load(boundary.scan.case_id), boundary.last_annotation_id)
            if boundary.is_last_round:
                self._trainer.consolidate()
        return missing_case_ids

    @contextmanager
    def _run_atomically(self) -> Iterator[None]:
        with self._trainer.lock, self._stores.lock:
            self._trainer.invalidate()
            try:
                with self._stores.transaction():
                    yield
            except AdaptationError:
                raise AdaptationError(f"Learning failed ({self._trainer.last_failure}). Nothing was changed.") from None
            finally:
                # A failed transaction frees its version ids, under which predictions may be cached.
                self._trainer.invalidate()
