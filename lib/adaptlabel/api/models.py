"""Loading source models."""

import os
from collections.abc import Sequence
from typing import TypeAlias

from adaptlabel.api.arguments import PathInput, Settings, check_settings, convert_to_list
from adaptlabel.methods.base import Predictor
from adaptlabel.methods.registry import create_method, get_method_entry
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.utils.errors import InputError

ModelInput: TypeAlias = PathInput | SourceModel


def load_model(
    model: PathInput,
    *,
    device: str = "auto",
    precision: str = "auto",
    classes: Sequence[str] | None = None,
    added_classes: Sequence[str] = (),
) -> SourceModel:
    """Load a source model. Nothing ever changes it, so one instance can serve many engines and calls.

    A bundle or an nnU-Net plans file can run code. Load only models that you trust.

    Args:
        model: A bundled model's name, a MONAI bundle's directory, or an nnU-Net results directory.
        device: `cpu`, `cuda`, `cuda:N`, or `auto` for the first GPU if there is one.
        precision: `float32`, or `auto` for bfloat16 where the hardware has it.
        classes: Names of the only classes to segment and adapt. None selects all.
        added_classes: Names of classes that the model lacks, to be learned from annotations.

    Raises:
        NotFoundError: If `model`, `device`, `precision` or a class is unknown.
        InputError: If the model's files are unusable, or one of `added_classes` cannot be added.
    """
    if not isinstance(model, str | os.PathLike) or model == "":
        raise InputError(f"model must be a model's name or directory, got {model!r:.60}.")
    device_config = DeviceConfig.from_name(str(device), str(precision))
    selected_classes = None if classes is None else convert_to_list(classes)
    return SourceModel(
        os.fspath(model), device_config, classes=selected_classes, added_classes=convert_to_list(added_classes)
    )


def resolve_model(model: ModelInput) -> SourceModel:
    """Return `model` if it is loaded, or else load it with the default options."""
    return model if isinstance(model, SourceModel) else load_model(model)


def resolve_method(method: str, model: ModelInput, settings: Settings | None) -> Predictor:
    """Build the method named `method` for `model`, with `settings`. Its name is checked before a model is loaded."""
    if not isinstance(method, str):
        raise InputError(f"method must be a method's name, got {method!r:.60}.")
    entry = get_method_entry(method)
    method_settings = check_settings(settings)
    return create_method(entry.name, resolve_model(model), method_settings)
