import pytest
import torch

from adaptlabel.methods.interactive.config import FineTuningConfig
from adaptlabel.methods.interactive.fine_tuning import compute_step_count
from adaptlabel.models.network import NetworkRunner
from adaptlabel.models.sliding_window import SlidingWindowConfig, WindowBlending
from adaptlabel.ops.device import DeviceConfig

WINDOWS = SlidingWindowConfig(3, window=(8, 8, 8), blending=WindowBlending((0.5,) * 3, True, torch.ones))
RUNNER = NetworkRunner(torch.nn.Conv3d(1, 2, 1), DeviceConfig.from_name("cpu"), WINDOWS)


@pytest.mark.parametrize(("confidence", "expected"), [(0.95, 16), (0.7, 25), (0.2, 32)])
def test_confidence_lowers_step_count(confidence, expected):
    step_count = compute_step_count(RUNNER, torch.zeros(8, 1, 8, 8), confidence, FineTuningConfig())

    assert step_count == pytest.approx(expected, abs=1)


@pytest.mark.parametrize(("slice_count", "expected"), [(5, 8), (12, 10), (20, 20), (100, 32)])
def test_large_network_keeps_pass_budget(slice_count, expected):
    config = FineTuningConfig(large_weight_count=1)

    assert compute_step_count(RUNNER, torch.zeros(slice_count, 1, 8, 8), 0, config) == expected
