"""Label revisions, label files and conflicts."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from adaptlabel.engine import label_files
from adaptlabel.io.images import read_scan, write_volume
from adaptlabel.methods.registry import create_method
from adaptlabel.storage.errors import ConflictError
from adaptlabel.utils.errors import InputError
from support.helpers import save_nifti, wait_until
from support.workspace import (
    ANSWER,
    SHAPE,
    build_segmentation,
    get_status,
    load_ground_truth,
    read_voxels,
)

LABEL = load_ground_truth("a")
OTHER_LABEL = load_ground_truth("b")


def list_kinds(engine, case_id):
    return [revision.kind for revision in engine.labels.list_revisions(case_id)]


def serve_mask(engine, case_id, annotator_id):
    result = engine.segment_case(case_id)
    return result.mask, engine.record_served_mask(case_id, result, method_name="odes", annotator_id=annotator_id)


def test_approval_writes_shown_mask(workspace, engine):
    result = engine.annotate_case("a", ANSWER)

    engine.approve_case("a")

    assert_array_equal(read_voxels(workspace.get_label_path("a")), result.mask)


def test_revision_records_its_origin(engine):
    result = engine.annotate_case("a", ANSWER)

    revision = engine.approve_case("a", annotator_id="first")

    expected = "first", result.diagnostics.version, engine.load_scan("a").scan.fingerprint
    assert (revision.annotator_id, revision.version_id, revision.scan_fingerprint) == expected


def test_found_label_opens(workspace, engine):
    workspace.write_label("a", LABEL)

    assert_array_equal(engine.segment_case("a").mask, LABEL)


def test_found_label_has_no_queries(workspace, engine):
    workspace.write_label("a", LABEL)

    assert engine.segment_case("a").query_patches == []


def test_found_label_survives_plain_approval(workspace, engine):
    workspace.write_label("a", LABEL)

    engine.approve_case("a")

    assert_array_equal(read_voxels(workspace.get_label_path("a")), LABEL)


def test_found_label_is_hidden_from_scoring_engine(workspace):
    workspace.write_label("a", LABEL)

    assert workspace.open_engine(manage_label_files=False).segment_case("a").label is None


def test_file_follows_approval_of_engine_without_files(workspace, engine):
    engine.approve_case("a", mask=LABEL)

    workspace.open_engine(manage_label_files=False).approve_case("a", mask=OTHER_LABEL)

    assert_array_equal(read_voxels(workspace.open_engine().labels.get_file("a")), OTHER_LABEL)


def test_found_file_is_untouched_by_equal_approval(workspace, engine):
    original_bytes = workspace.write_label("a", LABEL.astype(np.int16)).read_bytes()
    engine.segment_case("a")

    workspace.open_engine(manage_label_files=False).approve_case("a", mask=LABEL)

    assert workspace.open_engine().labels.get_file("a").read_bytes() == original_bytes


def test_unlabeled_voxels_open_as_background(workspace, engine):
    workspace.write_label("a", np.where(LABEL == 2, np.uint8(255), LABEL))

    assert_array_equal(engine.segment_case("a").mask, LABEL == 1)


def test_annotation_edits_found_label(workspace, engine):
    workspace.write_label("a", LABEL)
    expected = LABEL.copy()
    expected[1, 1, 2] = 1

    assert_array_equal(engine.annotate_case("a", ANSWER, scope="global").mask, expected)


def test_replaced_file_is_kept_byte_for_byte(workspace, engine):
    original_bytes = workspace.write_label("a", LABEL).read_bytes()

    engine.approve_case("a", mask=OTHER_LABEL)

    assert [path.read_bytes() for path in workspace.list_replaced_labels()] == [original_bytes]


def test_generated_file_needs_no_copy(workspace, engine):
    engine.approve_case("a", mask=LABEL)

    engine.approve_case("a", mask=OTHER_LABEL)

    assert workspace.list_replaced_labels() == []


def test_file_in_other_format_gives_way(workspace, engine):
    path = workspace.studies / "labels/final/a.seg.nrrd"
    write_volume(path, LABEL, read_scan(workspace.get_scan_path("a")))

    engine.approve_case("a", mask=OTHER_LABEL)

    assert list(path.parent.iterdir()) == [workspace.get_label_path("a")]


def test_edited_file_becomes_revision(workspace, engine):
    engine.approve_case("a", mask=LABEL)

    workspace.write_label("a", OTHER_LABEL)

    revisions = engine.labels.list_revisions("a")
    assert_array_equal([engine.labels.read_revision(revision.id) for revision in revisions], [LABEL, OTHER_LABEL])


def test_touched_file_adds_no_revision(workspace, engine):
    engine.approve_case("a", mask=LABEL)

    workspace.write_label("a", LABEL.astype(np.int16))

    assert list_kinds(engine, "a") == ["approved"]


def test_deleted_file_withdraws_label(workspace, engine):
    engine.approve_case("a")

    workspace.get_label_path("a").unlink()

    assert list_kinds(engine, "a") == ["approved", "withdrawn"]


@pytest.fixture
def foreign_label_path(workspace):
    """The label of a model with other classes."""
    return workspace.write_label("a", LABEL * 7)


def test_unreadable_file_fails_its_case(engine, foreign_label_path):
    assert [case.case_id for case in engine.worklist.list_cases() if case.status == "failed"] == ["a"]


def test_unreadable_file_is_reported_with_mask(engine, foreign_label_path):
    assert "unknown values: 7" in engine.segment_case("a").diagnostics.warning


def test_unreadable_file_is_not_replaced(engine, foreign_label_path):
    with pytest.raises(ConflictError, match="cannot be opened"):
        engine.approve_case("a")

    assert_array_equal(read_voxels(foreign_label_path), LABEL * 7)


def test_case_recovers_when_scan_fits_its_label(workspace, engine):
    workspace.write_label("a", LABEL)
    save_nifti(workspace.get_scan_path("a"), np.arange(27.0).reshape(3, 3, 3))
    assert get_status(engine, "a") == "failed"

    workspace.copy_scan("a", "a")

    assert get_status(engine, "a") == "approved"


def test_failed_write_adds_no_revision(engine, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError("No space left on device")

    monkeypatch.setattr(label_files, "write_volume_atomically", raise_disk_full)

    with pytest.raises(OSError, match="No space"):
        engine.submit_case("a", build_segmentation(LABEL))

    assert (list_kinds(engine, "a"), engine.list_annotations("a")) == ([], [])


def test_stale_approval_names_first_annotator(engine):
    base_revision_id = engine.segment_case("a").revision_id
    first = engine.approve_case("a", annotator_id="first", mask=LABEL, base_revision_id=base_revision_id)

    with pytest.raises(ConflictError, match=f"approved by 'first' at {first.created_at}"):
        engine.approve_case("a", annotator_id="second", mask=OTHER_LABEL, base_revision_id=base_revision_id)


@pytest.fixture
def conflicted_engine(workspace, engine):
    """The second annotator opened case a before the first approved it, and submitted after a restart."""
    serve_mask(engine, "a", "second")
    engine.approve_case("a", annotator_id="first", mask=LABEL)
    engine = workspace.open_engine()
    with pytest.raises(ConflictError, match="'first'"):
        engine.submit_case("a", build_segmentation(OTHER_LABEL), annotator_id="second")
    return engine


def test_conflict_keeps_first_label(workspace, conflicted_engine):
    assert_array_equal(read_voxels(workspace.get_label_path("a")), LABEL)


def test_conflict_teaches_nothing(conflicted_engine):
    assert conflicted_engine.list_annotations("a") == []


def test_rejected_label_can_be_restored(workspace, conflicted_engine):
    approved, rejected = conflicted_engine.labels.list_revisions("a")

    conflicted_engine.labels.restore("a", rejected.id, annotator_id="second", base_revision_id=approved.id)

    assert_array_equal(read_voxels(workspace.get_label_path("a")), OTHER_LABEL)


def test_plain_approval_of_unseen_label_conflicts(conflicted_engine):
    with pytest.raises(ConflictError, match="'first'"):
        conflicted_engine.approve_case("a", annotator_id="second")


def test_unadapted_mask_does_not_resolve_conflict(conflicted_engine):
    result = conflicted_engine.segment_with_predictor("a", create_method("source", conflicted_engine.model, {}))
    conflicted_engine.record_served_mask("a", result, method_name="source", annotator_id="second")

    with pytest.raises(ConflictError, match="'first'"):
        conflicted_engine.submit_case("a", build_segmentation(OTHER_LABEL), annotator_id="second")


def test_reopening_resolves_conflict(conflicted_engine):
    serve_mask(conflicted_engine, "a", "second")

    conflicted_engine.submit_case("a", build_segmentation(OTHER_LABEL), annotator_id="second")

    assert list_kinds(conflicted_engine, "a") == ["approved", "rejected", "submitted"]


def test_second_submission_of_same_annotator_is_accepted(engine):
    serve_mask(engine, "a", "first")

    for mask in (LABEL, OTHER_LABEL):
        engine.submit_case("a", build_segmentation(mask), annotator_id="first")

    assert list_kinds(engine, "a") == ["submitted", "submitted"]


def test_untouched_label_holds_no_annotations(workspace, engine):
    workspace.write_label("a", LABEL)

    assert engine.submit_case("a", build_segmentation(LABEL)).annotated_voxel_count == 0


def test_other_tag_adds_no_revision(workspace, engine):
    engine.submit_case("a", build_segmentation(LABEL), tag="original")

    assert (list(engine.labels.list_files("original")), list_kinds(engine, "a")) == (["a"], [])


def test_digest_approves_served_mask_after_learning(workspace, engine):
    mask, digest = serve_mask(engine, "a", "first")
    engine.annotate_case("a", ANSWER, annotator_id="second")

    engine.approve_case("a", annotator_id="first", mask_digest=digest)

    assert_array_equal(read_voxels(workspace.get_label_path("a")), mask)


def test_unseen_annotation_stays_unapproved(engine):
    _, digest = serve_mask(engine, "a", "first")
    engine.annotate_case("a", ANSWER, annotator_id="second")

    engine.approve_case("a", annotator_id="first", mask_digest=digest)

    assert engine.segment_case("a").has_unapproved_changes


def test_served_mask_outlives_background_learning(engine):
    mask, digest = serve_mask(engine, "b", "first")
    engine.store_annotations("a", ANSWER)

    engine.start_background_work()
    wait_until(lambda: engine.get_status()["idle"])

    assert not np.array_equal(engine.segment_case("b").mask, mask)
    assert_array_equal(engine.get_served_mask("b", digest), mask)


@pytest.mark.parametrize("action", ["annotate", "undo"])
def test_approved_label_stands_until_next_approval(workspace, engine, action):
    mask = engine.annotate_case("a", ANSWER).mask
    engine.approve_case("a")
    volumes = engine.worklist.list_volumes()

    if action == "annotate":
        engine.annotate_case("a", {"absent": ["liver"]})
    else:
        engine.undo_annotation("a")

    assert_array_equal(read_voxels(workspace.get_label_path("a")), mask)
    assert engine.worklist.list_volumes() == volumes


def test_withdrawal_removes_file(workspace, engine):
    engine.approve_case("a")

    engine.labels.withdraw("a")

    assert not workspace.get_label_path("a").exists()


def test_withdrawn_label_can_be_restored(workspace, engine):
    revision = engine.approve_case("a", mask=LABEL)
    engine.labels.withdraw("a")

    engine.labels.restore("a", revision.id)

    assert_array_equal(read_voxels(workspace.get_label_path("a")), LABEL)


def test_withdrawal_needs_label(engine):
    with pytest.raises(InputError, match="no label to withdraw"):
        engine.labels.withdraw("a")


@pytest.fixture
def replaced_revision(workspace, engine):
    """Case a was approved, and then another patient's scan took its name."""
    revision = engine.approve_case("a", mask=LABEL)
    workspace.copy_scan("d", "a")
    return revision


def test_replaced_scan_is_new_case(engine, replaced_revision):
    assert get_status(engine, "a") == "new"


def test_replaced_scan_has_no_label_file(engine, replaced_revision):
    assert engine.labels.get_file("a") is None


def test_label_of_replaced_scan_is_kept_apart(workspace, engine, replaced_revision):
    engine.segment_case("a")

    assert_array_equal([read_voxels(path) for path in workspace.list_replaced_labels()], [LABEL])


def test_label_of_replaced_scan_can_be_exported(engine, replaced_revision, tmp_path):
    engine.labels.write_revision(replaced_revision.id, tmp_path / "label.nii.gz")

    assert_array_equal(read_voxels(tmp_path / "label.nii.gz"), LABEL)


def test_label_of_replaced_scan_cannot_be_restored(engine, replaced_revision):
    with pytest.raises(InputError, match="another scan"):
        engine.labels.restore("a", replaced_revision.id)


def test_returning_scan_regains_its_label(workspace, engine, replaced_revision):
    engine.segment_case("a")

    workspace.copy_scan("a", "a")

    assert_array_equal(read_voxels(engine.labels.get_file("a")), LABEL)


def test_approval_of_replaced_scan_is_refused(workspace, engine):
    loaded_scan = engine.load_scan("a")
    workspace.copy_scan("d", "a")

    with pytest.raises(ConflictError, match="another scan"):
        engine.approve_case(loaded_scan)


def test_submission_for_replaced_scan_is_refused(workspace, engine):
    serve_mask(engine, "a", "first")
    workspace.copy_scan("d", "a")

    with pytest.raises(ConflictError, match="another scan"):
        engine.submit_case("a", build_segmentation(LABEL), annotator_id="first")


def test_replaced_scan_can_be_labeled_after_reopening(workspace, engine):
    serve_mask(engine, "a", "first")
    workspace.copy_scan("d", "a")
    mask, _ = serve_mask(engine, "a", "first")

    assert engine.submit_case("a", build_segmentation(mask), annotator_id="first").revision.kind == "submitted"


def test_uploaded_scan_keeps_its_label_as_case(workspace, engine, tmp_path):
    path = shutil.move(workspace.get_scan_path("a"), tmp_path / "upload.nii.gz")
    engine.approve_case(read_scan(path), mask=LABEL)

    engine.add_case("renamed", path)

    assert_array_equal(read_voxels(workspace.get_label_path("renamed")), LABEL)


def test_volumes_include_found_label(workspace, engine):
    mask = np.zeros(SHAPE, np.uint8)
    mask[:10, :10, :2] = 2
    workspace.write_label("a", mask)
    expected_ml = round(200 * engine.load_scan("a").scan.spacing.prod() / 1000, 2)

    assert [row.volumes_ml for row in engine.worklist.list_volumes()] == [{"liver": 0, "spleen": expected_ml}]
