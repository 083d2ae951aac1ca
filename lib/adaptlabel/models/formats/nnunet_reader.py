"""Reading nnU-Net v2 results. It needs the package of nnU-Net's network classes, but not nnU-Net itself."""

import pydoc
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from adaptlabel.data.labels import BACKGROUND
from adaptlabel.models.formats.checkpoint import extract_weights, load_weights_strictly, read_checkpoint
from adaptlabel.models.formats.nnunet_results import IGNORE_LABEL, NNUNET, PLANS_FILE, NnUNetResults
from adaptlabel.models.output_head import OutputHead
from adaptlabel.models.sliding_window import SlidingWindowConfig, WindowBlending
from adaptlabel.models.spec import ModelSpec
from adaptlabel.transforms.nnunet_preprocessing import NnUNetPreprocessor, ResamplingConfig
from adaptlabel.transforms.postprocessing import Postprocessor
from adaptlabel.utils.errors import InputError, get_choice
from adaptlabel.utils.formatting import format_list

UNET_MODULE = "dynamic_network_architectures.architectures.unet"
# For each class that plans from before nnU-Net 2.3 can name, its argument for the encoder's depth.
ENCODER_DEPTH_ARGUMENTS = {"PlainConvUNet": "n_conv_per_stage", "ResidualEncoderUNet": "n_blocks_per_stage"}
# A window's side in standard deviations of its Gaussian weights.
WINDOW_SIGMAS = 8


def read_nnunet(directory: Path, device: torch.device) -> ModelSpec:
    """Read the nnU-Net results in `directory`, for scans that are preprocessed on `device`.

    Raises:
        InputError: If the model is a stage of a cascade, needs custom code, or does not match its checkpoint.
    """
    results = NnUNetResults.read(directory)
    checkpoint = read_checkpoint(results.checkpoint)
    configuration_name = checkpoint["init_args"]["configuration"]
    configuration = results.get_configuration(configuration_name)
    _check_supported(results, configuration_name)

    labels, has_regions = _read_labels(results.dataset)
    sigmoid_priority = tuple(range(len(labels))) if has_regions else ()
    channel_count = len(configuration["normalization_schemes"])
    # nnUNetTrainerBN replaces the plans' normalization without recording that.
    has_batch_norm = any(name.endswith("running_mean") for name in extract_weights(checkpoint, results.checkpoint))
    architecture = _read_architecture(configuration, has_batch_norm=has_batch_norm)
    output_count = len(labels) if has_regions else len(labels) + 1
    build_network = partial(_build_network, architecture, channel_count)
    module = build_network(output_count)
    load_weights_strictly(module, results.checkpoint, checkpoint)

    window = tuple(configuration["patch_size"])
    mirror_axes = checkpoint.get("inference_allowed_mirroring_axes") if results.tool.uses_mirroring else None
    blending = WindowBlending((results.window_overlap,) * len(window), True, _compute_gaussian_weights)
    sliding_window = SlidingWindowConfig(len(window), 0, window, blending, tuple(mirror_axes or ()))
    preprocessor = _create_preprocessor(results, configuration)
    is_single_fold = results.predictor_checkpoints == (results.checkpoint,)
    return ModelSpec(
        module=module,
        output_count=output_count,
        build_network=build_network,
        checkpoint=results.checkpoint,
        fingerprint_checkpoint=results.checkpoint,
        fold_checkpoints=() if is_single_fold else results.predictor_checkpoints,
        labels=labels,
        max_label_value=max(*labels.values(), *_list_dataset_values(results.dataset)),
        channels=channel_count,
        head=OutputHead(tuple(range(1, len(labels) + 1)), sigmoid_priority),
        sliding_window=sliding_window,
        preprocess=partial(preprocessor, device=device),
        postprocessor=Postprocessor(sigmoid_priority),
        orientation=preprocessor.orientation,
        settings={
            "architecture": architecture,
            "preprocessing": asdict(preprocessor),
            "window": [window, results.window_overlap, sliding_window.mirror_axes],
        },
        description=_describe(results, configuration_name, preprocessor),
    )


def _check_supported(results: NnUNetResults, configuration_name: str) -> None:
    configuration = results.get_configuration(configuration_name)
    if "previous_stage" in configuration:
        raise InputError(f"{configuration_name} is a stage of a cascade. Use the 2d, 3d_fullres or 3d_lowres model.")
    for entries, key, default in (
        (configuration, "preprocessor_name", "DefaultPreprocessor"),
        (results.plans, "label_manager", "LabelManager"),
    ):
        if entries.get(key, default) != default:
            raise InputError(
                f"{results.directory / PLANS_FILE} sets {key}={entries[key]!r}, which is custom code that cannot be "
                f"run here. If it predicts as {default} does, write that name in its place."
            )


def _read_labels(dataset: dict[str, Any]) -> tuple[dict[str, int], bool]:
    """Return the value of each label in the order of the outputs, and whether the outputs are sigmoid regions."""
    regions = {
        name: np.atleast_1d(value)
        for name, value in dataset["labels"].items()
        if name not in (BACKGROUND, IGNORE_LABEL)
    }
    # nnU-Net trains regions only if one of them has several values. Otherwise it ignores regions_class_order.
    if any(len(values) > 1 for values in regions.values()):
        return dict(zip(regions, map(int, dataset["regions_class_order"]), strict=True)), True
    labels = {name: int(values[0]) for name, values in regions.items()}
    return dict(sorted(labels.items(), key=lambda item: item[1])), False


def _list_dataset_values(dataset: dict[str, Any]) -> list[int]:
    entries = [entry for name, entry in dataset["labels"].items() if name != IGNORE_LABEL]
    return [int(value) for entry in entries for value in np.atleast_1d(entry)]


def _read_architecture(configuration: dict[str, Any], *, has_batch_norm: bool) -> dict[str, Any]:
    architecture = configuration.get("architecture") or _convert_older_architecture(configuration)
    arguments = architecture["arch_kwargs"]
    if not has_batch_norm or "BatchNorm" in str(arguments.get("norm_op")):
        return architecture
    batch_norm = {"norm_op": f"torch.nn.BatchNorm{len(configuration['patch_size'])}d", "norm_op_kwargs": {}}
    return architecture | {"arch_kwargs": arguments | batch_norm}


def _convert_older_architecture(configuration: dict[str, Any]) -> dict[str, Any]:
    """Return the `architecture` entry that plans from before nnU-Net 2.3 imply."""
    class_name = configuration["UNet_class_name"]
    depth_argument = get_choice("UNet_class_name", class_name, ENCODER_DEPTH_ARGUMENTS)
    dimensions = len(configuration["patch_size"])
    stage_count = len(configuration["n_conv_per_stage_encoder"])
    feature_counts = [
        min(configuration["UNet_base_num_features"] * 2**stage, configuration["unet_max_num_features"])
        for stage in range(stage_count)
    ]
    arguments = {
        "n_stages": stage_count,
        "features_per_stage": feature_counts,
        "kernel_sizes": configuration["conv_kernel_sizes"],
        "strides": configuration["pool_op_kernel_sizes"],
        depth_argument: configuration["n_conv_per_stage_encoder"],
        "n_conv_per_stage_decoder": configuration["n_conv_per_stage_decoder"],
        "conv_op": f"torch.nn.Conv{dimensions}d",
        "conv_bias": True,
        "norm_op": f"torch.nn.InstanceNorm{dimensions}d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": f"{UNET_MODULE}.{class_name}",
        "arch_kwargs": arguments,
        "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
    }


def _build_network(architecture: dict[str, Any], channel_count: int, output_count: int) -> nn.Module:
    arguments = dict(architecture["arch_kwargs"])
    for name in architecture["_kw_requires_import"]:
        if arguments[name]:
            arguments[name] = _import_object(arguments[name])
    arguments["deep_supervision"] = False
    # The residual network has moved between modules of its package.
    class_path = architecture["network_class_name"].replace(".residual_unet.", ".unet.")
    return _import_object(class_path)(input_channels=channel_count, num_classes=output_count, **arguments)


def _import_object(path: str) -> Any:
    imported = pydoc.locate(path)
    if imported is None:
        raise InputError(f"The plans need {path}. Run: pip install dynamic-network-architectures")
    return imported


def _create_preprocessor(results: NnUNetResults, configuration: dict[str, Any]) -> NnUNetPreprocessor:
    image_resampling = ResamplingConfig.from_plan(configuration, "resampling_fn_data")
    logit_resampling = ResamplingConfig.from_plan(configuration, "resampling_fn_probabilities")
    schemes = tuple(configuration["normalization_schemes"])
    intensity_properties = results.plans.get("foreground_intensity_properties_per_channel", {})
    return NnUNetPreprocessor(
        axis_order=tuple(results.plans["transpose_forward"]),
        spacing=tuple(configuration["spacing"]),
        normalization_schemes=schemes,
        use_mask_for_norm=tuple(configuration.get("use_mask_for_norm", [False] * len(schemes))),
        intensity_properties=intensity_properties if "CTNormalization" in schemes else {},
        image_resampling=image_resampling,
        logit_resampling=logit_resampling,
        orientation=results.find_orientation(),
        zooms_first=results.tool.zooms_first,
    )


def _compute_gaussian_weights(window: tuple[int, ...]) -> Tensor:
    weights = torch.ones(())
    for length in window:
        distances = (torch.arange(length) - length // 2) * WINDOW_SIGMAS / length
        weights = weights[..., None] * torch.exp(-(distances**2) / 2)
    return weights


def _describe(results: NnUNetResults, configuration_name: str, preprocessor: NnUNetPreprocessor) -> dict[str, str]:
    model_format = f"nnU-Net {configuration_name}"
    if results.tool is not NNUNET:
        model_format += f", as {results.tool.name} runs it"
    fold_names = format_list(path.parent.name for path in results.predictor_checkpoints)
    orientation_hint = 'as in each file. To fix one, add "orientation": "LPS" to dataset.json'
    return {
        "Format": model_format,
        "Folds": f"source uses {fold_names}; adaptation starts from {results.checkpoint.parent.name}",
        "Preprocessing": f"{format_list(preprocessor.normalization_schemes)}; spacing {list(preprocessor.spacing)}",
        "Orientation": preprocessor.orientation or orientation_hint,
    }
