import importlib.util
import json

import numpy as np
import pytest

from adaptlabel.models.added_classes import INITIAL_LOGIT_MARGIN
from adaptlabel.models.formats.bundle_writer import check_keeps_added_outputs, write_adapted_bundle
from adaptlabel.models.formats.nnunet_writer import write_adapted_nnunet
from adaptlabel.models.probing import trace_network
from adaptlabel.models.source_model import SourceModel
from adaptlabel.utils.errors import InputError
from support.bundles import (
    ARGMAX,
    CPU,
    INVERT,
    SIGMOID,
    SOFTMAX,
    THRESHOLD,
    compute_agreement,
    create_bundle,
    create_noise_scan,
    create_weights,
    define_unet,
    run_stock_bundle,
    save_scan,
    segment_scan,
)
from support.helpers import require_dependency
from support.nnunet_results import create_nnunet, run_nnunet_predictor

SCAN = create_noise_scan()
ADDED = ["cyst", "duct"]
UNET = {"_target_": "UNet", **define_unet()}
DYNUNET = {
    "_target_": "DynUNet",
    "spatial_dims": 3,
    "in_channels": 1,
    "out_channels": 3,
    "kernel_size": [3, 3, 3],
    "strides": [1, 2, 2],
    "upsample_kernel_size": [2, 2],
    "filters": [4, 8, 8],
    "deep_supervision": True,
}
SOFTMAX_BUNDLES = {
    "residual last layer": {},
    "transposed last layer": {"network": UNET | {"num_res_units": 0}},
    "batch norm": {"network": UNET | {"norm": "batch"}},
    "deep supervision": {"network": DYNUNET},
    "unnamed outputs": {"network": UNET | {"out_channels": 5}},
    "final softmax": {
        "network": {
            "_target_": "$lambda body: torch.nn.Sequential(body, torch.nn.Softmax(1))",
            "body": UNET,
        },
        "postprocessing": [INVERT, ARGMAX],
    },
    "label filter": {
        "postprocessing": [SOFTMAX, INVERT, ARGMAX, {"_target_": "KeepLargestConnectedComponentd", "applied_labels": 1}]
    },
}
SIGMOID_BUNDLES = {
    "regions": {
        "postprocessing": [SIGMOID, INVERT, THRESHOLD],
        "prediction_format": {"channel_def": {"0": "core", "1": "whole", "2": "enhancing"}},
    },
    "single output": {
        "network": UNET | {"out_channels": 1},
        "postprocessing": [SIGMOID, INVERT, THRESHOLD],
        "prediction_format": {"channel_def": {"0": "background", "1": "lesion"}},
    },
}
REGION_DATASET = {"labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3]}, "regions_class_order": [1, 2]}
NNUNETS = {
    "nnunet": {},
    "nnunet folds": {"folds": "01"},
    "nnunet regions": {"dataset": REGION_DATASET, "output_count": 2},
    "nnunet ignore label": {"dataset": {"labels": {"background": 0, "first": 1, "second": 2, "ignore": 3}}},
}
BUNDLES = SOFTMAX_BUNDLES | SIGMOID_BUNDLES


def create_model_directory(directory, variant):
    if variant in NNUNETS:
        return create_nnunet(directory / "model", **NNUNETS[variant])
    return create_bundle(directory / "model", **BUNDLES[variant])


def export_with_detected_class(directory, output_directory):
    """Export with one added class whose output is raised until it wins on a part of `SCAN`. Return the served mask."""
    model = SourceModel(directory, CPU, added_classes=["cyst"])
    spec = model.read_spec()
    last_convolution = trace_network(spec.module, 1, spec.sliding_window.window).last_convolution
    last_convolution.bias.data[-1] += INITIAL_LOGIT_MARGIN + 0.5
    weights = spec.module.state_dict()
    if (directory / "plans.json").exists():
        write_adapted_nnunet(directory, weights, spec.orientation, output_directory, spec.added_outputs)
    else:
        write_adapted_bundle(directory, weights, output_directory, spec.added_outputs)
    volume = model.preprocess(SCAN)
    network = model.create_network({name: weights[name] for name in model.source_weights if name in weights})
    return volume.compute_mask(network.iterate_logits(volume.slices, mirrored=True))


@pytest.mark.parametrize("variant", [*BUNDLES, *NNUNETS])
def test_added_classes_leave_mask_unchanged(tmp_path, variant):
    directory = create_model_directory(tmp_path, variant)

    assert compute_agreement(segment_scan(directory, SCAN, added_classes=ADDED), segment_scan(directory, SCAN)) > 0.99


@pytest.mark.parametrize(
    ("variant", "values"),
    [("batch norm", [3, 4]), ("unnamed outputs", [5, 6]), ("regions", [4, 5]), ("nnunet regions", [4, 5])],
)
def test_added_classes_get_unused_values(tmp_path, variant, values):
    labels = SourceModel(create_model_directory(tmp_path, variant), CPU, added_classes=ADDED).labels

    assert [labels[name] for name in ADDED] == values


@pytest.mark.parametrize("variant", [*BUNDLES, *NNUNETS])
def test_export_loads_with_added_class(tmp_path, variant):
    expected = export_with_detected_class(create_model_directory(tmp_path, variant), tmp_path / "export")
    is_added = expected == SourceModel(tmp_path / "export", CPU).labels["cyst"]

    assert compute_agreement(segment_scan(tmp_path / "export", SCAN) * is_added, expected * is_added) > 0.99


@pytest.mark.parametrize("variant", [name for name in SOFTMAX_BUNDLES if name != "unnamed outputs"])
def test_stock_monai_runs_export(tmp_path, variant):
    expected = export_with_detected_class(create_model_directory(tmp_path, variant), tmp_path / "export")

    assert compute_agreement(run_stock_bundle(tmp_path / "export", SCAN), expected) > 0.99


@pytest.mark.parametrize("variant", ["nnunet", "nnunet regions", "nnunet ignore label"])
def test_nnunet_runs_export(tmp_path, variant):
    require_dependency(importlib.util.find_spec("nnunetv2"), "nnunetv2")
    expected = export_with_detected_class(create_model_directory(tmp_path, variant), tmp_path / "export")

    mask = run_nnunet_predictor(tmp_path / "export", save_scan(SCAN, tmp_path / "scan.nii.gz"), folds=["all"])

    assert compute_agreement(mask, expected) > 0.95


def test_referenced_output_count_is_raised(tmp_path):
    create_bundle(tmp_path)
    config_path = tmp_path / "configs/inference.json"
    config = json.loads(config_path.read_text()) | {"count": 3, "network_def": UNET | {"out_channels": "@count"}}
    config_path.write_text(json.dumps(config))

    assert SourceModel(tmp_path, CPU, added_classes=["cyst"]).spec.output_count == 4


def test_network_from_bundle_code_is_extended(tmp_path):
    (tmp_path / "network.py").write_text("from monai.networks.nets import UNet as Network")
    create_bundle(tmp_path, network=UNET | {"_target_": "network.Network"}, weights=create_weights(UNET))

    assert SourceModel(tmp_path, CPU, added_classes=["cyst"]).spec.output_count == 4


def test_added_class_joins_selection(tmp_path):
    model = SourceModel(create_bundle(tmp_path), CPU, classes=["second"], added_classes=["cyst"])

    assert model.labels == {"second": 2, "cyst": 3}


def test_unselected_class_is_reset(tmp_path):
    directory = create_nnunet(tmp_path / "model")

    mask = segment_scan(directory, SCAN, classes=["first"], added_classes=["second"])

    assert np.unique(mask).tolist() == [0, 1]


def test_fingerprint_covers_reset_class(tmp_path):
    directory = create_nnunet(tmp_path / "model")

    model = SourceModel(directory, CPU, classes=["first"], added_classes=["second"])

    assert model.configuration_fingerprint != SourceModel(directory, CPU).configuration_fingerprint


@pytest.mark.parametrize(
    ("added_classes", "message"),
    [
        (["first"], "already has the class 'first'"),
        (["background"], "cannot be named 'background'"),
        (["a,b"], "without commas"),
        ("cyst", "must be a list"),
    ],
)
def test_invalid_name_is_rejected(tmp_path, added_classes, message):
    with pytest.raises(InputError, match=message):
        SourceModel(create_bundle(tmp_path), CPU, added_classes=added_classes)


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"_target_": "$lambda: torch.nn.Sequential(torch.nn.Conv3d(1, 3, 1))"}, "no argument such as out_channels"),
        (UNET | {"bias": False}, "has no kernel and bias"),
    ],
)
def test_fixed_last_layer_is_named(tmp_path, network, message):
    with pytest.raises(InputError, match=message):
        SourceModel(create_bundle(tmp_path, network=network), CPU, added_classes=["cyst"])


def test_value_mapping_stops_export(tmp_path):
    mapping = {"_target_": "MapLabelValued", "orig_labels": [1, 2], "target_labels": [9, 5]}
    create_bundle(tmp_path, postprocessing=[SOFTMAX, INVERT, ARGMAX, mapping])

    with pytest.raises(InputError, match="assigns the label values"):
        check_keeps_added_outputs(tmp_path)
