"""ODES and the baselines behind the engine and the simulator."""

import json
import shutil

import numpy as np
import pytest
import torch

from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.images import read_scan
from adaptlabel.io.scan_sources import DirectorySource
from adaptlabel.methods.registry import create_method
from support.helpers import TINY_MODEL, TINY_STUDIES, annotate_queries, save_nifti
from support.method_references import load_ground_truth, load_tiny_model


def create_odes_engine(studies=TINY_STUDIES):
    return AdaptationEngine(create_method("odes-paper", load_tiny_model(), {"k": 100}), DirectorySource(studies))


def annotate_all_queries(engine, case_id):
    annotations = annotate_queries(engine.segment_case(case_id), load_ground_truth(case_id))
    engine.annotate_case(case_id, annotations)
    return annotations


def get_flat_weights(engine):
    return torch.cat([weight for _, weight in sorted(engine.get_adapted_weights().items())])


@pytest.fixture(scope="module")
def two_case_result():
    """The annotations of case b, and the weights of ODES after cases a and b."""
    with create_odes_engine() as engine:
        annotate_all_queries(engine, "a")
        return annotate_all_queries(engine, "b"), get_flat_weights(engine)


@pytest.fixture(scope="module")
def two_channel_project(tmp_path_factory):
    """The tiny model with a second input channel, and labeled scans with two channels."""
    directory = tmp_path_factory.mktemp("two-channels")
    model_directory = shutil.copytree(TINY_MODEL, directory / "model")
    for file_name, key in (("inference.json", "in_channels"), ("metadata.json", "num_channels")):
        path = model_directory / "configs" / file_name
        path.write_text(json.dumps(json.loads(path.read_text())).replace(f'"{key}": 1,', f'"{key}": 2,'))
    weights = torch.load(model_directory / "models/model.pt", weights_only=True)
    weights["model.0.conv.weight"] = weights["model.0.conv.weight"].repeat(1, 2, 1, 1) / 2
    torch.save(weights, model_directory / "models/model.pt")
    for case_id in "ab":
        scan = read_scan(TINY_STUDIES / f"{case_id}.nii.gz")
        save_nifti(directory / f"studies/{case_id}.nii.gz", np.stack([scan.voxels] * 2, axis=3), scan.affine)
        save_nifti(directory / f"studies/labels/final/{case_id}.nii.gz", load_ground_truth(case_id), scan.affine)
    return directory


def test_further_annotations_redo_step(two_case_result):
    annotations, expected_weights = two_case_result
    with create_odes_engine() as engine:
        annotate_all_queries(engine, "a")
        engine.segment_case("b")

        engine.annotate_case("b", annotations[np.arange(100)])
        engine.annotate_case("b", annotations[np.arange(100, len(annotations))])

        assert get_flat_weights(engine).equal(expected_weights)


def test_partial_annotations_give_other_step(two_case_result):
    annotations, complete_weights = two_case_result
    with create_odes_engine() as engine:
        annotate_all_queries(engine, "a")
        engine.segment_case("b")

        engine.annotate_case("b", annotations[np.arange(100)])

        assert not get_flat_weights(engine).equal(complete_weights)


def test_earlier_cases_are_not_replayed(two_case_result, tmp_path):
    studies = shutil.copytree(TINY_STUDIES, tmp_path / "studies")
    with create_odes_engine(studies) as engine:
        annotate_all_queries(engine, "a")
        (studies / "a.nii.gz").unlink()

        annotate_all_queries(engine, "b")

        assert get_flat_weights(engine).equal(two_case_result[1])


@pytest.mark.parametrize(("method_name", "control_name"), [("full", "bn"), ("ripu", "source")])
def test_two_channel_model_is_trained(run_cli, two_channel_project, tmp_path, method_name, control_name):
    studies = two_channel_project / "studies"
    arguments = ["--model", two_channel_project / "model", "--studies", studies, "--cases", "a", "--test-cases", "b"]
    arguments += ["--method", method_name, "--method", control_name, "--conf", "steps=15", "--conf", "rate=0.01"]
    if method_name == "ripu":
        arguments += ["--conf", f"source_studies={studies}"]

    result = run_cli("simulate", *arguments, "--out", tmp_path)

    assert result.exit_code == 0, result.error_message
    trained_mask = read_scan(tmp_path / f"{method_name}-seed0/first-look/b.nii.gz").voxels
    control_mask = read_scan(tmp_path / f"{control_name}-seed0/first-look/b.nii.gz").voxels
    assert 0 < np.mean(trained_mask != control_mask) < 0.2
