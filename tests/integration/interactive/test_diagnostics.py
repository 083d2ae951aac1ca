"""What the default method reports."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import ndimage

from support.helpers import TINY_STUDIES, run_annotation_rounds, score_mask
from support.workspace import load_ground_truth, load_tiny_model

MAX_ROUND_COUNT = 6


@pytest.fixture(scope="module")
def converged_run(create_engine, model, labeled_studies, ground_truths):
    engine = create_engine(model, labeled_studies)
    initial_result = engine.segment_case("a")
    results = (run_annotation_rounds(engine, "a", ground_truths["a"]) for _ in range(MAX_ROUND_COUNT))
    final_result = next(result for result in results if not result.diagnostics.needs_queries)
    final_dice = score_mask(final_result.mask, ground_truths["a"])
    return SimpleNamespace(initial=initial_result.diagnostics, final=final_result.diagnostics, final_dice=final_dice)


def test_new_case_needs_queries(converged_run):
    assert converged_run.initial.needs_queries


def test_converged_mask_is_accurate(converged_run):
    assert converged_run.final_dice > 85


def test_estimate_is_withheld_without_evidence(converged_run):
    assert converged_run.initial.estimated_dice is None


def test_estimate_follows_dice(converged_run):
    assert converged_run.final.estimated_dice == pytest.approx(converged_run.final_dice, abs=10)


def test_one_wrong_answer_does_not_converge(create_engine):
    """With this threshold any change counts as small, so only the lack of annotations can ask for more."""
    engine = create_engine(load_tiny_model(), TINY_STUDIES, **{"class_status.converged_mask_change": 1})

    assert engine.annotate_case("a", {"spleen": [[5, 32, 3]]}, scope="global").diagnostics.needs_queries


def test_running_score_uses_initial_prediction(create_engine):
    engine = create_engine(load_tiny_model(), TINY_STUDIES, **{"validation.max_held_back_count": 0})
    liver_points = np.argwhere(ndimage.binary_erosion(engine.segment_case("a").mask == 1))[::20]

    for points in (liver_points[::2], liver_points[1::2]):
        engine.annotate_case("a", {"spleen": points}, scope="global")

    assert engine.get_status()["running_score"]["served"] == 0


@pytest.fixture(scope="module")
def experienced_engine(create_engine):
    engine = create_engine(load_tiny_model(), TINY_STUDIES)
    for case_id in "abc":
        run_annotation_rounds(engine, case_id, load_ground_truth(case_id))
    return engine


def test_accurate_history_gives_initial_estimate(experienced_engine):
    result = experienced_engine.segment_case("d")

    assert result.diagnostics.estimated_dice == pytest.approx(score_mask(result.mask, load_ground_truth("d")), abs=10)
