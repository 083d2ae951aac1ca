"""`adaptlabel segment`."""

from pathlib import Path
from typing import Annotated

import typer

import adaptlabel
from adaptlabel.cli.options import (
    AddedClassesOption,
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
from adaptlabel.methods.registry import DEFAULT_METHOD, METHODS, get_method_entry
from adaptlabel.utils.errors import InputError, get_choice
from adaptlabel.utils.formatting import format_count, format_list
from adaptlabel.workflows.batch_options import DEFAULT_WORKER_TIMEOUT_SECONDS, NIFTI, OUTPUT_SUFFIXES


def run_segment(
    inputs: Annotated[list[Path], typer.Argument(metavar="FILE_OR_DIR...", help="Scans, or directories of them.")],
    model: ModelOption,
    output_directory: Annotated[Path, typer.Option("--out", help="Receives a mask for each case, and volumes.csv.")],
    method: Annotated[str, typer.Option(help=f"One of {format_list(METHODS)}.")] = DEFAULT_METHOD,
    state_directory: Annotated[
        Path | None,
        typer.Option("--state", help="Use what this state directory has learned. sagtta keeps its policies there."),
    ] = None,
    output_format: Annotated[
        str, typer.Option("--format", metavar="|".join(OUTPUT_SUFFIXES), help="The last two need DICOM scans.")
    ] = NIFTI,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also replace files that segment did not write, or that were edited.")
    ] = False,
    classes: ClassesOption = "",
    added_classes: AddedClassesOption = None,
    modality: ModalityOption = None,
    series_description: DescriptionOption = None,
    setting_pairs: ConfigOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
    scheduler: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask cluster.")] = None,
    worker_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait while the cluster has no worker.")
    ] = DEFAULT_WORKER_TIMEOUT_SECONDS,
) -> None:
    """Segment scans with no expert. Those that fail are listed at the end. Run it again to resume."""
    # These checks are instant, and loading a model takes seconds.
    get_method_entry(method)
    get_choice("--format", output_format, OUTPUT_SUFFIXES)
    settings = parse_settings(setting_pairs)

    source_model = load_selected_model(model, device, classes, added_classes, precision)
    result = adaptlabel.segment_files(
        inputs,
        source_model,
        output_directory,
        method=method,
        settings=settings,
        state_directory=state_directory,
        output_format=output_format,
        overwrite=overwrite,
        modality=modality,
        series_description=series_description,
        scheduler=scheduler,
        worker_timeout=worker_timeout,
        on_case=_print_warning,
    )
    print_skipped_files(result.skipped_files)
    _print_summary(result, output_directory)
    if problems := _list_problems(result, output_directory):
        raise InputError("\n".join(problems))


def _print_warning(case: "adaptlabel.CaseOutput") -> None:
    if case.summary is not None and case.summary.warning:
        print(escape_text(f"{case.case_id}: {case.summary.warning}"), flush=True)


def _print_summary(result: "adaptlabel.BatchResult", output_directory: Path) -> None:
    written_masks = format_count(result.count_cases(adaptlabel.OutputStatus.WRITTEN), "mask")
    summary = f"Wrote {written_masks} to {output_directory} with {result.method_name}, version {result.version_id}."
    if current_count := result.count_cases(adaptlabel.OutputStatus.UP_TO_DATE):
        summary += f" {current_count} {'was' if current_count == 1 else 'were'} already there."
    print(summary)
    if result.notice:
        print(result.notice)
    if result.volume_table_path is not None:
        print(f"Volumes: {result.volume_table_path}")


def _list_problems(result: "adaptlabel.BatchResult", output_directory: Path) -> list[str]:
    from adaptlabel.workflows.batch_results import VOLUME_TABLE_FILE

    problems = []
    if result.failures:
        problems.append(f"{len(result.failures)} of {format_count(len(result.cases), 'scan')} failed.")
    problems += [escape_text(f"{case.case_id}: {case.error_message}") for case in result.failures]
    if result.volume_table_path is None:
        table_path = output_directory / VOLUME_TABLE_FILE
        problems.append(f"{table_path} was kept and not updated, since no batch wrote it or it was edited since.")
    if result.volume_table_path is None or result.count_cases(adaptlabel.OutputStatus.PROTECTED):
        problems.append("Choose another --out, or give --overwrite to replace the files that were kept.")
    return problems
