"""A bundle's inference config, made to run on this device and this version of MONAI."""

import copy
import json
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import torch
import yaml
from monai.bundle import ConfigParser

from adaptlabel.models.formats.bundle_code import BundleCode
from adaptlabel.models.formats.checkpoint import read_checkpoint
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

Config = dict[str, Any]

INFERENCE_FILES = ("configs/inference.json", "configs/inference.yaml", "configs/inference.yml")
METADATA_FILE = "configs/metadata.json"
CHECKPOINT_FILE = "models/model.pt"
TORCHSCRIPT_FILE = "models/model.ts"

# Arguments that do not affect a mask. MONAI has removed the first, and the second may need an optional package.
DROPPED_ARGUMENTS = {"SwinUNETR": "img_size", "LoadImaged": "reader"}
# Entries that are set here, whatever the bundle says.
OVERRIDDEN_ENTRIES = ("bundle_root", "device")
CUDA_DEVICE_EXPRESSION = re.compile(r"""torch\.device\(\s*['"]cuda(:\d+)?['"]\s*\)""")
REFERENCE = re.compile(r"[@%](\w+)")


class BundleConfig:
    """The configs of the bundle in `directory`, for `device`. Evaluating an entry runs the bundle's code.

    Attributes:
        inference_file: The inference config's path in `directory`.
        entries: The inference config, before evaluation.
        metadata: The content of metadata.json.
        code: The bundle's Python modules.
        data_files: The files that evaluated entries have read with `torch.load`, such as a searched architecture.

    Raises:
        InputError: If a config file is missing or malformed.
    """

    def __init__(self, directory: Path, device: torch.device) -> None:
        inference_file = next((name for name in INFERENCE_FILES if (directory / name).is_file()), INFERENCE_FILES[0])
        missing_files = [name for name in (inference_file, METADATA_FILE) if not (directory / name).is_file()]
        if missing_files:
            raise InputError(
                f"{directory} is neither an nnU-Net results directory nor a MONAI bundle: "
                f"it lacks plans.json for the one, and {format_list(missing_files)} for the other."
            )
        self.directory = directory
        self.inference_file = inference_file
        self.entries = _modernize(read_config_file(directory / inference_file))
        self.metadata = read_config_file(directory / METADATA_FILE)
        self.code = BundleCode(directory)
        self.data_files: list[Path] = []
        self._device = device
        self._parser = self._create_parser()

    @property
    def network_id(self) -> str:
        """The entry that builds the network."""
        return "network_def" if "network_def" in self.entries else "network"

    def replace_entries(self, entries: Config) -> Self:
        """Return a copy with `entries` as its inference config. It shares this bundle's modules."""
        config = copy.copy(self)
        config.entries = entries
        config._parser = config._create_parser()
        return config

    def evaluate(self, entry_id: str) -> Any:
        """Return the object that the entry `entry_id` describes, or None if there is no such top-level entry."""
        if entry_id.partition("::")[0] not in self.entries:
            return None
        # MONAI announces changed defaults, which the bundle's user cannot act on.
        with self.code.activate(), warnings.catch_warnings(action="ignore", category=FutureWarning):
            return self._parser.get_parsed_content(entry_id)

    def collect_entries(self, *entry_ids: str) -> Config:
        """Return the unevaluated entries `entry_ids`, and all that they refer to."""
        collected: Config = {}
        pending_ids = list(entry_ids)
        while pending_ids:
            entry_id = pending_ids.pop()
            if entry_id in self.entries and entry_id not in collected and entry_id not in OVERRIDDEN_ENTRIES:
                collected[entry_id] = self.entries[entry_id]
                pending_ids += REFERENCE.findall(json.dumps(self.entries[entry_id], default=str))
        return collected

    def find_named_checkpoint(self) -> Path | None:
        """Return the file that the bundle's `CheckpointLoader` names, if it has one. The file need not exist."""
        for entry_id, component in iterate_components(self.entries):
            if get_class_name(component) == "CheckpointLoader" and component.get("_disabled_") is not True:
                try:
                    return self.directory / self.evaluate(f"{entry_id}::load_path")
                except (ValueError, KeyError, RuntimeError, TypeError):
                    # The bundle expects the path on its command line.
                    return None
        return None

    def _create_parser(self) -> ConfigParser:
        return ConfigParser(
            self.entries | {"bundle_root": str(self.directory), "device": str(self._device)},
            globals={"adaptlabel_load": self._load_data_file, "adaptlabel_device": self._device},
        )

    def _load_data_file(self, path: str, *_arguments: object, **_keywords: object) -> Any:
        data_path = self.directory / path
        if not data_path.is_file():
            raise InputError(f"The bundle needs {data_path}, which is missing. Download the bundle with its weights.")
        self.data_files.append(data_path)
        return read_checkpoint(data_path)


def iterate_components(config: Any, entry_id: str = "") -> Iterator[tuple[str, Config]]:
    """Yield the id and the content of each entry with a `_target_` in `config`, whose own id is `entry_id`."""
    if isinstance(config, dict) and "_target_" in config:
        yield entry_id, config
    if isinstance(config, dict | list):
        for key, value in config.items() if isinstance(config, dict) else enumerate(config):
            yield from iterate_components(value, f"{entry_id}::{key}" if entry_id else str(key))


def get_class_name(component: Config) -> str:
    """Return the name of the class of `component`, without its module. `LoadImageD` and `LoadImageDict` end in d."""
    return re.sub(r"(D|Dict)$", "d", str(component["_target_"]).rpartition(".")[2])


def get_data_format(metadata: Config, section: str, key: str) -> Config:
    """Return what `metadata` says of the input or output `key`, or else of the first one in `section`."""
    formats = metadata["network_data_format"][section]
    return formats.get(key) or next(iter(formats.values()))


def read_config_file(path: Path) -> Config:
    """Return the content of the JSON or YAML file at `path`, or raise `InputError`."""
    # MONAI's `load_config_file` rejects a byte order mark, which editors on Windows write.
    try:
        return dict(json.loads(path.read_bytes()) if path.suffix == ".json" else yaml.safe_load(path.read_bytes()))
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise InputError(f"{path} is not valid {path.suffix[1:].upper()}: {error}") from error


def _modernize(config: Any) -> Any:
    """Return `config` without what writes files, demands a GPU, unpickles code or is no longer accepted by MONAI."""
    if isinstance(config, list):
        return [_modernize(item) for item in config]
    if isinstance(config, dict):
        class_name = get_class_name(config) if "_target_" in config else ""
        if class_name == "SaveImaged":
            return {"_target_": "Identityd", "keys": "pred", "allow_missing_keys": True}
        return {key: _modernize(value) for key, value in config.items() if key != DROPPED_ARGUMENTS.get(class_name)}
    if isinstance(config, str) and config.startswith("$"):
        return CUDA_DEVICE_EXPRESSION.sub("adaptlabel_device", config).replace("torch.load(", "adaptlabel_load(")
    return config
