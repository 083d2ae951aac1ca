"""Slicer's own import and export code and the extension's client, against a real server."""

from types import SimpleNamespace

import nibabel
import numpy as np
import pytest

from adaptlabel.data.query_patch import QueryPatch
from server_trials.http_annotator import HttpAnnotator
from support.helpers import TINY_STUDIES
from support.slicer_scene import SlicerScene
from support.tiny_server import (
    add_case,
    create_tiny_server,
    get_label_path,
    read_label_file,
    write_tiny_model_with_gaps,
)

CORNER = np.s_[2:6, 2:6, 3]
CORNER_SIZE = 16
PATCH_SIZE = 25
SUFFIXES = [".nii.gz", ".seg.nrrd"]


def open_scene(server, directory, case_id):
    # A version that lands later would change the mask between two requests of a test.
    server.client.wait_until_idle()
    return SlicerScene(server.url, directory, case_id, server.studies / f"{case_id}.nii.gz")


@pytest.fixture
def scene(server, case_id, tmp_path):
    return open_scene(server, tmp_path, case_id)


def test_review_model_runs_automatically(scene):
    models = scene.info["models"]
    matches = [name for label in scene.info["labels"] for name, model in models.items() if label in model["labels"]]

    assert matches[0] == "odes_review"


def test_click_appears_in_segment(scene):
    center = scene.run_model("odes_review")["questions"][0]["center"]

    scene.click("spleen", center)

    assert scene.get_segment_mask("spleen")[tuple(center)]


@pytest.fixture(scope="module", params=SUFFIXES)
def untouched(request, server, tmp_path_factory):
    """A prediction is submitted with frames and heat map bands over it, and without any edit."""
    scene = open_scene(server, tmp_path_factory.mktemp("untouched"), add_case(server))
    mask = server.client.segment_case(scene.case_id).mask
    version = server.client.get_status()["version"]
    for model_name in ("odes_review", "uncertainty", "saliency"):
        scene.run_model(model_name)
    assert scene.get_segment_mask("review").any()
    assert scene.get_segment_mask("salient").any()
    response = scene.submit(request.param)
    server.client.wait_until_idle()
    new_version_count = server.client.get_status()["version"] - version
    return SimpleNamespace(case_id=scene.case_id, mask=mask, response=response, new_version_count=new_version_count)


def test_untouched_prediction_has_no_answers(untouched):
    assert untouched.response["answered_voxels"] == 0


def test_untouched_prediction_is_stored_without_overlays(server, untouched):
    assert (read_label_file(server, untouched.case_id) == untouched.mask).all()


def test_untouched_prediction_teaches_nothing(untouched):
    assert untouched.new_version_count == 0


@pytest.fixture(scope="module", params=SUFFIXES)
def edited(request, server, tmp_path_factory):
    """One voxel of a patch is changed, a corner is painted, and another patch is marked as checked."""
    scene = open_scene(server, tmp_path_factory.mktemp("edited"), add_case(server))
    edited_patch, checked_patch = map(QueryPatch.from_json, scene.run_model("odes_review", questions=2)["questions"])
    expected_mask = server.client.segment_case(scene.case_id).mask
    label_name, label_value = ("liver", 1) if expected_mask[edited_patch.center] == 2 else ("spleen", 2)
    expected_mask[edited_patch.center] = label_value
    expected_mask[CORNER] = 1
    scene.paint(label_name, edited_patch.center)
    scene.paint("liver", CORNER)
    scene.paint("checked", checked_patch.region)
    return SimpleNamespace(case_id=scene.case_id, expected_mask=expected_mask, response=scene.submit(request.param))


def test_edits_are_counted_as_answers(edited):
    assert edited.response["answered_voxels"] == PATCH_SIZE + CORNER_SIZE + PATCH_SIZE


def test_edits_are_stored(server, edited):
    assert (read_label_file(server, edited.case_id) == edited.expected_mask).all()


def test_submitted_label_reopens(server, edited):
    assert (server.client.segment_case(edited.case_id).mask == edited.expected_mask).all()


def test_submitted_case_is_approved(first, edited):
    assert first.call("GET", "/case", image=edited.case_id)["status"] == "approved"


def test_next_sample_opens_by_path(server, tmp_path):
    sample = server.client.client.next_sample("odes", {})

    scene = SlicerScene(server.url, tmp_path, sample["id"], sample["path"])

    assert scene.run_model("odes_review")["questions"]


def test_submit_of_main_branch_extension_is_accepted(scene):
    scene.run_model("odes_review")

    assert scene.submit(model="odes_review")["label"] == scene.case_id


def test_stale_submit_names_who_was_first(first, scene):
    scene.run_model("odes_review")
    first.approve(first.click(scene.case_id, spleen=[[1, 1, 1]])).raise_for_status()

    with pytest.raises(Exception, match=r"Status: 409.*first"):
        scene.submit()


@pytest.fixture
def erased_frame(server, scene):
    patch = QueryPatch.from_json(scene.run_model("odes_review", questions=2)["questions"][0])
    mask = server.client.segment_case(scene.case_id).mask
    frame = np.zeros(mask.shape, bool)
    frame[patch.get_framed_region(2)] = scene.get_segment_mask("review")[patch.get_framed_region(2)]
    scene.paint(None, frame)
    return SimpleNamespace(mask=mask, response=scene.submit())


def test_erased_frame_confirms_its_patch(erased_frame):
    assert erased_frame.response["answered_voxels"] == PATCH_SIZE


def test_erased_frame_leaves_no_hole(server, case_id, erased_frame):
    assert (read_label_file(server, case_id) == erased_frame.mask).all()


def test_whole_volume_option_applies_to_submit(server, scene):
    scene.run_model("odes", whole_volume_checked=True)

    assert scene.submit()["answered_voxels"] == 64 * 64 * 6


def test_checked_volume_is_learned(server, scene):
    version = server.client.get_status()["version"]
    scene.run_model("odes", whole_volume_checked=True)

    scene.submit()
    server.client.wait_until_idle()

    assert server.client.get_status()["version"] > version


def test_overlap_is_rejected(server, scene):
    scene.run_model("odes")
    scene.paint("spleen", tuple(np.argwhere(scene.get_segment_mask("liver"))[100]), overwrite=False)

    with pytest.raises(Exception, match=r"liver.+ and .+spleen.+ overlap in 1 voxel"):
        scene.submit(".seg.nrrd")

    assert not get_label_path(server, scene.case_id).exists()


def test_unknown_segment_is_rejected(server, scene):
    scene.segmentation.AddEmptySegment("tumour", "tumour")
    scene.paint("tumour", CORNER)

    with pytest.raises(Exception, match=r"Status: 400.+tumour"):
        scene.submit()

    assert not get_label_path(server, scene.case_id).exists()


def test_segments_match_by_name_in_any_order(server, scene):
    scene.segmentation.SetSegmentIndex("background", 0)
    scene.segmentation.SetSegmentIndex("spleen", 1)
    scene.paint("liver", CORNER)
    scene.paint("spleen", (9, 9, 0))
    expected_mask = np.zeros((64, 64, 6), np.uint8)
    expected_mask[CORNER] = 1
    expected_mask[9, 9, 0] = 2

    scene.submit()

    assert (read_label_file(server, scene.case_id) == expected_mask).all()


@pytest.fixture
def local_scene(server, case_id, tmp_path):
    """A volume that the server does not have, with one click made in a session that has since ended."""
    path = (server.studies / f"{case_id}.nii.gz").rename(tmp_path / "local.nii.gz")
    scene = SlicerScene(server.url, tmp_path, f"{case_id}_local", path)
    scene.session_id = scene.client.create_session(str(path))["session_id"]
    scene.click("liver", [3, 3, 3])
    scene.client.remove_session(scene.session_id)
    return scene


def test_ended_session_is_named(local_scene):
    with pytest.raises(Exception, match="expired"):
        local_scene.run_model("odes")


def test_uploaded_volume_keeps_session_answers(first, local_scene, tmp_path):
    local_scene.client.upload_image(str(tmp_path / "local.nii.gz"), local_scene.case_id)

    assert first.open_case(local_scene.case_id).mask[3, 3, 3] == 1


def test_uploaded_volume_keeps_session_masks(local_scene, tmp_path):
    local_scene.client.upload_image(str(tmp_path / "local.nii.gz"), local_scene.case_id)

    assert local_scene.submit()["answered_voxels"] == 0


@pytest.fixture(scope="module")
def gapped(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gapped")
    with create_tiny_server(directory, model=write_tiny_model_with_gaps(directory / "model")) as server:
        scene = open_scene(server, directory, "a")
        scene.run_model("odes_review")
        scene.click("spleen", [3, 3, 3])
        served_mask = HttpAnnotator(server.url).open_case("a").mask
        spleen_mask = scene.get_segment_mask("spleen")
        scene.submit()
    return SimpleNamespace(served_mask=served_mask, spleen_mask=spleen_mask, label=read_label_file(server, "a"))


def test_label_values_may_have_gaps(gapped):
    assert set(np.unique(gapped.served_mask)) == {0, 3, 7}


def test_gapped_values_reach_their_segments(gapped):
    assert (gapped.spleen_mask == (gapped.served_mask == 7)).all()


def test_gapped_values_are_submitted_unchanged(gapped):
    assert (gapped.label == gapped.served_mask).all()


def test_left_handed_volume_returns_on_its_grid(server, tmp_path):
    """Slicer flips such a volume when it loads it."""
    nibabel.save(nibabel.load(TINY_STUDIES / "a.nii.gz").slicer[::-1], server.studies / "flipped.nii.gz")
    scene = open_scene(server, tmp_path, "flipped")
    expected_mask = server.client.segment_case("flipped").mask
    scene.run_model("odes_review")

    response = scene.submit()

    assert (response["answered_voxels"], (read_label_file(server, "flipped") == expected_mask).all()) == (0, True)
