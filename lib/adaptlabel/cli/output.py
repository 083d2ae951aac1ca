"""Printing that several commands share."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from adaptlabel.io.scan_index import SkippedFile

COLUMN_SEPARATOR = "  "
TIMESTAMP_LENGTH = len("2000-01-01T00:00:00")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `rows` aligned under `columns`. Each row is one line whatever the terminal's width, so `grep` finds it."""
    lines = [list(columns)]
    for row in rows:
        lines.append(["" if cell is None else escape_text(str(cell)) for cell in row])
    widths = [max(len(cell) for cell in column) for column in zip(*lines, strict=True)]
    for line in lines:
        padded_cells = [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        print(COLUMN_SEPARATOR.join(padded_cells).rstrip())


def escape_text(text: str) -> str:
    """Return `text` with its control characters escaped, since names and DICOM attributes may hold any."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_timestamp(timestamp: str) -> str:
    """Return the ISO 8601 `timestamp` to the second."""
    return timestamp[:TIMESTAMP_LENGTH]


def print_skipped_files(skipped_files: Sequence["SkippedFile"]) -> None:
    """Print one line for each reason why any of `skipped_files` belongs to no case."""
    from adaptlabel.io.scan_index import summarize_skipped_files

    for line in summarize_skipped_files(skipped_files):
        print(escape_text(line))
    if skipped_files:
        print("`adaptlabel data list DIR` names every skipped file.", flush=True)
