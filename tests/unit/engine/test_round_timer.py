import pytest

from adaptlabel.engine import round_timer
from adaptlabel.engine.round_timer import RoundTimer
from support.workspace import ShiftingMethod, load_tiny_model


def create_timer(state_directory=None):
    timer = RoundTimer(ShiftingMethod(load_tiny_model()), state_directory)
    timer.max_wait_seconds = 10
    return timer


def test_large_network_is_slow_until_measured(monkeypatch):
    monkeypatch.setattr(round_timer, "MAX_FAST_PARAMETER_COUNT", 1)

    assert create_timer().is_slow


@pytest.mark.parametrize(("pass_seconds", "expected"), [(0.5, False), (2, True)])
def test_pass_predicts_first_round(pass_seconds, expected):
    timer = create_timer()

    timer.add_pass(pass_seconds)

    assert timer.is_slow == expected


@pytest.mark.parametrize(
    ("round_seconds", "expected"), [([15], False), ([30], True), ([4, 4, 30], False), ([4, 12, 12], True)]
)
def test_rounds_overrule_pass(round_seconds, expected):
    timer = create_timer()
    timer.add_pass(2)

    for seconds in round_seconds:
        timer.add_round(seconds)

    assert timer.is_slow == expected


def test_other_setup_is_measured_again(tmp_path, monkeypatch):
    create_timer(tmp_path).add_round(100)
    monkeypatch.setattr(ShiftingMethod, "name", "other")

    assert not create_timer(tmp_path).is_slow
