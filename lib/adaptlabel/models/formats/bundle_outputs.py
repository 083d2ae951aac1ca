"""Editing a bundle's configs for a network with more outputs."""

import copy
import json
import re
from collections.abc import Sequence
from pathlib import Path

import yaml
from torch import nn

from adaptlabel.models.formats.bundle_config import (
    METADATA_FILE,
    BundleConfig,
    Config,
    get_class_name,
    get_data_format,
    iterate_components,
    read_config_file,
)
from adaptlabel.models.spec import AddedOutput
from adaptlabel.utils.errors import InputError

# The names under which networks take their number of outputs.
OUTPUT_COUNT_ARGUMENT = re.compile(r"(n|num|nb)?_?(out(put)?_?(channels?|classes|ch)|outputs|class(es)?|labels)")


def build_extended_network(config: BundleConfig, source_count: int, output_count: int) -> nn.Module:
    """Build the untrained network of `config`, which has `source_count` outputs, with `output_count` outputs."""
    entries = _set_output_count(config, config.entries, source_count, output_count)
    return config.replace_entries(entries).evaluate(config.network_id)


def write_added_outputs(config: BundleConfig, added_outputs: Sequence[AddedOutput], output_directory: Path) -> None:
    """Write the configs of the bundle `config` to `output_directory`, with `added_outputs` in its network."""
    source_count = added_outputs[0].channel
    output_count = source_count + len(added_outputs)
    entries = read_config_file(config.directory / config.inference_file)
    entries = _set_output_count(config, entries, source_count, output_count)
    for _, component in iterate_components(entries.get("postprocessing")):
        if get_class_name(component) == "AsDiscreted" and component.get("to_onehot"):
            component["to_onehot"] = output_count
    _write_config_file(output_directory / config.inference_file, entries)

    metadata = copy.deepcopy(config.metadata)
    prediction_format = get_data_format(metadata, "outputs", "pred")
    definitions = prediction_format.get("channel_def") or prediction_format["label_def"]
    first_key = max(*map(int, definitions), source_count - 1) + 1
    definitions |= {str(key): output.name for key, output in enumerate(added_outputs, start=first_key)}
    if prediction_format.get("num_channels") == source_count:
        prediction_format["num_channels"] = output_count
    _write_config_file(output_directory / METADATA_FILE, metadata)


def _set_output_count(config: BundleConfig, entries: Config, source_count: int, output_count: int) -> Config:
    """Return a copy of `entries` of `config`, in which the network's argument for `source_count` is `output_count`."""
    entries = copy.deepcopy(entries)
    network_entries = {entry_id: entries[entry_id] for entry_id in config.collect_entries(config.network_id)}
    arguments = [
        (component, name)
        for component_id, component in iterate_components(network_entries)
        for name in component
        if OUTPUT_COUNT_ARGUMENT.fullmatch(name) and config.evaluate(f"{component_id}::{name}") == source_count
    ]
    if not arguments:
        raise InputError(
            f"No class can be added: {config.network_id} in {config.directory / config.inference_file} has no argument "
            f"such as out_channels or num_classes with the value {source_count}. Write the network's number of outputs "
            "there as such an argument."
        )
    for component, name in arguments:
        component[name] = output_count
    return entries


def _write_config_file(path: Path, content: Config) -> None:
    text = json.dumps(content, indent=2) + "\n" if path.suffix == ".json" else yaml.safe_dump(content, sort_keys=False)
    path.write_text(text, encoding="utf-8")
