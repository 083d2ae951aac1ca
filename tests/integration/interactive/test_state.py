"""The default method's shared state, with a tiny network."""

import shutil
from types import SimpleNamespace

import pytest
import torch

from adaptlabel.io.images import read_scan
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.input_adapter import NO_CURVE
from adaptlabel.methods.interactive.state import CaseState, SharedState
from adaptlabel.methods.registry import create_method
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.metrics import compute_mean_dice
from adaptlabel.workflows.export import export_model
from support.helpers import TINY_LABELS, TINY_STUDIES, create_test_engine, run_annotation_rounds
from support.workspace import load_ground_truth, load_tiny_model

# The tissues' intensities are in another order than in training.
REORDERED_STUDIES = TINY_STUDIES.with_name("reordered-studies")
SHORT_SCHEDULE = {"fine_tuning.step_count": 4, "replay.step_count": 4}


def get_network_state(engine):
    return SharedState.from_tensors(engine.get_shared_state(), engine.model).network


@pytest.fixture(scope="module")
def shifted_engine(create_engine):
    engine = create_engine(load_tiny_model(), REORDERED_STUDIES)
    for case_id in "ab":
        run_annotation_rounds(engine, case_id, load_ground_truth(case_id), rounds=2)
        engine.consolidate()
    return engine


def test_severe_shift_trains_adapter(shifted_engine):
    assert get_network_state(shifted_engine).adapter_weights["residual_curve"].any()


def test_adapter_serves_next_case(shifted_engine):
    assert shifted_engine.segment_case("c").diagnostics.ensemble_member == "site"


def count_initial_passes(engine, scan_path, **settings):
    pass_numbers = []
    volume = engine.model.preprocess(read_scan(scan_path))
    case = CaseInput("new", volume, progress_callback=lambda pass_number, _: pass_numbers.append(pass_number))
    create_method("odes", engine.model, settings).predict(case, engine.get_shared_state())
    return len(pass_numbers)


# After two cases, the adapted network has been scored on one.
ONE_CASE_PROOF = {"prequential.min_win_count": 1}


def test_proven_network_runs_alone(shifted_engine):
    assert count_initial_passes(shifted_engine, REORDERED_STUDIES / "c.nii.gz", **ONE_CASE_PROOF) == 1


def test_unproven_network_is_compared(shifted_engine):
    assert count_initial_passes(shifted_engine, REORDERED_STUDIES / "c.nii.gz") > 1


def test_proven_network_is_compared_on_other_sequence(shifted_engine):
    assert count_initial_passes(shifted_engine, TINY_STUDIES / "c.nii.gz", **ONE_CASE_PROOF) > 1


@pytest.fixture(scope="module")
def export_run(shifted_engine, tmp_path_factory):
    """Export, and score both models on case c, which neither was trained on."""
    result = export_model(shifted_engine, tmp_path_factory.mktemp("exported"))
    model = SourceModel(result.output_directory)
    exported_mask = model.segment(model.preprocess(read_scan(REORDERED_STUDIES / "c.nii.gz")))
    return SimpleNamespace(
        reported_cost=result.volume_statistics_dice - result.frozen_statistics_dice,
        served_dice=compute_mean_dice(shifted_engine.segment_case("c").mask, load_ground_truth("c"), TINY_LABELS),
        exported_dice=compute_mean_dice(exported_mask, load_ground_truth("c"), TINY_LABELS),
    )


def test_exported_model_needs_no_adapter(export_run):
    assert export_run.exported_dice > 85


def test_export_reports_cost_of_adapter(export_run):
    assert export_run.reported_cost == pytest.approx(export_run.served_dice - export_run.exported_dice, abs=4)


def test_shared_state_round_trip(shifted_engine):
    tensors = shifted_engine.get_shared_state()

    torch.testing.assert_close(SharedState.from_tensors(tensors, shifted_engine.model).to_tensors(), dict(tensors))


@pytest.fixture(scope="module")
def case_tensors(shifted_engine):
    return shifted_engine.segment_case("b").cached_prediction.prediction.case_state


def test_case_state_round_trip(case_tensors):
    torch.testing.assert_close(CaseState.from_tensors(case_tensors).to_tensors(), case_tensors)


def test_case_state_has_no_image(case_tensors):
    map_types = {
        key: tensor.dtype
        for key, tensor in case_tensors.items()
        if tensor.ndim > 2 and not key.startswith(("weights/", "adapter/"))
    }

    assert map_types == dict.fromkeys(["looks", "leads", "anchor", "last"], torch.uint8)


def test_mild_shift_has_no_adapter(create_engine):
    engine = create_engine(load_tiny_model(), TINY_STUDIES, **SHORT_SCHEDULE)

    run_annotation_rounds(engine, "a", load_ground_truth("a"))

    assert get_network_state(engine).curve_index == NO_CURVE


def test_harmful_replay_is_discarded(create_engine):
    settings = SHORT_SCHEDULE | {"replay.min_learning_rate": 10, "replay.max_learning_rate": 10}
    engine = create_engine(load_tiny_model(), TINY_STUDIES, **settings)
    run_annotation_rounds(engine, "a", load_ground_truth("a"))
    expected = engine.get_adapted_weights()

    engine.consolidate()

    torch.testing.assert_close(engine.get_adapted_weights(), expected)


def test_replay_skips_missing_scan(tmp_path):
    studies = shutil.copytree(TINY_STUDIES, tmp_path / "studies", ignore=shutil.ignore_patterns("labels"))
    engine = create_test_engine(load_tiny_model(), studies, **SHORT_SCHEDULE)
    for case_id in "ab":
        run_annotation_rounds(engine, case_id, load_ground_truth(case_id))
    earlier_weights = engine.get_adapted_weights()
    (studies / "a.nii.gz").unlink()

    engine.consolidate()

    assert any(not weight.equal(earlier_weights[name]) for name, weight in engine.get_adapted_weights().items())


def test_frozen_annotations_are_learned_later(tmp_path):
    studies = shutil.copytree(TINY_STUDIES, tmp_path / "studies", ignore=shutil.ignore_patterns("labels"))
    with create_test_engine(load_tiny_model(), studies, tmp_path / "state", frozen=True) as engine:
        run_annotation_rounds(engine, "a", load_ground_truth("a"))

    with create_test_engine(load_tiny_model(), studies, tmp_path / "state", **SHORT_SCHEDULE) as engine:
        engine.adapt_to_case("a")

        assert engine.version_id == 1


def test_source_statistics_are_kept_without_eligible_member(create_engine):
    settings = SHORT_SCHEDULE | {"ensemble.min_interslice_dice": 1, "ensemble.min_annotation_margin": 1}
    engine = create_engine(load_tiny_model(), TINY_STUDIES, **settings)

    run_annotation_rounds(engine, "a", load_ground_truth("a"))
    engine.consolidate()

    statistics = {name: tensor for name, tensor in engine.model.source_weights.items() if "running_" in name}
    torch.testing.assert_close({name: engine.get_adapted_weights()[name] for name in statistics}, statistics)
