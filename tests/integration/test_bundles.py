"""Bundles with the traits of those in the MONAI model zoo, against stock MONAI."""

import json
import sys
import types

import numpy as np
import pytest
import torch
import yaml
from monai.bundle import ConfigParser
from monai.data import MetaTensor
from monai.networks.nets import UNet

from adaptlabel.models.formats.bundle_writer import SLICE_INFERER, write_adapted_bundle
from adaptlabel.models.source_model import SourceModel
from adaptlabel.utils.errors import InputError
from adaptlabel.workflows.inspect_model import compare_with_own_pipeline
from support.bundles import (
    ARGMAX,
    CPU,
    INVERT,
    LABELS,
    RESAMPLE,
    SIGMOID,
    SOFTMAX,
    THRESHOLD,
    WINDOWS,
    compute_agreement,
    create_bundle,
    create_noise_scan,
    create_weights,
    define_unet,
    edit_json,
    run_stock_bundle,
    segment_scan,
)

# Sampling positions are rounded to a thousandth of a voxel, which may move one voxel of a small mask.
MIN_AGREEMENT = 0.998
SCAN = create_noise_scan()
UNET = {"_target_": "UNet", **define_unet()}
UNET_2D = {"_target_": "UNet", **define_unet(2)}
LARGEST_COMPONENT = {"_target_": "KeepLargestConnectedComponentd", "applied_labels": [1, 2], "connectivity": 1}
REGIONS = {"channel_def": {"0": "core", "1": "whole", "2": "enhancing"}}
MERGE_REGIONS = {
    "_target_": "Lambdad",
    "func": "$lambda x: torch.where(x[[2]] > 0, 4, torch.where(x[[0]] > 0, 1, 2 * x[[1]]))",
}
SINGLE_OUTPUT = {"network": UNET | {"out_channels": 1}, "prediction_format": {"channel_def": {"0": "lesion"}}}


def append_layer(layer, network=UNET):
    return {
        "_target_": "$lambda body, last: torch.nn.Sequential(body, last)",
        "body": network,
        "last": layer,
    }


VARIANTS = {
    "softmax": {},
    "logits inverted": {"postprocessing": [INVERT, SOFTMAX, ARGMAX]},
    "gaussian windows": {"inferer": WINDOWS | {"mode": "gaussian", "roi_size": [12, 24, 8], "padding_mode": "reflect"}},
    "2d windows": {"network": UNET_2D, "inferer": SLICE_INFERER | {"roi_size": [12, 12], "spatial_dim": 1}},
    "labels inverted by nearest": {"postprocessing": [ARGMAX, INVERT | {"nearest_interp": True}]},
    "largest component before inversion": {"postprocessing": [ARGMAX, LARGEST_COMPONENT, INVERT]},
    "largest component after inversion": {"postprocessing": [SOFTMAX, INVERT, ARGMAX, LARGEST_COMPONENT]},
    "mapped values": {
        "postprocessing": [
            *(SOFTMAX, INVERT, ARGMAX, LARGEST_COMPONENT),
            {"_target_": "MapLabelValued", "orig_labels": [1, 2], "target_labels": [9, 5]},
        ]
    },
    "nested regions": {"postprocessing": [SIGMOID, INVERT, THRESHOLD, MERGE_REGIONS], "prediction_format": REGIONS},
    "sigmoid threshold": {
        "postprocessing": [SIGMOID, INVERT, THRESHOLD | {"threshold": 0.6}, LARGEST_COMPONENT],
        **SINGLE_OUTPUT,
    },
    "final softmax": {
        "network": append_layer({"_target_": "torch.nn.Softmax", "dim": 1}),
        "postprocessing": [INVERT, ARGMAX],
    },
    "final sigmoid": SINGLE_OUTPUT
    | {
        "network": append_layer({"_target_": "torch.nn.Sigmoid"}, SINGLE_OUTPUT["network"]),
        "postprocessing": [INVERT, THRESHOLD],
    },
    "label_def": {"prediction_format": {"label_def": {"0": "background", "1": "first", "2": "second"}}},
}

SCRIPT = """
import torch

class Network(torch.nn.Conv3d):
    def __init__(self):
        super().__init__(1, 3, 1)
        self.position_embedding = torch.nn.Parameter(torch.zeros(1, 3, 1, 1))

    def forward(self, image):
        from scripts.constants import CLASS_INDEX

        logits = 0 * super().forward(image)
        logits[:, CLASS_INDEX] = 1
        return logits
"""
CONCATENATION_SCRIPT = """
import numpy as np

class Concatenate:
    def __call__(self, data):
        return data | {"image": np.concatenate([data["arterial"], data["venous"]]), "meta": data["venous_meta_dict"]}
"""


def create_script_bundle(directory, class_index):
    (directory / "scripts").mkdir(parents=True)
    (directory / "scripts/network.py").write_text(SCRIPT)
    (directory / "scripts/constants.py").write_text(f"CLASS_INDEX = {class_index}")
    weights = torch.nn.Conv3d(1, 3, 1).state_dict() | {"position_embedding": torch.zeros(1, 3, 1, 1)}
    weights = {name: torch.zeros_like(tensor) for name, tensor in weights.items()}
    return create_bundle(directory, network={"_target_": "scripts.network.Network"}, weights=weights)


def create_two_checkpoint_bundle(directory):
    loader = {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/' + @file_name", "load_dict": {}}
    create_bundle(directory, handlers=[loader], file_name="$'model_' + 'lowres.pt'")
    torch.save(create_weights(UNET, seed=1), directory / "models/model_lowres.pt")
    return directory


@pytest.fixture(scope="module", params=VARIANTS)
def variant(request, tmp_path_factory):
    model = SourceModel(create_bundle(tmp_path_factory.mktemp("bundle"), **VARIANTS[request.param]), CPU)
    return model, model.segment(model.preprocess(SCAN))


def test_mask_equals_stock_monai(variant):
    model, mask = variant

    assert compute_agreement(mask, run_stock_bundle(model.directory, SCAN)) > MIN_AGREEMENT


def test_comparison_reports_agreement(variant):
    model, mask = variant

    assert compare_with_own_pipeline(model, SCAN, mask).agreement > 100 * MIN_AGREEMENT


def test_comparison_notices_wrong_mask(variant):
    model, mask = variant

    assert compare_with_own_pipeline(model, SCAN, mask[::-1]).agreement < 90


@pytest.mark.parametrize("spacing", [(-0.75, -0.75, 1.25), (0.75, 0.75, 0.75), (-0.78125, -0.78125, 2.5)])
def test_nearest_ties_equal_stock_monai(tmp_path, spacing):
    scan = create_noise_scan((40, 33, 17), spacing)
    preprocessing = [{"_target_": "Orientationd", "axcodes": "SAR"}, RESAMPLE | {"pixdim": [1.5, 1.5, 1.5]}]
    create_bundle(tmp_path, preprocessing=preprocessing, **VARIANTS["labels inverted by nearest"])

    assert compute_agreement(segment_scan(tmp_path, scan), run_stock_bundle(tmp_path, scan)) > MIN_AGREEMENT


def test_nested_regions_keep_their_values(tmp_path):
    model = SourceModel(create_bundle(tmp_path, **VARIANTS["nested regions"]), CPU)

    assert model.labels == {"core": 1, "whole": 2, "enhancing": 4}


def test_probabilities_become_logits(tmp_path):
    plain = SourceModel(create_bundle(tmp_path / "plain"), CPU)
    with_softmax = SourceModel(create_bundle(tmp_path / "softmax", **VARIANTS["final softmax"]), CPU)
    window = plain.preprocess(SCAN).slices[:8, :, :12, :12]

    assert torch.allclose(with_softmax.predict(window), plain.predict(window).log_softmax(1), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (
            {"postprocessing": [{"_target_": "GaussianSmoothd", "sigma": 1}, INVERT, ARGMAX]},
            "GaussianSmoothd in postprocessing",
        ),
        ({"postprocessing": [INVERT, ARGMAX, {"_target_": "Lambdad", "func": "$lambda x: x + 1"}]}, "Lambdad"),
        ({"postprocessing": [SOFTMAX, INVERT, THRESHOLD]}, "threshold=0.5"),
        ({"postprocessing": [{"_target_": "missing.Transform"}]}, "cannot be evaluated"),
        ({"inferer": {"_target_": "PatchInferer"}}, "PatchInferer"),
        ({"evaluator": {"_target_": "EnsembleEvaluator"}}, "EnsembleEvaluator"),
    ],
)
def test_unsupported_setting_is_named_with_remedy(tmp_path, change, name):
    with pytest.raises(InputError, match=rf"{name}.*\. (Remove|Write|Install)"):
        SourceModel(create_bundle(tmp_path, **change), CPU)


def test_postprocessing_may_be_a_list(tmp_path):
    expected = segment_scan(create_bundle(tmp_path, **VARIANTS["largest component after inversion"]), SCAN)

    edit_json(
        tmp_path / "configs/inference.json",
        lambda config: config.update(postprocessing=config["postprocessing"]["transforms"]),
    )

    assert np.array_equal(segment_scan(tmp_path, SCAN), expected)


def test_config_selects_checkpoint(tmp_path):
    expected = segment_scan(create_bundle(tmp_path / "lowres", weights=create_weights(UNET, seed=1)), SCAN)

    assert np.array_equal(segment_scan(create_two_checkpoint_bundle(tmp_path / "both"), SCAN), expected)


def test_missing_named_checkpoint_is_rejected(tmp_path):
    (create_two_checkpoint_bundle(tmp_path) / "models/model_lowres.pt").unlink()

    with pytest.raises(InputError, match=r"model_lowres\.pt, which is missing"):
        SourceModel(tmp_path, CPU)


def test_adapted_bundle_has_named_checkpoint(tmp_path):
    source = create_two_checkpoint_bundle(tmp_path / "source")

    write_adapted_bundle(source, create_weights(UNET), tmp_path / "adapted")

    assert [path.name for path in (tmp_path / "adapted/models").iterdir()] == ["model_lowres.pt"]


def test_torchscript_checkpoint_is_read(tmp_path):
    expected = segment_scan(create_bundle(tmp_path), SCAN)
    module = UNet(**define_unet())
    module.load_state_dict(create_weights(UNET))
    torch.jit.script(module).save(tmp_path / "models/model.ts")
    (tmp_path / "models/model.pt").unlink()

    assert np.array_equal(segment_scan(tmp_path, SCAN), expected)


def test_indivisible_size_is_padded(tmp_path):
    inferer = {"_target_": "SimpleInferer"}
    padded = create_bundle(tmp_path / "padded", inferer=inferer, preprocessing=[{"_target_": "DivisiblePadd", "k": 4}])
    unpadded = create_bundle(tmp_path / "unpadded", inferer=inferer, preprocessing=[])

    assert compute_agreement(segment_scan(unpadded, SCAN), run_stock_bundle(padded, SCAN)) > MIN_AGREEMENT


def test_channels_under_separate_keys_are_concatenated(tmp_path):
    scan = create_noise_scan(channel_count=2)
    expected = segment_scan(create_bundle(tmp_path, network=UNET | {"in_channels": 2}), scan)
    (tmp_path / "phases.py").write_text(CONCATENATION_SCRIPT)
    keys = ["arterial", "venous"]
    steps = [{"_target_": "LoadImaged", "keys": [*keys, "label"]}, RESAMPLE | {"keys": keys}]
    preprocessing = {"_target_": "Compose", "transforms": [*steps, {"_target_": "phases.Concatenate"}]}
    edit_json(tmp_path / "configs/inference.json", lambda config: config.update(preprocessing=preprocessing))

    assert np.array_equal(segment_scan(tmp_path, scan), expected)


def test_removed_swin_argument_is_dropped(tmp_path):
    network = {"_target_": "SwinUNETR", "spatial_dims": 2, "in_channels": 1, "out_channels": 3, "feature_size": 12}
    inferer = SLICE_INFERER | {"roi_size": [64, 64]}
    create_bundle(tmp_path, network=network | {"img_size": 64}, weights=create_weights(network), inferer=inferer)

    assert SourceModel(tmp_path, CPU).labels == LABELS


def test_architecture_file_loads_without_gpu(tmp_path):
    expected = segment_scan(create_bundle(tmp_path / "plain"), SCAN)
    directory = create_bundle(
        tmp_path / "searched",
        network=UNET | {"channels": "$@architecture['channels'].tolist()"},
        weights=create_weights(UNET),
        architecture="$torch.load(@bundle_root + '/models/search.pt', map_location=torch.device('cuda'))",
    )
    torch.save({"channels": np.array(UNET["channels"])}, directory / "models/search.pt")

    assert np.array_equal(segment_scan(directory, SCAN), expected)


def test_prompted_network_is_rejected_with_advice(tmp_path):
    create_bundle(tmp_path, preprocessing=[{"_target_": "AddGuidanceSignalDeepEditd"}])

    with pytest.raises(InputError, match=r"takes clicks.*adaptlabel train"):
        SourceModel(tmp_path, CPU)


def test_each_bundle_runs_its_own_scripts(tmp_path):
    models = [SourceModel(create_script_bundle(tmp_path / str(index), index), CPU) for index in (1, 2)]

    values = [model.segment(model.preprocess(SCAN)).max() for model in models]

    assert values == [1, 2]


def test_fingerprint_covers_scripts(tmp_path):
    first, second = (SourceModel(create_script_bundle(tmp_path / str(index), index), CPU) for index in (1, 2))

    assert first.configuration_fingerprint != second.configuration_fingerprint


def test_bundle_leaves_import_path_alone(tmp_path):
    search_path = list(sys.path)

    segment_scan(create_script_bundle(tmp_path, 1), SCAN)

    assert sys.path == search_path


def test_bundle_leaves_host_module_alone(tmp_path, monkeypatch):
    host_module = types.ModuleType("scripts")
    monkeypatch.setitem(sys.modules, "scripts", host_module)

    segment_scan(create_script_bundle(tmp_path, 1), SCAN)

    assert {name: module for name, module in sys.modules.items() if name.startswith("scripts")} == {
        "scripts": host_module
    }


@pytest.fixture
def bundle_for_2d_images(tmp_path):
    config_path = create_bundle(tmp_path, network=UNET_2D, inferer={"_target_": "SimpleInferer"})
    config_path /= "configs/inference.json"
    steps = [{"_target_": "Resized", "spatial_size": [32, 48], "mode": "bilinear"}, {"_target_": "ScaleIntensityd"}]
    config = json.loads(config_path.read_text()) | {"image_key": "slice"}
    config["preprocessing"]["transforms"] = [step | {"keys": "@image_key"} for step in steps]
    config_path.with_suffix(".yaml").write_text(yaml.safe_dump(config))
    config_path.unlink()
    return SourceModel(tmp_path, CPU).preprocess(SCAN), ConfigParser(config).get_parsed_content("preprocessing")


def test_2d_bundle_preprocesses_each_slice(bundle_for_2d_images):
    volume, preprocessing = bundle_for_2d_images

    expected = preprocessing({"slice": MetaTensor(SCAN.voxels[None, :, :, 2])})["slice"]

    assert torch.allclose(volume.slices[2], expected.as_tensor())


def test_2d_bundle_keeps_geometry(bundle_for_2d_images):
    volume, _ = bundle_for_2d_images
    corners = np.array([[-0.5, -0.5, 2, 1], [SCAN.shape[0] - 0.5, SCAN.shape[1] - 0.5, 2, 1]])

    assert np.allclose(corners @ volume.to_slices[:3].T, [[2, -0.5, -0.5], [2, 31.5, 47.5]], atol=0.01)


def test_label_order_in_metadata_is_irrelevant(tmp_path):
    create_bundle(tmp_path, prediction_format={"channel_def": {"7": "second", "3": "first", "0": "background"}})

    assert list(SourceModel(tmp_path, CPU).labels.items()) == [("first", 3), ("second", 7)]


def test_byte_order_mark_is_accepted(tmp_path):
    path = create_bundle(tmp_path) / "configs/metadata.json"
    path.write_text("\ufeff" + path.read_text())

    assert SourceModel(tmp_path, CPU).labels == LABELS


def test_malformed_metadata_is_named(tmp_path):
    (create_bundle(tmp_path) / "configs/metadata.json").write_text("{")

    with pytest.raises(InputError, match=r"metadata\.json is not valid JSON"):
        SourceModel(tmp_path, CPU)


def test_label_steps_are_skipped(tmp_path):
    expected = segment_scan(create_bundle(tmp_path), SCAN)

    def add_label_steps(config):
        steps = config["preprocessing"]["transforms"]
        steps[0]["keys"] = ["label", "image"]
        steps.append({"_target_": "Spacingd", "keys": "label", "pixdim": [9, 9, 9]})

    edit_json(tmp_path / "configs/inference.json", add_label_steps)

    assert np.array_equal(segment_scan(tmp_path, SCAN), expected)


def test_misspelled_key_is_named(tmp_path):
    config_path = create_bundle(tmp_path) / "configs/inference.json"
    edit_json(config_path, lambda config: config["preprocessing"]["transforms"][-1].update(keys="Image"))

    with pytest.raises(InputError, match="Image, which nothing loads"):
        SourceModel(tmp_path, CPU)
