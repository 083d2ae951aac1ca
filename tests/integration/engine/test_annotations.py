"""Answers, corrections, undo and the checks of arguments."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from adaptlabel.data.annotations import Annotations
from adaptlabel.io.images import read_scan
from adaptlabel.methods.registry import create_method
from adaptlabel.utils.errors import InputError
from support.workspace import (
    ANSWER,
    CORRECTION,
    SECOND_ANSWER,
    SHAPE,
    THIRD_ANSWER,
    load_ground_truth,
    load_tiny_model,
)

# A correction that changes exactly its points.
EXACT = {"scope": "local", "region": Annotations()}


def count_differences(mask, other_mask):
    return np.count_nonzero(mask != other_mask)


def test_answer_may_change_whole_mask(engine):
    initial_mask = engine.segment_case("a").mask

    assert count_differences(engine.annotate_case("a", ANSWER).mask, initial_mask) > 100


def test_query_patches_are_pending_after_restart(workspace, engine):
    engine.segment_case("a")
    engine = workspace.open_engine()

    for annotations in (ANSWER, CORRECTION):
        engine.store_annotations("a", annotations)

    assert [summary.is_correction for summary in engine.list_annotations("a")] == [False, True]


def test_dense_label_is_no_correction(engine):
    engine.store_annotations("a", Annotations.from_mask(load_ground_truth("a"), np.argwhere(np.ones((64, 20, 2)))))

    assert not engine.list_annotations("a")[0].is_correction


def test_click_fills_hole_in_label(workspace, engine):
    label = load_ground_truth("a")
    center = np.median(np.argwhere(label == 1), axis=0).astype(int)
    label[center[0] - 2 : center[0] + 3, center[1] - 2 : center[1] + 3, center[2]] = 0
    workspace.write_label("a", label)

    mask = engine.annotate_case("a", {"liver": [center]}).mask

    assert np.count_nonzero((mask == 1) & (label == 0)) >= 9


def test_learning_from_correction_keeps_mask(engine):
    engine.store_annotations("a", CORRECTION)
    corrected_mask = engine.segment_case("a").mask

    engine.adapt_to_case("a")

    assert_array_equal(engine.segment_case("a").mask, corrected_mask)


def test_corrected_mask_survives_restart(workspace, engine):
    corrected_mask = engine.annotate_case("a", CORRECTION).mask
    engine.consolidate()

    assert_array_equal(workspace.open_engine().segment_case("a").mask, corrected_mask)


def test_correction_teaches_later_cases(engine):
    initial_mask = engine.segment_case("b").mask

    engine.annotate_case("a", CORRECTION)

    assert count_differences(engine.segment_case("b").mask, initial_mask) > 100


def test_corrected_region_outlasts_later_answers(engine):
    region = Annotations(np.argwhere(np.ones((3, 3, 1))) + 3 * np.array([20, 20, 1]), np.full(9, 2, np.uint8))
    engine.store_annotations("a", CORRECTION, scope="local", region=region)

    mask = engine.annotate_case("a", ANSWER).mask

    assert_array_equal(mask[tuple(region.points.T)], region.labels)


def test_corrections_can_be_applied_to_whole_mask(engine):
    corrected_mask = engine.annotate_case("a", CORRECTION).mask

    engine.adapt_to_case("a", apply_corrections=True)

    assert count_differences(engine.segment_case("a").mask, corrected_mask) > 100


def test_absent_class_leaves_others_unchanged(engine):
    initial_mask = engine.segment_case("a").mask

    mask = engine.annotate_case("a", {"absent": ["spleen"]}).mask

    assert_array_equal(mask, np.where(initial_mask == 2, 0, initial_mask))


def test_absent_class_is_reported_before_learning(engine):
    engine.store_annotations("a", {"absent": ["spleen"]})

    assert engine.segment_case("a").diagnostics.absent_labels == ["spleen"]


def test_repeated_request_is_not_stored(engine):
    engine.store_annotations("a", ANSWER)

    assert engine.store_annotations("a", ANSWER) is None


def test_identical_point_of_second_annotator_outlasts_undo(engine):
    for annotator_id in ("first", "second"):
        engine.store_annotations("a", ANSWER, annotator_id=annotator_id)

    engine.undo_annotation("a", annotator_id="first")

    assert engine.segment_case("a").mask[1, 1, 2] == 1


def test_repeated_point_revokes_absence(engine):
    for annotations in (SECOND_ANSWER, {"absent": ["spleen"]}, SECOND_ANSWER):
        mask = engine.annotate_case("a", annotations).mask

    assert mask[3, 3, 2] == 2


def test_any_annotation_can_be_undone_by_id(engine):
    for annotations in (ANSWER, SECOND_ANSWER, THIRD_ANSWER):
        engine.annotate_case("a", annotations, annotator_id="first")

    engine.undo_annotation("a", annotator_id="renamed", annotation_id=engine.list_annotations("a")[1].id)

    mask = engine.segment_case("a").mask
    assert [mask[1, 1, 2], mask[3, 3, 2], mask[1, 3, 2]] == [1, 0, 1]


def test_undo_without_id_spares_other_annotators(engine):
    engine.store_annotations("a", ANSWER, annotator_id="first")

    assert not engine.undo_annotation("a", annotator_id="second")


def test_undo_ignores_id_of_other_case(engine):
    assert not engine.undo_annotation("b", annotation_id=engine.store_annotations("a", ANSWER))


@pytest.mark.parametrize("annotations", [SECOND_ANSWER, CORRECTION], ids=["answer", "correction"])
@pytest.mark.parametrize("case_id", ["a", "b"])
def test_undo_restores_earlier_masks(engine, annotations, case_id):
    engine.annotate_case("a", ANSWER)
    expected = engine.segment_case(case_id).mask
    engine.annotate_case("a", annotations)

    engine.undo_annotation("a")

    assert_array_equal(engine.segment_case(case_id).mask, expected)


def test_labels_of_wider_type_are_stored_as_given(engine):
    engine.store_annotations("a", Annotations(np.array([[1, 1, 1], [2, 2, 2]]), np.array([2, 1], np.int64)), **EXACT)

    assert engine.list_annotations("a")[0].point_counts == {"liver": 1, "spleen": 1}


def test_scan_in_memory_can_be_annotated(workspace, engine):
    scan = read_scan(workspace.get_scan_path("a"))

    engine.annotate_case(scan, ANSWER)

    assert engine.segment_case(scan).mask[1, 1, 2] == 1


def test_frozen_engine_shows_annotations_without_learning(workspace):
    result = workspace.open_engine(frozen=True).annotate_case("a", ANSWER)

    assert (result.mask[1, 1, 2], result.diagnostics.version) == (1, 0)


def test_plain_predictor_shows_annotations(workspace):
    engine = workspace.open_engine(method=create_method("source", load_tiny_model(), {}))

    assert engine.annotate_case("a", ANSWER).mask[1, 1, 2] == 1


@pytest.mark.parametrize(
    ("function_name", "arguments", "message"),
    [
        ("segment_case", {"case": "z"}, "Unknown case 'z'"),
        ("segment_case", {"case": 7}, "case must be .* got 7"),
        ("segment_case", {"case": "a", "query_count": -1}, "query_count .* got -1"),
        ("annotate_case", {"case": "a", "annotations": [[1, 1, 1]]}, r"annotations must .* got \[\[1, 1, 1\]\]"),
        ("annotate_case", {"case": "a", "annotations": {"lung": []}}, "Unknown label 'lung'"),
        ("annotate_case", {"case": "a", "annotations": {"liver": [[1, 1, 6]]}}, r"\[1, 1, 6\] is outside"),
        ("annotate_case", {"case": "a", "annotations": ANSWER, "scope": "all"}, "scope .* got 'all'"),
        ("annotate_case", {"case": "a", "annotations": ANSWER, "annotator_id": None}, "annotator_id .* got None"),
        ("approve_case", {"case": "a", "mask": np.zeros((2, 2, 2))}, r"mask must .* got \(2, 2, 2\)"),
        ("approve_case", {"case": "a", "mask": np.full(SHAPE, 9)}, "mask holds unknown values: 9"),
        ("approve_case", {"case": "a", "mask_digest": "0f"}, "mask_digest='0f'"),
        ("approve_case", {"case": "a", "base_revision_id": "1"}, "base_revision_id .* got '1'"),
        ("undo_annotation", {"case": "a", "annotation_id": 1 << 70}, "annotation_id must"),
        ("compute_heatmap", {"case": "a", "kind": "heat"}, "Unknown kind 'heat'"),
        ("roll_back", {"version_id": 99}, "Version 99 .* Choose from: 0"),
        ("forget", {}, "either case_id or annotator_id"),
        ("forget", {"annotator_id": "nobody"}, "no annotation by 'nobody'"),
    ],
)
def test_bad_argument_is_named(engine, function_name, arguments, message):
    with pytest.raises(InputError, match=message):
        getattr(engine, function_name)(**arguments)


def test_closed_engine_says_so(engine):
    engine.close()

    with pytest.raises(InputError, match="closed"):
        engine.segment_case("a")
