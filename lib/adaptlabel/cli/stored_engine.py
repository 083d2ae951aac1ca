"""Opening a state directory for a command that changes it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import adaptlabel
from adaptlabel.cli.startup import import_model_libraries


@contextmanager
def open_stored_engine(
    state_directory: Path, model: str | None, studies: str | None, method: str | None
) -> Iterator["adaptlabel.AdaptationEngine"]:
    """Yield the engine for the values of `--state`, `--model`, `--studies` and `--learner`, and print its notice."""
    with adaptlabel.StateReader(state_directory) as reader:
        import_model_libraries(model or reader.metadata.model_directory)
    with adaptlabel.reopen_engine(state_directory, model=model, studies=studies, method=method) as engine:
        if notice := engine.get_status()["notice"]:
            print(notice)
        yield engine
