import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
import requests
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform

from adaptlabel.data.annotations import Annotations
from support.helpers import TINY_LABELS, annotate_queries, save_nifti, score_mask, wait_until
from support.tiny_server import add_case, create_tiny_server, post_infer, read_ground_truth

REVIEW_VALUE = 3
# What Slicer 0.8.5, Slicer's extension at MONAILabel's main branch, and OHIF add to an inference request.
VIEWER_PARAMS = {
    "label": "liver",
    "label_info": [{"name": "liver", "id": 1}],
    "label_prompt": [1, 2],
    "model": "odes",
    "reset_state": True,
    "restore_label_idx": False,
    "result_compress": False,
    "result_dtype": "float32",
    "device": "cuda:7",
    "roi": [0, 9, 0, 9, 0, 3],
    "selected_label_name": "liver",
    "slice": None,
    "review": [],
    "a_future_key": {"any": "value"},
}


@pytest.fixture(scope="module")
def info(server):
    return server.client.client.info()


def test_info_lists_model_types(info):
    names = ["odes", "odes_review", "sagtta", "sagtta-paper", "source", "bn", "uncertainty", "saliency"]
    expected_types = dict.fromkeys(names, "segmentation") | {"odes_clicks": "deepedit"}

    assert {name: model["type"] for name, model in info["models"].items()} == expected_types


def test_info_lists_labels(info):
    assert info["models"]["odes"]["labels"] == TINY_LABELS


def test_info_lists_strategies(info):
    assert set(info["strategies"]) == {"odes", "random"}


def test_info_offers_no_trainer(info):
    assert not info["trainers"]


def test_info_has_no_top_level_config(info):
    """Slicer takes that key for the sign of an old server."""
    assert "config" not in info


@pytest.mark.parametrize(
    ("model_name", "params", "status_code", "cause"),
    [
        ("nothing", {}, 404, "odes_clicks"),
        ("odes", {"questons": 3}, 400, "'questons'. Did you mean 'questions'"),
        ("odes", {"questions": -1}, 400, "questions"),
        ("odes", "{", 400, "JSON"),
        ("odes", {"liver": [[1, 1, 1]]}, 400, "odes_clicks"),
        ("odes", {"absent": ["liver"]}, 400, "odes_clicks"),
        ("odes_clicks", {"pancreas": [[1, 1, 1]]}, 400, "pancreas"),
        ("odes_clicks", {"pancreas": [1, 1, 1]}, 400, "pancreas"),
        ("odes_clicks", {"spleen": [[1, 1, 1]], "liver": [[1, 1, 6]]}, 400, "outside"),
        ("odes_clicks", {"liver": [[1, 1]]}, 400, "[i, j, k]"),
        ("odes_clicks", {"absent": ["heart"]}, 404, "heart"),
    ],
)
class TestInvalidRequest:
    def test_has_status_code(self, server, model_name, params, status_code, cause):
        assert post_infer(server, model_name, "e", params).status_code == status_code

    def test_names_cause(self, server, model_name, params, status_code, cause):
        assert cause in post_infer(server, model_name, "e", params).json()["detail"]

    def test_stores_nothing(self, server, first, model_name, params, status_code, cause):
        post_infer(server, model_name, "e", params)

        assert first.call("GET", "/answers", image="e") == []


def test_unknown_case_is_not_found(server):
    response = post_infer(server, "odes", "nobody", {})

    assert (response.status_code, "nobody" in response.text) == (404, True)


def test_unreadable_scan_is_named(server):
    (server.studies / "broken.nii.gz").write_bytes(b"not an image")

    response = post_infer(server, "odes_clicks", "broken", {"liver": [[1, 1, 1]]})

    assert (response.status_code, "Cannot read" in response.text) == (400, True)


@pytest.mark.parametrize("model_name", ["source", "odes_clicks"])
def test_viewer_keys_change_nothing(server, first, case_id, model_name):
    server.client.wait_until_idle()
    expected_mask = first.open_case(case_id, model_name).mask

    mask = first.open_case(case_id, model_name, **VIEWER_PARAMS).mask

    np.testing.assert_array_equal(mask, expected_mask, strict=True)


@pytest.fixture(scope="module")
def overlay(server):
    case_id = add_case(server)
    server.client.wait_until_idle()
    plain_result = server.client.segment_case(case_id, query_count=5)
    framed_result = server.client.segment_case(case_id, "odes_review", query_count=5)
    return SimpleNamespace(plain=plain_result.mask, framed=framed_result.mask, patches=framed_result.query_patches)


def test_questions_option_sets_query_count(overlay):
    assert len(overlay.patches) == 5


def test_overlay_adds_only_frames(overlay):
    assert set(overlay.framed[overlay.framed != overlay.plain]) == {REVIEW_VALUE}


def test_frames_leave_patches_visible(overlay):
    assert all((overlay.framed[patch.region] == overlay.plain[patch.region]).all() for patch in overlay.patches)


def test_every_patch_has_frame(overlay):
    assert all((overlay.framed[patch.get_framed_region(2)] == REVIEW_VALUE).any() for patch in overlay.patches)


@pytest.fixture(params=["RAS", "LAS", "SPR"])
def reoriented(request, server, case_id):
    image = nibabel.load(server.studies / f"{case_id}.nii.gz")
    transform = ornt_transform(io_orientation(image.affine), axcodes2ornt(request.param))
    nibabel.save(image.as_reoriented(transform), server.studies / f"{case_id}_reoriented.nii.gz")
    server.client.wait_until_idle()
    return SimpleNamespace(case_id=f"{case_id}_reoriented", transform=transform)


def test_mask_follows_file_axes(first, case_id, reoriented):
    expected_mask = nibabel.apply_orientation(first.open_case(case_id).mask, reoriented.transform)

    assert np.mean(first.open_case(reoriented.case_id).mask == expected_mask) > 0.9995


def test_click_follows_file_axes(first, reoriented):
    liver_points = np.argwhere(first.open_case(reoriented.case_id).mask == 1)
    point = liver_points[len(liver_points) // 2].tolist()

    assert first.click(reoriented.case_id, spleen=[point]).mask[tuple(point)] == 2


def test_annotations_are_in_mask(server, case_id):
    annotations = annotate_queries(server.client.segment_case(case_id), read_ground_truth())

    mask = server.client.annotate_case(case_id, annotations).mask

    assert (mask[tuple(annotations.points.T)] == annotations.labels).all()


def test_repeated_request_makes_no_version(server, case_id):
    annotations = annotate_queries(server.client.segment_case(case_id), read_ground_truth())
    server.client.annotate_case(case_id, annotations)
    server.client.wait_until_idle()
    version = server.client.get_status()["version"]

    server.client.annotate_case(case_id, annotations)
    server.client.wait_until_idle()

    assert server.client.get_status()["version"] == version


def test_repeated_request_reports_no_answer(first, case_id):
    first.click(case_id, liver=[[1, 1, 1]])

    assert first.click(case_id, liver=[[1, 1, 1]]).fields["answer"] is None


def test_client_sends_absent_classes(server, case_id):
    assert 2 not in server.client.annotate_case(case_id, Annotations(absent=frozenset({2}))).mask


def test_request_may_exceed_default_form_limit(first, case_id):
    ground_truth = read_ground_truth()
    names = TINY_LABELS | {"background": 0}
    # Five copies of every voxel make about 1.5 MB of JSON, and Starlette's default limit is 1 MB.
    points = {name: np.argwhere(ground_truth == value).tolist() * 5 for name, value in names.items()}

    assert (first.click(case_id, **points).mask == ground_truth).all()


@pytest.fixture(scope="module", params=["uncertainty", "saliency"])
def heatmap(request, server):
    server.client.wait_until_idle()
    bands = server.client.segment_case("a", request.param).mask
    values = server.client.segment_case("a", request.param, continuous=True).mask
    return SimpleNamespace(bands=bands, values=values)


def test_heatmap_has_three_bands(heatmap):
    np.testing.assert_array_equal(np.unique(heatmap.bands), np.arange(4, dtype=np.uint8), strict=True)


def test_continuous_heatmap_is_float32(heatmap):
    assert heatmap.values.dtype == np.float32


def test_continuous_heatmap_is_not_quantized(heatmap):
    assert len(np.unique(heatmap.values)) > 1000


def test_top_band_matches_threshold(heatmap):
    assert ((heatmap.values >= 0.75) == (heatmap.bands == 3)).all()


def test_heatmap_concentrates_on_organs(heatmap):
    is_organ = read_ground_truth() > 0

    assert heatmap.values[is_organ].mean() > 2 * heatmap.values[~is_organ].mean()


@pytest.fixture(scope="module")
def cancelled_search(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cancelled")
    with ThreadPoolExecutor(1) as pool, create_tiny_server(directory, **{"sagtta.steps": 100_000}) as server:
        future = pool.submit(post_infer, server, "sagtta", "a", {})
        progress = wait_until(lambda: server.client.get_status()["search"])
        requests.delete(f"{server.url}/search")
        return SimpleNamespace(progress=progress, response=future.result())


def test_search_reports_progress(cancelled_search):
    assert cancelled_search.progress["case"] == "a"


def test_search_can_be_cancelled(cancelled_search):
    assert (cancelled_search.response.status_code, "cancelled" in cancelled_search.response.text) == (424, True)


@pytest.fixture(scope="module")
def searches(tmp_path_factory):
    with create_tiny_server(tmp_path_factory.mktemp("search"), **{"sagtta.steps": 21}) as server:
        initial_result = server.client.segment_case("a", "sagtta")
        shutil.copy(server.studies / "a.nii.gz", server.studies / "copy.nii.gz")
        image = nibabel.load(server.studies / "a.nii.gz")
        save_nifti(server.studies / "similar.nii.gz", np.asarray(image.dataobj) + 1, image.affine)
        server.restart()
        results = {case_id: server.client.segment_case(case_id, "sagtta") for case_id in ("copy", "similar")}
    return SimpleNamespace(initial=initial_result, **results)


def test_published_sagtta_is_served(server, case_id):
    assert len(server.client.segment_case(case_id, "sagtta-paper").diagnostics.policies) == 3


def test_first_search_explores(searches):
    assert searches.initial.diagnostics.search_stage == "explored"


def test_search_reports_policies(searches):
    assert len(searches.initial.diagnostics.policies) == 3


def test_search_does_not_harm_bundled_model(studies, ground_truths, tmp_path):
    with create_tiny_server(tmp_path, studies, model="abdomen-t1", **{"sagtta.steps": 84}) as server:
        source_dice = score_mask(server.client.segment_case("a", "source").mask, ground_truths["a"])
        sagtta_dice = score_mask(server.client.segment_case("a", "sagtta").mask, ground_truths["a"])

    assert sagtta_dice > source_dice - 2


def test_policies_survive_restart(searches):
    assert (searches.copy.mask == searches.initial.mask).all()


def test_similar_scan_fine_tunes_policies(searches):
    assert searches.similar.diagnostics.search_stage == "fine-tuned"
