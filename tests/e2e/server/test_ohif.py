"""The bundled OHIF viewer in Chromium, on DICOM in a real archive."""

from types import SimpleNamespace

import numpy as np
import pydicom
import pytest

from adaptlabel.io.images import read_scan
from server_trials.forked_server import ForkedServer
from server_trials.http_annotator import HttpAnnotator
from support.helpers import ABDOMEN_LABELS, TINY_STUDIES, score_mask
from support.tiny_server import create_tiny_server, write_tiny_model_with_gaps
from support.viewers import OhifViewer, open_browser, run_orthanc, write_dicom_series

AUTOMATIC_MODELS = ["odes", "odes_review", "sagtta", "uncertainty", "saliency"]
LABEL_NAMES = {value: name for name, value in ABDOMEN_LABELS.items()} | {0: "background"}
CLICK_COUNT = 8


def compute_segment_indices(mask, labels):
    flat_mask = mask.ravel("F")
    return {name: np.flatnonzero(flat_mask == value).tolist() for name, value in labels.items() if value in flat_mask}


@pytest.fixture(scope="module")
def synthetic(tmp_path_factory):
    """Every model runs on a CT series, with gaps in the label values. Next Sample leads to a two-series study."""
    directory = tmp_path_factory.mktemp("synthetic")
    scans = {case_id: read_scan(TINY_STUDIES / f"{case_id}.nii.gz") for case_id in "abc"}
    paths, study_uid, case_id = write_dicom_series(scans["a"], directory / "a", "CT")
    first_paths, other_study_uid, _ = write_dicom_series(scans["b"], directory / "b")
    second_paths, _, _ = write_dicom_series(scans["c"], directory / "c", StudyInstanceUID=other_study_uid)
    conf = {"model": write_tiny_model_with_gaps(directory / "model"), "sagtta.steps": 21}
    with (
        run_orthanc(directory / "archive", paths + first_paths + second_paths) as archive,
        create_tiny_server(directory, archive.url, **conf) as server,
        open_browser() as page,
    ):
        models = server.client.client.info()["models"]
        viewer = OhifViewer(page, server.url, study_uid)
        shown = {}
        served = {}
        for model_name in AUTOMATIC_MODELS:
            viewer.run_model(model_name)
            shown[model_name] = viewer.get_segment_indices()
            mask = server.client.segment_case(case_id, model_name).mask
            served[model_name] = compute_segment_indices(mask, models[model_name]["labels"])
        server.client.approve_case(case_id)
        sample = viewer.open_next_sample()
        return SimpleNamespace(shown=shown, served=served, sample=sample, loaded_series=viewer.list_loaded_series())


@pytest.mark.parametrize("model_name", AUTOMATIC_MODELS)
def test_viewer_shows_served_mask(synthetic, model_name):
    assert synthetic.shown[model_name] == synthetic.served[model_name] != {}


def test_next_sample_opens_only_its_series(synthetic):
    assert synthetic.loaded_series == [synthetic.sample["id"]]


@pytest.fixture(scope="module")
def clicked(data_directory, tmp_path_factory):
    """A simulated expert clicks the first questions of a real MR series, and moves on."""
    directory = tmp_path_factory.mktemp("clicked")
    paths = sorted((data_directory / "chaos/dicom/2/T1DUAL/DICOM_anon/OutPhase").iterdir())
    ground_truth = read_scan(data_directory / "chaos/t1_out/labels/final/chaos_02.nii.gz").voxels
    header = pydicom.dcmread(paths[0])
    case_id = header.SeriesInstanceUID
    with (
        run_orthanc(directory / "archive", paths) as archive,
        ForkedServer(archive.url, directory / "state", {"replay.step_count": 4}) as server,
        open_browser() as page,
    ):
        viewer = OhifViewer(page, server.url, header.StudyInstanceUID)
        viewer.run_model("odes_review")
        initial_result = server.client.segment_case(case_id)
        centers = [patch.center for patch in initial_result.query_patches[:CLICK_COUNT]]
        viewer.open_tab("Point Prompts", "Run PointPrompts")
        for center in centers:
            viewer.click_voxel(LABEL_NAMES[ground_truth[center]], center)
        viewer.press_run_button("Run PointPrompts")
        shown_after_clicks = viewer.get_segment_indices()
        viewer.run_model("odes")
        page.request.post(f"{server.url}/activelearning/random", data={})
        waiting_cases = HttpAnnotator(server.url).call("GET", "/cases")
        return SimpleNamespace(
            ground_truth=ground_truth,
            centers=centers,
            initial=initial_result,
            corrected=server.client.segment_case(case_id),
            shown_after_clicks=shown_after_clicks,
            shown_after_run=viewer.get_segment_indices(),
            waiting_cases=waiting_cases,
            answers=HttpAnnotator(server.url).call("GET", "/answers", image=case_id),
        )


def test_clicks_land_on_their_voxels(clicked):
    expected_values = [clicked.ground_truth[center] for center in clicked.centers]

    assert [clicked.corrected.mask[center] for center in clicked.centers] == expected_values


def test_clicks_are_learned(clicked):
    assert clicked.corrected.diagnostics.version > 0


def test_clicks_do_not_harm_mask(clicked):
    initial_dice = score_mask(clicked.initial.mask, clicked.ground_truth)

    assert score_mask(clicked.corrected.mask, clicked.ground_truth) > initial_dice - 1


def test_viewer_shows_clicked_organs(clicked):
    organ_centers = [center for center in clicked.centers if clicked.ground_truth[center]]
    is_shown = [
        np.ravel_multi_index(center, clicked.ground_truth.shape, order="F")
        in clicked.shown_after_clicks[LABEL_NAMES[clicked.ground_truth[center]]]
        for center in organ_centers
    ]

    assert set(is_shown) == {True}


def test_viewer_shows_corrected_mask(clicked):
    assert clicked.shown_after_run == compute_segment_indices(clicked.corrected.mask, ABDOMEN_LABELS)


def test_browser_has_its_own_name(clicked):
    assert clicked.answers[0]["client_id"].startswith("anonymous-")


def test_answered_case_needs_approval(clicked):
    assert [case["status"] for case in clicked.waiting_cases] == ["needs_approval"]
