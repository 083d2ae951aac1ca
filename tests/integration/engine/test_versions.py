"""Versions, training sets, and the operations that must be all or nothing."""

import gc
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from adaptlabel.data.annotations import Annotations
from adaptlabel.methods.base import AdaptationResult
from adaptlabel.methods.registry import create_method
from adaptlabel.storage.reader import StateReader
from adaptlabel.storage.retention import RetentionPolicy
from adaptlabel.utils.errors import AdaptationError, InputError
from support.workspace import (
    ANSWER,
    SECOND_ANSWER,
    Workspace,
    list_training_set,
    load_ground_truth,
    load_tiny_model,
)

SHORT_TRAINING = {"fine_tuning.step_count": 4, "replay.step_count": 4}


def open_default_engine(workspace):
    return workspace.open_engine(method=create_method("odes", load_tiny_model(), SHORT_TRAINING))


def adapt_on_cases(engine, case_ids):
    """Return, by version, the masks of case c before each of `case_ids` and at the end."""
    masks = {0: engine.segment_case("c").mask}
    for case_id in case_ids:
        ground_truth = load_ground_truth(case_id)
        points = np.argwhere(np.ones(ground_truth.shape))
        for start in (0, 50):
            annotations = Annotations.from_mask(ground_truth, points[start::101])
            engine.annotate_case(case_id, annotations, annotator_id=f"annotator {case_id}", scope="global")
        engine.consolidate()
        masks[engine.version_id] = engine.segment_case("c").mask
    return masks


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The default method after cases a and b, in versions 3 and 6."""
    with closing(Workspace(tmp_path_factory.mktemp("history"))) as workspace:
        masks = adapt_on_cases(open_default_engine(workspace), "ab")
    assert len({mask.tobytes() for mask in masks.values()}) == 3
    return workspace, masks


@pytest.fixture
def restored_engine(workspace, history):
    with StateReader(history[0].state_directory) as reader:
        reader.back_up(workspace.state_directory)
    return open_default_engine(workspace)


def test_backup_serves_same_mask(restored_engine, history):
    assert_array_equal(restored_engine.segment_case("c").mask, history[1][6])


@pytest.mark.parametrize("version_ids", [[3], [0], [0, 6]], ids=str)
def test_rollback_serves_mask_of_its_version(restored_engine, history, version_ids):
    for version_id in version_ids:
        restored_engine.roll_back(version_id)

    assert_array_equal(restored_engine.segment_case("c").mask, history[1][version_ids[-1]])


def test_rebuild_repeats_training(restored_engine, history):
    restored_engine.roll_back(0)

    restored_engine.rebuild()

    assert_array_equal(restored_engine.segment_case("c").mask, history[1][6])


@pytest.mark.parametrize("subject", [{"case_id": "a"}, {"annotator_id": "annotator a"}], ids=str)
def test_forget_equals_never_having_learned(workspace, restored_engine, tmp_path, subject):
    with closing(Workspace(tmp_path / "other")) as other_workspace:
        expected = adapt_on_cases(open_default_engine(other_workspace), "b")[3]

    restored_engine.forget(**subject)

    assert_array_equal(restored_engine.segment_case("c").mask, expected)
    assert b"annotator a" not in workspace.database_path.read_bytes()


def test_history_lists_contributions(history):
    with StateReader(history[0].state_directory) as reader:
        contributions = reader.list_contributions()

    actual = [(entry.annotator_id, entry.annotation_count, entry.case_count) for entry in contributions]
    assert actual == [("annotator a", 2, 1), ("annotator b", 2, 1)]


def test_history_names_origin_of_each_round(restored_engine):
    rounds = [version for version in restored_engine.list_versions() if version.cause == "answers"]

    expected = 2 * [("b", "annotator b")] + 2 * [("a", "annotator a")]
    assert [(version.case_id, version.annotator_id) for version in rounds] == expected


def test_rollback_past_case_keeps_it_out_of_later_versions(engine):
    for case_id in "ab":
        engine.annotate_case(case_id, ANSWER)
    engine.roll_back(1)
    engine.annotate_case("c", ANSWER)
    version_id = engine.version_id

    engine.roll_back(0)
    engine.roll_back(version_id)

    assert list_training_set(engine) == {"a": 1, "c": 1}


def test_rollback_restores_earlier_round_of_case(engine):
    for annotations in (ANSWER, SECOND_ANSWER):
        engine.annotate_case("a", annotations)

    engine.roll_back(1)

    assert list_training_set(engine) == {"a": 1}


def test_approved_label_is_replayed(engine):
    engine.annotate_case("a", ANSWER)

    engine.approve_case("a", mask=load_ground_truth("a"))

    assert_array_equal(engine.get_replay_buffer().load_case(0)[1], load_ground_truth("a"))


@pytest.mark.parametrize("is_approved", [False, True])
def test_mask_names_version_that_made_it(engine, is_approved):
    engine.annotate_case("a", ANSWER)
    if is_approved:
        engine.approve_case("a")
    engine.annotate_case("b", ANSWER)

    engine.roll_back(0)

    assert engine.segment_case("a").diagnostics.version == 1


def test_served_mask_is_traced_while_engine_is_open(workspace, engine):
    result = engine.annotate_case("a", ANSWER)
    engine.record_served_mask("a", result, method_name="odes_clicks")

    with StateReader(workspace.state_directory) as reader:
        records = reader.trace_mask(result.mask) + reader.trace_mask(result.mask[::-1])

    assert [(record.case_id, record.method_name, record.version_id) for record in records] == [("a", "odes_clicks", 1)]


@pytest.fixture
def pruned_masks(engine):
    engine._stores.versions.retention = RetentionPolicy(version_count=1, case_count=1)
    masks = {}
    for case_id in "abc":
        for annotations in (ANSWER, SECOND_ANSWER):
            masks[case_id] = engine.annotate_case(case_id, annotations).mask
    return masks


@pytest.mark.parametrize(("table", "row_count"), [("states", 3), ("lessons", 3), ("answers", 6)])
def test_only_derived_data_is_pruned(workspace, pruned_masks, table, row_count):
    assert workspace.execute_sql(f"SELECT count(*) FROM {table}") == [(row_count,)]


def test_pruned_case_keeps_its_mask(engine, pruned_masks):
    assert_array_equal(engine.segment_case("a").mask, pruned_masks["a"])


def test_pruned_case_can_learn_again(engine, pruned_masks):
    assert engine.annotate_case("a", {"liver": [[2, 2, 2]]}).diagnostics.version == 7


@pytest.fixture(params=["memory", "nan", "disk"])
def failed_update(request, engine):
    """An update of case b fails after case a was learned. It yields a weak reference to a tensor of that update."""
    engine.annotate_case("a", ANSWER)
    database = engine._stores._database
    references = []

    def adapt_with_fault(case, prediction, base_state):
        activations = torch.ones(1000)
        references.append(weakref.ref(activations))
        if request.param == "memory":
            raise torch.OutOfMemoryError("out of memory")
        if request.param == "disk":
            database.execute("PRAGMA max_page_count = 1")
        weights = torch.full((100_000,), torch.nan if request.param == "nan" else 0.0)
        return AdaptationResult({"weights": weights}, {"point_count": torch.tensor(1)})

    gc.disable()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(AdaptationError, match="answers are stored") as raised:
        patch.setattr(engine.method, "adapt", adapt_with_fault)
        request.addfinalizer(gc.enable)
        engine.annotate_case("b", ANSWER)
    database.execute(f"PRAGMA max_page_count = {10**9}")
    yield references[0]
    del raised


def test_failed_update_frees_its_memory(failed_update):
    assert failed_update() is None


def test_failed_update_keeps_last_good_version(engine, failed_update):
    assert (engine.version_id, int(engine.get_shared_state()["point_count"])) == (1, 1)


def test_failed_update_can_be_repeated(engine, failed_update):
    engine.adapt_to_case("b")

    assert list_training_set(engine) == {"a": 1, "b": 1}


@pytest.fixture
def annotated_engine(engine):
    for case_id in "abc":
        engine.annotate_case(case_id, ANSWER, annotator_id=f"annotator {case_id}")
    return engine


@pytest.mark.parametrize("error_type", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize(("operation", "arguments"), [("rebuild", {}), ("forget", {"case_id": "a"})])
def test_interrupted_operation_changes_nothing(workspace, annotated_engine, operation, arguments, error_type):
    def raise_error(*arguments):
        raise error_type

    expected = workspace.dump_database(), annotated_engine.get_shared_state()
    annotated_engine.method.consolidate = raise_error

    with pytest.raises((AdaptationError, KeyboardInterrupt)):
        getattr(annotated_engine, operation)(**arguments)

    assert (workspace.dump_database(), annotated_engine.get_shared_state()) == expected


def test_forget_without_remaining_scans_changes_nothing(workspace, annotated_engine):
    for case_id in "bc":
        workspace.get_scan_path(case_id).unlink()
    expected = workspace.dump_database()

    with pytest.raises(InputError, match="nothing was changed"):
        annotated_engine.forget(case_id="a")

    assert workspace.dump_database() == expected


def test_forget_can_skip_missing_scans(workspace, annotated_engine):
    for case_id in "bc":
        workspace.get_scan_path(case_id).unlink()

    assert annotated_engine.forget(case_id="a", skip_missing=True).missing_case_ids == ["b", "c"]


def test_forget_keeps_mask_of_missing_scan(workspace, annotated_engine):
    expected = annotated_engine.segment_case("b").mask
    workspace.get_scan_path("b").unlink()

    annotated_engine.forget(case_id="a")

    workspace.copy_scan("b", "b")
    assert_array_equal(annotated_engine.segment_case("b").mask, expected)


def test_forget_keeps_label_approved_by_colleague(annotated_engine):
    revision = annotated_engine.approve_case("a", annotator_id="colleague")

    annotated_engine.forget(annotator_id="annotator a")

    assert annotated_engine.segment_case("a").label == revision


def test_forgotten_label_file_counts_as_found(annotated_engine):
    annotated_engine.approve_case("a", annotator_id="annotator a")

    annotated_engine.forget(annotator_id="annotator a")

    revisions = annotated_engine.labels.list_revisions("a")
    assert [(revision.kind, revision.annotator_id) for revision in revisions] == [("imported", "")]


def test_forgotten_withdrawal_stays_in_force(annotated_engine):
    annotated_engine.approve_case("a", annotator_id="colleague")
    annotated_engine.labels.withdraw("a", annotator_id="annotator a")

    annotated_engine.forget(annotator_id="annotator a")

    assert annotated_engine.segment_case("a").label is None
