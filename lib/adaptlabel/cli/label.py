"""`adaptlabel label`."""

import getpass
from pathlib import Path
from typing import Annotated

import typer

import adaptlabel
from adaptlabel.cli.options import MovedModelOption, MovedStudiesOption, StateDirectoryOption
from adaptlabel.cli.output import format_timestamp, print_table
from adaptlabel.cli.stored_engine import open_stored_engine
from adaptlabel.utils.errors import InputError, NotFoundError

FINGERPRINT_LENGTH = 8

CaseArgument = Annotated[str, typer.Argument(metavar="CASE", help="The case's id.")]
RevisionArgument = Annotated[int, typer.Argument(metavar="REVISION", help="As `label list` shows it.")]
AnnotatorOption = Annotated[
    str | None, typer.Option("--expert", help="The name that the history shows.", show_default="your login")
]

app = typer.Typer(no_args_is_help=True, help="List, save, withdraw and restore the revisions of final labels.")


@app.command("list")
def print_revisions(
    state_directory: StateDirectoryOption,
    case_id: Annotated[str | None, typer.Argument(metavar="CASE", help="Only this case.")] = None,
) -> None:
    """List label revisions, oldest first. It works while the server runs."""
    with adaptlabel.StateReader(state_directory) as reader:
        revisions = reader.list_label_revisions(case_id)
    if case_id is not None and not revisions:
        raise NotFoundError(f"Case {case_id!r} has no label revision in {state_directory}.")
    rows = [
        [
            revision.id,
            revision.case_id,
            revision.kind,
            revision.annotator_id,
            format_timestamp(revision.created_at),
            revision.version_id,
            revision.scan_fingerprint[:FINGERPRINT_LENGTH],
        ]
        for revision in revisions
    ]
    print_table(["Revision", "Case", "Kind", "By", "Made (UTC)", "Version", "Scan"], rows)


@app.command("save")
def save_revision(
    revision_id: RevisionArgument,
    state_directory: StateDirectoryOption,
    output_path: Annotated[Path, typer.Option("--out", help="A new file that ends in .nii.gz, .nii or .nrrd.")],
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
) -> None:
    """Write a revision to a file, on the grid of the scan that it was made for, even if that was replaced since."""
    from adaptlabel.api.images import check_mask_suffix

    check_mask_suffix("--out", output_path)
    if output_path.exists():
        raise InputError(f"--out {output_path} already exists. Give a new file.")
    with open_stored_engine(state_directory, model, studies, None) as engine:
        engine.labels.write_revision(revision_id, output_path)
    print(f"Wrote revision {revision_id} to {output_path}.")


@app.command("withdraw")
def withdraw_label(
    case_id: CaseArgument,
    state_directory: StateDirectoryOption,
    annotator_id: AnnotatorOption = None,
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
) -> None:
    """Withdraw a case's approval. Its label file is removed, and the label can be restored."""
    with open_stored_engine(state_directory, model, studies, None) as engine:
        newest_id = engine.worklist.get_case(case_id).revision_id
        author = annotator_id or getpass.getuser()
        revision = engine.labels.withdraw(case_id, annotator_id=author, base_revision_id=newest_id)
        status = engine.worklist.get_case(case_id).status
    print(f"Withdrew the label of {case_id!r}, as revision {revision.id}. Its status is {status}.")


@app.command("restore")
def restore_label(
    case_id: CaseArgument,
    revision_id: RevisionArgument,
    state_directory: StateDirectoryOption,
    annotator_id: AnnotatorOption = None,
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
) -> None:
    """Make an earlier revision the case's label again. The label that it replaces remains a revision."""
    with open_stored_engine(state_directory, model, studies, None) as engine:
        newest_id = engine.worklist.get_case(case_id).revision_id
        author = annotator_id or getpass.getuser()
        revision = engine.labels.restore(case_id, revision_id, annotator_id=author, base_revision_id=newest_id)
    print(f"Restored revision {revision_id} of {case_id!r}, as revision {revision.id}.")
