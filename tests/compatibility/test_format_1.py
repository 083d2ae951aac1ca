"""A store that the release wrote opens whole."""

import json

import nibabel
import numpy as np
import pytest

from compatibility.plain_http import fetch_mask, get_site_status, infer, send
from compatibility.stored_sites import FORMAT_1_DIRECTORY, unpack_site
from support.helpers import run_server, wait_until

SERVED_MASKS = np.load(FORMAT_1_DIRECTORY / "served-masks.npz")
EXPECTED = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_bytes())
# Of the foreground: another CPU rounds differently.
MAX_DIFFERING_FRACTION = 0.005


def compute_differing_fraction(actual, expected):
    return np.count_nonzero(actual != expected) / np.count_nonzero(expected)


@pytest.fixture(scope="module")
def history(run_cli, format_1_server):
    return run_cli("state", "history", "--state", format_1_server.paths.state_directory).stdout


@pytest.mark.parametrize("key", ["version", "running_score"])
def test_status_is_kept(format_1_server, key):
    assert get_site_status(format_1_server)[key] == EXPECTED[key]


@pytest.mark.parametrize("case_id", ["a", "c"])
def test_final_label_is_served(format_1_server, case_id):
    assert np.array_equal(fetch_mask(format_1_server, "odes", case_id), SERVED_MASKS[f"odes-{case_id}"])


@pytest.mark.parametrize("case_id", ["a", "c"])
def test_label_file_is_untouched(format_1_server, case_id):
    relative_path = f"labels/final/{case_id}.nii.gz"
    fetch_mask(format_1_server, "odes", case_id)

    actual = (format_1_server.paths.studies / relative_path).read_bytes()

    assert actual == (FORMAT_1_DIRECTORY / relative_path).read_bytes()


@pytest.mark.parametrize("case_id", ["b", "d"])
def test_annotated_case_keeps_its_mask(format_1_server, case_id):
    mask = fetch_mask(format_1_server, "odes", case_id)

    assert compute_differing_fraction(mask, SERVED_MASKS[f"odes-{case_id}"]) <= MAX_DIFFERING_FRACTION


def test_annotated_point_is_kept(format_1_server):
    assert fetch_mask(format_1_server, "odes", "d")[2, 2, 2] == 1


def test_absent_class_is_kept(format_1_server):
    assert infer(format_1_server, "odes", "d").json()["absent"] == ["spleen"]


def test_adapted_weights_serve_new_case(format_1_server):
    expected = SERVED_MASKS["odes-e"]
    adapted_mask = fetch_mask(format_1_server, "odes", "e")
    unadapted_mask = fetch_mask(format_1_server, "bn", "e")

    assert compute_differing_fraction(adapted_mask, expected) < compute_differing_fraction(unadapted_mask, expected) / 2


def test_policies_are_reused(format_1_server):
    reply = infer(format_1_server, "sagtta", "e").json()

    assert (reply["search"], reply["policies"]) == ("reused", EXPECTED["policies"])


def test_policies_give_same_mask(format_1_server):
    mask = fetch_mask(format_1_server, "sagtta", "e")

    assert compute_differing_fraction(mask, SERVED_MASKS["sagtta-e"]) <= MAX_DIFFERING_FRACTION


def test_shared_policies_seed_next_scan(format_1_server):
    image = nibabel.load(format_1_server.paths.studies / "e.nii.gz")
    brighter_image = nibabel.Nifti1Image(np.asarray(image.dataobj, np.int16) + 1, image.affine)
    nibabel.save(brighter_image, format_1_server.paths.studies / "brighter.nii.gz")

    assert infer(format_1_server, "sagtta", "brighter").json()["search"] == "fine-tuned"


@pytest.mark.parametrize("text", ["answers on a", "undo", "consolidation", "rollback to 10", "'first'", "'second'"])
def test_history_is_kept(history, text):
    assert text in history


def test_served_mask_is_traced(run_cli, format_1_server, tmp_path):
    nibabel.save(nibabel.Nifti1Image(SERVED_MASKS["odes-b"], np.eye(4)), tmp_path / "mask.nii.gz")

    result = run_cli("state", "trace", tmp_path / "mask.nii.gz", "--state", format_1_server.paths.state_directory)

    assert "Case b: odes, version" in result.stdout


@pytest.mark.parametrize(
    "command", [["rollback", "8"], ["reset"], ["rebuild"], ["forget", "--expert", "second", "--yes"]], ids=str
)
def test_state_command_works(run_cli, tmp_path, command):
    paths = unpack_site(FORMAT_1_DIRECTORY, tmp_path)
    options = ["--state", paths.state_directory, "--model", paths.model, "--studies", paths.studies]

    assert run_cli("state", *command, *options).error_message == ""


def test_learning_continues(tmp_path):
    paths = unpack_site(FORMAT_1_DIRECTORY, tmp_path)
    with run_server(paths.studies, paths.state_directory, model=paths.model) as server:
        patch_center = infer(server, "odes", "e").json()["questions"][0]["center"]

        infer(server, "odes_clicks", "e", liver=[patch_center])
        wait_until(lambda: get_site_status(server)["idle"])

        assert get_site_status(server)["version"] > EXPECTED["version"]
        assert get_site_status(server)["last_failure"] == ""
        assert send(server, "POST", "/undo?image=d", json={"client_id": "second"}).json()["undone"]
