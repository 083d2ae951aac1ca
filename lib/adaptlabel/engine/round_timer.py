"""Estimating how long a training round takes, to decide whether a request waits for it."""

import json
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError

from adaptlabel.methods.base import Predictor
from adaptlabel.utils.filesystem import replace_atomically

TIMINGS_FILE = "timings.json"
# The cost of a round in passes over a scan, by the network's number of dimensions, until a round has been measured.
PASSES_PER_ROUND = {2: 8, 3: 24}
# Until a pass has been measured, a network with more parameters than this counts as slow on a CPU.
MAX_FAST_PARAMETER_COUNT = 10_000_000
# The first round of a process also imports the optimizer, and may evaluate the initial ensemble again.
FIRST_ROUND_FACTOR = 0.5
SAMPLE_COUNT = 2


class _Timings(BaseModel):
    """The newest measurements in seconds, and the method, model and device that `setup` says they belong to."""

    setup: str
    pass_seconds: list[float] = []
    round_seconds: list[float] = []


class RoundTimer:
    """Measures the passes and training rounds of `method`.

    Durations are the CPU time of the computing thread. On an idle machine that is the elapsed time, on a GPU too, and
    it does not grow with the machine's load. So a busy moment does not change how requests are answered.

    Args:
        method: The engine's method.
        state_directory: Keeps the measurements of a slow model for the next start. With None, nothing is kept.

    Attributes:
        max_wait_seconds: The shortest round for which requests do not wait.
    """

    def __init__(self, method: Predictor, state_directory: Path | None) -> None:
        self.max_wait_seconds = math.inf
        model = method.model
        self._passes_per_round = PASSES_PER_ROUND[model.spec.sliding_window.dimensions]
        parameter_count = sum(tensor.numel() for tensor in model.source_weights.values())
        self._is_large = model.device.torch_device.type == "cpu" and parameter_count > MAX_FAST_PARAMETER_COUNT
        self._path = None if state_directory is None else state_directory / TIMINGS_FILE
        setup = [method.name, model.configuration_fingerprint, str(model.device), torch.get_num_threads()]
        self._timings = self._load(json.dumps(setup))
        self._has_measured_round = False
        self._lock = threading.Lock()

    @property
    def is_slow(self) -> bool:
        """Whether a round is expected to take too long for a request to wait for it."""
        return math.isfinite(self.max_wait_seconds) and self.estimate_round_seconds() >= self.max_wait_seconds

    def estimate_round_seconds(self) -> float:
        """Return the expected duration of a round. Before any measurement it is infinite or 0."""
        if self._timings.round_seconds:
            return min(self._timings.round_seconds)
        if self._timings.pass_seconds:
            return self._passes_per_round * min(self._timings.pass_seconds)
        return math.inf if self._is_large else 0

    def add_pass(self, seconds: float) -> None:
        """Record that one pass over a scan took `seconds`."""
        with self._update():
            self._timings.pass_seconds = [*self._timings.pass_seconds, seconds][-SAMPLE_COUNT:]

    def add_round(self, seconds: float) -> None:
        """Record that a round took `seconds`."""
        with self._update():
            factor = 1 if self._has_measured_round else FIRST_ROUND_FACTOR
            self._timings.round_seconds = [*self._timings.round_seconds, factor * seconds][-SAMPLE_COUNT:]
            self._has_measured_round = True

    @contextmanager
    def _update(self) -> Iterator[None]:
        with self._lock:
            was_slow = self.is_slow
            yield
            if self._path is not None and (was_slow or self.is_slow):
                # The file only saves a measurement after a restart, so a full disk must not fail the request.
                with suppress(OSError), replace_atomically(self._path) as temporary_path:
                    temporary_path.write_text(self._timings.model_dump_json())

    def _load(self, setup: str) -> _Timings:
        if self._path is not None:
            with suppress(OSError, ValidationError):
                timings = _Timings.model_validate_json(self._path.read_bytes())
                if timings.setup == setup:
                    return timings
        return _Timings(setup=setup)


class Stopwatch:
    """Measures the CPU time of the calling thread since its creation."""

    def __init__(self) -> None:
        self._start_seconds = time.thread_time()

    def read_seconds(self) -> float:
        """Return the CPU seconds so far. Call it on the thread that created this object."""
        return time.thread_time() - self._start_seconds
