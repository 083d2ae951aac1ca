"""Against nnU-Net's own predictor."""

import importlib.util
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from adaptlabel.io.images import read_scan
from adaptlabel.models.formats.nnunet_writer import write_adapted_nnunet
from adaptlabel.models.source_model import SourceModel
from adaptlabel.workflows.inspect_model import compare_with_own_pipeline
from support.bundles import CPU, compute_agreement, create_noise_scan, save_scan, segment_scan
from support.helpers import REPOSITORY_ROOT, require_dependency
from support.nnunet_results import DEFAULT_RESAMPLING, TOTALSEGMENTATOR_PATH, create_nnunet, run_nnunet_predictor

MIN_AGREEMENT = 0.999
# Ten steps leave a few thousand foreground voxels and many near-ties, which nnU-Net decides in float16.
MIN_TRAINED_AGREEMENT = 0.995
TORCH_RESAMPLING = {"is_seg": False, "force_separate_z": None, "memefficient_seg_resampling": False}
REGION_LABELS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
VARIANTS = {
    "3d": {},
    "2d": {"dimensions": 2},
    "older plans": {"older_class": "PlainConvUNet"},
    "older 2d plans": {"older_class": "PlainConvUNet", "dimensions": 2},
    "older residual plans": {"older_class": "ResidualEncoderUNet"},
    "transposed": {"plans": {"transpose_forward": [1, 0, 2], "transpose_backward": [1, 0, 2]}},
    "no separate z": {
        "resampling_fn_data_kwargs": DEFAULT_RESAMPLING | {"force_separate_z": False},
        "resampling_fn_probabilities_kwargs": DEFAULT_RESAMPLING | {"order": 1, "force_separate_z": False},
    },
    "linear z": {
        "resampling_fn_data_kwargs": DEFAULT_RESAMPLING | {"order_z": 1},
        "resampling_fn_probabilities_kwargs": DEFAULT_RESAMPLING | {"order": 1, "order_z": 1},
    },
    "nearest logits": {"resampling_fn_probabilities_kwargs": DEFAULT_RESAMPLING | {"order": 0}},
    "cubic logits": {"resampling_fn_probabilities_kwargs": DEFAULT_RESAMPLING | {"force_separate_z": False}},
    "torch resampling": {
        "resampling_fn_data": "resample_torch_fornnunet",
        "resampling_fn_data_kwargs": TORCH_RESAMPLING,
        "resampling_fn_probabilities": "resample_torch_fornnunet",
        "resampling_fn_probabilities_kwargs": TORCH_RESAMPLING,
    },
    "no resampling": {
        f"resampling_fn_{subject}{suffix}": value
        for subject in ("data", "seg", "probabilities")
        for suffix, value in (("", "no_resampling_hack"), ("_kwargs", {}))
    },
    "ct": {"normalization_schemes": ["CTNormalization"]},
    "masked z-score": {"use_mask_for_norm": [True]},
    "batch norm trainer": {"trainer": "nnUNetTrainerBN"},
    "regions": {"dataset": {"labels": REGION_LABELS, "regions_class_order": [2, 1, 3]}},
    "single-valued regions": {"dataset": {"regions_class_order": [1, 2]}},
    "folds": {"folds": ["0", "1", "all"]},
}


@pytest.fixture(scope="module", autouse=True)
def nnunet_package():
    require_dependency(importlib.util.find_spec("nnunetv2"), "nnunetv2")


@pytest.fixture
def float32_predictor(monkeypatch):
    """nnU-Net sums its windows in float16, which underflows along the edges that make up much of a tiny scan."""
    from nnunetv2.inference import predict_from_raw_data

    compute_gaussian = partial(predict_from_raw_data.compute_gaussian, dtype=torch.float32)
    monkeypatch.setattr(predict_from_raw_data, "compute_gaussian", compute_gaussian)
    monkeypatch.setattr(torch, "half", torch.float32)


@pytest.fixture(scope="module")
def noise_scan():
    """Anisotropic, with a zero border for nnU-Net to crop."""
    scan = create_noise_scan((30, 26, 7), (-0.93, -0.93, 4.7))
    voxels = 100 * scan.voxels
    voxels[:3] = 0
    voxels[:8, :6] = 0
    return replace(scan, voxels=voxels)


@pytest.mark.parametrize("variant", VARIANTS)
def test_mask_equals_predictor(tmp_path, noise_scan, float32_predictor, variant):
    directory = create_nnunet(tmp_path / "model", **VARIANTS[variant])
    expected = run_nnunet_predictor(directory, save_scan(noise_scan, tmp_path / "scan.nii.gz"))

    assert compute_agreement(segment_scan(directory, noise_scan), expected) > MIN_AGREEMENT


@pytest.mark.parametrize(
    ("path", "options"),
    [
        ("model", VARIANTS["batch norm trainer"]),
        ("model", VARIANTS["folds"]),
        ("model", {"dataset": {"inference_tool": "MRSegmentator"}}),
        (TOTALSEGMENTATOR_PATH, VARIANTS["older plans"] | VARIANTS["ct"] | {"spacing": [1.5, 1.5, 1.5]}),
    ],
    ids=["batch norm", "folds", "MRSegmentator", "TotalSegmentator"],
)
def test_comparison_reports_agreement(tmp_path, noise_scan, float32_predictor, path, options):
    model = SourceModel(create_nnunet(tmp_path / path, **options), CPU)
    scan = replace(noise_scan, affine=noise_scan.affine @ np.diag([-1, 1, 1, 1]))

    comparison = compare_with_own_pipeline(model, scan, model.segment(model.preprocess(scan)))

    assert comparison.agreement > 100 * MIN_AGREEMENT


def test_older_plans_of_nnunet_load(data_directory, float32_predictor):
    directory = data_directory / "faults/nnunet_older_plans"
    expected = run_nnunet_predictor(directory / "results", directory / "case.nii.gz")

    mask = segment_scan(directory / "results", read_scan(directory / "case.nii.gz"))

    assert compute_agreement(mask, expected) > MIN_AGREEMENT


def test_model_trained_by_nnunet_equals_predictor(labeled_studies, scan, tmp_path):
    script = REPOSITORY_ROOT / "benchmarks/harness/train_nnunet.py"
    arguments = [tmp_path, "3d_fullres", "10", "nnUNetTrainer", *labeled_studies.glob("*.nii.gz")]
    directory = Path(subprocess.check_output([sys.executable, script, *arguments], text=True).splitlines()[-1])
    expected = run_nnunet_predictor(directory, labeled_studies / "a.nii.gz", folds=["all"])

    assert compute_agreement(segment_scan(directory.parent, scan), expected) > MIN_TRAINED_AGREEMENT


def write_copy(directory, output_directory):
    spec = SourceModel(directory, CPU).read_spec()
    write_adapted_nnunet(directory, spec.module.state_dict(), spec.orientation, output_directory)
    return output_directory


def test_totalsegmentator_export_keeps_layout(tmp_path):
    exported = write_copy(create_nnunet(tmp_path / TOTALSEGMENTATOR_PATH), tmp_path / "export")

    assert (exported / TOTALSEGMENTATOR_PATH / "fold_0/checkpoint_final.pth").is_file()


def test_totalsegmentator_export_loads_again(tmp_path, noise_scan):
    directory = create_nnunet(tmp_path / TOTALSEGMENTATOR_PATH)

    mask = segment_scan(write_copy(directory, tmp_path / "export"), noise_scan)

    assert np.array_equal(mask, segment_scan(directory, noise_scan))


def test_mrsegmentator_export_has_every_fold(tmp_path):
    directory = create_nnunet(tmp_path / "weights", folds="01")
    (directory / "version.json").write_text('{"weights_version": 1.2}')

    names = {path.name for path in write_copy(directory, tmp_path / "export").iterdir()}

    assert names == {"dataset.json", "plans.json", "version.json", "fold_0", "fold_1"}
