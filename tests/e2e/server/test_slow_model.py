"""What each HTTP client sees of a slow model. Its rounds are held halfway, so a wait would be a timeout."""

from types import SimpleNamespace

import numpy as np
import pytest
import requests

from adaptlabel.data.annotations import Annotations
from server_trials.http_annotator import HttpAnnotator
from support.gated_training import HELD_FRACTION, create_slow_server, hold_rounds
from support.helpers import wait_until
from support.slicer_scene import SlicerScene
from support.tiny_server import add_case, post_infer


@pytest.fixture(scope="module")
def slow_server(tmp_path_factory):
    with create_slow_server(tmp_path_factory.mktemp("slow")) as running_server:
        yield running_server


def wait_until_held(server, case_id):
    wait_until(lambda: server.client.get_learning_progress(case_id).fraction == HELD_FRACTION)


@pytest.fixture(scope="module")
def slicer_run(slow_server, tmp_path_factory):
    """A click in Slicer, with the requests by which the extension then shows training."""
    case_id = add_case(slow_server)
    scene = SlicerScene(
        slow_server.url, tmp_path_factory.mktemp("slicer"), case_id, slow_server.studies / f"{case_id}.nii.gz"
    )
    stock_client = slow_server.client.client
    center = tuple(scene.run_model("odes_review")["questions"][0]["center"])
    run = SimpleNamespace(trainers=scene.info["trainers"], was_running=stock_client.train_status(True))
    with hold_rounds(slow_server):
        scene.click("spleen", center)
        run.shows_click = scene.get_segment_mask("spleen")[center]
        run.is_running = stock_client.train_status(True)
        wait_until_held(slow_server, case_id)
        run.held_status = stock_client.train_status(False)["status"]
        run.statistics = next(iter(stock_client.info()["train_stats"].values()))
    run.final_status = stock_client.train_status(False)["status"]
    run.final_fields = scene.run_model("odes_review")
    return run


def test_slicer_shows_click_at_once(slicer_run):
    assert slicer_run.shows_click


def test_slicer_shows_its_training_bar(slicer_run):
    assert slicer_run.trainers


def test_click_starts_slicers_polling(slicer_run):
    assert (slicer_run.was_running, slicer_run.is_running) == (False, True)


def test_training_bar_follows_round(slicer_run):
    assert slicer_run.statistics["epoch"] / slicer_run.statistics["total_epochs"] == HELD_FRACTION


def test_slicers_polling_ends_with_round(slicer_run):
    assert (slicer_run.held_status, slicer_run.final_status) == ("RUNNING", "DONE")


def test_next_run_has_learned_mask(slicer_run):
    assert (slicer_run.final_fields["version"] > 0, slicer_run.final_fields["learning"]) == (True, None)


def test_client_result_announces_better_mask(slow_server):
    case_id = add_case(slow_server)
    patch = slow_server.client.segment_case(case_id).query_patches[0]
    answer = Annotations(patch.points, np.ones(len(patch.points), np.uint8))

    with hold_rounds(slow_server):
        assert slow_server.client.annotate_case(case_id, answer).learning.changes_mask


def test_request_can_wait_for_learning(slow_server):
    params = {"liver": [[30, 30, 3]], "scope": "global", "wait": True}

    assert post_infer(slow_server, "odes_clicks", add_case(slow_server), params).json()["learning"] is None


def test_submit_reports_learning(slow_server):
    annotator = HttpAnnotator(slow_server.url, "first")
    view = annotator.open_case(add_case(slow_server))

    with hold_rounds(slow_server):
        assert "learning" in annotator.submit(view, np.roll(view.mask, 1, axis=0)).json()


def test_killed_round_resumes_beside_requests(slow_server):
    annotator = HttpAnnotator(slow_server.url, "first")
    case_id = add_case(slow_server)
    center = annotator.open_case(case_id).fields["questions"][0]["center"]

    with hold_rounds(slow_server):
        expected = annotator.click(case_id, spleen=[center]).mask
        slow_server.restart()
        wait_until_held(slow_server, case_id)

        np.testing.assert_array_equal(annotator.open_case(case_id).mask, expected)


def test_fast_model_lists_no_trainer(server):
    assert requests.get(f"{server.url}/info/").json()["trainers"] == {}


def test_corrections_can_be_applied_to_whole_scan(server, case_id):
    post_infer(server, "odes_clicks", case_id, {"liver": [[30, 5, 3]], "scope": "local"})

    server.client.adapt_to_case(case_id, apply_corrections=True)

    assert not requests.get(f"{server.url}/answers", params={"image": case_id}).json()[0]["correction"]
