"""Predicting how long the default method takes on this device, from one prediction and a few training steps."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Scan
from adaptlabel.methods.base import CaseInput, OnlineMethod, Prediction
from adaptlabel.methods.registry import DEFAULT_METHOD, create_method
from adaptlabel.models.source_model import SourceModel

# The first step allocates memory and selects kernels. Later ones are timed until this many seconds have passed.
STEP_TIMING_SECONDS = 1


@dataclass(frozen=True)
class TimeEstimate:
    """Elapsed seconds for one scan.

    Attributes:
        initial_seconds: The initial prediction and its queries, if the scan needs no intensity correction.
        max_initial_seconds: The same with every member of the ensemble.
        round_seconds: One round of training, with the prediction after it.
    """

    initial_seconds: float
    max_initial_seconds: float
    round_seconds: float


class _EnoughStepsError(Exception):
    """Cancels training once enough steps are timed."""


class _ProgressClock:
    """A progress callback that records when each count is reached on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.times: dict[int, float] = {}
        self.total_count = 0

    def read_seconds(self) -> float:
        """Return a monotonic time, once the device has finished its work."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    def record_progress(self, completed_count: int, total_count: int) -> None:
        """Record that `completed_count` of `total_count` passes or steps are done."""
        self.times[completed_count] = self.read_seconds()
        self.total_count = total_count


def estimate_times(model: SourceModel, scan: Scan) -> TimeEstimate:
    """Return the times of the default method with `model` on `scan`. It takes about as long as five passes."""
    method = create_method(DEFAULT_METHOD, model, {"without": "intensity_curves,bias_field"})
    assert isinstance(method, OnlineMethod)
    clock = _ProgressClock(model.device.torch_device)
    case = CaseInput(scan.fingerprint, model.preprocess(scan), progress_callback=clock.record_progress)

    start_time = clock.read_seconds()
    prediction = method.predict(case, {})
    case.volume.compute_mask(prediction.logits)
    method.select_queries(case, prediction, {}, 1)
    initial_seconds = clock.read_seconds() - start_time
    pass_count = max(clock.times)
    pass_seconds = (clock.times[pass_count] - start_time) / pass_count

    return TimeEstimate(
        initial_seconds=initial_seconds,
        max_initial_seconds=initial_seconds + (clock.total_count - pass_count) * pass_seconds,
        round_seconds=_estimate_training(method, case, prediction) + initial_seconds - (pass_count - 1) * pass_seconds,
    )


def _estimate_training(method: OnlineMethod, case: CaseInput, prediction: Prediction) -> float:
    """Return the seconds of all steps of a round, from the first steps on an arbitrary annotation of `case`."""
    clock = _ProgressClock(method.model.device.torch_device)

    def record_step(completed_count: int, total_count: int) -> None:
        clock.record_progress(completed_count, total_count)
        if completed_count > 1 and clock.times[completed_count] - clock.times[1] >= STEP_TIMING_SECONDS:
            raise _EnoughStepsError

    slice_count, _, height, width = case.volume.slices.shape
    center = case.volume.slices.new_tensor([[slice_count // 2, height // 2, width // 2]])
    annotations = Annotations(case.volume.find_nearest_voxels(center), np.array([method.model.values[1]], np.uint8))
    with suppress(_EnoughStepsError):
        method.adapt(replace(case, annotations=annotations, progress_callback=record_step), prediction, {})
    step_count = max(clock.times)
    return clock.total_count * (clock.times[step_count] - clock.times[1]) / (step_count - 1)
