"""`adaptlabel data`."""

from pathlib import Path
from typing import Annotated

import typer

import adaptlabel
from adaptlabel.cli.options import DescriptionOption, ModalityOption
from adaptlabel.cli.output import print_table
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_count

LIST_ACTION = "list"
# Column titles, by DICOM keyword.
DETAIL_COLUMNS = {"PatientID": "Patient", "StudyDate": "Date", "Modality": "Modality", "SeriesDescription": "Series"}


def run_data(
    name: Annotated[
        str | None,
        typer.Argument(metavar="list|NAME", help="list, or a public set. With neither, describes the public sets."),
    ] = None,
    directory: Annotated[Path | None, typer.Argument(metavar="DIR", help="The directory to list.")] = None,
    modality: ModalityOption = None,
    series_description: DescriptionOption = None,
    output_directory: Annotated[
        Path, typer.Option("--out", help="Receives NAME/, with a studies directory for each sequence or site.")
    ] = Path("data"),
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="PATH_OR_URL", help="The set's archive or its unpacked directory."),
    ] = None,
) -> None:
    """List the cases in a directory (data list DIR), or download a public labelled set (data NAME)."""
    if name == LIST_ACTION:
        if directory is None:
            raise InputError("Give the directory to list: adaptlabel data list DIR.")
        _print_index(adaptlabel.list_scans(directory, modality=modality, series_description=series_description))
    elif directory is not None or modality is not None or series_description is not None:
        raise InputError("DIR, --modality and --series-description belong to `adaptlabel data list DIR` only.")
    elif name is None:
        _print_catalog()
    else:
        _fetch_dataset(name, output_directory, source)


def _print_index(index: "adaptlabel.ScanIndex") -> None:
    from adaptlabel.io.locations import list_files

    detail_columns = DETAIL_COLUMNS if any(case.details for case in index.cases.values()) else {}
    rows = []
    for case_id, case in index.cases.items():
        details = [case.details.get(keyword) for keyword in detail_columns]
        file_count = len(list_files(case.location))
        rows.append([case_id, *details, file_count, case.location, case.error or case.warning])
    if rows:
        print_table(["Case", *detail_columns.values(), "Files", "Location", "Problem"], rows)
        print()
    if index.skipped_files:
        print_table(["Skipped file", "Reason"], [(skipped.path, skipped.reason) for skipped in index.skipped_files])
        print()
    print(f"{format_count(len(index.cases), 'case')}, {format_count(len(index.skipped_files), 'skipped file')}.")


def _print_catalog() -> None:
    from adaptlabel.io.public_datasets import load_catalog

    for name, dataset in load_catalog().items():
        print(f"{name}\n  {dataset}\n")


def _fetch_dataset(name: str, output_directory: Path, source: str | None) -> None:
    from adaptlabel.io.public_datasets import fetch_dataset, load_catalog

    for studies, case_count in fetch_dataset(name, output_directory, source=source).items():
        print(f"{studies}: {format_count(case_count, 'case')}")
    print(load_catalog()[name])
