"""The `train` command."""

from pathlib import Path
from typing import Annotated

import typer

from adaptlabel.cli.options import (
    CasesOption,
    DescriptionOption,
    DeviceOption,
    HeldOutOption,
    ModalityOption,
    parse_held_out,
)
from adaptlabel.data.labels import parse_labels
from adaptlabel.utils.filesystem import check_empty_directory
from adaptlabel.utils.formatting import format_list, split_list


def _create_option(flag: str, help_text: str, default_text: str) -> typer.models.OptionInfo:
    """The defaults are those of `TrainingConfig`, which is not imported here because PyTorch takes seconds."""
    return typer.Option(flag, help=help_text, show_default=default_text)


def train(
    studies: Annotated[Path, typer.Option(help="Scans, with their ground truth in labels/final.")],
    labels: Annotated[str, typer.Option(metavar="NAME,...", help="The names of values 1, 2, ..., or NAME=VALUE.")],
    output_directory: Annotated[Path, typer.Option("--out", help="The new bundle's directory.")],
    cases: CasesOption = "",
    held_out: HeldOutOption = "",
    modality: ModalityOption = None,
    series_description: DescriptionOption = None,
    network: Annotated[str | None, _create_option("--network", "unet or deeplabv3.", "unet")] = None,
    encoder_path: Annotated[
        Path | None, typer.Option("--encoder", help="ResNet-18 safetensors to start deeplabv3 from.")
    ] = None,
    spacing: Annotated[float | None, _create_option("--spacing", "Pixel size in mm.", "from the cases")] = None,
    field_of_view: Annotated[int | None, _create_option("--field", "See the central N x N pixels.", "the body")] = None,
    crop_size: Annotated[
        int | None, typer.Option("--crop", help="Train on N x N crops, most of them around the foreground.")
    ] = None,
    noise_std: Annotated[float | None, _create_option("--noise", "Gaussian noise on the z-scored slices.", "0")] = None,
    randomizes_contrast: Annotated[
        bool, typer.Option("--robust/--no-robust", help="Randomize the contrast strongly, for other sequences.")
    ] = False,
    step_count: Annotated[int | None, _create_option("--steps", "Optimizer steps.", "5000")] = None,
    batch_size: Annotated[int | None, _create_option("--batch", "Slices in each step.", "8")] = None,
    learning_rate: Annotated[float | None, _create_option("--rate", "Peak learning rate.", "0.004")] = None,
    seed: Annotated[int | None, _create_option("--seed", "Seed of all random draws.", "0")] = None,
    device: DeviceOption = "auto",
) -> None:
    """Train a 2D source model on the acquired planes of labeled scans, and write it as a MONAI bundle."""
    label_values = parse_labels(split_list(labels))
    check_empty_directory(output_directory)

    from adaptlabel.io.series_filter import SeriesFilter
    from adaptlabel.ops.device import DeviceConfig
    from adaptlabel.training.config import TrainingConfig
    from adaptlabel.workflows.train import split_cases, train_model

    settings: dict[str, object] = {
        "network": network,
        "spacing": spacing,
        "field": field_of_view,
        "crop": crop_size,
        "noise": noise_std,
        "robust": randomizes_contrast,
        "steps": step_count,
        "batch": batch_size,
        "rate": learning_rate,
        "seed": seed,
    }
    config = TrainingConfig.parse(_drop_unset(settings))
    device_config = DeviceConfig.from_name(device)
    series_filter = SeriesFilter.parse(_drop_unset({"modality": modality, "series_description": series_description}))
    training_cases, held_out_cases = split_cases(
        studies, split_list(cases), parse_held_out(held_out), series_filter=series_filter
    )
    training_ids = format_list(case.id for case in training_cases)
    print(f"Training on {training_ids}. Held out: {format_list(case.id for case in held_out_cases)}.", flush=True)

    result = train_model(
        training_cases,
        held_out_cases,
        label_values,
        output_directory,
        config=config,
        device=device_config,
        encoder_path=encoder_path,
    )
    print(f"Wrote {output_directory}.")
    if held_out_cases:
        class_scores = ", ".join(f"{name} {_format_dice(dice)}" for name, dice in result.class_dice.items())
        print(f"Held-out Dice: {_format_dice(result.mean_dice)} ({class_scores})")
    else:
        print("No case was held out, so there is no score.")


def _drop_unset(settings: dict[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value is not None}


def _format_dice(dice: float | None) -> str:
    return "n/a" if dice is None else f"{dice:.1f}"
