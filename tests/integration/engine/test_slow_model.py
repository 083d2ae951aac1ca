"""No call waits for a slow model's training. A closed gate holds that training, so a wait would be a timeout."""

import math
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from adaptlabel.engine.round_timer import TIMINGS_FILE
from adaptlabel.methods.interactive.local_correction import ANSWER_CONFIG
from adaptlabel.utils.errors import InputError
from support.helpers import wait_until
from support.workspace import (
    ANSWER,
    CORRECTION,
    GATE_TIMEOUT_SECONDS,
    SECOND_ANSWER,
    Gate,
    ShiftingMethod,
    build_segmentation,
    list_training_set,
    load_ground_truth,
    load_tiny_model,
)

# Shorter than any measured round, and longer than the estimate before a measurement.
TINY_WAIT_SECONDS = 1e-6


def open_slow_engine(workspace, method=None):
    engine = workspace.open_engine(method=method)
    engine.max_wait_seconds = TINY_WAIT_SECONDS
    return engine


@contextmanager
def hold_rounds(engine):
    engine.method.adaptation_gate.close()
    try:
        yield
    finally:
        engine.method.adaptation_gate.open()
    wait_until(lambda: engine.get_status()["idle"])


def forbid_prediction_on_this_thread(engine):
    predict = engine.method.predict
    calling_thread = threading.current_thread()

    def predict_in_background(case, shared_state):
        assert threading.current_thread() is not calling_thread
        return predict(case, shared_state)

    engine.method.predict = predict_in_background


@pytest.fixture
def engine(workspace):
    """It has served the first look of case a."""
    engine = open_slow_engine(workspace)
    engine.segment_case("a")
    return engine


def test_answer_is_applied_locally(engine):
    initial_mask = engine.segment_case("a").mask

    with hold_rounds(engine):
        mask = engine.annotate_case("a", ANSWER).mask

    changed_points = np.argwhere(mask != initial_mask)
    assert len(changed_points) > 1
    assert np.abs(changed_points - [1, 1, 2]).max() <= ANSWER_CONFIG.max_radius


def test_result_announces_better_mask(engine):
    with hold_rounds(engine):
        assert engine.annotate_case("a", ANSWER).learning.changes_mask


def test_correction_announces_no_mask(engine):
    with hold_rounds(engine):
        assert not engine.annotate_case("a", CORRECTION).learning.changes_mask


def test_progress_follows_steps(engine):
    with hold_rounds(engine):
        engine.annotate_case("a", ANSWER)
        engine.method.adaptation_gate.wait_until_reached()

        assert engine.get_learning_progress("a").fraction == pytest.approx(0.9 / 4)


def test_second_case_is_queued(engine):
    with hold_rounds(engine):
        engine.annotate_case("a", ANSWER)
        engine.method.adaptation_gate.wait_until_reached()

        assert engine.annotate_case("b", ANSWER).learning.state == "queued"


def test_later_mask_equals_awaited_one(engine):
    engine.method.consolidate = lambda shared_state, *arguments: shared_state
    expected = engine.annotate_case("a", ANSWER, wait=True).mask
    engine.undo_annotation("a")

    with hold_rounds(engine):
        engine.annotate_case("a", ANSWER)

    assert_array_equal(engine.segment_case("a").mask, expected)


def test_undo_removes_local_region(engine):
    with hold_rounds(engine):
        expected = engine.annotate_case("a", ANSWER).mask
        engine.annotate_case("a", SECOND_ANSWER)
        engine.undo_annotation("a")

        assert_array_equal(engine.segment_case("a").mask, expected)


def test_local_answer_leaves_corrected_region(engine):
    with hold_rounds(engine):
        corrected_mask = engine.annotate_case("a", {"spleen": [[6, 1, 2]]}, scope="local").mask
        mask = engine.annotate_case("a", {"background": [[4, 1, 2]]}).mask

    assert np.argwhere(mask != corrected_mask).tolist() == [[4, 1, 2]]


def test_approval_stores_shown_mask(engine):
    with hold_rounds(engine):
        shown_mask = engine.annotate_case("a", ANSWER).mask
        revision = engine.approve_case("a")

    assert_array_equal(engine.labels.read_revision(revision.id), shown_mask)


def test_submission_is_learned_later(engine):
    with hold_rounds(engine):
        assert engine.submit_case("a", build_segmentation(load_ground_truth("a"))).learning is not None

    assert list(list_training_set(engine)) == ["a"]


def test_undo_does_not_wait_for_relearning(engine):
    for annotations in (ANSWER, SECOND_ANSWER):
        engine.annotate_case("a", annotations, wait=True)
    forbid_prediction_on_this_thread(engine)

    with hold_rounds(engine):
        engine.undo_annotation("a")

        assert engine.segment_case("a").mask[3, 3, 2] != 2


def test_applying_corrections_keeps_learned_mask_meanwhile(engine):
    engine.annotate_case("a", ANSWER, wait=True)
    expected = engine.annotate_case("a", CORRECTION, wait=True).mask

    with hold_rounds(engine):
        engine.adapt_to_case("a", apply_corrections=True)
        engine.method.adaptation_gate.wait_until_reached()

        assert_array_equal(engine.segment_case("a").mask, expected)


def test_new_version_does_not_delay_answer(engine):
    engine.annotate_case("b", ANSWER, wait=True)
    forbid_prediction_on_this_thread(engine)

    with hold_rounds(engine):
        assert engine.annotate_case("a", ANSWER).mask[1, 1, 2] == 1


@pytest.mark.parametrize("annotations", [SECOND_ANSWER, CORRECTION], ids=["answer", "correction"])
@pytest.mark.parametrize("has_round", [False, True])
def test_restart_does_not_delay_annotation(workspace, engine, annotations, has_round):
    if has_round:
        engine.annotate_case("a", ANSWER, wait=True)
    with hold_rounds(engine):
        expected = engine.annotate_case("a", annotations).mask
        engine.undo_annotation("a")
    engine = open_slow_engine(workspace)
    forbid_prediction_on_this_thread(engine)

    with hold_rounds(engine):
        assert_array_equal(engine.annotate_case("a", annotations).mask, expected)


def test_answer_is_recognized_after_restart(workspace, engine):
    engine = open_slow_engine(workspace)
    forbid_prediction_on_this_thread(engine)

    engine.store_annotations("a", ANSWER)

    assert not engine.list_annotations("a")[0].is_correction


def test_heatmap_does_not_use_stored_mask(workspace, engine):
    engine = open_slow_engine(workspace)
    engine.store_annotations("a", ANSWER)

    assert engine.compute_heatmap("a", "uncertainty").max() > 0


def test_third_case_does_not_wait_for_consolidation(workspace):
    earlier_engine = workspace.open_engine()
    for case_id in "ab":
        earlier_engine.annotate_case(case_id, ANSWER)
    engine = workspace.open_engine()
    engine.max_wait_seconds = 0
    engine.method.consolidation_gate.close()

    version_id = engine.segment_case("c").diagnostics.version

    engine.method.consolidation_gate.wait_until_reached()
    engine.method.consolidation_gate.open()
    assert version_id == 2


class EndlessStepMethod(ShiftingMethod):
    """Its training is one step that never ends, and its predictions pass a gate."""

    def __init__(self, model):
        super().__init__(model)
        self.prediction_gate = Gate()
        self.is_training = threading.Event()
        self.layer_count = 0

    def predict(self, case, shared_state):
        self.prediction_gate.pass_through()
        return super().predict(case, shared_state)

    def run_endless_step(self, *arguments):
        while True:
            torch.nn.functional.linear(torch.ones(1), torch.ones(1))
            self.layer_count += 1
            self.is_training.set()


@pytest.mark.parametrize("function_name", ["adapt", "consolidate"])
def test_request_suspends_running_step(workspace, function_name):
    workspace.open_engine().annotate_case("b", ANSWER)
    method = EndlessStepMethod(load_tiny_model())
    setattr(method, function_name, method.run_endless_step)
    engine = workspace.open_engine(method=method)
    engine.max_wait_seconds = 0
    engine.annotate_case("a", ANSWER)
    assert method.is_training.wait(GATE_TIMEOUT_SECONDS)
    method.prediction_gate.close()
    request = threading.Thread(target=engine.segment_case, args=("c",))

    request.start()
    method.prediction_gate.wait_until_reached()
    layer_count = method.layer_count
    # The training thread would get many turns during this work.
    engine.read_scan("a")
    added_count = method.layer_count - layer_count
    method.prediction_gate.open()
    request.join()

    assert added_count <= 1


def test_fast_model_replies_with_learned_mask(workspace):
    engine = workspace.open_engine()
    engine.max_wait_seconds = 1000

    assert engine.annotate_case("a", ANSWER).diagnostics.version == 1


def test_fast_model_keeps_no_timings(workspace):
    engine = workspace.open_engine()
    engine.max_wait_seconds = 1000

    engine.annotate_case("a", ANSWER)

    assert not (workspace.state_directory / TIMINGS_FILE).exists()


def test_correction_is_learned_before_next_case(workspace):
    engine = workspace.open_engine()
    engine.max_wait_seconds = 1000
    engine.annotate_case("a", CORRECTION)
    assert list_training_set(engine) == {}

    engine.segment_case("b")

    assert list_training_set(engine) == {"a": 1}


def test_correction_is_learned_on_closing(workspace):
    engine = workspace.open_engine()
    engine.max_wait_seconds = 1000
    engine.annotate_case("a", CORRECTION)

    assert list_training_set(workspace.open_engine()) == {"a": 1}


def test_damaged_timings_are_ignored(workspace, engine):
    (workspace.state_directory / TIMINGS_FILE).write_text("[")

    assert not open_slow_engine(workspace).is_slow


@pytest.mark.parametrize("seconds", [-1, math.nan, "5", None])
def test_bad_wait_limit_is_named(engine, seconds):
    with pytest.raises(InputError, match="max_wait_seconds must"):
        engine.max_wait_seconds = seconds


def test_bad_wait_stores_nothing(engine):
    with pytest.raises(InputError, match=r"wait must .* got 5"):
        engine.annotate_case("a", ANSWER, wait=5)

    assert engine.list_annotations("a") == []
