"""Printing results as Markdown tables."""

import sys
from collections.abc import Callable, Iterable, Sequence

TABLE_FUNCTION_PREFIX = "report_"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `title` and `header`, then each of `rows` as soon as it is computed."""
    print(f"\n### {title}\n")
    print(_format_row(header))
    print("|" + "---|" * len(header), flush=True)
    for row in rows:
        print(_format_row(row), flush=True)


def run_tables(*functions: Callable[[], None]) -> None:
    """Call those of `functions` that the command line names, or all. `report_patch_size` is named `patch-size`."""
    tables = {
        function.__name__.removeprefix(TABLE_FUNCTION_PREFIX).replace("_", "-"): function for function in functions
    }
    table_names = sys.argv[1:] or list(tables)
    if not set(table_names) <= tables.keys():
        sys.exit(f"Choose from: {', '.join(tables)}.")
    for table_name in table_names:
        tables[table_name]()


def _format_row(cells: Sequence[object]) -> str:
    texts = [f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells]
    return f"| {' | '.join(texts)} |"
