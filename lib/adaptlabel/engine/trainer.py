"""Everything that adds a model version: training rounds, consolidation, undo and rollback.

Training reads a snapshot, computes without a lock on the store, and commits only if the snapshot still holds.
"""

import logging
import sqlite3
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import torch

from adaptlabel.engine.background_worker import BackgroundThreads, JobCancelledError
from adaptlabel.engine.layer_callback import call_at_layers
from adaptlabel.engine.learning_progress import LearningProgress, RunningRound
from adaptlabel.engine.partial_background import resolve_background
from adaptlabel.engine.prediction_cache import PredictionCache
from adaptlabel.engine.replay_buffer import StoredReplayBuffer
from adaptlabel.engine.round_timer import RoundTimer, Stopwatch
from adaptlabel.engine.scan_cache import LoadedScan, ScanCache
from adaptlabel.methods.base import OnlineMethod, Predictor, ReplayMethod, TensorDict, UnsupervisedMethod
from adaptlabel.storage.annotation_store import merge_points
from adaptlabel.storage.scan_store import ScanRecord
from adaptlabel.storage.stores import Stores
from adaptlabel.storage.version_store import ModelVersion, PinnedMask
from adaptlabel.utils.errors import AdaptationError, ServiceUnavailableError

logger = logging.getLogger(__name__)

# Clients that leave no idle time would starve consolidation. With this many cases waiting, new annotations no longer
# cancel it, and with twice as many it also shares the CPU with rounds.
OVERDUE_CASE_COUNT = 2
# Up to this fraction, a background round starts again if more answers have arrived than it is learning. Their number
# then doubles with each restart, so a steady stream of answers cannot starve it.
MAX_RESTART_FRACTION = 0.5
MAX_FAILURE_LENGTH = 300


class _ObsoleteRoundError(Exception):
    """The running round's annotations or weights have changed."""


class Trainer:
    """Trains `method` on the annotations in `stores`.

    Args:
        method: The engine's method. One that is no `OnlineMethod` learns nothing.
        stores: Its state.
        scans: The scans.
        predictions: The cases' predictions, which training starts from and replaces.
        threads: The background threads. The idle one, which consolidates, is suspended during a training round.
        timer: Receives the duration of each round. If it says that rounds are slow, background training yields to
            requests at each layer of the network, and not only at each step.
        frozen: Whether to learn nothing.

    Attributes:
        lock: Held during a training round. Acquire it before the stores' lock.
        is_enabled: Whether anything is learned.
        last_failure: The cause of the last failed update, or an empty string.
    """

    def __init__(
        self,
        method: Predictor,
        stores: Stores,
        scans: ScanCache,
        predictions: PredictionCache,
        threads: BackgroundThreads,
        timer: RoundTimer,
        *,
        frozen: bool,
    ) -> None:
        self.lock = threading.RLock()
        self.last_failure = ""
        self._method = method
        self._stores = stores
        self._versions = stores.versions
        self._scans = scans
        self._predictions = predictions
        self._threads = threads
        self._timer = timer
        self._running_round: RunningRound | None = None
        self.is_enabled = isinstance(method, OnlineMethod) and not frozen
        # It counts the changes that make running training obsolete.
        self._invalidation_count = 0
        # By scan id: the last annotation of a round that failed in the background.
        self._failed_annotation_ids: dict[int, int] = {}

    def is_pending(self, scan_id: int) -> bool:
        """Return whether `scan_id` has annotations that are still to be learned."""
        last_id = self._stores.annotations.get_last_id(scan_id)
        has_failed = self._failed_annotation_ids.get(scan_id) == last_id
        return self.is_enabled and not has_failed and last_id > self._versions.get_last_learned_id(scan_id)

    def has_pending_answers(self, scan_id: int, *, first_id: int = 0) -> bool:
        """Return whether `scan_id` has pending annotations, from `first_id` on, that would change its mask."""
        after_id = max(self._versions.get_last_learned_id(scan_id), first_id - 1)
        return self._stores.annotations.count_answers(scan_id, after_id=after_id) > 0

    def has_overdue_work(self) -> bool:
        """Return whether `process_overdue_work` would train."""
        is_consolidation_overdue = self._versions.get_current().unconsolidated_count >= OVERDUE_CASE_COUNT
        return self._find_pending_scan() is not None or (self.is_enabled and is_consolidation_overdue)

    def get_progress(self, scan_id: int | None = None) -> LearningProgress | None:
        """Return the progress on `scan_id`, or by default on the scan that is learned now or next, if it is pending."""
        running_round = self._running_round
        if scan_id is None:
            record = running_round or self._find_pending_scan()
            return self.get_progress(record.scan_id) if record else None
        if not self.is_pending(scan_id):
            return None
        changes_mask = self.has_pending_answers(scan_id) and self._stores.labels.find_label(scan_id) is None
        if running_round is None or running_round.scan_id != scan_id:
            is_queued = not self._threads.adaptation.is_idle
            return LearningProgress(state="queued" if is_queued else "stored", changes_mask=changes_mask)
        return LearningProgress(
            state="running",
            changes_mask=changes_mask,
            fraction=running_round.fraction,
            remaining_seconds=running_round.remaining_seconds,
        )

    def adapt(self, loaded_scan: LoadedScan, last_annotation_id: int | None = None) -> None:
        """Learn the new annotations of `loaded_scan`, up to `last_annotation_id` if that is given.

        Raises:
            AdaptationError: If training fails. No version is added.
        """
        scan_id = self._scans.get_scan_id(loaded_scan)

        def find_last_unlearned_id() -> int:
            last_id = last_annotation_id or self._stores.annotations.get_last_id(scan_id)
            return last_id if last_id > self._versions.get_last_learned_id(scan_id) else 0

        # This check precedes the lock, so that a case with nothing to learn does not wait for another's round.
        if not self.is_enabled or loaded_scan.volume is None or not find_last_unlearned_id():
            return
        with self._run_exclusively():
            while last_id := find_last_unlearned_id():
                if self._run_round(loaded_scan, scan_id, last_id):
                    break

    def adapt_unsupervised(self, loaded_scan: LoadedScan) -> None:
        """Learn from `loaded_scan` with or without annotations, if the method can."""
        if self.is_enabled and isinstance(self._method, UnsupervisedMethod) and loaded_scan.volume is not None:
            scan_id = self._scans.get_scan_id(loaded_scan)
            with self._run_exclusively():
                self._run_round(loaded_scan, scan_id, self._stores.annotations.get_last_id(scan_id))

    def process_pending_annotations(self) -> bool:
        """Learn one case with pending annotations, and return whether there was one.

        A case that fails is not tried again until it gets a new annotation, or until `clear_failures`.
        """
        record = self._find_pending_scan()
        if record is None:
            return False
        last_id = self._stores.annotations.get_last_id(record.scan_id)
        is_learned = False
        try:
            with suppress(AdaptationError, ServiceUnavailableError):
                loaded_scan = self._scans.load_if_unchanged(record)
                if loaded_scan is not None and loaded_scan.volume is not None:
                    self.adapt(loaded_scan)
                    is_learned = True
        finally:
            if not is_learned:
                self._failed_annotation_ids[record.scan_id] = last_id
        return True

    def process_all_annotations(self) -> None:
        """Learn every case with pending annotations."""
        while self.process_pending_annotations():
            pass

    def process_overdue_work(self) -> None:
        """Do a bounded part of what the background threads would, for an engine that has none."""
        for _ in range(OVERDUE_CASE_COUNT):
            self.process_pending_annotations()
        if self._versions.get_current().unconsolidated_count >= OVERDUE_CASE_COUNT:
            with suppress(AdaptationError):
                self.consolidate()

    def clear_failures(self) -> None:
        """Let `process_pending_annotations` try the failed cases again."""
        self._failed_annotation_ids.clear()

    def consolidate(self) -> bool:
        """Train on the replay buffer, which helps only later cases. Return whether there was anything to do.

        Raises:
            AdaptationError: If training fails. No version is added.
        """
        with self._stores.lock:
            version = self._versions.get_current()
            invalidation_count = self._invalidation_count
            if not self.is_enabled or not version.unconsolidated_count or not isinstance(self._method, ReplayMethod):
                return False
            replay_buffer = StoredReplayBuffer(self._scans, self._stores, version.id)
        is_overdue = version.unconsolidated_count >= OVERDUE_CASE_COUNT
        is_starved = version.unconsolidated_count >= 2 * OVERDUE_CASE_COUNT

        def cancel_if_obsolete() -> None:
            is_superseded = not is_overdue and self._versions.get_current_id() != version.id
            if is_superseded or self._invalidation_count != invalidation_count:
                raise JobCancelledError

        def yield_at_step() -> None:
            self._threads.idle.yield_to_requests(block=not is_starved)
            cancel_if_obsolete()

        def yield_at_layer() -> None:
            # Waiting here for a round would hold this step's activations beside the round's.
            self._threads.adaptation.wait_until_resumed()
            self._threads.idle.yield_to_requests(block=False)
            if self._running_round is not None and not is_overdue:
                raise JobCancelledError

        yields_at_layers = self._timer.is_slow and self._threads.idle.is_current_thread
        with suppress(JobCancelledError), self._handle_adaptation_errors():
            with call_at_layers(yield_at_layer, is_enabled=yields_at_layers):
                shared_state = self._method.consolidate(version.shared_state, replay_buffer, yield_at_step)
            with self.lock, self._stores.lock:
                cancel_if_obsolete()
                self._versions.add_consolidated(_rebase(version, shared_state, self._versions.get_current()))
        return True

    def undo(self, scan_id: int, annotation_id: int) -> bool:
        """Undo `annotation_id` of `scan_id`, and drop what was learned from it. Return whether it was in effect."""
        with self._stores.transaction():
            if not self._stores.annotations.undo(scan_id, annotation_id):
                return False
            self._unlearn(scan_id, annotation_id)
            if not self._stores.annotations.get_last_id(scan_id):
                self._versions.unpin_mask(scan_id)
        return True

    def convert_corrections_to_answers(self, scan_id: int) -> None:
        """Make the next round on `scan_id` apply its corrections to the whole mask."""
        with self._stores.transaction():
            records = self._stores.annotations.list_records(scan_id)
            correction_ids = [record.id for record in records if record.is_correction]
            if correction_ids:
                self._stores.annotations.convert_corrections_to_answers(scan_id)
                self._unlearn(scan_id, correction_ids[0])
                self._versions.unpin_mask(scan_id)

    def roll_back(self, version_id: int) -> None:
        """Serve the state of `version_id` again, as a new version."""
        with self._stores.lock:
            self._versions.roll_back(version_id)
            self.invalidate()

    def invalidate(self) -> None:
        """Discard cached predictions, and the result of any training that is running."""
        with self._stores.lock:
            self._invalidation_count += 1
            self._predictions.clear()

    def _find_pending_scan(self) -> ScanRecord | None:
        return next((scan for scan in self._versions.list_pending_scans() if self.is_pending(scan.scan_id)), None)

    def _unlearn(self, scan_id: int, annotation_id: int) -> None:
        was_learned = annotation_id <= self._versions.get_last_learned_id(scan_id)
        running = self._running_round
        is_in_round = running is not None and running.scan_id == scan_id and annotation_id <= running.last_annotation_id
        self._versions.unlearn(scan_id, annotation_id, revert_shared_state=self.is_enabled)
        if was_learned or is_in_round:
            self._invalidation_count += 1

    def _run_round(self, loaded_scan: LoadedScan, scan_id: int, last_annotation_id: int) -> bool:
        """Return False if an undo, a rollback or newer answers made the round obsolete."""
        worker = self._threads.adaptation
        try:
            with call_at_layers(worker.yield_to_requests, is_enabled=self._timer.is_slow and worker.is_current_thread):
                self._train_and_store(loaded_scan, scan_id, last_annotation_id)
        except _ObsoleteRoundError:
            return False
        finally:
            self._running_round = None
        return True

    def _is_superseded(self, running_round: RunningRound) -> bool:
        if not self._threads.adaptation.is_current_thread or running_round.fraction > MAX_RESTART_FRACTION:
            return False
        later_count = self._stores.annotations.count_answers(
            running_round.scan_id, after_id=running_round.last_annotation_id
        )
        return later_count > running_round.answer_count

    def _train_and_store(self, loaded_scan: LoadedScan, scan_id: int, last_annotation_id: int) -> None:
        assert isinstance(self._method, OnlineMethod)
        annotation_store = self._stores.annotations
        with self._stores.lock:
            invalidation_count = self._invalidation_count
            base = self._versions.get_base(scan_id)
            records = [record for record in annotation_store.list_records(scan_id) if record.id <= last_annotation_id]
            pinned_mask = self._versions.find_pinned_mask(scan_id, loaded_scan.scan.shape)
            # The newest annotation that the predicted mask reflects.
            reflected_id = (
                pinned_mask.last_annotation_id if pinned_mask else self._versions.get_last_learned_id(scan_id)
            )
            answer_count = annotation_store.count_answers(scan_id, after_id=reflected_id, last_id=last_annotation_id)
            self._running_round = running_round = RunningRound(scan_id, last_annotation_id, answer_count)
        keeps_mask = last_annotation_id > reflected_id and not answer_count

        def yield_to_requests() -> None:
            self._threads.adaptation.yield_to_requests()
            if self._invalidation_count != invalidation_count:
                raise _ObsoleteRoundError

        def report_steps(completed_count: int, total_count: int) -> None:
            yield_to_requests()
            running_round.record_steps(completed_count, total_count)
            if self._is_superseded(running_round):
                raise _ObsoleteRoundError

        entry = self._predictions.prefetch(loaded_scan, scan_id, yield_to_requests, allow_outdated=keeps_mask)
        previous = entry.cached_prediction
        running_round.record_steps(0, 1)
        stopwatch = Stopwatch()
        annotations = merge_points(resolve_background(records, previous.mask, loaded_scan.scan))
        case = replace(previous.case, annotations=annotations)
        result = self._method.adapt(
            replace(case, progress_callback=report_steps), previous.prediction, base.shared_state
        )
        case = replace(case, case_state=result.case_state)
        updated = self._predictions.predict(self._method, loaded_scan.case_id, case, result.shared_state)
        mask = previous.mask if keeps_mask else updated.mask
        # A round without a step, as on an absent class alone, says nothing about the others.
        if len(annotations) or isinstance(self._method, UnsupervisedMethod):
            self._timer.add_round(stopwatch.read_seconds())

        with self._stores.lock:
            if self._invalidation_count != invalidation_count:
                raise _ObsoleteRoundError
            with self._stores.transaction():
                version_id = self._versions.add_round(
                    scan_id,
                    last_annotation_id,
                    result,
                    mask,
                    base=base,
                    needs_consolidation=isinstance(self._method, ReplayMethod),
                    method_status=self._method.get_status(result.shared_state),
                )
                annotation_store.mark_round_end(last_annotation_id)
                if keeps_mask:
                    self._versions.pin_mask(scan_id, PinnedMask(mask, previous.mask_version_id, reflected_id))
                else:
                    self._versions.unpin_mask(scan_id)
            mask_version_id = previous.mask_version_id if keeps_mask else version_id
            updated = replace(updated, mask=mask, mask_version_id=mask_version_id)
            self._predictions.put(scan_id, updated, is_pinned=keeps_mask)

    @contextmanager
    def _run_exclusively(self) -> Iterator[None]:
        with self._threads.idle.suspend(), self.lock, self._handle_adaptation_errors():
            yield
        self._threads.idle.wake()

    @contextmanager
    def _handle_adaptation_errors(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, MemoryError, FloatingPointError, OSError, sqlite3.Error) as error:
            self.last_failure = f"{type(error).__name__}: {error}"[:MAX_FAILURE_LENGTH]
            logger.error("An update failed. %s", self.last_failure)
            # The failed update's frames hold its tensors.
            traceback.clear_frames(error.__traceback__)
            raise AdaptationError(
                f"The answers are stored, but learning failed ({self.last_failure}). "
                "The last good version keeps serving."
            ) from None


def _rebase(start: ModelVersion, consolidated_state: TensorDict, current: ModelVersion) -> ModelVersion:
    """Return the version that follows `current`, given that consolidation turned `start` into `consolidated_state`.

    If rounds were added meanwhile, the tensors that consolidation changed replace theirs, and the others are kept.
    """
    if current.id == start.id:
        return replace(current, unconsolidated_count=0, shared_state=consolidated_state)
    shared_state = dict(current.shared_state)
    for key in start.shared_state.keys() - consolidated_state.keys():
        shared_state.pop(key, None)
    for key, tensor in consolidated_state.items():
        if key not in start.shared_state or not torch.equal(tensor, start.shared_state[key]):
            shared_state[key] = tensor
    # Without a scan, the next round builds on this version rather than on the one from which its case began.
    unconsolidated_count = max(1, current.unconsolidated_count - start.unconsolidated_count)
    return ModelVersion(unconsolidated_count=unconsolidated_count, shared_state=shared_state)
