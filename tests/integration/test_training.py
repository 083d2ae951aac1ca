import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from adaptlabel.io.images import read_scan
from adaptlabel.models.deeplab import DeepLabV3
from adaptlabel.models.source_model import SourceModel
from support.bundles import CPU, compute_agreement, run_stock_bundle, save_scan, segment_scan
from support.helpers import ABDOMEN_LABELS, TINY_STUDIES, create_test_engine, run_annotation_rounds

LABELS = ",".join(ABDOMEN_LABELS)
TINY_SCAN = read_scan(TINY_STUDIES / "a.nii.gz")
TINY_GROUND_TRUTH = read_scan(TINY_STUDIES / "labels/final/a.nii.gz").voxels.astype(np.uint8)
SAGITTAL = Rotation.from_euler("y", 90, degrees=True)
# Short-axis planes of two hearts, which are nearest to different body planes.
DOUBLE_OBLIQUE = [Rotation.from_euler("yz", angles, degrees=True) for angles in ([65, 35], [65, 55])]


def train_briefly(run_cli, studies, output_directory, *options):
    short_schedule = ["--steps", 2, "--batch", 2, "--held-out", "none"]
    run_cli(
        "train", "--studies", studies, "--labels", "liver,spleen", "--out", output_directory, *short_schedule, *options
    )
    return output_directory


def rotate_scan(rotation):
    affine = np.eye(4)
    affine[:3, :3] = rotation.as_matrix() @ np.diag([2, 2, 8])
    return replace(TINY_SCAN, affine=affine, header=None)


def write_rotated_studies(directory, rotations):
    (directory / "labels/final").mkdir(parents=True)
    for index, rotation in enumerate(rotations):
        scan = rotate_scan(rotation)
        save_scan(scan, directory / f"{index}.nii.gz")
        save_scan(replace(scan, voxels=TINY_GROUND_TRUTH), directory / f"labels/final/{index}.nii.gz")
    return directory


@pytest.fixture(scope="module")
def trained(run_cli, labeled_studies, tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    options = ["--steps", 120, "--batch", 4, "--spacing", 4, "--rate", 0.01]
    return run_cli("train", "--studies", labeled_studies, "--labels", LABELS, "--out", directory, *options), directory


def test_last_case_is_held_out(trained):
    assert "Training on a, b. Held out: c." in trained[0].stdout


def test_training_generalizes(trained):
    assert float(re.search(r"liver (\d+\.\d)", trained[0].stdout)[1]) > 70


def test_bundle_has_labels(trained):
    assert SourceModel(trained[1], CPU).labels == ABDOMEN_LABELS


def test_seed_determines_weights(run_cli, tmp_path):
    first, second = (train_briefly(run_cli, TINY_STUDIES, tmp_path / name) for name in ("first", "second"))

    torch.testing.assert_close(*(SourceModel(path, CPU).source_weights for path in (first, second)), rtol=0, atol=0)


def test_training_leaves_global_generator_alone(run_cli, tmp_path):
    state = torch.get_rng_state()

    train_briefly(run_cli, TINY_STUDIES, tmp_path / "model")

    assert torch.equal(torch.get_rng_state(), state)


class TestDeepLab:
    @pytest.fixture(scope="class")
    def deeplab_model(self, run_cli, tmp_path_factory):
        directory = tmp_path_factory.mktemp("deeplab")
        return SourceModel(train_briefly(run_cli, TINY_STUDIES, directory, "--network", "deeplabv3"), CPU)

    def test_training_changes_every_weight(self, deeplab_model):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            initial_weights = dict(DeepLabV3(classes=3).named_parameters())

        distances = [(deeplab_model.source_weights[name] - w).abs().max() for name, w in initial_weights.items()]

        assert 0 < min(distances) <= max(distances) < 0.01

    def test_weight_names_are_stable(self, deeplab_model):
        assert {name.split(".")[0] for name in deeplab_model.source_weights} == {"encoder", "pyramid", "detail", "head"}

    def test_adaptation_changes_norm_weights(self, deeplab_model):
        engine = create_test_engine(deeplab_model, TINY_STUDIES, method="odes-paper", views=2)

        run_annotation_rounds(engine, "a", TINY_GROUND_TRUTH)

        name = "encoder.bn1.weight"
        assert not torch.equal(engine.get_adapted_weights()[name], deeplab_model.source_weights[name])


@pytest.fixture(scope="module", params=[[SAGITTAL], DOUBLE_OBLIQUE], ids=["sagittal", "double oblique"])
def rotated_model(request, run_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rotated")
    studies = write_rotated_studies(directory / "studies", request.param)
    return train_briefly(run_cli, studies, directory / "model"), [rotate_scan(rotation) for rotation in request.param]


def test_slices_are_acquired_planes(rotated_model):
    directory, scans = rotated_model
    model = SourceModel(directory, CPU)

    assert {model.preprocess(scan).axes[0] for scan in scans} == {2}


def test_stock_monai_runs_rotated_model(rotated_model):
    directory, scans = rotated_model

    assert compute_agreement(segment_scan(directory, scans[-1]), run_stock_bundle(directory, scans[-1])) > 0.99


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--labels", "liver"], "2, 3, 4"),
        (["--labels", "background,liver"], "cannot be named 'background'"),
        (["--labels", LABELS, "--network", "vit"], "'unet' or 'deeplabv3'"),
        (["--labels", LABELS, "--cases", "a,z"], "Unknown case 'z'"),
        (["--labels", LABELS, "--cases", "a"], "No case is left"),
        (["--labels", LABELS, "--encoder", "resnet.safetensors"], "needs the network 'deeplabv3'"),
    ],
)
def test_bad_input_is_named(run_cli, labeled_studies, tmp_path, options, message):
    assert message in run_cli("train", "--studies", labeled_studies, "--out", tmp_path, *options).error_message


def test_existing_directory_is_rejected(run_cli, labeled_studies, tmp_path):
    (tmp_path / "notes.txt").touch()

    result = run_cli("train", "--studies", labeled_studies, "--labels", LABELS, "--out", tmp_path)

    assert "already exists" in result.error_message
