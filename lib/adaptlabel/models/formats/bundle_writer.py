"""Writing MONAI bundles that stock MONAI can run too."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import monai
import numpy as np
import torch

from adaptlabel.models.formats.bundle_config import (
    CHECKPOINT_FILE,
    INFERENCE_FILES,
    METADATA_FILE,
    BundleConfig,
    Config,
)
from adaptlabel.models.formats.bundle_outputs import write_added_outputs
from adaptlabel.models.formats.bundle_reader import ParsedBundle
from adaptlabel.models.network import Weights
from adaptlabel.models.spec import AddedOutput
from adaptlabel.utils.errors import InputError

# Inputs are padded to a multiple of this, which suits networks that halve them at most five times.
SIZE_DIVISOR = 32
SLICE_INFERER = {"_target_": "SliceInferer", "roi_size": [-1, -1], "spatial_dim": 2, "sw_batch_size": 8}
LOADING_STEPS = ({"_target_": "LoadImaged"}, {"_target_": "EnsureChannelFirstd"})
# What an adapted bundle takes over, beside code and data that its network needs. The rest may hold scans or masks.
COPIED_PATTERNS = ("configs", "scripts", "docs", "LICENSE*", "*.py")


def write_bundle(output_directory: Path, inference_config: Config, metadata: Config, weights: Weights) -> None:
    """Write `inference_config`, `metadata` and the state dict `weights` as a bundle in `output_directory`."""
    for file_name, content in ((INFERENCE_FILES[0], inference_config), (METADATA_FILE, metadata)):
        path = output_directory / file_name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content, indent=2) + "\n")
    _save_weights(weights, output_directory / CHECKPOINT_FILE)


def write_adapted_bundle(
    source_directory: Path, weights: Weights, output_directory: Path, added_outputs: Sequence[AddedOutput] = ()
) -> None:
    """Copy the bundle in `source_directory` to `output_directory`, with the state dict `weights` as its checkpoint.

    `added_outputs` are the outputs that `weights` has beyond the source's.
    """
    config = BundleConfig(source_directory, torch.device("cpu"))
    with torch.random.fork_rng(devices=[]):
        config.evaluate(config.network_id)
    config.evaluate("preprocessing")
    paths = [path for pattern in COPIED_PATTERNS for path in source_directory.glob(pattern)]
    for path in (*paths, *config.code.list_imported_files(), *config.data_files):
        if not path.is_relative_to(source_directory):
            continue
        target = output_directory / path.relative_to(source_directory)
        target.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(path, target, ignore=ignore, copy_function=shutil.copyfile)
        elif not target.exists():
            shutil.copyfile(path, target)
    if added_outputs:
        write_added_outputs(config, added_outputs, output_directory)

    checkpoint = (config.find_named_checkpoint() or source_directory / CHECKPOINT_FILE).resolve()
    if checkpoint.is_relative_to(source_directory):
        _save_weights(weights, output_directory / checkpoint.relative_to(source_directory))
    else:
        _save_weights(weights, output_directory / "models" / checkpoint.name)


def check_keeps_added_outputs(directory: Path) -> None:
    """Raise `InputError` if the postprocessing of the bundle in `directory` would drop an added output."""
    with torch.random.fork_rng(devices=[]):
        bundle = ParsedBundle(directory, torch.device("cpu"))
    if bundle.label_pipeline.assigns_values:
        raise InputError(
            f"The postprocessing of {directory} assigns the label values itself, and has none for an added class. "
            "Remove that step in a copy of the bundle, then run `adaptlabel state rebuild` and the export with that "
            "copy as --model."
        )


def build_inference_config(
    network_entries: Config,
    preprocessing: list[Config],
    inferer: Config,
    *,
    sigmoid: bool = False,
    returns_probabilities: bool = False,
) -> Config:
    """Return what `python -m monai.bundle run` needs to segment `dataset_dir` into `output_dir`.

    Args:
        network_entries: `network_def`, and the entries that it refers to.
        preprocessing: The transforms after loading, without their keys.
        inferer: The inferer.
        sigmoid: Whether each output is thresholded separately. If not, the highest wins.
        returns_probabilities: Whether the network applies the activation itself.
    """
    postprocessing: list[Config] = [
        {"_target_": "Invertd", "transform": "@preprocessing", "orig_keys": "image", "nearest_interp": False},
        {"_target_": "AsDiscreted", **({"threshold": 0.5} if sigmoid else {"argmax": True})},
        {"_target_": "SaveImaged", "output_dir": "@output_dir", "output_dtype": "uint8"},
    ]
    if not returns_probabilities:
        postprocessing.insert(0, {"_target_": "Activationsd", "sigmoid" if sigmoid else "softmax": True})
    return {
        "imports": ["$import glob"],
        "bundle_root": ".",
        "dataset_dir": ".",
        "output_dir": "$@bundle_root + '/eval'",
        "device": "$torch.device('cuda:0' if torch.cuda.is_available() else 'cpu')",
        **network_entries,
        "network": "$@network_def.to(@device)",
        "preprocessing": _compose([*LOADING_STEPS, *preprocessing], "image"),
        "dataset": {
            "_target_": "Dataset",
            "data": "$[{'image': path} for path in sorted(glob.glob(@dataset_dir + '/*.nii*'))]",
            "transform": "@preprocessing",
        },
        "inferer": inferer,
        "postprocessing": _compose(postprocessing, "pred"),
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "@device",
            "val_data_loader": {"_target_": "DataLoader", "dataset": "@dataset"},
            "network": "@network",
            "inferer": "@inferer",
            "postprocessing": "@postprocessing",
        },
        "initialize": [
            "$@network.load_state_dict(torch.load(@bundle_root + '/models/model.pt', 'cpu', weights_only=True))"
        ],
        "run": ["$@evaluator.run()"],
    }


def build_metadata(labels: dict[str, int], *, description: str, channel_count: int = 1) -> Config:
    """Return the metadata.json, with `description`, of a network for `labels` with `channel_count` inputs."""
    common_format = {"spatial_shape": [], "dtype": "float32", "is_patch_data": False, "value_range": []}
    image_format = {
        "type": "image",
        "format": "magnitude",
        "num_channels": channel_count,
        "channel_def": dict.fromkeys(range(channel_count), "image"),
    }
    output_names = {0: "background"} | {value: name for name, value in labels.items()}
    prediction_format = {
        "type": "image",
        "format": "segmentation",
        "num_channels": len(output_names),
        "channel_def": output_names,
    }
    return {
        "version": "1.0.0",
        "monai_version": monai.__version__,
        "pytorch_version": torch.__version__.split("+")[0],
        "numpy_version": np.__version__,
        "task": f"Segmentation of {', '.join(labels)}",
        "description": description,
        "intended_use": "Research only",
        "network_data_format": {
            "inputs": {"image": image_format | common_format},
            "outputs": {"pred": prediction_format | common_format},
        },
    }


def _compose(steps: list[Config], key: str) -> Config:
    return {"_target_": "Compose", "transforms": [step | {"keys": key} for step in steps]}


def _save_weights(weights: Weights, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(dict(weights), path)
