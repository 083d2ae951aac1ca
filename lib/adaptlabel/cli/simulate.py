"""`adaptlabel simulate`."""

import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import adaptlabel
from adaptlabel.cli.options import (
    AddedClassesOption,
    CasesOption,
    ClassesOption,
    ConfigOption,
    DescriptionOption,
    DeviceOption,
    ModalityOption,
    ModelOption,
    PrecisionOption,
    load_selected_model,
    parse_settings,
)
from adaptlabel.cli.output import escape_text, print_skipped_files
from adaptlabel.methods.registry import METHODS, get_method_entry
from adaptlabel.utils.formatting import format_list, split_list

if TYPE_CHECKING:
    from adaptlabel.evaluation.config import SimulationConfig


def run_simulate(
    model: ModelOption,
    studies: Annotated[Path, typer.Option(help="Scans, with their ground truth in labels/final.")],
    methods: Annotated[list[str], typer.Option("--method", help=f"One of {format_list(METHODS)}. Repeat to compare.")],
    output_directory: Annotated[Path, typer.Option("--out", help="Run again with the same directory to resume.")],
    cases: CasesOption = "",
    test_cases: Annotated[str, typer.Option(metavar="A,B,...", help="Scored at the end, with no answers.")] = "",
    annotator: Annotated[
        str | None,
        typer.Option(
            "--expert",
            help="The simulated expert: patches, keys, clicks, errors, slices or volumes.",
            show_default="the method's own",
        ),
    ] = None,
    skip_fraction: Annotated[float, typer.Option("--skip", help="The fraction of questions that are skipped.")] = 0,
    error_fraction: Annotated[float, typer.Option("--wrong", help="The fraction of answers that are wrong.")] = 0,
    round_count: Annotated[
        int | None, typer.Option("--rounds", help="Rounds per case.", show_default="the method's own")
    ] = None,
    query_count: Annotated[
        int | None, typer.Option("--questions", help="Questions per round.", show_default="as on the server")
    ] = None,
    seeds: Annotated[
        list[int] | None, typer.Option("--seed", help="Repeat to get a standard deviation.", show_default="0")
    ] = None,
    classes: ClassesOption = "",
    added_classes: AddedClassesOption = None,
    modality: ModalityOption = None,
    series_description: DescriptionOption = None,
    setting_pairs: ConfigOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Stream labelled scans past a method and a simulated expert, and report what it gains."""
    method_names = list(dict.fromkeys(get_method_entry(name).name for name in methods))
    unique_seeds = list(dict.fromkeys(seeds or [0]))
    settings = parse_settings(setting_pairs)
    source_model = load_selected_model(model, device, classes, added_classes, precision)
    index = adaptlabel.list_scans(
        studies, modality=modality, series_description=series_description, channels=source_model.channels
    )
    print_skipped_files(index.skipped_files)

    run_count = len(method_names) * len(unique_seeds)
    run_numbers = itertools.count(1)

    def print_run(config: "SimulationConfig", is_complete: bool) -> None:
        status = ": already done" if is_complete else ""
        print(f"[{next(run_numbers)}/{run_count}] {config.label}, seed {config.seed}{status}", flush=True)

    sweep = adaptlabel.simulate(
        source_model,
        studies,
        output_directory,
        methods=method_names,
        seeds=unique_seeds,
        cases=split_list(cases) or None,
        test_cases=split_list(test_cases),
        annotator=annotator,
        round_count=round_count,
        query_count=query_count,
        skip_fraction=skip_fraction,
        error_fraction=error_fraction,
        settings=settings,
        modality=modality,
        series_description=series_description,
        on_run=print_run,
        on_case=_print_case,
    )
    _print_results(sweep)


def _print_case(case: "adaptlabel.CaseResult") -> None:
    from adaptlabel.evaluation.report import format_mean_std

    scores = f"first look {format_mean_std([case.initial.dice])}, reviewed {format_mean_std([case.corrected.dice])}"
    print(f"  {escape_text(case.case_id)}: {scores}, {case.query_count} questions, {case.seconds:.1f} s", flush=True)


def _print_results(sweep: "adaptlabel.SweepResult") -> None:
    from adaptlabel.evaluation.report import format_mean_std, group_by_method

    print(f"\nUnadapted model: {format_mean_std([sweep.unadapted_result.initial_dice])}")
    for label, results in group_by_method(sweep.results).items():
        scores = [
            f"first look {format_mean_std(result.initial_dice for result in results)}",
            f"reviewed {format_mean_std(result.corrected_dice for result in results)}",
        ]
        if results[0].test_cases:
            scores.append(f"test cases {format_mean_std(result.test_dice for result in results)}")
        print(f"{label}: {', '.join(scores)}")
    print(f"Report: {sweep.report_path}")
