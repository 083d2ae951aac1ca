"""Each case's prediction under the current model version and the annotations that were learned."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from cachetools import LRUCache

from adaptlabel.engine.partial_background import resolve_background
from adaptlabel.engine.policy_search import PolicySearchRunner
from adaptlabel.engine.results import CachedPrediction
from adaptlabel.engine.round_timer import RoundTimer, Stopwatch
from adaptlabel.engine.scan_cache import LoadedScan
from adaptlabel.methods.base import CaseInput, OnlineMethod, Predictor, TensorDict, TestTimeOptimizer
from adaptlabel.storage.annotation_store import merge_points
from adaptlabel.storage.stores import Stores
from adaptlabel.storage.version_store import TrainingRound

CACHE_BYTES = 512 << 20
MAX_CACHED_PREDICTIONS = 8


@dataclass(frozen=True)
class CacheEntry:
    """A prediction, the model version under which it was made, and the training round that it reflects."""

    cached_prediction: CachedPrediction
    version_id: int
    training_round: TrainingRound | None
    is_pinned: bool


class PredictionCache:
    """Runs `method`, and keeps one prediction for each of the most recent scans. It never waits for training.

    Args:
        method: The engine's method.
        stores: Its state.
        policy_search: Runs a method that optimizes itself on each scan.
        timer: Receives the duration of a pass.
        frozen: Whether to ignore what was learned on a case itself.
    """

    def __init__(
        self, method: Predictor, stores: Stores, policy_search: PolicySearchRunner, timer: RoundTimer, *, frozen: bool
    ) -> None:
        self._timer = timer
        self._method = method
        self._stores = stores
        self._policy_search = policy_search
        self._frozen = frozen
        self._entries = LRUCache[int, CacheEntry](CACHE_BYTES, _compute_cache_cost)
        self._entries_lock = threading.Lock()
        # Requests run the network one at a time, which bounds memory.
        self._inference_lock = threading.Lock()

    def get(self, loaded_scan: LoadedScan, scan_id: int, *, allow_outdated: bool = False) -> CacheEntry:
        """Return the prediction for `loaded_scan`, which is not blank and has the row id `scan_id`.

        With `allow_outdated`, a cached prediction of an earlier model version will do.
        """
        return self._get(loaded_scan, scan_id, allow_outdated=allow_outdated)

    def find(self, scan_id: int, *, allow_outdated: bool) -> CacheEntry | None:
        """Return what `get` would for `scan_id` and `allow_outdated`, or None if that needs the network."""
        with self._stores.lock, self._entries_lock:
            entry = self._entries.get(scan_id)
            if entry is None or entry.training_round != self._find_round(scan_id):
                return None
            is_current = entry.is_pinned or entry.version_id == self._stores.versions.get_current_id()
            return entry if is_current or allow_outdated else None

    def prefetch(
        self,
        loaded_scan: LoadedScan,
        scan_id: int,
        yield_to_requests: Callable[[], None],
        *,
        allow_outdated: bool = False,
    ) -> CacheEntry:
        """Like `get`, but call `yield_to_requests` between passes, and hold up no request."""
        return self._get(loaded_scan, scan_id, allow_outdated=allow_outdated, yield_to_requests=yield_to_requests)

    def put(self, scan_id: int, cached_prediction: CachedPrediction, *, is_pinned: bool) -> None:
        """Keep `cached_prediction`, which the training round that was just stored made for `scan_id`."""
        entry = CacheEntry(
            cached_prediction, self._stores.versions.get_current_id(), self._find_round(scan_id), is_pinned
        )
        with self._entries_lock:
            self._entries[scan_id] = entry

    def clear(self) -> None:
        """Drop all predictions."""
        with self._entries_lock:
            self._entries.clear()

    def predict(self, method: Predictor, case_id: str, case: CaseInput, shared_state: TensorDict) -> CachedPrediction:
        """Run `method` with `shared_state` on `case`, whose id is `case_id`, without caching."""
        if isinstance(method, TestTimeOptimizer):
            prediction = self._policy_search.predict(method, case_id, case)
        else:
            prediction = method.predict(case, shared_state)
        mask = case.volume.compute_mask(prediction.logits) if prediction.mask is None else prediction.mask
        return CachedPrediction(method, case, shared_state, prediction, mask)

    def _get(
        self,
        loaded_scan: LoadedScan,
        scan_id: int,
        *,
        allow_outdated: bool,
        yield_to_requests: Callable[[], None] | None = None,
    ) -> CacheEntry:
        assert loaded_scan.volume is not None
        versions = self._stores.versions
        shape = loaded_scan.scan.shape
        case = CaseInput(loaded_scan.scan.fingerprint, loaded_scan.volume)
        with self._stores.lock:
            if entry := self.find(scan_id, allow_outdated=allow_outdated):
                return entry
            version = versions.get_current()
            training_round = self._find_round(scan_id)
            pinned_mask = None if self._frozen else versions.find_pinned_mask(scan_id, shape)
            case_state = versions.load_case_state(training_round) if training_round else {}
            round_mask = versions.load_round_mask(training_round, shape) if training_round else None
            if training_round and round_mask is not None:
                records = self._stores.annotations.list_records(scan_id)
                records = resolve_background(records, round_mask, loaded_scan.scan)
                annotations = merge_points(records, training_round.last_annotation_id)
                case = replace(case, annotations=annotations, case_state=case_state or {})

        if yield_to_requests is None:
            with self._inference_lock:
                cached = self._predict_timed(loaded_scan.case_id, case, version.shared_state, lambda: None)
        else:
            cached = self._predict_timed(loaded_scan.case_id, case, version.shared_state, yield_to_requests)

        if pinned_mask is not None:
            cached = replace(cached, mask=pinned_mask.mask, mask_version_id=pinned_mask.version_id)
        # An old case's state is pruned, but the mask that its annotator last saw is kept.
        elif (
            training_round
            and round_mask is not None
            and (case_state is None or np.array_equal(round_mask, cached.mask))
        ):
            cached = replace(cached, mask=round_mask, mask_version_id=training_round.version_id)
        else:
            cached = replace(cached, mask_version_id=version.id)
        entry = CacheEntry(cached, version.id, training_round, is_pinned=pinned_mask is not None)
        with self._entries_lock:
            self._entries[scan_id] = entry
        return entry

    def _predict_timed(
        self, case_id: str, case: CaseInput, shared_state: TensorDict, after_pass: Callable[[], None]
    ) -> CachedPrediction:
        pass_count = 0

        def count_pass(completed_count: int, total_count: int) -> None:
            nonlocal pass_count
            pass_count = completed_count
            after_pass()

        stopwatch = Stopwatch()
        cached = self.predict(self._method, case_id, replace(case, progress_callback=count_pass), shared_state)
        if isinstance(self._method, OnlineMethod):
            self._timer.add_pass(stopwatch.read_seconds() / max(pass_count, 1))
        return replace(cached, case=case)

    def _find_round(self, scan_id: int) -> TrainingRound | None:
        """An unsupervised round has no annotations, and leaves no state that the case itself uses."""
        training_round = None if self._frozen else self._stores.versions.find_round(scan_id)
        return training_round if training_round and training_round.last_annotation_id else None


def _compute_cache_cost(entry: CacheEntry) -> int:
    """A prediction larger than the whole cache takes all of it, and a small one no less than its share."""
    byte_count = 2 * entry.cached_prediction.prediction.logits.nbytes
    return min(max(byte_count, CACHE_BYTES // MAX_CACHED_PREDICTIONS), CACHE_BYTES)
