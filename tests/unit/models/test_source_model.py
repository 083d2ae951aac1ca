import json
import shutil

import numpy as np
import pytest
import torch
import yaml

from adaptlabel.models.source_model import SourceModel
from adaptlabel.utils.errors import InputError, NotFoundError
from adaptlabel.utils.filesystem import compute_file_digest
from support.bundles import (
    ARGMAX,
    CPU,
    INVERT,
    RESAMPLE,
    SOFTMAX,
    WINDOWS,
    create_bundle,
    create_noise_scan,
    create_weights,
    define_unet,
    edit_json,
    segment_scan,
)
from support.nnunet_results import create_nnunet

SCAN = create_noise_scan()


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return create_bundle(tmp_path_factory.mktemp("bundle"))


def compute_fingerprint(directory, **options):
    return SourceModel(directory, CPU, **options).configuration_fingerprint


def test_fingerprint_is_checkpoint_hash(bundle):
    assert SourceModel(bundle, CPU).fingerprint == compute_file_digest(bundle / "models/model.pt")


def test_fingerprint_survives_conversion_to_yaml(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    config_path = copy / "configs/inference.json"
    config = json.loads(config_path.read_text())
    config_path.with_suffix(".yaml").write_text(yaml.safe_dump(config | {"output_dir": "elsewhere"}))
    config_path.unlink()
    edit_json(copy / "configs/metadata.json", lambda metadata: metadata.update(description="Edited"))

    assert compute_fingerprint(copy) == compute_fingerprint(bundle)


@pytest.mark.parametrize(
    "change",
    [
        {"preprocessing": [RESAMPLE | {"pixdim": [2, 2, 2]}]},
        {"inferer": WINDOWS | {"overlap": 0.5}},
        {"postprocessing": [SOFTMAX, INVERT, ARGMAX, {"_target_": "FillHolesd"}]},
        {"prediction_format": {"channel_def": {"0": "background", "1": "second", "2": "first"}}},
        {"weights": create_weights({"_target_": "UNet", **define_unet()}, seed=1)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_fingerprint_covers_bundle_setting(bundle, tmp_path, change):
    assert compute_fingerprint(create_bundle(tmp_path, **change)) != compute_fingerprint(bundle)


def test_fingerprint_follows_references(tmp_path):
    inferer = WINDOWS | {"overlap": "@overlap"}
    first = create_bundle(tmp_path / "first", inferer=inferer, overlap=0.25)
    second = create_bundle(tmp_path / "second", inferer=inferer, overlap=0.5)

    assert compute_fingerprint(first) != compute_fingerprint(second)


def test_fingerprint_covers_class_selection(bundle):
    assert compute_fingerprint(bundle, classes=["first"]) != compute_fingerprint(bundle)


def test_fingerprint_survives_reformatted_plans(tmp_path):
    original = create_nnunet(tmp_path / "original/model", spacing=[3.0, 1.0, 1.0])
    copy = shutil.copytree(original, tmp_path / "copy/model")
    plans = json.loads((copy / "plans.json").read_text().replace("[3.0, 1.0, 1.0]", "[3, 1, 1]"))
    (copy / "plans.json").write_text(json.dumps(plans, indent=4, sort_keys=True))

    assert compute_fingerprint(copy) == compute_fingerprint(original)


@pytest.mark.parametrize(
    "change",
    [{"spacing": [2, 2, 2]}, {"patch_size": [8, 8, 8]}, {"dataset": {"orientation": "LPS"}}, {"folds": "01"}],
    ids=lambda change: next(iter(change)),
)
def test_fingerprint_covers_nnunet_setting(tmp_path, change):
    changed = create_nnunet(tmp_path / "changed", **change)

    assert compute_fingerprint(changed) != compute_fingerprint(create_nnunet(tmp_path / "original"))


def test_selected_classes_keep_their_values(bundle):
    assert SourceModel(bundle, CPU, classes=["second"]).labels == {"second": 2}


def test_selection_reduces_logit_channels(bundle):
    model = SourceModel(bundle, CPU, classes=["second"])

    assert model.predict(model.preprocess(SCAN).slices).shape[1] == 2


def test_selection_equals_restricted_mask(tmp_path):
    directory = create_bundle(tmp_path, preprocessing=[])
    full_mask = segment_scan(directory, SCAN)

    assert np.array_equal(segment_scan(directory, SCAN, classes=["second"]), full_mask * (full_mask == 2))


def test_selecting_all_classes_is_no_selection(bundle):
    assert compute_fingerprint(bundle, classes=["second", "first"]) == compute_fingerprint(bundle)


def test_unknown_class_is_named(bundle):
    with pytest.raises(NotFoundError, match=r"'third'\. Choose from: first, second"):
        SourceModel(bundle, CPU, classes=["third"])


@pytest.mark.parametrize("classes", [[], "first"])
def test_malformed_selection_is_rejected(bundle, classes):
    with pytest.raises(InputError, match="at least one class name"):
        SourceModel(bundle, CPU, classes=classes)


def test_streamed_mask_equals_mask_of_logits(bundle):
    model = SourceModel(bundle, CPU)
    volume = model.preprocess(SCAN)

    assert np.array_equal(model.segment(volume), volume.compute_mask(model.predict(volume.slices)))


def test_training_a_copy_leaves_source_intact(bundle):
    model = SourceModel(bundle, CPU)
    expected = {name: tensor.clone() for name, tensor in model.source_weights.items()}

    model.create_network({name: tensor + 1 for name, tensor in expected.items()})

    torch.testing.assert_close(model.create_network().get_weights(), expected)


def test_loading_leaves_global_generator_alone(bundle):
    state = torch.get_rng_state()

    SourceModel(bundle, CPU)

    assert torch.equal(torch.get_rng_state(), state)
