"""Next Sample, leases and case status."""

import hashlib
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import SimpleITK

from server_trials.http_annotator import HttpAnnotator
from support.helpers import save_nifti
from support.tiny_server import copy_tiny_studies, create_tiny_server, get_label_path, post_infer

POINT = [1, 1, 1]


def select_next(annotator, strategy="odes"):
    return annotator.call("POST", f"/activelearning/{strategy}")


def get_status(annotator, case_id):
    return annotator.call("GET", "/case", image=case_id)["status"]


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """One annotator clicks once on every case that Next Sample offers, beside four that cannot be served."""
    directory = tmp_path_factory.mktemp("worklist")
    studies = copy_tiny_studies(directory / "studies")
    (studies / "broken.nii.gz").write_bytes(b"not an image")
    save_nifti(studies / "blank.nii.gz", np.zeros((8, 8, 8), np.int16))
    SimpleITK.WriteImage(SimpleITK.ReadImage(studies / "d.nii.gz"), studies / "d.nrrd")
    (studies / "labels/final").mkdir(parents=True)
    save_nifti(
        studies / "labels/final/e.nii.gz", np.ones((64, 64, 6), np.uint8), nibabel.load(studies / "e.nii.gz").affine
    )
    with create_tiny_server(directory, studies) as server:
        annotator = HttpAnnotator(server.url, "first")
        samples = []
        repeated_ids = []
        while sample := select_next(annotator, "random"):
            samples.append(sample)
            repeated_ids.append(select_next(annotator)["id"])
            annotator.click(sample["id"], liver=[POINT])
        server.client.wait_until_idle()
        yield SimpleNamespace(server=server, annotator=annotator, samples=samples, repeated_ids=repeated_ids)


def test_each_usable_new_case_is_served_once(session):
    assert sorted(sample["id"] for sample in session.samples) == ["a", "b", "c"]


def test_cases_come_by_decreasing_shift(session):
    scores = [sample["score"] for sample in session.samples]

    assert scores == sorted(scores, reverse=True)


def test_unanswered_case_is_served_again(session):
    assert session.repeated_ids == [sample["id"] for sample in session.samples]


def test_sample_has_questions(session):
    assert len(session.samples[0]["questions"]) == 16


def test_sample_ranks_all_slices(session):
    assert sorted(session.samples[0]["slices"]) == list(range(6))


def test_sample_has_checksum_of_download(session):
    sample = session.samples[0]

    content = session.annotator.send("GET", "/datastore/image", image=sample["id"]).content

    assert sample["checksum"] == f"SHA256:{hashlib.sha256(content).hexdigest()}"


EXPECTED_STATUSES = {
    **dict.fromkeys(["a", "b", "c"], "needs_approval"),
    **dict.fromkeys(["blank", "broken", "d"], "failed"),
    "e": "approved",
}


def test_cases_have_true_status(session):
    cases = session.annotator.call("GET", "/cases")

    assert {case["image"]: case["status"] for case in cases} == EXPECTED_STATUSES


def test_datastore_has_true_status(session):
    objects = session.annotator.call("GET", "/datastore/", output="all")["objects"]

    assert {case_id: entry["image"]["info"]["status"] for case_id, entry in objects.items()} == EXPECTED_STATUSES


def test_datastore_counts_only_approved_as_completed(session):
    assert session.annotator.call("GET", "/datastore/") == {
        "total": 7,
        "completed": 1,
        "label_tags": {"final": 1},
        "statuses": {"new": 0, "in_progress": 0, "needs_approval": 3, "approved": 1, "failed": 3},
    }


def test_training_list_has_only_approved_cases(session):
    [entry] = session.annotator.call("GET", "/datastore/", output="train")

    assert entry["label"] == str(get_label_path(session.server, "e"))


def test_cases_can_be_filtered_by_status(session):
    cases = session.annotator.call("GET", "/cases", status="needs_approval")

    assert sorted(case["image"] for case in cases) == ["a", "b", "c"]


def test_name_clash_is_explained(session):
    assert "d.nrrd" in session.annotator.call("GET", "/case", image="d")["error"]


def test_name_clash_fails_request(session):
    assert post_infer(session.server, "odes", "d", {}).status_code == 400


def test_empty_directory_has_no_next_sample(tmp_path):
    (tmp_path / "empty").mkdir()

    with create_tiny_server(tmp_path, tmp_path / "empty") as server:
        assert server.client.select_next_case() is None


def test_next_sample_does_not_wait_for_all_scores(tmp_path):
    studies = copy_tiny_studies(tmp_path / "studies")
    for index in range(1000):
        (studies / f"copy{index}.nii.gz").hardlink_to(studies / "a.nii.gz")

    with create_tiny_server(tmp_path, studies) as server:
        annotator = HttpAnnotator(server.url)
        annotator.call("GET", "/case", image=select_next(annotator)["id"])
        cases = annotator.call("GET", "/cases")

    assert sum(case["score"] is None for case in cases) > 500


def test_two_annotators_get_different_cases(first, second):
    assert select_next(first)["id"] != select_next(second)["id"]


def test_opened_case_is_leased(first, second, case_id):
    first.open_case(case_id)

    assert second.call("GET", "/case", image=case_id)["lease"]["client_id"] == "first"


def test_inference_names_other_lease_holder(first, second, case_id):
    first.open_case(case_id)

    assert second.open_case(case_id).fields["lease"]["client_id"] == "first"


def test_next_sample_skips_case_opened_by_other(fresh_server):
    first = HttpAnnotator(fresh_server.url, "first")
    best_case_id = select_next(first)["id"]
    first.call("DELETE", "/lease")
    first.open_case(best_case_id)

    assert select_next(HttpAnnotator(fresh_server.url, "second"))["id"] != best_case_id


def test_second_lease_conflicts(first, second, case_id):
    first.call("POST", "/lease", image=case_id)

    response = second.send("POST", "/lease", image=case_id)

    assert (response.status_code, "leased to first" in response.text) == (409, True)


def test_lease_can_be_taken_over(first, second, case_id):
    first.call("POST", "/lease", image=case_id)

    assert second.call("POST", "/lease", image=case_id, force=True)["client_id"] == "second"


def test_released_lease_is_gone(first, case_id):
    first.call("POST", "/lease", image=case_id)

    first.call("DELETE", "/lease")

    assert first.call("GET", "/case", image=case_id)["lease"] is None


def test_case_is_new_after_undoing_all(first, case_id):
    first.click(case_id, liver=[POINT])
    first.call("POST", "/undo", image=case_id)
    first.call("DELETE", "/lease")

    assert get_status(first, case_id) == "new"


def test_failed_approval_leaves_status(first, case_id):
    first.click(case_id, liver=[POINT])
    first.call("DELETE", "/lease")

    first.send("POST", "/review/approve", image=case_id, mask="unknown")

    assert get_status(first, case_id) == "needs_approval"


def test_deleted_label_file_ends_approval(server, first, case_id):
    first.approve(first.click(case_id, liver=[POINT])).raise_for_status()

    get_label_path(server, case_id).unlink()

    assert get_status(first, case_id) == "needs_approval"


@pytest.fixture
def browsers(server):
    """Two nameless clients that have connected, as OHIF does."""
    annotators = [HttpAnnotator(server.url), HttpAnnotator(server.url)]
    for annotator in annotators:
        annotator.call("GET", "/info/")
    return annotators


def test_nameless_browsers_get_different_cases(browsers):
    assert select_next(browsers[0], "random")["id"] != select_next(browsers[1], "random")["id"]


def test_nameless_browser_keeps_case_after_others_next(browsers, case_id):
    browsers[0].click(case_id, liver=[POINT])

    select_next(browsers[1], "random")

    assert get_status(browsers[0], case_id) == "in_progress"


def test_nameless_browser_cannot_undo_others_answer(browsers, case_id):
    browsers[0].click(case_id, liver=[POINT])

    assert not browsers[1].call("POST", "/undo", image=case_id)["undone"]


def test_nameless_browser_keeps_identity_on_reconnect(browsers, case_id):
    browsers[0].click(case_id, liver=[POINT])

    browsers[0].call("GET", "/info/")

    assert browsers[0].call("POST", "/undo", image=case_id)["undone"]
