"""`adaptlabel state`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import adaptlabel
from adaptlabel.cli.options import MovedModelOption, MovedStudiesOption, StateDirectoryOption, StoredMethodOption
from adaptlabel.cli.output import escape_text, format_timestamp, print_table
from adaptlabel.cli.stored_engine import open_stored_engine
from adaptlabel.utils.errors import InputError, NotFoundError
from adaptlabel.utils.formatting import format_count, format_list

SOURCE_VERSION_ID = 0

SkipMissingOption = Annotated[
    bool, typer.Option("--skip-missing", help="Go on even if none of the answered scans is in the studies.")
]

app = typer.Typer(no_args_is_help=True, help="See, check, change and back up what a site has learned.")


@app.command("history")
def print_history(state_directory: StateDirectoryOption) -> None:
    """List the versions, and who gave answers. It works while the server runs."""
    with adaptlabel.StateReader(state_directory) as reader:
        model_name = reader.metadata.model_name
        versions = reader.list_versions()
        contributions = reader.list_contributions()

    rows = []
    for version in reversed(versions):
        weights = "kept" if version.is_restorable else "pruned"
        cause = f"{version.cause} on {version.case_id}" if version.case_id else version.cause
        rows.append([version.id, format_timestamp(version.created_at), version.method_name, weights, cause])
    print(f"Model {model_name}\n")
    print_table(["Version", "Made (UTC)", "Learner", "Weights", "Cause"], rows)
    print()
    for contribution in contributions:
        print(
            f"Expert {contribution.annotator_id!r}: {format_count(contribution.annotation_count, 'request')} with "
            f"answers, on {format_count(contribution.case_count, 'case')}, "
            f"the last at {format_timestamp(contribution.last_created_at)}"
        )


@app.command("cases")
def print_cases(
    state_directory: StateDirectoryOption,
    status: Annotated[
        str | None, typer.Option(help="Only new, in_progress, needs_approval, approved or failed cases.")
    ] = None,
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
) -> None:
    """List each case with its status and its label."""
    if status is not None and status not in list(adaptlabel.CaseStatus):
        raise NotFoundError(f"Unknown --status {status!r}. Choose from: {format_list(adaptlabel.CaseStatus)}.")
    with open_stored_engine(state_directory, model, studies, None) as engine:
        cases = sorted(engine.worklist.list_cases(), key=lambda case: case.case_id)

    rows = []
    for case in cases:
        if status in (None, case.status):
            label_cells = [case.label.id, case.label.annotator_id] if case.label else [None, None]
            note = "has unapproved changes" if case.label and case.has_unapproved_changes else None
            rows.append([case.case_id, case.status, case.annotation_count, *label_cells, case.error_message or note])
    print_table(["Case", "Status", "Answers", "Revision", "By", "Note"], rows)
    status_counts = Counter(case.status for case in cases)
    totals = format_list(f"{count} {case_status}" for case_status, count in status_counts.items())
    print(f"\n{format_count(len(cases), 'case')}: {totals}.")


@app.command("check")
def check_store(state_directory: StateDirectoryOption) -> None:
    """Verify the store's structure and every checksum. It works while the server runs."""
    with adaptlabel.StateReader(state_directory) as reader:
        problems = reader.check()
    if problems:
        summary = f"The store in {state_directory} has {format_count(len(problems), 'problem')}."
        raise adaptlabel.DamagedStoreError("\n".join([summary, *problems]))
    print(f"The store in {state_directory} is intact.")


@app.command("trace")
def trace_mask(
    mask_path: Annotated[Path, typer.Argument(metavar="MASK", help="A mask as the server sent it.")],
    state_directory: StateDirectoryOption,
) -> None:
    """Say which version made a mask. It works while the server runs."""
    mask = adaptlabel.read_scan(mask_path).voxels.astype("uint8")
    with adaptlabel.StateReader(state_directory) as reader:
        records = reader.trace_mask(mask)
    if not records:
        raise NotFoundError(f"This site never served {mask_path.name}, or the mask was edited since.")
    for record in records:
        case_id = escape_text(record.case_id)
        print(f"Case {case_id}: {record.method_name}, version {record.version_id}, served at {record.served_at}")


@app.command("backup")
def back_up_store(
    state_directory: StateDirectoryOption,
    output_directory: Annotated[Path, typer.Option("--out", help="A new state directory.")],
) -> None:
    """Copy the store. It works while the server runs. To restore it, serve with the copy as --state."""
    with adaptlabel.StateReader(state_directory) as reader:
        reader.back_up(output_directory)
    print(f"Wrote {output_directory}.")


@app.command("rollback")
def roll_back_version(
    version_id: Annotated[int, typer.Argument(metavar="VERSION", help="As `state history` lists it.")],
    state_directory: StateDirectoryOption,
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
    method: StoredMethodOption = None,
) -> None:
    """Serve an earlier version's weights again. All answers are kept."""
    with open_stored_engine(state_directory, model, studies, method) as engine:
        engine.roll_back(version_id)
        print(f"Version {engine.version_id} has the weights of version {version_id}.")


@app.command("reset")
def reset_weights(
    state_directory: StateDirectoryOption,
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
    method: StoredMethodOption = None,
) -> None:
    """Go back to the source model, version 0. All answers are kept."""
    roll_back_version(SOURCE_VERSION_ID, state_directory, model, studies, method)


@app.command("rebuild")
def rebuild_weights(
    state_directory: StateDirectoryOption,
    skip_missing: SkipMissingOption = False,
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
    method: StoredMethodOption = None,
) -> None:
    """Learn the weights anew from the stored answers. If that fails, nothing changes."""
    with open_stored_engine(state_directory, model, studies, method) as engine:
        missing_case_ids = engine.rebuild(skip_missing=skip_missing)
        _print_rebuild(engine.version_id, missing_case_ids)


@app.command("forget")
def forget_annotations(
    state_directory: StateDirectoryOption,
    case_id: Annotated[str | None, typer.Option("--case", help="Erase this case's answers and masks.")] = None,
    annotator_id: Annotated[str | None, typer.Option("--expert", help="Erase this person's answers.")] = None,
    is_confirmed: Annotated[bool, typer.Option("--yes", help="Do not ask.")] = False,
    skip_missing: SkipMissingOption = False,
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
    method: StoredMethodOption = None,
) -> None:
    """Erase answers for good, with all weights, and learn anew from the others. If that fails, nothing changes."""
    if (case_id is None) == (annotator_id is None):
        raise InputError("Give either --case or --expert.")
    if not is_confirmed:
        typer.confirm("Only a backup can bring these answers back. Erase them?", abort=True)
    with open_stored_engine(state_directory, model, studies, method) as engine:
        result = engine.forget(case_id=case_id, annotator_id=annotator_id, skip_missing=skip_missing)
        print(f"Erased {format_count(result.annotation_count, 'request')} with answers.")
        _print_rebuild(engine.version_id, result.missing_case_ids)


def _print_rebuild(version_id: int, missing_case_ids: Sequence[str]) -> None:
    print(f"Rebuilt as version {version_id}.")
    if missing_case_ids:
        print(escape_text(f"Skipped, as gone: {format_list(missing_case_ids)}."))
