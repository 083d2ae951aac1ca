"""Shortening a command's start-up, which is mostly imports. Only a process of the command's own is changed."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from adaptlabel.utils.resources import BUNDLED_MODELS_DIRECTORY

# MONAI imports each of these if it is installed, for its trainers, metrics, plots and signal filters. None of its
# networks, inferers or image transforms uses them.
UNUSED_BY_BUNDLES = ("ignite", "matplotlib", "pandas", "scipy.signal", "sklearn")
# A few of MONAI's networks need this, but not those of the bundled models. It imports PyTorch's compiler.
UNUSED_BY_BUNDLED_MODELS = ("torchvision",)

# Otherwise, another program has imported the command, and may need all of MONAI.
_IS_COMMAND_PROCESS = "torch" not in sys.modules


def import_model_libraries(model: str) -> None:
    """Import what `model`, a name or a directory, needs."""
    if not _IS_COMMAND_PROCESS:
        return
    with _pause_garbage_collection():
        import_module("adaptlabel.api.engines")
        if any(model in (directory.name, str(directory)) for directory in BUNDLED_MODELS_DIRECTORY.iterdir()):
            _import_monai_without([*UNUSED_BY_BUNDLES, *UNUSED_BY_BUNDLED_MODELS])
        elif Path(model, "configs").expanduser().is_dir():
            _import_monai_without(UNUSED_BY_BUNDLES)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Imports create millions of permanent objects. Freezing them spares later collections and the exit too."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _import_monai_without(module_names: Sequence[str]) -> None:
    """MONAI treats `module_names` as not installed. Any other code can still import them afterwards."""
    hidden_names = [name for name in module_names if name not in sys.modules]
    # Importing a name that maps to None raises ModuleNotFoundError.
    sys.modules.update(dict.fromkeys(hidden_names))  # type: ignore[arg-type]
    try:
        import_module("monai.bundle")
    finally:
        for name in hidden_names:
            del sys.modules[name]
