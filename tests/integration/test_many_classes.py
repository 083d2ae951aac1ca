"""A model with many classes, on a small phantom, with the limits of dense tensors scaled down to match."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from adaptlabel.methods.interactive.state import CaseState
from adaptlabel.models import network, sliding_window
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops import compact_maps, slabs
from adaptlabel.utils.errors import InputError
from harness.rod_phantom import create_phantom, write_phantom_model
from harness.rounds import annotate_queries
from support.bundles import CPU, compute_agreement
from support.helpers import create_test_engine, save_nifti
from support.tensor_memory import TensorMemoryTracker

SHAPE = (32, 32, 192)
CLASS_COUNT = 105
# The scan lacks the other classes, as most scans do for a whole-body model.
PRESENT_CLASS_COUNT = 20
# It has gaps, which lower its confidence.
NEEDY_CLASS = 17
DENSE_BYTES = (CLASS_COUNT + 1) * np.prod(SHAPE) * 4
MAX_PEAK_BYTES = DENSE_BYTES / 2
# Half the size of dense maps at half resolution.
MAX_TENSOR_BYTES = DENSE_BYTES / 8
SHORT_SCHEDULE = {"fine_tuning.step_count": 2, "replay.step_count": 2, "replay.batch_size": 4}
# Correcting a bias field would turn each of the phantom's classes into another.
SETTINGS = SHORT_SCHEDULE | {"without": "bias_field"}


@pytest.fixture(scope="module", autouse=True)
def small_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compact_maps, "MAX_DENSE_ELEMENTS", 1 << 18)
        patch.setattr(slabs, "MAX_SLAB_ELEMENTS", 1 << 20)
        patch.setattr(sliding_window, "MAX_FLOAT32_SUM_ELEMENTS", 1 << 18)
        patch.setattr(network, "MAX_BLENDED_PIXELS", 1 << 13)
        patch.setattr("adaptlabel.ops.device.CPU_BATCH_PIXELS", 1 << 13)
        yield


@pytest.fixture(scope="module", params=[(24, 24, 20), (24, 24)], ids=["3d", "2d"])
def phantom(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("phantom")
    write_phantom_model(directory / "model", CLASS_COUNT, request.param)
    ground_truth = create_phantom(directory / "studies/case.nii", SHAPE, (1.5, 1.5, 1.5), PRESENT_CLASS_COUNT)
    is_needy = ground_truth == NEEDY_CLASS
    ground_truth[is_needy & (np.arange(SHAPE[2]) % 8 < 4)] = 0
    save_nifti(directory / "studies/case.nii", ground_truth.astype(np.int16), np.diag([1.5, 1.5, 1.5, 1]))
    model = SourceModel(directory / "model", CPU)
    return SimpleNamespace(
        directory=directory, studies=directory / "studies", model=model, ground_truth=ground_truth, is_needy=is_needy
    )


def open_engine(phantom):
    return create_test_engine(phantom.model, phantom.studies, phantom.directory / "state", **SETTINGS)


@pytest.fixture(scope="module")
def run(phantom):
    """Take one case through every stage."""
    with open_engine(phantom) as engine, TensorMemoryTracker() as tracker:
        initial = engine.segment_case("case")
        uncertainty = initial.compute_uncertainty()
        initial.compute_confidence()
        corrected = engine.annotate_case("case", annotate_queries(initial, phantom.ground_truth))
        round_weights = engine.get_adapted_weights()
        engine.consolidate()
        return SimpleNamespace(
            initial=initial,
            uncertainty=uncertainty,
            corrected=corrected,
            round_weights=round_weights,
            replayed_weights=engine.get_adapted_weights(),
            peak_bytes=tracker.peak_bytes,
            largest_bytes=tracker.largest_bytes,
        )


def test_default_method_holds_no_dense_volume(run):
    assert 0 < run.peak_bytes < MAX_PEAK_BYTES


def test_default_method_creates_no_dense_half_resolution_map(run):
    assert 0 < run.largest_bytes < MAX_TENSOR_BYTES


@pytest.fixture(scope="module")
def source_run(phantom):
    engine = create_test_engine(phantom.model, phantom.studies, method="source")
    with engine, TensorMemoryTracker() as tracker:
        return SimpleNamespace(mask=engine.segment_case("case").mask, peak_bytes=tracker.peak_bytes)


def test_source_holds_no_dense_volume(source_run):
    assert 0 < source_run.peak_bytes < MAX_PEAK_BYTES


@pytest.mark.parametrize("settings", [{}, {"curves": "off", "steps": 21, "keep": 1, "views": 1}])
def test_sagtta_holds_no_dense_volume(phantom, settings):
    with (
        create_test_engine(phantom.model, phantom.studies, method="sagtta", **settings) as engine,
        TensorMemoryTracker() as tracker,
    ):
        engine.segment_case("case")

    assert 0 < tracker.peak_bytes < MAX_PEAK_BYTES


def test_source_mask_is_exact(source_run, phantom):
    np.testing.assert_array_equal(source_run.mask, phantom.ground_truth)


def test_initial_mask_is_exact(run, phantom):
    np.testing.assert_array_equal(run.initial.mask, phantom.ground_truth)


def test_round_keeps_mask(run, phantom):
    assert compute_agreement(run.corrected.mask, phantom.ground_truth) > 0.95


def test_scan_with_few_classes_is_familiar(run):
    assert not run.initial.diagnostics.out_of_distribution


def test_replay_trains_weights(run):
    assert not run.replayed_weights["1.bias"].equal(run.round_weights["1.bias"])


def test_needy_class_is_asked_about_early(run, phantom):
    # Class 1 comes first, since the phantom's network gives it some probability in all of the background.
    assert phantom.is_needy[run.initial.query_patches[1].region].any()


def test_uncertainty_is_low_where_model_is_sure(run):
    assert 0 < run.uncertainty.mean() < 0.3


def test_compact_case_state_round_trip(run):
    tensors = run.corrected.cached_prediction.prediction.case_state

    torch.testing.assert_close(CaseState.from_tensors(tensors).to_tensors(), tensors)


def test_mask_survives_restart(run, phantom):
    with open_engine(phantom) as engine:
        np.testing.assert_array_equal(engine.segment_case("case").mask, run.corrected.mask)


@pytest.mark.parametrize("method", ["odes-paper", "tent", "cotta", "ripu-sf"])
def test_dense_baseline_refuses_large_scan(phantom, method):
    engine = create_test_engine(phantom.model, phantom.studies, method=method, max_logits_gb=0.01)

    with engine, pytest.raises(InputError, match=r"105 classes on 196,608 voxels.*max_logits_gb=0\.01"):
        engine.segment_case("case")
