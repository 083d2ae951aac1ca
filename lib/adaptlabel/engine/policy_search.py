"""Running, storing and cancelling the searches of a method that optimizes itself on each scan."""

import threading
from dataclasses import replace
from typing import Any

from adaptlabel.methods.base import CaseInput, Prediction, Predictor
from adaptlabel.storage.policy_store import SHARED_POLICIES, PolicyStore
from adaptlabel.utils.errors import ServiceUnavailableError


class PolicySearchRunner:
    """Runs one search at a time. A scan keeps its policies, so that it always gets the same mask.

    Args:
        policy_store: Where policies are kept.
        frozen: Whether the shared policies, once found, stay as they are.

    Attributes:
        progress: The running search's `case`, `done` and `total`, or None.
    """

    def __init__(self, policy_store: PolicyStore, *, frozen: bool) -> None:
        self.progress: dict[str, Any] | None = None
        self._policy_store = policy_store
        self._frozen = frozen
        self._lock = threading.Lock()
        self._is_cancelled = False

    def predict(self, method: Predictor, case_id: str, case: CaseInput) -> Prediction:
        """Return the prediction of `method` for `case`, reporting progress under `case_id`.

        Raises:
            ServiceUnavailableError: If the search was cancelled.
        """
        # This key is stored, so it depends on the released option names and defaults.
        method_key = f"{method.name} {method.config.model_dump_json(exclude_defaults=True)}"

        def report_progress(completed_count: int, total_count: int) -> None:
            self.progress = {"case": case_id, "done": completed_count, "total": total_count}
            if self._is_cancelled:
                raise ServiceUnavailableError("The search was cancelled. The stored policies are unchanged.")

        with self._lock:
            case_state = self._policy_store.load(method_key, case.fingerprint)
            shared_state = self._policy_store.load(method_key, SHARED_POLICIES)
            search_case = replace(case, case_state=case_state, progress_callback=report_progress)
            self._is_cancelled = False
            try:
                prediction = method.predict(search_case, shared_state)
            finally:
                self.progress = None
            if not case_state:
                new_states = {case.fingerprint: prediction.case_state}
                if not (self._frozen and shared_state):
                    new_states[SHARED_POLICIES] = prediction.shared_state
                self._policy_store.save(method_key, new_states)
        return prediction

    def cancel(self) -> None:
        """Cancel the running search."""
        self._is_cancelled = True
