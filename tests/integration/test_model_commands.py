"""`model add`, `model check` and `model export`, and adapting the models that they handle."""

import importlib.util
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Scan
from adaptlabel.engine.factory import create_engine
from adaptlabel.io.images import read_scan
from adaptlabel.methods.registry import create_method
from adaptlabel.models.source_model import SourceModel
from adaptlabel.workflows.export import pool_statistics
from support.bundles import (
    CPU,
    compute_agreement,
    create_bundle,
    create_noise_scan,
    create_weights,
    define_unet,
    run_stock_bundle,
    save_scan,
    segment_scan,
)
from support.helpers import TINY_MODEL, TINY_STUDIES, create_test_engine, require_dependency, run_annotation_rounds
from support.nnunet_results import create_nnunet, run_nnunet_predictor

SCAN = read_scan(TINY_STUDIES / "a.nii.gz")
GROUND_TRUTH = read_scan(TINY_STUDIES / "labels/final/a.nii.gz").voxels.astype(np.uint8)
SHORT_TRAINING = {"fine_tuning.step_count": 6, "replay.step_count": 3}
NETWORK_CODE = """
from torch import nn

class ChannelNorm(nn.LayerNorm):
    def forward(self, features):
        return super().forward(features.movedim(1, -1)).movedim(-1, 1)

class Network(nn.Sequential):
    def __init__(self, ends_in_sigmoid):
        layers = [nn.Conv2d(1, 4, 3, padding=1), ChannelNorm(4), nn.Tanh(), nn.Conv2d(4, 1, 1, bias=False)]
        super().__init__(*layers, nn.Sigmoid() if ends_in_sigmoid else nn.Identity())
"""
NETWORK_KINDS = {
    "2d instance norm": (define_unet(2, "instance", out_channels=4), []),
    "2d batch norm windows": (define_unet(2, "batch", out_channels=4), ["--window", "32,48"]),
    "2d two channels unnamed outputs": (define_unet(2, "batch", 2, 8), ["--intensity", "minmax"]),
    "3d batch norm windows": (define_unet(3, "batch", out_channels=4), ["--window", "32,32,4"]),
    "3d group norm sigmoid": (
        define_unet(3, ["group", {"num_groups": 1}]),
        ["--sigmoid", "--intensity", "0:900", "--spacing", "12"],
    ),
}


def add_unet(run_cli, checkpoint, arguments, *options, labels="a=1,b=3,c=7"):
    network_options = ["--network", "UNet", "--arguments", json.dumps(arguments), "--labels", labels]
    return run_cli("model", "add", checkpoint, *network_options, *options, "--out", checkpoint.with_name("model"))


def add_custom_network(run_cli, directory, *options, ends_in_sigmoid=False):
    directory.mkdir(exist_ok=True)
    (directory / "network.py").write_text(NETWORK_CODE)
    namespace = {}
    exec(NETWORK_CODE, namespace)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        torch.save(namespace["Network"](ends_in_sigmoid).state_dict(), directory / "weights.pt")
    arguments = json.dumps({"ends_in_sigmoid": ends_in_sigmoid})
    network_options = ["--network", f"{directory}/network.py:Network", "--arguments", arguments, "--labels", "organ"]
    run_cli("model", "add", directory / "weights.pt", *network_options, *options, "--out", directory / "model")
    return directory / "model"


def write_studies(directory, channel_count=1):
    directory.mkdir()
    extra_channels = (SCAN.voxels[::-1],) * (channel_count - 1)
    save_scan(replace(SCAN, extra_channels=extra_channels), directory / "a.nii.gz")
    return directory


def convert_ground_truth(model):
    """Give the liver the model's first value, and the spleen its last."""
    return np.array([0, model.values[1], model.values[-1]], np.uint8)[GROUND_TRUTH]


def count_errors(mask, ground_truth):
    return np.count_nonzero(mask != ground_truth)


@pytest.fixture(scope="module", params=[*NETWORK_KINDS, "layer norm one output", "nnunet", "selected class"])
def user_model(request, run_cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("user_model")
    if request.param == "nnunet":
        model = SourceModel(create_nnunet(directory / "model", spacing=SCAN.spacing[::-1].tolist()), CPU)
    elif request.param == "selected class":
        model = SourceModel(create_nnunet(directory / "model", dimensions=2, spacing=[8, 8]), CPU, classes=["second"])
    elif request.param in NETWORK_KINDS:
        arguments, options = NETWORK_KINDS[request.param]
        torch.save(create_weights({"_target_": "UNet", **arguments}), directory / "weights.pt")
        add_unet(run_cli, directory / "weights.pt", arguments, *options)
        model = SourceModel(directory / "model", CPU)
    else:
        model = SourceModel(add_custom_network(run_cli, directory), CPU)
    return model, write_studies(directory / "studies", model.channels)


class TestUserModels:
    @pytest.mark.parametrize(("method", "settings"), [("odes", SHORT_TRAINING), ("odes-paper", {"views": 2})])
    def test_round_reduces_errors(self, user_model, method, settings):
        model, studies = user_model
        engine = create_test_engine(model, studies, method=method, **settings)
        ground_truth = convert_ground_truth(model)
        initial_mask = engine.segment_case("a").mask

        mask = run_annotation_rounds(engine, "a", ground_truth).mask
        engine.consolidate()

        assert count_errors(mask, ground_truth) < count_errors(initial_mask, ground_truth)

    def test_sagtta_keeps_label_values(self, user_model):
        model, studies = user_model
        engine = create_test_engine(model, studies, method="sagtta", steps=21, beta=0.01, views=1)

        assert set(np.unique(engine.segment_case("a").mask)) <= set(model.values)

    def test_saliency_is_finite(self, user_model):
        engine = create_test_engine(*user_model, method="bn")

        assert np.isfinite(engine.compute_heatmap("a", "saliency")).all()

    def test_case_gets_shift_score(self, user_model):
        assert create_test_engine(*user_model).worklist.select_next_case().score > 0

    def test_check_prints_agreement(self, user_model, run_cli, tmp_path):
        model, studies = user_model
        options = ["--scan", studies / "a.nii.gz", "--out", tmp_path / "check.png", "--precision", "float32"]

        result = run_cli("model", "check", model.directory, *options, "--no-estimate")

        assert float(re.search(r"own pipeline: ([\d.]+)%", result.stdout)[1]) > 99


def test_full_supervision_trains_on_two_channels(run_cli, tmp_path):
    bundle = create_bundle(
        tmp_path / "model",
        network={"_target_": "UNet", **define_unet(2, in_channels=2)},
        preprocessing=[{"_target_": "NormalizeIntensityd"}],
        inferer={"_target_": "SliceInferer", "roi_size": [-1, -1], "spatial_dim": 2},
    )
    engine = create_test_engine(
        SourceModel(bundle, CPU), write_studies(tmp_path / "studies", 2), method="full", steps=30
    )
    initial_mask = engine.segment_case("a").mask
    engine.annotate_case("a", Annotations.from_mask(GROUND_TRUTH, np.argwhere(GROUND_TRUTH >= 0)), scope="global")

    engine.consolidate()

    assert count_errors(engine.segment_case("a").mask, GROUND_TRUTH) < count_errors(initial_mask, GROUND_TRUTH) / 2


@pytest.mark.parametrize("has_batch_norm", [True, False])
def test_padded_copy_ranks_like_its_case(run_cli, studies, scan, tmp_path, model, has_batch_norm):
    offset = np.eye(4)
    offset[:2, 3] = -40
    save_scan(Scan(np.pad(scan.voxels, [(40, 40), (40, 40), (0, 0)]), scan.affine @ offset), studies / "padded.nii.gz")
    if not has_batch_norm:
        arguments = define_unet(2, out_channels=4)
        torch.save(create_weights({"_target_": "UNet", **arguments}), tmp_path / "weights.pt")
        add_unet(run_cli, tmp_path / "weights.pt", arguments, "--spacing", "6")
        model = SourceModel(tmp_path / "model")
    worklist = create_test_engine(model, studies).worklist

    worklist.select_next_case()

    assert worklist.get_case("padded").score < 1.25 * worklist.get_case("a").score


class TestAdd:
    def test_stock_monai_gives_same_mask(self, run_cli, tmp_path):
        torch.save(create_weights({"_target_": "UNet", **define_unet(2)}), tmp_path / "weights.pt")
        add_unet(run_cli, tmp_path / "weights.pt", define_unet(2), "--spacing", "6", labels="a,b")

        mask = segment_scan(tmp_path / "model", SCAN)

        assert compute_agreement(mask, run_stock_bundle(tmp_path / "model", SCAN)) > 0.99

    def test_options_reach_preprocessing(self, run_cli, tmp_path):
        torch.save(create_weights({"_target_": "UNet", **define_unet(2)}), tmp_path / "weights.pt")
        options = ["--spacing", "7", "--orientation", "lps", "--intensity", "-5:5", "--window", "16"]
        add_unet(run_cli, tmp_path / "weights.pt", define_unet(2), *options, labels="a,b")
        parser = ConfigParser(json.loads((tmp_path / "model/configs/inference.json").read_text()))

        image = parser.get_parsed_content("preprocessing")({"image": TINY_STUDIES / "a.nii.gz"})["image"]

        assert np.diag(image.affine)[:2].tolist() == pytest.approx([-7, -7])

    def test_mismatch_is_named(self, run_cli, tmp_path):
        torch.save(create_weights({"_target_": "UNet", **define_unet(2, out_channels=2)}), tmp_path / "weights.pt")

        assert "another shape" in add_unet(run_cli, tmp_path / "weights.pt", define_unet(2)).error_message

    def test_failure_writes_nothing(self, run_cli, tmp_path):
        torch.save(create_weights({"_target_": "UNet", **define_unet(2)}), tmp_path / "weights.pt")

        add_unet(run_cli, tmp_path / "weights.pt", define_unet(2), labels="a,b,c,d")

        assert not (tmp_path / "model").exists()

    def test_bad_argument_is_named(self, run_cli, tmp_path):
        torch.save(create_weights({"_target_": "UNet", **define_unet(2)}), tmp_path / "weights.pt")

        assert "'depth'" in add_unet(run_cli, tmp_path / "weights.pt", define_unet(2) | {"depth": 3}).error_message

    @pytest.mark.parametrize("file_name", ["plain_loss.ckpt", "weighted_loss.ckpt"])
    def test_checkpoint_of_lightning_is_wrapped(self, run_cli, data_directory, tmp_path, file_name):
        checkpoint = shutil.copy(data_directory / "faults/lightning_checkpoint" / file_name, tmp_path / file_name)
        expected = torch.load(checkpoint, weights_only=True)["state_dict"]["_model.model.2.conv.weight"]
        arguments = {"spatial_dims": 2, "in_channels": 1, "out_channels": 2, "channels": [4, 8], "strides": [2]}

        add_unet(run_cli, checkpoint, arguments, labels="organ")

        assert torch.equal(SourceModel(tmp_path / "model", CPU).source_weights["model.2.conv.weight"], expected)

    @pytest.mark.parametrize("options", [["--sigmoid"], []])
    def test_final_sigmoid_is_recognized(self, run_cli, tmp_path, options):
        expected = segment_scan(add_custom_network(run_cli, tmp_path / "logits", "--sigmoid"), SCAN)

        bundle = add_custom_network(run_cli, tmp_path / "probabilities", *options, ends_in_sigmoid=True)

        assert compute_agreement(segment_scan(bundle, SCAN), expected) > 0.999


class TestCheck:
    @pytest.fixture(scope="class")
    def checked(self, run_cli, tmp_path_factory):
        directory = tmp_path_factory.mktemp("check")
        scan = create_noise_scan((9, 8, 7), (1, 1, 1))
        bundle = create_bundle(directory / "model")
        options = ["--scan", save_scan(scan, directory / "scan.nii.gz"), "--out", directory / "check.png"]
        return run_cli("model", "check", bundle, *options, "--no-compare").stdout, segment_scan(bundle, scan), directory

    def test_small_volume_has_significant_digits(self, checked):
        stdout, mask, _ = checked

        assert float(re.search(r"first ([\d.]+) mL", stdout)[1]) == pytest.approx(np.sum(mask == 1) / 1000)

    def test_labels_are_listed(self, checked):
        assert "first = 1, second = 2" in checked[0]

    def test_times_are_predicted(self, checked):
        assert re.search(r"Expected on cpu.* [\d.]+ s for a first look.* [\d.]+ s for a round", checked[0])

    def test_comparison_can_be_skipped(self, checked):
        assert "own pipeline" not in checked[0]

    def test_picture_is_written(self, checked):
        assert (checked[2] / "check.png").read_bytes().startswith(b"\x89PNG")

    def test_selected_classes_are_compared(self, run_cli, tmp_path):
        options = ["--scan", TINY_STUDIES / "a.nii.gz", "--out", tmp_path / "check.png", "--precision", "float32"]

        result = run_cli("model", "check", TINY_MODEL, *options, "--classes", "spleen", "--add-class", "cyst")

        assert re.search(r"finds: spleen [\d.]+ mL\. .*\n.*own pipeline: 100\.00%", result.stdout)

    def test_default_scan_is_synthetic(self, run_cli, tmp_path):
        result = run_cli(
            "model", "check", "abdomen-t1", "--out", tmp_path / "check.png", "--no-compare", "--no-estimate"
        )

        assert re.search(r"BN-KL\nOn synthetic_1.nii.gz it finds: liver \d+ mL", result.stdout)


def adapt_and_export(run_cli, model_directory, directory):
    method = create_method("odes", SourceModel(model_directory, CPU), SHORT_TRAINING)
    with create_engine(method, str(write_studies(directory / "studies")), directory / "state") as engine:
        points = np.argwhere(GROUND_TRUTH >= 0)[::7]
        engine.annotate_case("a", Annotations.from_mask(GROUND_TRUTH, points), scope="global")
        engine.consolidate()
    return run_cli("model", "export", "--state", directory / "state", "--out", directory / "export")


class TestExport:
    @pytest.fixture(scope="class")
    def exported_bundle(self, run_cli, tmp_path_factory):
        directory = tmp_path_factory.mktemp("export")
        bundle = shutil.copytree(TINY_MODEL, directory / "model")
        (bundle / "eval").mkdir()
        return adapt_and_export(run_cli, bundle, directory), directory / "export"

    def test_cost_is_reported(self, exported_bundle):
        assert re.search(r"masks of 1 case: .* a cost of -?\d", exported_bundle[0].stdout)

    def test_earlier_predictions_are_left_out(self, exported_bundle):
        assert {path.name for path in exported_bundle[1].iterdir()} == {"configs", "models"}

    def test_stock_monai_runs_export(self, exported_bundle):
        _, directory = exported_bundle

        assert compute_agreement(segment_scan(directory, SCAN), run_stock_bundle(directory, SCAN)) > 0.999

    def test_export_beats_source(self, exported_bundle):
        source_errors = count_errors(segment_scan(TINY_MODEL, SCAN), GROUND_TRUTH)

        assert count_errors(segment_scan(exported_bundle[1], SCAN), GROUND_TRUTH) < source_errors

    def test_nnunet_runs_export(self, run_cli, tmp_path):
        require_dependency(importlib.util.find_spec("nnunetv2"), "nnunetv2")
        adapt_and_export(run_cli, create_nnunet(tmp_path / "model", dimensions=2, spacing=[8, 8]), tmp_path)

        expected = run_nnunet_predictor(tmp_path / "export", tmp_path / "studies/a.nii.gz", folds=["all"])

        assert compute_agreement(segment_scan(tmp_path / "export", SCAN), expected) > 0.99

    def test_unadapted_state_is_rejected(self, run_cli, tmp_path):
        method = create_method("odes", SourceModel(TINY_MODEL, CPU), {})
        create_engine(method, str(write_studies(tmp_path / "studies")), tmp_path / "state").close()

        result = run_cli("model", "export", "--state", tmp_path / "state", "--out", tmp_path / "export")

        assert "has learned nothing" in result.error_message

    def test_pooled_statistics_equal_those_of_all_values(self):
        values = torch.randn(3, 50, 2, generator=torch.Generator().manual_seed(0)) + torch.arange(3)[:, None, None]
        statistics = [{"running_mean": v.mean(0), "running_var": v.var(0, correction=0)} for v in values]
        variance, mean = torch.var_mean(values, (0, 1), correction=0)

        torch.testing.assert_close(pool_statistics(statistics), {"running_mean": mean, "running_var": variance})
