"""The routes, models and JSON keys of the release. Additions are allowed."""

import json

import numpy as np
import pytest

from compatibility.plain_http import fetch_mask, get_site_status, infer, send
from support.helpers import TINY_LABELS, TINY_STUDIES

RELEASED_MODELS = ["odes", "odes_review", "odes_clicks", "sagtta", "source", "bn", "uncertainty", "saliency"]


@pytest.fixture
def server(format_1_server):
    return format_1_server


def test_info_keeps_labels(server):
    assert send(server, "GET", "/info/").json()["models"]["odes"]["labels"] == TINY_LABELS


def test_status_keeps_its_keys(server):
    assert get_site_status(server).keys() >= {"version", "running_score", "search", "idle"}


@pytest.mark.parametrize("model", RELEASED_MODELS)
def test_model_returns_mask_on_scan_grid(server, model):
    mask = fetch_mask(server, model, "e")

    assert (mask.shape, mask.dtype) == ((64, 64, 6), np.uint8)


def test_adapted_reply_keeps_its_keys(server):
    reply = infer(server, "odes", "b").json()

    assert reply.keys() >= {"questions", "version", "reading", "change", "worth_asking", "absent", "unfamiliar"}


def test_questions_keep_their_keys(server):
    questions = infer(server, "odes", "e", questions=2).json()["questions"]

    assert [question.keys() >= {"center", "box"} for question in questions] == [True, True]


@pytest.mark.parametrize("owner", ["odes", "source", "sagtta"])
def test_heatmap_can_be_continuous(server, owner):
    assert fetch_mask(server, "uncertainty", "e", of=owner, continuous=True).dtype == np.float32


@pytest.mark.parametrize(("extension", "magic"), [(".nii.gz", b"\x1f\x8b"), (".nii", b"\x5c\x01"), (".nrrd", b"NRRD")])
def test_result_extension_selects_format(server, extension, magic):
    assert infer(server, "source", "e", "image", result_extension=extension).content.startswith(magic)


@pytest.mark.parametrize("strategy", ["odes", "random"])
def test_next_sample_keeps_its_keys(server, strategy):
    reply = send(server, "POST", f"/activelearning/{strategy}", json={}).json()

    assert reply.keys() >= {"id", "score", "slices", "questions"}


def test_undo_takes_back_last_request(server):
    infer(server, "odes_clicks", "b", client_id="third", spleen=[[0, 0, 0]], background=[[1, 0, 0]])

    send(server, "POST", "/undo?image=b", json={"client_id": "third"})

    assert fetch_mask(server, "odes", "b")[0, 0, 0] == 0


def test_approve_needs_only_case_id(server):
    send(server, "POST", "/review/approve?image=d")

    assert (server.paths.studies / "labels/final/d.nii.gz").exists()


def test_submit_keeps_whole_volume_option(server):
    label = (TINY_STUDIES / "labels/final/b.nii.gz").read_bytes()
    form = {"label": ("b.nii.gz", label), "params": (None, json.dumps({"whole_volume_checked": True}))}

    reply = send(server, "PUT", "/datastore/label?image=b", files=form).json()

    assert reply["answered_voxels"] == 64 * 64 * 6


@pytest.mark.parametrize(("method", "route"), [("GET", "/review"), ("GET", "/review?case=a"), ("DELETE", "/search")])
def test_route_is_kept(server, method, route):
    assert send(server, method, route).status_code == 200
