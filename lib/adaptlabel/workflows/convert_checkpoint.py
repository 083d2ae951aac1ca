"""Wrapping a plain checkpoint as a MONAI bundle."""

import hashlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from monai.bundle import ConfigParser
from pydantic import Field, Json, PositiveFloat, PositiveInt
from torch import nn

from adaptlabel.models.formats.bundle_code import BundleCode
from adaptlabel.models.formats.bundle_writer import (
    SIZE_DIVISOR,
    SLICE_INFERER,
    Config,
    build_inference_config,
    build_metadata,
    write_bundle,
)
from adaptlabel.models.formats.checkpoint import load_weights_strictly
from adaptlabel.models.probing import find_first_convolution, probe_network
from adaptlabel.models.source_model import CONFIG_ERRORS, SourceModel
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.utils.config import BaseConfig
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import check_empty_directory

INTENSITY_STEPS: dict[str, list[Config]] = {
    # Stock MONAI would try to invert a channel-wise NormalizeIntensityd on the prediction, and fail.
    "zscore": [{"_target_": "Lambdad", "func": "$lambda x: torch.nn.functional.instance_norm(x[None], eps=1e-20)[0]"}],
    "minmax": [{"_target_": "ScaleIntensityd", "channel_wise": True}],
    "none": [],
}
WINDOW_OVERLAP = 0.25
TEST_SLICE_SIZE = 64


class ConversionConfig(BaseConfig):
    """How the checkpoint's network is built, and how its training scans were preprocessed."""

    network: str = Field(description="A MONAI network such as UNet, PACKAGE.CLASS, or FILE.py:CLASS.")
    arguments: Json[dict[str, Any]] = Field(description="The network's keyword arguments, as a JSON object.")
    orientation: str = Field(pattern=r"^[LRAPSI]{3}$", description="Axis codes. Slices lie along the last axis.")
    spacing: list[PositiveFloat] = Field(max_length=3, description="In millimeters. Empty keeps each scan's own.")
    intensity: str = Field(
        pattern=r"^(zscore|minmax|none|-?(\d+\.?\d*|\.\d+):-?(\d+\.?\d*|\.\d+))$",
        description="zscore, minmax, none, or LOW:HIGH to clip to that range and scale it to [0, 1].",
    )
    window: list[PositiveInt] = Field(max_length=3, description="The sliding window in voxels. Empty for none.")
    sigmoid: bool = Field(description="Whether each output is a separate sigmoid, not part of a softmax.")


def convert_checkpoint(
    checkpoint: Path, labels: dict[str, int], config: ConversionConfig, output_directory: Path
) -> None:
    """Write a bundle, provided that it loads strictly and runs.

    Args:
        checkpoint: A state dict, a Lightning checkpoint, a TorchScript archive or a safetensors file.
        labels: The mask value of each foreground output, in order.
        config: The network and its preprocessing.
        output_directory: A new or empty directory.

    Raises:
        InputError: If the network cannot be built, does not match `checkpoint` or `labels`, or does not run.
    """
    check_empty_directory(output_directory)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        definition = {"_target_": _copy_network_code(config.network, directory), **config.arguments}
        with BundleCode(directory).activate():
            module = _build_network(definition)
            load_weights_strictly(module, checkpoint)
            convolution = find_first_convolution(module)
            channel_count = config.arguments.get("in_channels") or convolution.in_channels
            dimensions = len(convolution.kernel_size)
            window = _expand_window(config.window, dimensions)
            properties = probe_network(module.eval(), channel_count, window)

        final_activation = properties.final_activation if properties else None
        has_single_output = properties is not None and properties.output_count == 1
        is_sigmoid = final_activation == "sigmoid" if final_activation else config.sigmoid or has_single_output
        inference_config = build_inference_config(
            {"network_def": definition},
            _build_preprocessing(config, dimensions),
            _build_inferer(window, dimensions),
            sigmoid=is_sigmoid,
            returns_probabilities=final_activation is not None,
        )
        description = f"{config.network.rpartition(':')[2]}, wrapped by adaptlabel"
        metadata = build_metadata(labels, description=description, channel_count=channel_count)
        write_bundle(directory, inference_config, metadata, module.state_dict())
        _check_bundle_runs(directory)
        shutil.copytree(directory, output_directory, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))


def _copy_network_code(network: str, directory: Path) -> str:
    """Return the `_target_` of `network`. A user's file is copied to `directory`, under a name of its content."""
    match = re.fullmatch(r"(.+\.py):(\w+)", network)
    if not match:
        return network
    code = Path(match[1]).read_bytes()
    module_name = f"network_{hashlib.sha256(code).hexdigest()[:8]}"
    (directory / f"{module_name}.py").write_bytes(code)
    return f"{module_name}.{match[2]}"


def _build_network(definition: Config) -> nn.Module:
    try:
        with torch.random.fork_rng(devices=[]):
            module = ConfigParser({"network": definition}).get_parsed_content("network")
    except CONFIG_ERRORS as error:
        raise InputError(f"The network {definition['_target_']} cannot be built: {error.__cause__ or error}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"The network {definition['_target_']} is not a torch.nn.Module.")
    return module


def _expand_window(window: list[int], dimensions: int) -> list[int]:
    if len(window) not in (0, 1, dimensions):
        raise InputError(f"The network is {dimensions}D, so window={window} needs {dimensions} sizes.")
    return window * dimensions if len(window) == 1 else window


def _build_preprocessing(config: ConversionConfig, dimensions: int) -> list[Config]:
    steps: list[Config] = [{"_target_": "Orientationd", "axcodes": config.orientation, "labels": None}]
    if config.spacing:
        spacing = config.spacing * dimensions if len(config.spacing) == 1 else config.spacing
        steps.append({"_target_": "Spacingd", "pixdim": [*spacing, -1][:3], "dtype": "float32"})
    if config.intensity in INTENSITY_STEPS:
        steps += INTENSITY_STEPS[config.intensity]
    else:
        low, high = map(float, config.intensity.split(":"))
        steps.append(
            {"_target_": "ScaleIntensityRanged", "a_min": low, "a_max": high, "b_min": 0, "b_max": 1, "clip": True}
        )
    if not config.window:
        slice_divisor = SIZE_DIVISOR if dimensions == 3 else 1
        steps.append({"_target_": "DivisiblePadd", "k": [SIZE_DIVISOR, SIZE_DIVISOR, slice_divisor]})
    return steps


def _build_inferer(window: list[int], dimensions: int) -> Config:
    if not window:
        return SLICE_INFERER if dimensions == 2 else {"_target_": "SimpleInferer"}
    inferer: Config = SLICE_INFERER if dimensions == 2 else {"_target_": "SlidingWindowInferer"}
    return inferer | {"roi_size": window, "overlap": WINDOW_OVERLAP, "mode": "gaussian"}


def _check_bundle_runs(directory: Path) -> None:
    model = SourceModel(directory, DeviceConfig.from_name("cpu"))
    slice_count = SIZE_DIVISOR if model.spec.sliding_window.dimensions == 3 else 1
    try:
        model.predict(torch.zeros(slice_count, model.channels, TEST_SLICE_SIZE, TEST_SLICE_SIZE))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"The network does not run. If it needs one input size, set `window`. {error}") from error
