"""Scoring how far each case lies from the source domain, and remembering which cases cannot be read."""

import logging
from dataclasses import dataclass

import torch

from adaptlabel.engine.scan_cache import LoadedScan, ScanCache
from adaptlabel.methods.domain_shift import compute_slice_shifts
from adaptlabel.models.source_model import SourceModel
from adaptlabel.storage.shift_store import DomainShiftScore, ShiftStore
from adaptlabel.utils.errors import InputError

logger = logging.getLogger(__name__)

# What makes one case fail, and leaves the others usable.
CASE_ERRORS = (InputError, OSError, RuntimeError, MemoryError)


@dataclass(frozen=True)
class _Failure:
    file_signature: str
    message: str


class ShiftScorer:
    """Scores the cases of `scans` with `model`, and caches the scores in `shift_store`."""

    def __init__(self, model: SourceModel, scans: ScanCache, shift_store: ShiftStore) -> None:
        self._model = model
        self._scans = scans
        self._shift_store = shift_store
        self._scores = shift_store.load_all()
        self._failures: dict[str, _Failure] = {}

    def find_score(self, case_id: str, file_signature: str) -> DomainShiftScore | None:
        """Return the score of `case_id`, if it was scored while its file had `file_signature`."""
        score = self._scores.get(case_id)
        return score if score and score.file_signature == file_signature else None

    def get_error_message(self, case_id: str, file_signature: str) -> str:
        """Return why `case_id` failed while its file had `file_signature`, or an empty string."""
        failure = self._failures.get(case_id)
        return failure.message if failure and failure.file_signature == file_signature else ""

    def score_case(self, case_id: str, file_signature: str) -> bool:
        """Score `case_id` and return True, or record why that fails while its file has `file_signature`.

        Raises:
            ServiceUnavailableError: If the archive is unreachable.
        """
        try:
            score = self._compute_score(self._scans.read(case_id))
        except CASE_ERRORS as error:
            self.record_failure(case_id, file_signature, error)
            return False
        self._shift_store.save(case_id, score)
        self._scores[case_id] = score
        return True

    def record_failure(self, case_id: str, file_signature: str, error: BaseException) -> None:
        """Remember that `case_id` raised `error` while its file had `file_signature`."""
        # A file's name may be a patient's, so the cause goes to the worklist and not to the log.
        logger.warning("A case is left out of the worklist. The review page says which, and why.")
        self._failures[case_id] = _Failure(file_signature, str(error) or type(error).__name__)

    def clear_failures(self) -> None:
        """Let the failed cases be tried again."""
        self._failures.clear()

    def _compute_score(self, loaded_scan: LoadedScan) -> DomainShiftScore:
        volume = loaded_scan.volume
        if volume is None:
            raise InputError("It is blank.")
        shifts = compute_slice_shifts(self._model.create_network(), volume.slices, torch.Generator())
        if not shifts.isfinite().all():
            raise InputError("The network gives no finite result for it.")
        slice_indices = volume.to_scan_slice_indices(shifts.argsort(descending=True, stable=True)).tolist()
        file_signature = loaded_scan.file_signature or ""
        return DomainShiftScore(file_signature, shifts.mean().item(), tuple(dict.fromkeys(slice_indices)))
