"""Writing adapted weights as nnU-Net results, in the layout that the source model's tool expects."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from adaptlabel.models.formats.checkpoint import read_checkpoint
from adaptlabel.models.formats.nnunet_results import (
    CHECKPOINT_FILES,
    DATASET_FILE,
    IGNORE_LABEL,
    MRSEGMENTATOR,
    MRSEGMENTATOR_VERSION_FILE,
    NNUNET,
    ORIENTATION_KEY,
    PLANS_FILE,
    TOOL_KEY,
    TOTALSEGMENTATOR,
    NnUNetResults,
)
from adaptlabel.models.network import Weights
from adaptlabel.models.spec import AddedOutput


def write_adapted_nnunet(
    source_directory: Path,
    weights: Weights,
    orientation: str | None,
    output_directory: Path,
    added_outputs: Sequence[AddedOutput] = (),
) -> None:
    """Write the model in `source_directory` with other weights.

    Args:
        source_directory: The source model's results.
        weights: The state dict of the adapted network.
        orientation: The axis codes to which its scans were reoriented, if any.
        output_directory: Receives plans.json, or for TotalSegmentator the dataset's directory.
        added_outputs: The outputs that `weights` has beyond the source's.
    """
    results = NnUNetResults.read(source_directory)
    source_checkpoint = read_checkpoint(results.checkpoint)
    configuration_name = source_checkpoint["init_args"]["configuration"]
    # The rest of the checkpoint is training state, which may name the training cases.
    checkpoint = {
        "trainer_name": source_checkpoint["trainer_name"],
        "init_args": {"configuration": configuration_name},
        "inference_allowed_mirroring_axes": source_checkpoint.get("inference_allowed_mirroring_axes"),
        "network_weights": dict(weights),
    }

    directory = output_directory
    if results.tool is TOTALSEGMENTATOR:
        configuration_directory = f"{checkpoint['trainer_name']}__{results.plans['plans_name']}__{configuration_name}"
        # The tool finds a model by its directory's name, which need not be the one that training gave it.
        if results.directory.name.count("__") == 2:
            configuration_directory = results.directory.name
        directory = output_directory / Path(results.dataset_name).name / Path(configuration_directory).name
    directory.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(results.directory / PLANS_FILE, directory / PLANS_FILE)

    dataset = _add_labels(results.dataset, added_outputs)
    if orientation:
        dataset[ORIENTATION_KEY] = orientation
    if results.tool is not NNUNET:
        dataset[TOOL_KEY] = results.tool.name
    (directory / DATASET_FILE).write_text(json.dumps(dataset, indent=2))
    version_path = results.directory / MRSEGMENTATOR_VERSION_FILE
    if results.tool is MRSEGMENTATOR and version_path.is_file():
        shutil.copyfile(version_path, directory / MRSEGMENTATOR_VERSION_FILE)

    # TotalSegmentator and MRSegmentator ask for their folds by number.
    fold_names = [path.parent.name for path in results.predictor_checkpoints]
    if results.tool is NNUNET:
        fold_names = ["fold_all"]
    for fold_name in fold_names:
        (directory / fold_name).mkdir()
        torch.save(checkpoint, directory / fold_name / CHECKPOINT_FILES[0])


def _add_labels(dataset: dict[str, Any], added_outputs: Sequence[AddedOutput]) -> dict[str, Any]:
    """Return a copy of `dataset`, the content of dataset.json, with `added_outputs`."""
    added_labels = {output.name: output.value for output in added_outputs}
    dataset = dataset | {"labels": dataset["labels"] | added_labels}
    if added_labels and IGNORE_LABEL in dataset["labels"]:
        dataset["labels"][IGNORE_LABEL] = max(added_labels.values()) + 1
    if dataset.get("regions_class_order"):
        dataset["regions_class_order"] = [*dataset["regions_class_order"], *added_labels.values()]
    return dataset
