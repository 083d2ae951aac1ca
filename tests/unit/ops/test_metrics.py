import numpy as np
import pytest
from monai.metrics import compute_hausdorff_distance
from scipy import ndimage

from adaptlabel.ops.metrics import compute_calibration_error, compute_dice, compute_hd95, compute_reliability_bins

MASK = np.array([1, 1, 0, 0], np.uint8)
GROUND_TRUTH = np.array([1, 0, 0, 2], np.uint8)


def test_dice_matches_hand_values():
    scores = compute_dice(MASK, GROUND_TRUTH, {"a": 1, "b": 2, "c": 3})

    assert scores == {"a": pytest.approx(200 / 3), "b": 0, "c": None}


def test_calibration_error_matches_hand_value():
    bins = compute_reliability_bins(np.array([0.9, 0.9, 1, 0.5]), MASK, GROUND_TRUTH)

    assert compute_calibration_error(bins) == pytest.approx((0.8 + 0.5) / 3)


@pytest.mark.parametrize("seed", range(3))
def test_hd95_equals_monai(seed):
    noise = np.random.default_rng(seed).normal(size=(2, 30, 30, 10))
    first, second = ndimage.gaussian_filter(noise, (0, 3, 3, 1)) > 0.05
    expected = compute_hausdorff_distance(first[None, None], second[None, None], True, percentile=95, spacing=[2, 1, 5])

    actual = compute_hd95(np.uint8(first), np.uint8(second), {"liver": 1}, np.array([2, 1, 5]))

    assert actual["liver"] == pytest.approx(float(expected), abs=1e-4)
