"""Requests do not wait for background training. A closed gate holds that training, so a wait would be a timeout."""

import pytest
from numpy.testing import assert_array_equal

from support.helpers import wait_until
from support.workspace import ANSWER, CORRECTION, SECOND_ANSWER, THIRD_ANSWER, list_training_set


def release_training(engine):
    engine.method.adaptation_gate.open()
    engine.method.consolidation_gate.open()
    wait_until(lambda: engine.get_status()["idle"])


def get_counts(engine):
    return {name: int(count) for name, count in engine.get_shared_state().items()}


@pytest.fixture
def adapting_engine(engine):
    """In the middle of a round on case a."""
    engine.store_annotations("a", ANSWER)
    engine.method.adaptation_gate.close()
    engine.start_background_work()
    engine.method.adaptation_gate.wait_until_reached()
    yield engine
    release_training(engine)


@pytest.fixture
def consolidating_engine(engine):
    """In the middle of consolidating cases a and b."""
    for case_id in "ab":
        engine.annotate_case(case_id, ANSWER)
    engine.method.consolidation_gate.close()
    engine.start_background_work()
    engine.method.consolidation_gate.wait_until_reached()
    yield engine
    release_training(engine)


def test_third_case_opens_during_consolidation(consolidating_engine):
    assert consolidating_engine.segment_case("c").diagnostics.version == 2


def test_answers_are_learned_during_consolidation(consolidating_engine):
    assert consolidating_engine.annotate_case("c", ANSWER).diagnostics.version == 3


def test_overdue_consolidation_is_merged_with_newer_round(consolidating_engine):
    consolidating_engine.annotate_case("c", ANSWER)

    release_training(consolidating_engine)

    assert get_counts(consolidating_engine) == {"point_count": 3, "consolidation_count": 2}


def test_rollback_discards_running_consolidation(consolidating_engine):
    consolidating_engine.roll_back(0)

    release_training(consolidating_engine)

    assert get_counts(consolidating_engine) == {}


def test_case_opens_during_its_round(adapting_engine):
    result = adapting_engine.segment_case("a")

    assert (result.mask[1, 1, 2], result.learning.state) == (1, "running")


def test_correction_returns_during_round(adapting_engine):
    assert adapting_engine.annotate_case("b", CORRECTION).mask[61, 61, 4] == 2


def test_correction_does_not_wait_for_earlier_answers(adapting_engine):
    assert adapting_engine.annotate_case("a", CORRECTION).mask[61, 61, 4] == 2


def test_undo_of_later_annotation_keeps_running_round(adapting_engine):
    adapting_engine.store_annotations("a", SECOND_ANSWER)
    adapting_engine.undo_annotation("a")
    adapting_engine.method.adapt = None

    release_training(adapting_engine)

    assert list_training_set(adapting_engine) == {"a": 1}


def test_more_answers_restart_young_round(adapting_engine):
    for annotations in (SECOND_ANSWER, THIRD_ANSWER):
        adapting_engine.store_annotations("a", annotations)

    release_training(adapting_engine)

    assert [version.cause for version in adapting_engine.list_versions()].count("answers") == 1


def test_answers_stored_during_round_form_next_round(adapting_engine):
    annotation_id = adapting_engine.store_annotations("a", SECOND_ANSWER)

    release_training(adapting_engine)

    assert adapting_engine.worklist.get_case("a").learned_annotation_id == annotation_id


def test_undo_discards_running_round(adapting_engine):
    adapting_engine.undo_annotation("a")

    release_training(adapting_engine)

    assert adapting_engine.version_id == 0


def test_background_learning_leaves_corrected_mask(engine):
    engine.start_background_work()
    corrected_mask = engine.annotate_case("a", CORRECTION).mask

    release_training(engine)

    assert list_training_set(engine) == {"a": 1}
    assert_array_equal(engine.segment_case("a").mask, corrected_mask)


def test_missing_scan_does_not_block_other_cases(workspace, engine):
    for case_id in "ab":
        engine.store_annotations(case_id, ANSWER)
    workspace.get_scan_path("a").unlink()

    engine.start_background_work()
    release_training(engine)

    assert list_training_set(engine) == {"b": 1}
