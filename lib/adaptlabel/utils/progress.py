"""Progress of long loops. It is silent unless the caller asks for it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")

LOG_LINE_COUNT = 10

_progress_enabled = ContextVar("progress_enabled", default=False)


@contextmanager
def show_progress() -> Iterator[None]:
    """Report the progress of long loops on standard error while the block runs."""
    token = _progress_enabled.set(True)
    try:
        yield
    finally:
        _progress_enabled.reset(token)


def is_progress_enabled() -> bool:
    """Return whether the caller is inside `show_progress`."""
    return _progress_enabled.get()


def track_progress(items: Sequence[T], description: str) -> Iterable[T]:
    """Iterate over `items`, reporting progress under `description` if that is enabled.

    A terminal gets a bar. A log, where a bar would appear only at its end, gets a line for each tenth.
    """
    if not is_progress_enabled():
        return items
    console = Console(stderr=True, markup=False, highlight=False)
    if console.is_terminal:
        return track(items, description, console=console)
    return _log_progress(items, description, console)


def _log_progress(items: Sequence[T], description: str, console: Console) -> Iterator[T]:
    printed_line_count = 0
    for completed_count, item in enumerate(items, start=1):
        yield item
        due_line_count = completed_count * LOG_LINE_COUNT // len(items)
        if due_line_count > printed_line_count:
            console.print(f"{description}: {completed_count}/{len(items)}")
            printed_line_count = due_line_count
