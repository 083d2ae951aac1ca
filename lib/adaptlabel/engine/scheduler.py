"""When training runs: inside a request if a round is short, and otherwise in the background."""

import math
from collections import deque
from contextlib import suppress

from adaptlabel.engine.background_worker import BackgroundThreads
from adaptlabel.engine.layer_callback import call_at_layers
from adaptlabel.engine.prediction_cache import PredictionCache
from adaptlabel.engine.round_timer import RoundTimer
from adaptlabel.engine.scan_cache import LoadedScan, ScanCache
from adaptlabel.engine.segmenter import DEFAULT_QUERY_COUNT
from adaptlabel.engine.trainer import Trainer
from adaptlabel.engine.worklist import Worklist
from adaptlabel.methods.base import OnlineMethod, Predictor, UnsupervisedMethod
from adaptlabel.utils.errors import AdaptationError, AdaptLabelError


class Scheduler:
    """Decides whether a caller waits for `trainer`, and gives `threads` their jobs.

    Args:
        method: The engine's method.
        scans: The scans.
        predictions: The cases' predictions, to which the next case's is added ahead of time.
        trainer: Runs rounds and consolidation.
        worklist: Scores cases, and predicts the next one.
        threads: The background threads. A slow model starts them if the engine's owner has not.
        timer: Says whether the model is slow.
    """

    def __init__(
        self,
        method: Predictor,
        scans: ScanCache,
        predictions: PredictionCache,
        trainer: Trainer,
        worklist: Worklist,
        threads: BackgroundThreads,
        timer: RoundTimer,
    ) -> None:
        self._method = method
        self._scans = scans
        self._predictions = predictions
        self._trainer = trainer
        self._worklist = worklist
        self._threads = threads
        self._timer = timer
        self._has_deferred_corrections = False
        self._finished_scans: deque[LoadedScan] = deque()

    def start(self) -> None:
        """Start to learn, consolidate, score cases and prepare the next case in the background."""
        self._threads.adaptation.start(self._trainer.process_pending_annotations, self._process_finished_scan)
        self._threads.idle.start(self._trainer.consolidate, self._process_next_scan, self._prefetch_next_case)

    def adapt(self, loaded_scan: LoadedScan, *, wait: bool | None = None, annotation_id: int | None = None) -> None:
        """Learn the stored annotations of `loaded_scan`, now or later.

        Args:
            loaded_scan: The case.
            wait: Whether to learn now. With None, that is done if the model is fast and the mask would change.
            annotation_id: What the caller has just stored. A correction does not wait for earlier answers.

        Raises:
            AdaptationError: If learning now fails.
        """
        is_inline = wait
        if wait is None:
            is_deferrable = self._threads.adaptation.is_started or math.isfinite(self._timer.max_wait_seconds)
            scan_id = self._scans.get_scan_id(loaded_scan)
            needs_new_mask = self._trainer.has_pending_answers(scan_id, first_id=annotation_id or 0)
            is_inline = not self._timer.is_slow and (needs_new_mask or not is_deferrable)
        if is_inline:
            self._trainer.adapt(loaded_scan)
        elif self._timer.is_slow or wait is not None or self._threads.adaptation.is_started:
            self.schedule()
        else:
            # They are learned before the next new case or on closing, so that a script's results are repeatable.
            self._has_deferred_corrections = True

    def process_deferred_corrections(self) -> None:
        """Learn the corrections that `adapt` has put off for want of a background thread, unless that takes long."""
        if self._has_deferred_corrections and not self._timer.is_slow and not self._threads.adaptation.is_started:
            self._has_deferred_corrections = False
            self._trainer.process_all_annotations()

    def adapt_to_answers(self, loaded_scan: LoadedScan) -> None:
        """Like `adapt`, but only if `loaded_scan` has answers that are not learned."""
        if self._trainer.has_pending_answers(self._scans.get_scan_id(loaded_scan)):
            self.adapt(loaded_scan)

    def schedule(self) -> None:
        """Have the background learn all stored annotations, and start its threads for that if they do not run."""
        if not self._threads.adaptation.is_started:
            self._threads.adaptation.start(self._trainer.process_pending_annotations, self._process_finished_scan)
            self._threads.idle.start(self._trainer.consolidate)
        self._threads.adaptation.wake()

    def process_overdue_work(self) -> None:
        """Before a new case, do the training that no background thread does, or start those threads if it is slow."""
        if self._threads.adaptation.is_started:
            return
        if not self._timer.is_slow:
            self._trainer.process_overdue_work()
        elif self._trainer.has_overdue_work():
            self.schedule()

    def finish_case(self, loaded_scan: LoadedScan) -> None:
        """Let a method that needs no annotations adapt to `loaded_scan`, which was approved."""
        if self._timer.is_slow and isinstance(self._method, UnsupervisedMethod):
            self._finished_scans.append(loaded_scan)
            self.schedule()
        else:
            self._adapt_unsupervised(loaded_scan)
        self._threads.wake()

    def _adapt_unsupervised(self, loaded_scan: LoadedScan) -> None:
        # The label stands even if learning fails, and the status reports the failure.
        with suppress(AdaptationError):
            self._trainer.adapt_unsupervised(loaded_scan)

    def _process_finished_scan(self) -> bool:
        if not self._finished_scans:
            return False
        self._adapt_unsupervised(self._finished_scans.popleft())
        return True

    def _process_next_scan(self) -> bool:
        with call_at_layers(self._threads.idle.yield_to_requests, is_enabled=self._timer.is_slow):
            return self._worklist.process_next_scan()

    def _prefetch_next_case(self) -> bool:
        """Predict the case that is likely to be opened next. As a background job, it never reports further work."""
        case_id = self._worklist.predict_next_case_id() if isinstance(self._method, OnlineMethod) else None
        if case_id is not None:
            yield_to_requests = self._threads.idle.yield_to_requests
            with suppress(AdaptLabelError, OSError), call_at_layers(yield_to_requests, is_enabled=self._timer.is_slow):
                loaded_scan = self._scans.load(case_id)
                scan_id = self._scans.get_scan_id(loaded_scan)
                entry = self._predictions.prefetch(loaded_scan, scan_id, yield_to_requests)
                entry.cached_prediction.select_queries(DEFAULT_QUERY_COUNT)
        return False
