"""Reading checkpoints without running pickled code, and loading their weights strictly."""

import io
import pickle
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

# Where training loops put the weights.
WEIGHTS_KEYS = ("network_weights", "state_dict", "model_state_dict", "model", "network", "net")
# What DataParallel, torch.compile and the usual wrapper modules put before a network's tensor names.
WRAPPER_PREFIX = re.compile(r"((module|_orig_mod|_?model|_?net|_?network)\.)*")
LIGHTNING_KEY = "pytorch-lightning_version"
MAX_LISTED_TENSORS = 8
READ_ERRORS = (
    pickle.UnpicklingError,
    RuntimeError,
    EOFError,
    OSError,
    TypeError,
    ValueError,
    LookupError,
    AttributeError,
    SafetensorError,
    zipfile.BadZipFile,
)

# NumPy scalars and arrays are data. They occur in training logs and in architecture files.
_NUMPY_CONSTRUCTORS = {"scalar": np.float64().__reduce__()[0], "_reconstruct": np.empty(0).__reduce__()[0]}
_NUMPY_GLOBALS: list[Any] = [
    *(
        (constructor, f"numpy.{package}.multiarray.{name}")
        for name, constructor in _NUMPY_CONSTRUCTORS.items()
        for package in ("core", "_core")
    ),
    np.ndarray,
    np.dtype,
    *(type(np.dtype(code)) for code in ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "?", "U")),
]
# PyTorch's list of allowed globals is shared by the whole process.
_ALLOWED_GLOBALS_LOCK = threading.Lock()


def read_checkpoint(path: Path) -> Any:
    """Return the data in the PyTorch, TorchScript or safetensors file at `path`, on the CPU.

    No class or function that the file names is imported or called, except those that build tensors and arrays. Any
    other object, such as Lightning's hyperparameters, becomes an `OrderedDict` with the object's attributes.

    Raises:
        InputError: If the file cannot be read in that way.
    """
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        if _is_torchscript(path):
            return _flatten_script_module(_load_as_data(_extract_script_data(path)))
        return _load_as_data(path)
    except READ_ERRORS as error:
        raise InputError(f"{path} is not a checkpoint of plain tensors. Pickled code is never run.") from error


def extract_weights(checkpoint: Any, path: Path) -> dict[str, Tensor]:
    """Return the tensors by name in `checkpoint`, which was read from `path`, or raise `InputError`."""
    weights = checkpoint
    if isinstance(checkpoint, Mapping):
        weights = next((checkpoint[key] for key in WEIGHTS_KEYS if isinstance(checkpoint.get(key), Mapping)), weights)
    if not isinstance(weights, Mapping) or not any(isinstance(value, Tensor) for value in weights.values()):
        raise InputError(
            f"{path} holds no tensors, at its top level or under one of: {format_list(WEIGHTS_KEYS)}. "
            "Pickled code is never run, so save the network's state_dict()."
        )
    return {str(name): value for name, value in weights.items()}


def load_weights_strictly(module: nn.Module, path: Path, checkpoint: Any = None) -> None:
    """Load the weights at `path` into `module`.

    Args:
        module: The network.
        path: The checkpoint file.
        checkpoint: Its content, if that was read already.

    Raises:
        InputError: If a tensor is missing, unexpected or of another shape. The message names it.
    """
    checkpoint = read_checkpoint(path) if checkpoint is None else checkpoint
    weights = extract_weights(checkpoint, path)
    expected = module.state_dict()
    required_names = [name for name in expected if not name.endswith("num_batches_tracked")]
    prefix = _find_prefix(weights, required_names, path, is_lightning=LIGHTNING_KEY in checkpoint)
    # Tensors outside the prefix belong to the wrapper, such as the class weights of its loss.
    weights = {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
    mismatches = {
        "Missing": [name for name in required_names if name not in weights],
        "Unexpected": [name for name in weights if name not in expected],
        "Of another shape": [
            name for name in expected if name in weights and getattr(weights[name], "shape", 0) != expected[name].shape
        ],
    }
    if any(mismatches.values()):
        details = [
            f"{kind}: {format_list(names, max_items=MAX_LISTED_TENSORS)}."
            for kind, names in mismatches.items()
            if names
        ]
        raise InputError(f"{path} does not match the network. {' '.join(details)}")
    module.load_state_dict(expected | weights)


def _find_prefix(weights: Mapping[str, Tensor], required_names: list[str], path: Path, *, is_lightning: bool) -> str:
    """Return the prefix under which `weights` has the most of `required_names`. Lightning's may be any attribute."""
    prefixes = {""}
    for name in weights:
        prefixes.update(name[: dot.end()] for dot in re.finditer(r"\.", name))
    match_counts = {
        prefix: sum(prefix + name in weights for name in required_names)
        for prefix in sorted(prefixes)
        if is_lightning or WRAPPER_PREFIX.fullmatch(prefix)
    }
    complete_prefixes = [prefix for prefix, count in match_counts.items() if count == len(required_names)]
    if len(complete_prefixes) > 1 and "" not in complete_prefixes:
        raise InputError(
            f"{path} holds the network's weights several times, under: {format_list(complete_prefixes)}. "
            "Save the state_dict() of the one to use."
        )
    return max(match_counts, key=match_counts.__getitem__)


def _load_as_data(file: Path | io.BytesIO) -> Any:
    """Load `file` with PyTorch's restricted unpickler, to which each unknown global is a placeholder."""
    with _ALLOWED_GLOBALS_LOCK, torch.serialization.safe_globals(_NUMPY_GLOBALS):
        unknown_names = []
        if zipfile.is_zipfile(file):
            unknown_names = torch.serialization.get_unsafe_globals_in_checkpoint(_rewind(file))
        placeholders: list[Any] = [(_Placeholder, name) for name in unknown_names]
        with torch.serialization.safe_globals(placeholders):
            return torch.load(_rewind(file), map_location="cpu", weights_only=True)


class _Placeholder:
    """Stands for any class or function in a pickle. The restricted unpickler can fill only an `OrderedDict`."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def _rewind(file: Path | io.BytesIO) -> Path | io.BytesIO:
    if isinstance(file, io.BytesIO):
        file.seek(0)
    return file


def _is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())


def _extract_script_data(path: Path) -> io.BytesIO:
    """Return the TorchScript archive at `path` without its code, which leaves an ordinary checkpoint."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in source.namelist():
            if not name.partition("/")[2].startswith(("code/", "constants")):
                target.writestr(name, source.read(name))
    return buffer


def _flatten_script_module(placeholder: OrderedDict, prefix: str = "") -> dict[str, Tensor]:
    """Return the tensor attributes of `placeholder` and its submodules by dotted name."""
    tensors = {}
    for name, value in vars(placeholder).items():
        if isinstance(value, Tensor):
            tensors[prefix + name] = value.detach()
        elif isinstance(value, OrderedDict):
            tensors |= _flatten_script_module(value, f"{prefix}{name}.")
    return tensors
