"""Correct clicks in the largest errors of good masks of real scans."""

from types import SimpleNamespace

import numpy as np
import pytest

from adaptlabel.evaluation.annotators import AnnotatorInput, click_errors
from adaptlabel.io.images import read_scan
from support.helpers import create_test_engine, score_mask

CASE_IDS = ["chaos_02", "chaos_05", "chaos_10", "chaos_15", "chaos_20"]
CLICKS_PER_CASE = 4
SLICE_AXIS = 2


def measure_clicks(engine, case_id, ground_truth):
    """Yield the voxels fixed, the voxels broken and the Dice gained by each click alone."""
    result = engine.segment_case(case_id)
    initial_dice = score_mask(result.mask, ground_truth)
    for click in click_errors(AnnotatorInput(result, ground_truth, SLICE_AXIS, CLICKS_PER_CASE)):
        mask = engine.annotate_case(case_id, click).mask
        engine.undo_annotation(case_id)
        is_changed = mask != result.mask
        fixed_count = np.count_nonzero(is_changed & (mask == ground_truth))
        broken_count = np.count_nonzero(is_changed & (result.mask == ground_truth))
        yield fixed_count, broken_count, score_mask(mask, ground_truth) - initial_dice


@pytest.fixture(scope="module")
def clicks(float32_model, data_directory):
    studies = data_directory / "chaos/t1_out"
    effects = []
    with create_test_engine(float32_model, studies, method="bn") as engine:
        for case_id in CASE_IDS:
            effects += measure_clicks(engine, case_id, read_scan(studies / f"labels/final/{case_id}.nii.gz").voxels)
    fixed_counts, broken_counts, dice_gains = np.array(effects).T
    return SimpleNamespace(fixed_counts=fixed_counts, broken_counts=broken_counts, dice_gains=dice_gains)


def test_click_fixes_region(clicks):
    assert np.mean(clicks.fixed_counts) > 100


def test_click_breaks_few_voxels(clicks):
    assert sum(clicks.broken_counts) <= sum(clicks.fixed_counts) / 4


def test_click_rarely_lowers_dice(clicks):
    assert np.mean(clicks.dice_gains < 0) <= 0.05
