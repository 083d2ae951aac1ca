"""What the default method must not damage."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from scipy import ndimage

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Scan
from adaptlabel.io.images import read_scan
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.adapted_network import NetworkState
from adaptlabel.methods.interactive.state import SharedState
from adaptlabel.methods.registry import create_method
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.metrics import compute_dice
from support.helpers import ABDOMEN_LABELS, TINY_MODEL, run_annotation_rounds, save_nifti, score_mask
from support.workspace import build_segmentation

KIDNEY_SWAP = [0, 1, 3, 2, 4]
CYST_POINTS = [[71, 181, 14], [71, 181, 15]]


@pytest.fixture(scope="module")
def threshold_model():
    """Class 1 is exactly the voxels whose z-score exceeds 1."""
    model = SourceModel(TINY_MODEL)
    module = torch.nn.Conv2d(1, 3, 1).requires_grad_(False)
    module.weight[:, 0, 0, 0] = torch.tensor([0, 5, 0])
    module.bias[:] = torch.tensor([0, -5, -20])
    model.spec = replace(model.spec, module=module)
    return model


def draw_lesions(diameters_mm, spacing):
    positions = np.moveaxis(np.indices((160, 32, round(48 / spacing[2]))), 0, -1) * spacing
    mask = np.zeros(positions.shape[:3], np.uint8)
    for index, diameter in enumerate(diameters_mm):
        mask[np.linalg.norm(positions - [32 + 64 * index, 32, 24], axis=-1) < diameter / 2] = 1
    return mask


@pytest.mark.parametrize(
    ("diameters_mm", "spacing"),
    [([14, 18, 24, 30, 40], (2, 2, 2)), ([14, 18, 24, 30, 40], (2, 2, 8)), ([6, 6, 8, 8, 14], (2, 2, 8))],
)
def test_all_five_lesions_are_kept(threshold_model, diameters_mm, spacing):
    lesions = draw_lesions(diameters_mm, spacing)
    volume = threshold_model.preprocess(Scan(100.0 * lesions, np.diag([*spacing, 1.0])))

    prediction = create_method("odes", threshold_model, {}).predict(CaseInput("lesions", volume), {})

    assert_array_equal(volume.compute_mask(prediction.logits), lesions)


def test_curve_does_not_replace_source_on_small_lesions(threshold_model):
    """One curve brightens a gray cylinder, which is more consistent across slices than the lesions."""
    lesions = draw_lesions([6, 6, 8, 8, 14], (2, 2, 8))
    image = np.full(lesions.shape, -10.0)
    image[::2, ::2] = 10
    image[60:66, 2:8] = 10
    volume = threshold_model.preprocess(Scan(np.where(lesions, 1000, image), np.diag([2, 2, 8, 1.0])))

    prediction = create_method("odes", threshold_model, {}).predict(CaseInput("lesions", volume), {})

    assert_array_equal(volume.compute_mask(prediction.logits), lesions)


@pytest.fixture(scope="module")
def real_studies(data_directory, tmp_path_factory):
    """The slices of chaos_02 around `CYST_POINTS`, which keep their indices."""
    directory = tmp_path_factory.mktemp("real")
    scan = read_scan(data_directory / "chaos/t1_out/chaos_02.nii.gz")
    save_nifti(directory / "a.nii.gz", scan.voxels[:, :, :20], scan.affine)
    return directory


@pytest.mark.parametrize(("scope", "step_count"), [("local", 1), ("global", 32)])
def test_cyst_keeps_liver(create_engine, model, real_studies, scope, step_count):
    engine = create_engine(model, real_studies, **{"fine_tuning.step_count": step_count})
    initial_mask = engine.segment_case("a").mask

    mask = engine.annotate_case("a", {"background": CYST_POINTS}, scope=scope).mask

    assert compute_dice(mask, initial_mask, ABDOMEN_LABELS)["liver"] > 90


@pytest.fixture(scope="module")
def hole_run(create_engine, model, real_studies):
    engine = create_engine(model, real_studies)
    label = engine.segment_case("a").mask.copy()
    label[69:74, 179:184, 14:16] = 0
    spleen_center = np.unravel_index(ndimage.distance_transform_edt(label == 4).argmax(), label.shape)
    engine.submit_case("a", build_segmentation(label))
    engine.annotate_case("a", {"spleen": [spleen_center]})
    return SimpleNamespace(engine=engine, label=label)


def test_spleen_click_keeps_submitted_label(hole_run):
    assert_array_equal(hole_run.engine.segment_case("a").mask, hole_run.label)


def test_submitted_hole_does_not_erase_predicted_liver(hole_run):
    mask = hole_run.engine.segment_case("a", use_label=False).mask

    assert compute_dice(mask, hole_run.label, ABDOMEN_LABELS)["liver"] > 85


def test_absent_class_leaves_other_classes(create_engine, model, real_studies):
    engine = create_engine(model, real_studies)
    initial_mask = engine.segment_case("a").mask

    mask = engine.annotate_case("a", {"absent": ["spleen"]}).mask

    assert compute_dice(mask, initial_mask * (initial_mask != 4), ABDOMEN_LABELS) == {
        "liver": pytest.approx(100, abs=0.5),
        "right kidney": pytest.approx(100, abs=0.5),
        "left kidney": pytest.approx(100, abs=0.5),
        "spleen": None,
    }


@pytest.fixture(scope="module")
def swapped_run(create_engine, model, labeled_studies, ground_truths):
    engine = create_engine(model, labeled_studies, **{"fine_tuning.step_count": 8})
    other_mask = engine.segment_case("b").mask
    result = run_annotation_rounds(engine, "a", np.array(KIDNEY_SWAP, np.uint8)[ground_truths["a"]], rounds=2)
    engine.consolidate()
    return SimpleNamespace(engine=engine, other_mask=other_mask, result=result)


def test_swapped_kidneys_are_held_back(swapped_run):
    assert swapped_run.result.diagnostics.held_back


def test_held_back_case_has_warning(swapped_run):
    assert "left and right" in swapped_run.result.diagnostics.warning


def test_held_back_case_changes_no_other(swapped_run):
    assert_array_equal(swapped_run.engine.segment_case("b").mask, swapped_run.other_mask)


def test_repeated_conflict_is_learned(create_engine, model, labeled_studies, ground_truths):
    engine = create_engine(model, labeled_studies, **{"fine_tuning.step_count": 1})
    flags = []
    for case_id in "abc":
        swapped_label = np.array(KIDNEY_SWAP, np.uint8)[ground_truths[case_id]]
        annotations = Annotations.from_mask(swapped_label, np.argwhere(swapped_label)[::50])
        flags.append(engine.annotate_case(case_id, annotations, scope="global").diagnostics.held_back)

    assert flags == [True, True, False]


@pytest.fixture(scope="module")
def corrupted_run(model, labeled_studies, ground_truths):
    """Shared weights with swapped kidneys are as consistent as good ones, so only annotations reveal them."""
    method = create_method("odes", model, {"fine_tuning.step_count": 1})
    weights = {
        name: tensor[KIDNEY_SWAP] if tensor.shape[:1] == (5,) else tensor
        for name, tensor in model.source_weights.items()
    }
    state = replace(SharedState.from_tensors({}, model), network=NetworkState(weights))
    case = CaseInput("a", model.preprocess(read_scan(labeled_studies / "a.nii.gz")))
    prediction = method.predict(case, state.to_tensors())
    points = np.concatenate([patch.points for patch in method.select_queries(case, prediction, state.to_tensors(), 16)])
    case = replace(case, annotations=Annotations.from_mask(ground_truths["a"], points))
    updated = SharedState.from_tensors(method.adapt(case, prediction, state.to_tensors()).shared_state, model)
    return SimpleNamespace(method=method, shared_state=replace(updated, network=state.network).to_tensors())


def test_corrupted_weights_score_low(corrupted_run):
    scores = corrupted_run.method.get_status(corrupted_run.shared_state)["running_score"]

    assert scores["site"] < scores["bn"] - 10


def test_corrupted_weights_are_not_served(corrupted_run, model, labeled_studies, ground_truths):
    case = CaseInput("b", model.preprocess(read_scan(labeled_studies / "b.nii.gz")))

    initial_dice, dice = (
        score_mask(case.volume.compute_mask(corrupted_run.method.predict(case, state).logits), ground_truths["b"])
        for state in ({}, corrupted_run.shared_state)
    )

    assert dice > initial_dice - 1


@pytest.fixture(scope="module")
def noise_run(create_engine, model, scan, tmp_path_factory):
    studies = tmp_path_factory.mktemp("noise")
    noise = ndimage.gaussian_filter(np.random.default_rng(0).random(scan.shape), (3, 3, 0))
    save_nifti(studies / "noise.nii.gz", noise, scan.affine)
    save_nifti(studies / "a.nii.gz", scan.voxels, scan.affine)
    engine = create_engine(model, studies, **{"fine_tuning.step_count": 4})
    initial_results = {case_id: engine.segment_case(case_id) for case_id in ("a", "noise")}
    run_annotation_rounds(engine, "noise", np.zeros(scan.shape, np.uint8))
    engine.consolidate()
    return SimpleNamespace(engine=engine, initial_results=initial_results)


@pytest.mark.parametrize(("case_id", "expected"), [("a", False), ("noise", True)])
def test_wrong_anatomy_is_flagged(noise_run, case_id, expected):
    assert noise_run.initial_results[case_id].diagnostics.out_of_distribution == expected


def test_wrong_anatomy_changes_no_other_case(noise_run):
    assert_array_equal(noise_run.engine.segment_case("a").mask, noise_run.initial_results["a"].mask)
