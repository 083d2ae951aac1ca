"""Case status, leases and the choice of the next case."""

from datetime import timedelta

import numpy as np
import pytest

from adaptlabel.utils.errors import NotFoundError
from support.helpers import save_nifti, wait_until
from support.workspace import ANSWER, SHAPE, get_status, load_ground_truth


def select_case_id(engine, annotator_id="", **options):
    next_case = engine.worklist.select_next_case(annotator_id, **options)
    return next_case and next_case.case_id


@pytest.fixture
def annotated_case_id(engine):
    """A case that was answered once, and left by Next Sample."""
    case_id = select_case_id(engine)
    engine.annotate_case(case_id, ANSWER)
    select_case_id(engine)
    return case_id


def test_most_shifted_case_comes_first(engine):
    next_case = engine.worklist.select_next_case()

    assert next_case.score == max(case.score for case in engine.worklist.list_cases())


def test_selected_case_is_in_progress(engine):
    assert get_status(engine, select_case_id(engine)) == "in_progress"


def test_annotated_case_needs_approval(engine, annotated_case_id):
    assert get_status(engine, annotated_case_id) == "needs_approval"


def test_case_is_new_after_undoing_all(engine, annotated_case_id):
    engine.undo_annotation(annotated_case_id)

    assert get_status(engine, annotated_case_id) == "new"


def test_approved_case_is_approved(engine, annotated_case_id):
    engine.approve_case(annotated_case_id)

    assert get_status(engine, annotated_case_id) == "approved"


def test_case_needs_approval_after_file_is_deleted(workspace, engine, annotated_case_id):
    engine.approve_case(annotated_case_id)

    workspace.get_label_path(annotated_case_id).unlink()

    assert get_status(engine, annotated_case_id) == "needs_approval"


def test_next_skips_labeled_cases(workspace, engine):
    for case_id in "ac":
        workspace.write_label(case_id, load_ground_truth(case_id))

    assert [select_case_id(engine, name) for name in ("first", "second")] == ["b", None]


def test_unannotated_case_is_offered_again(engine):
    assert select_case_id(engine) == select_case_id(engine)


def test_skipping_visits_every_case(engine):
    assert {select_case_id(engine, skip_current=True) for _ in range(3)} == set("abc")


def test_cases_that_need_approval_can_be_stepped_through(engine):
    for case_id in "ac":
        engine.store_annotations(case_id, ANSWER)

    assert {select_case_id(engine, status="needs_approval", skip_current=True) for _ in range(2)} == set("ac")


def test_nameless_clients_get_different_cases(engine):
    assert {select_case_id(engine, client_key=key) for key in "123"} == set("abc")


def test_next_skips_case_opened_by_colleague(engine):
    for case_id in "ab":
        engine.worklist.acquire_lease(case_id, f"owner of {case_id}")

    assert select_case_id(engine, "third") == "c"


def test_lease_shows_its_holder(engine):
    for annotator_id in ("first", "second"):
        engine.worklist.acquire_lease("a", annotator_id)

    assert engine.worklist.get_case("a").lease.annotator_id == "first"


def test_lease_can_be_taken_over(engine):
    engine.worklist.acquire_lease("a", "first")

    assert engine.worklist.acquire_lease("a", "second", force=True).annotator_id == "second"


def test_lease_expires(engine):
    engine.worklist.leases.duration = timedelta(0)

    engine.worklist.acquire_lease("a", "first")

    assert get_status(engine, "a") == "new"


def test_approval_ends_lease(engine):
    engine.worklist.acquire_lease("a", "first")

    engine.approve_case("a", annotator_id="first")

    assert engine.worklist.get_case("a").lease is None


def test_unknown_case_cannot_be_leased(engine):
    with pytest.raises(NotFoundError, match="'z'"):
        engine.worklist.acquire_lease("z")


@pytest.mark.parametrize("defect", ["name clash", "truncated", "blank"])
def test_bad_scan_fails_only_its_case(workspace, defect):
    if defect == "name clash":
        (workspace.studies / "a.nrrd").write_bytes(b"NRRD")
    elif defect == "truncated":
        workspace.get_scan_path("a").write_bytes(workspace.get_scan_path("a").read_bytes()[:500])
    else:
        save_nifti(workspace.get_scan_path("a"), np.zeros(SHAPE, np.uint8))
    engine = workspace.open_engine()

    engine.start_background_work()
    wait_until(lambda: engine.get_status()["idle"])

    statuses = {case.case_id: case.status for case in engine.worklist.list_cases()}
    assert statuses == {"a": "failed", "b": "new", "c": "new"}


def test_many_found_labels_are_imported_in_background(workspace):
    for index in range(15):
        workspace.copy_scan("a", f"copy_{index}")
        workspace.write_label(f"copy_{index}", load_ground_truth("a"))
    engine = workspace.open_engine()

    engine.start_background_work()
    wait_until(lambda: engine.get_status()["idle"])

    assert workspace.execute_sql("SELECT count(*) FROM label_revisions") == [(15,)]


def test_volumes_mark_unapproved_case(engine, annotated_case_id):
    assert [(row.status, row.is_approved) for row in engine.worklist.list_volumes()] == [("needs_approval", False)]
