import itertools

import pytest

from adaptlabel.io.images import read_scan
from adaptlabel.methods.interactive import fine_tuning
from adaptlabel.workflows import estimate_times
from support.helpers import TINY_STUDIES
from support.workspace import load_tiny_model

TICK_SECONDS = 10
STEP_COUNT = 50


@pytest.fixture
def times(monkeypatch):
    """Each reading of the clock advances it, so that every pass and every step takes one tick."""
    monkeypatch.setattr(fine_tuning, "compute_step_count", lambda *arguments: STEP_COUNT)
    ticks = itertools.count(step=TICK_SECONDS)
    monkeypatch.setattr(estimate_times._ProgressClock, "read_seconds", lambda clock: next(ticks))
    return estimate_times.estimate_times(load_tiny_model(), read_scan(TINY_STUDIES / "a.nii.gz"))


def test_round_counts_every_step(times):
    assert times.round_seconds / TICK_SECONDS == pytest.approx(STEP_COUNT, abs=2)


def test_unfamiliar_scan_takes_longer(times):
    assert times.max_initial_seconds > times.initial_seconds
