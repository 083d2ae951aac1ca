"""`adaptlabel learn`."""

from pathlib import Path
from typing import Annotated

import typer

import adaptlabel
from adaptlabel.cli.options import (
    AddedClassesOption,
    CasesOption,
    ClassesOption,
    ConfigOption,
    DescriptionOption,
    DeviceOption,
    HeldOutOption,
    ModalityOption,
    ModelOption,
    load_selected_model,
    parse_held_out,
    parse_settings,
)
from adaptlabel.cli.output import print_skipped_files
from adaptlabel.utils.formatting import format_count, split_list

PARTIAL_HELP = "Slices with nothing drawn are unlabelled, not background."


def run_learn(
    studies: Annotated[Path, typer.Option(help="Scans, some with a label in labels/final.")],
    model: ModelOption,
    state_directory: Annotated[
        Path, typer.Option("--state", help="Receives what is learned. Serve with the same directory.")
    ],
    cases: CasesOption = "",
    held_out: HeldOutOption = "",
    partial: Annotated[bool, typer.Option("--partial", help=PARTIAL_HELP)] = False,
    classes: ClassesOption = "",
    added_classes: AddedClassesOption = None,
    modality: ModalityOption = None,
    series_description: DescriptionOption = None,
    setting_pairs: ConfigOption = None,
    device: DeviceOption = "auto",
) -> None:
    """Learn from full or partial labels that you already have, and score held-out cases before and after."""
    settings = parse_settings(setting_pairs)
    result = adaptlabel.learn_from_labels(
        load_selected_model(model, device, classes, added_classes),
        studies,
        state_directory,
        cases=split_list(cases) or None,
        held_out=parse_held_out(held_out),
        partial=partial,
        settings=settings,
        modality=modality,
        series_description=series_description,
    )
    print_skipped_files(result.skipped_files)
    print(f"Learned {format_count(len(result.training_case_ids), 'case')} as version {result.version_id}.")
    if result.source_dice is None or result.initial_dice is None or result.final_dice is None:
        print("No held-out case has a class to score.")
        return
    scores = f"source model {result.source_dice:.1f}, before {result.initial_dice:.1f}, after {result.final_dice:.1f}"
    print(f"Held-out Dice on {format_count(len(result.held_out_case_ids), 'case')}: {scores}.")
