"""Approval, label revisions and undo: nothing that a person made is lost, replaced or misreported."""

from types import SimpleNamespace

import nibabel
import numpy as np
import pytest

from adaptlabel.client.client import AdaptLabelClient
from server_trials.http_annotator import HttpAnnotator, decode_nifti
from support.helpers import TINY_STUDIES, annotate_queries, save_nifti
from support.tiny_server import add_case, create_tiny_server, get_label_path, read_ground_truth, read_label_file

POINT = (1, 1, 1)
OTHER_POINT = (60, 2, 4)


def write_label_file(server, case_id, mask):
    save_nifti(get_label_path(server, case_id), mask, nibabel.load(TINY_STUDIES / "a.nii.gz").affine)


def is_recoverable(annotator, case_id, mask):
    revisions = annotator.call("GET", "/revisions", image=case_id)
    revision_ids = [revision["id"] for revision in revisions if revision["kind"] != "withdrawn"]
    return any(np.array_equal(annotator.download_revision(revision_id), mask) for revision_id in revision_ids)


@pytest.fixture
def external_label(server, case_id):
    """A label that another tool wrote to labels/final."""
    mask = read_ground_truth()
    mask[2:5, 2:5, 0] = 2
    write_label_file(server, case_id, mask)
    return mask


@pytest.mark.parametrize("model_name", ["odes", "odes_review", "odes_clicks"])
def test_external_label_opens(first, case_id, external_label, model_name):
    assert (first.open_case(case_id, model_name).mask == external_label).all()


def test_approval_keeps_external_label(server, first, case_id, external_label):
    first.call("POST", "/review/approve", image=case_id)

    assert (read_label_file(server, case_id) == external_label).all()


def test_replaced_external_label_is_recoverable(first, case_id, external_label):
    first.approve(first.click(case_id, liver=[OTHER_POINT])).raise_for_status()

    assert is_recoverable(first, case_id, external_label)


def test_external_edit_conflicts_with_stale_approval(server, first, case_id):
    view = first.open_case(case_id)
    write_label_file(server, case_id, read_ground_truth())

    assert first.approve(view).status_code == 409


def test_second_server_keeps_labels_of_first(tmp_path):
    with create_tiny_server(tmp_path) as server:
        annotator = HttpAnnotator(server.url, "first")
        view = annotator.click("a", spleen=[POINT])
        annotator.approve(view).raise_for_status()
    (tmp_path / "other").mkdir()

    with create_tiny_server(tmp_path / "other", server.studies, learner="source") as other_server:
        other_server.client.approve_case("a")

    assert (read_label_file(server, "a") == view.mask).all()


def test_approval_stores_served_mask_after_later_learning(server, first, case_id):
    view = first.open_case(case_id)
    other_case_id = add_case(server)
    annotations = annotate_queries(server.client.segment_case(other_case_id), read_ground_truth())
    server.client.annotate_case(other_case_id, annotations)
    server.client.wait_until_idle()

    first.approve(view).raise_for_status()

    assert (read_label_file(server, case_id) == view.mask).all()


@pytest.fixture(scope="module", params=["base revision", "implicit base", "submit", "after source"])
def conflict(request, server):
    """Two annotators open a case. The first corrects and approves it, and then the second stores the old mask."""
    first = HttpAnnotator(server.url, "first")
    second = HttpAnnotator(server.url, "second")
    case_id = add_case(server)
    stale_view = second.open_case(case_id)
    corrected_view = first.click(case_id, spleen=[POINT])
    first.approve(corrected_view).raise_for_status()
    if request.param == "base revision":
        response = second.approve(stale_view)
    elif request.param == "implicit base":
        response = second.send("POST", "/review/approve", image=case_id)
    elif request.param == "submit":
        response = second.submit(stale_view, stale_view.mask)
    else:
        response = second.submit(stale_view, second.open_case(case_id, "source").mask)
    label = first.call("GET", "/case", image=case_id)["label"]
    return SimpleNamespace(case_id=case_id, response=response, corrected_mask=corrected_view.mask, label=label)


def test_stale_approval_conflicts(conflict):
    assert conflict.response.status_code == 409


def test_conflict_names_who_was_first(conflict):
    assert "first" in conflict.response.json()["detail"]


def test_conflict_gives_revision_with_time(conflict):
    assert conflict.response.json()["revision"] == conflict.label


def test_conflict_keeps_correction(server, conflict):
    assert (read_label_file(server, conflict.case_id) == conflict.corrected_mask).all()


def test_rejected_submission_is_recoverable(first, second, case_id):
    view = second.open_case(case_id)
    first.approve(first.open_case(case_id)).raise_for_status()

    second.submit(view, read_ground_truth())

    assert is_recoverable(second, case_id, read_ground_truth())


def test_reopening_resolves_conflict(first, second, case_id):
    second.open_case(case_id)
    first.approve(first.open_case(case_id)).raise_for_status()

    assert second.submit(second.open_case(case_id), read_ground_truth()).ok


def test_second_submit_does_not_conflict_with_own(first, case_id):
    view = first.open_case(case_id)
    first.submit(view, view.mask).raise_for_status()

    assert first.submit(view, read_ground_truth()).ok


def test_submit_ignores_model_key(first, case_id):
    """The extension that Slicer's index builds sends it."""
    view = first.open_case(case_id)

    assert first.submit(view, view.mask, model="odes_review", a_future_key=[1]).ok


def test_submit_stores_other_tag_without_approval(first, case_id):
    view = first.open_case(case_id)
    content = nibabel.Nifti1Image(view.mask, view.affine).to_bytes()

    first.send("PUT", "/datastore/label", {"label": ("a.nii", content)}, image=case_id, tag="original")

    assert list(first.call("GET", "/datastore/", output="all")["objects"][case_id]["labels"]) == ["original"]


@pytest.fixture
def approved_view(first, case_id):
    view = first.click(case_id, spleen=[POINT])
    first.approve(view).raise_for_status()
    return view


def test_revision_records_provenance(first, case_id, approved_view):
    [revision] = first.call("GET", "/revisions", image=case_id)

    expected = ("approved", "first", approved_view.fields["version"])
    assert (revision["kind"], revision["client_id"], revision["version"]) == expected


def test_download_equals_approved_mask(first, case_id, approved_view):
    content = first.send("GET", "/datastore/label", label=case_id, tag="final").content

    assert (np.asarray(decode_nifti(content).dataobj) == approved_view.mask).all()


def test_label_stands_after_answer(server, first, case_id, approved_view):
    first.click(case_id, liver=[OTHER_POINT])

    assert (read_label_file(server, case_id) == approved_view.mask).all()


def test_answer_on_approved_case_is_reported(first, case_id, approved_view):
    assert first.click(case_id, liver=[OTHER_POINT]).fields["unapproved_changes"]


def test_label_stands_after_undo(first, case_id, approved_view):
    first.call("POST", "/undo", image=case_id)

    assert (first.open_case(case_id).mask == approved_view.mask).all()


def test_withdrawal_removes_label_file(server, first, case_id, approved_view):
    first.call("POST", "/revisions/withdraw", image=case_id)

    assert not get_label_path(server, case_id).exists()


def test_withdrawn_case_needs_approval(first, case_id, approved_view):
    first.call("POST", "/revisions/withdraw", image=case_id)
    first.call("DELETE", "/lease")

    assert first.call("GET", "/case", image=case_id)["status"] == "needs_approval"


def test_stale_withdrawal_conflicts(first, case_id, approved_view):
    assert first.send("POST", "/revisions/withdraw", image=case_id, base_revision=0).status_code == 409


def test_withdrawn_label_can_be_restored(server, first, case_id, approved_view):
    [revision] = first.call("GET", "/revisions", image=case_id)
    first.call("POST", "/revisions/withdraw", image=case_id)

    first.call("POST", "/revisions/restore", image=case_id, revision=revision["id"])

    assert (read_label_file(server, case_id) == approved_view.mask).all()


def test_revision_of_other_case_cannot_be_restored(server, first, case_id, approved_view):
    [revision] = first.call("GET", "/revisions", image=case_id)

    response = first.send("POST", "/revisions/restore", image=add_case(server), revision=revision["id"])

    assert response.status_code in (400, 404)


@pytest.fixture
def replaced_scan(server, case_id, approved_view):
    """Another patient's scan, on another grid, under the approved case's name."""
    nibabel.save(nibabel.load(TINY_STUDIES / "b.nii.gz").slicer[4:, 4:], server.studies / f"{case_id}.nii.gz")


@pytest.mark.usefixtures("replaced_scan")
class TestReplacedScan:
    def test_is_new(self, first, case_id):
        assert first.call("GET", "/case", image=case_id)["status"] == "new"

    def test_has_no_label(self, first, case_id):
        assert first.send("GET", "/datastore/label", label=case_id, tag="final").status_code == 404

    def test_inherits_no_answers(self, first, case_id):
        assert first.open_case(case_id).mask[POINT] == 0

    def test_keeps_old_label(self, first, case_id, approved_view):
        assert is_recoverable(first, case_id, approved_view.mask)

    def test_old_revision_cannot_be_restored(self, first, case_id):
        revision_id = first.call("GET", "/revisions", image=case_id)[0]["id"]

        assert first.send("POST", "/revisions/restore", image=case_id, revision=revision_id).status_code == 400

    def test_rejects_old_mask(self, first, approved_view):
        assert first.approve(approved_view).status_code in (404, 409)


def test_submit_for_replaced_scan_on_same_grid_conflicts(server, first, case_id):
    view = first.open_case(case_id)
    add_case(server, case_id)

    assert first.submit(view, view.mask).status_code == 409


def test_withdrawal_does_not_hide_replaced_scan(server, first, second, case_id):
    view = first.open_case(case_id)
    add_case(server, case_id)
    revision_id = second.call("POST", "/review/approve", image=case_id)["revision"]
    first.call("POST", "/revisions/withdraw", image=case_id, base_revision=revision_id)

    assert first.submit(view, view.mask).status_code == 409


def test_click_counts_after_absent(first, case_id):
    first.click(case_id, spleen=[POINT])
    first.click(case_id, absent=["spleen"])

    assert first.click(case_id, spleen=[POINT]).mask[POINT] == 2


def test_click_counts_after_label_overrode_it(server, first, case_id):
    first.click(case_id, spleen=[POINT])
    write_label_file(server, case_id, read_ground_truth())

    assert first.click(case_id, spleen=[POINT]).mask[POINT] == 2


def test_absence_counts_after_label_overrode_it(server, first, case_id):
    first.click(case_id, absent=["spleen"])
    write_label_file(server, case_id, read_ground_truth())

    assert 2 not in first.click(case_id, absent=["spleen"]).mask


def test_resent_click_in_label_is_repeat(first, case_id, approved_view):
    assert first.click(case_id, spleen=[POINT]).fields["answer"] is None


def test_identical_point_of_second_annotator_survives_undo(first, second, case_id):
    first.click(case_id, spleen=[POINT])
    second.click(case_id, spleen=[POINT])

    first.call("POST", "/undo", image=case_id)

    assert second.open_case(case_id).mask[POINT] == 2


def test_undo_skips_other_annotators(first, second, case_id):
    first.click(case_id, spleen=[POINT])

    assert not second.call("POST", "/undo", image=case_id)["undone"]


def test_any_answer_can_be_undone(first, second, case_id):
    older_id = first.click(case_id, spleen=[POINT]).fields["answer"]
    newer_id = first.click(case_id, liver=[OTHER_POINT]).fields["answer"]

    second.call("POST", "/undo", image=case_id, answer=older_id)

    assert [answer["id"] for answer in first.call("GET", "/answers", image=case_id)] == [newer_id]


def test_undo_restores_mask(fresh_server):
    client = AdaptLabelClient(fresh_server.url, "first")
    initial_result = client.segment_case("a")
    client.annotate_case("a", annotate_queries(initial_result, read_ground_truth()))

    client.undo_annotation("a")

    assert (client.segment_case("a").mask == initial_result.mask).all()


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Cases a and b are annotated in turn. Then a is reopened, before and after a rollback to its version."""
    with create_tiny_server(tmp_path_factory.mktemp("history")) as server:
        client = server.client
        results = {}
        for case_id in "ab":
            annotations = annotate_queries(client.segment_case(case_id), read_ground_truth(case_id))
            results[case_id] = client.annotate_case(case_id, annotations)
            client.wait_until_idle()
        reopened = client.segment_case("a")
        annotator = HttpAnnotator(server.url)
        annotator.call("POST", "/versions/rollback", version=results["a"].diagnostics.version)
        yield SimpleNamespace(
            original=results["a"],
            reopened=reopened,
            rolled_back=client.segment_case("a"),
            versions=annotator.call("GET", "/versions"),
        )


@pytest.mark.parametrize("moment", ["reopened", "rolled_back"])
def test_old_case_keeps_its_mask(history, moment):
    assert (getattr(history, moment).mask == history.original.mask).all()


@pytest.mark.parametrize("moment", ["reopened", "rolled_back"])
def test_old_case_names_version_that_made_its_mask(history, moment):
    assert getattr(history, moment).diagnostics.version == history.original.diagnostics.version


def test_versions_list_rollback_first(history):
    assert history.versions[0]["cause"] == f"rollback to {history.original.diagnostics.version}"
