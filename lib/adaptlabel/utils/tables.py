"""Tables for spreadsheets."""

import csv
import io
from collections.abc import Iterable

FORMULA_PREFIXES = ("=", "+", "-", "@")


def encode_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """Return `rows` as a CSV file in which no text cell can run as a formula. None becomes an empty cell."""
    text = io.StringIO()
    writer = csv.writer(text)
    for row in rows:
        writer.writerow(_escape_formula(cell) for cell in row)
    # Excel reads UTF-8 only after a byte order mark. A file name may hold bytes that are no Unicode text.
    return text.getvalue().encode("utf-8-sig", errors="backslashreplace")


def _escape_formula(cell: object) -> object:
    if isinstance(cell, str) and cell.lstrip().startswith(FORMULA_PREFIXES):
        return f"'{cell}"
    return cell
