"""The server's `--conf` options."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from platformdirs import user_data_path
from pydantic import Field

from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.methods.base import Predictor
from adaptlabel.methods.registry import DEFAULT_METHOD, METHODS, create_method
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.utils.config import BaseConfig
from adaptlabel.utils.errors import get_choice
from adaptlabel.utils.formatting import split_list

# Each is served as a model of its name, and takes options as METHOD.NAME.
SAGTTA_METHOD_NAMES = ("sagtta", "sagtta-paper")


class ServerConfig(BaseConfig):
    """The options that belong to the server and not to a method."""

    model: str = Field(default="abdomen-t1", description="The name of a bundled model, or a model's directory.")
    classes: str = Field(default="", description="Comma-separated names of the classes to serve. Empty means all.")
    added_classes: str = Field(
        default="", alias="add_class", description="Comma-separated names of classes that the model lacks, to learn."
    )
    state_directory: Path | None = Field(
        default=None, alias="state", description="Where annotations, labels and weights are stored."
    )
    method_name: str = Field(default=DEFAULT_METHOD, alias="learner", description="The method that serves `odes`.")
    device: str = Field(default="auto", description="auto, cpu, cuda or cuda:N.")
    precision: str = Field(default="auto", description="auto, bfloat16 or float32.")
    frozen: bool = Field(default=False, alias="freeze", description="Store annotations without learning from them.")
    max_wait_seconds: float = Field(
        default=10, alias="max_wait", ge=0, description="A round that is expected to take this long is not waited for."
    )
    proxy_host: str = Field(
        default="",
        pattern=r"^[\w.:\[\]-]*$",
        description="The host and port under which a reverse proxy on this machine publishes the server.",
    )


@dataclass(frozen=True)
class ResolvedServerConfig:
    """The objects that the options describe.

    Attributes:
        method: The method that adapts to the site.
        sagtta_methods: The method behind each model of `SAGTTA_METHOD_NAMES`.
        series_filter: Selects the DICOM series that are cases.
        state_directory: An absolute path.
        frozen: Whether annotations are stored without being learned.
        max_wait_seconds: The shortest round for which requests do not wait.
        proxy_host: In lower case, or "" without a reverse proxy.
    """

    method: Predictor
    sagtta_methods: Mapping[str, Predictor]
    series_filter: SeriesFilter
    state_directory: Path
    frozen: bool
    max_wait_seconds: float
    proxy_host: str


def resolve_config(conf: Mapping[str, object], studies: str) -> ResolvedServerConfig:
    """Validate the options, load the model and build the methods. Nothing is written.

    Args:
        conf: Options of the server, the series filter, SaGTTA (as `METHOD.NAME`) and the method that `learner` names.
        studies: The absolute path or DICOMweb URL of the scans, on which the default state directory depends.

    Raises:
        InputError: If an option is unknown or invalid.
    """
    server_settings: dict[str, object] = {}
    filter_settings: dict[str, object] = {}
    sagtta_settings: dict[str, dict[str, object]] = {name: {} for name in SAGTTA_METHOD_NAMES}
    method_settings: dict[str, object] = {}
    for name, value in conf.items():
        prefix, _, option_name = name.partition(".")
        if prefix in sagtta_settings and option_name:
            sagtta_settings[prefix][option_name] = value
        elif ServerConfig.accepts_option(name):
            server_settings[name] = value
        elif SeriesFilter.accepts_option(name):
            filter_settings[name] = value
        else:
            method_settings[name] = value

    config = ServerConfig.parse(server_settings)
    method_name = get_choice("learner", config.method_name, list_servable_methods())
    series_filter = SeriesFilter.parse(filter_settings)
    device = DeviceConfig.from_name(config.device, config.precision)
    model = SourceModel(
        config.model, device, classes=split_list(config.classes) or None, added_classes=split_list(config.added_classes)
    )
    sagtta_option_names = [f"{name}.NAME" for name in SAGTTA_METHOD_NAMES]
    server_option_names = (*ServerConfig.get_option_names(), *SeriesFilter.get_option_names(), *sagtta_option_names)
    state_directory = config.state_directory or get_default_state_directory(model, studies)
    return ResolvedServerConfig(
        method=create_method(method_name, model, method_settings, extra_option_names=server_option_names),
        sagtta_methods={name: create_method(name, model, settings) for name, settings in sagtta_settings.items()},
        series_filter=series_filter,
        state_directory=state_directory.expanduser().resolve(),
        frozen=config.frozen,
        max_wait_seconds=config.max_wait_seconds,
        proxy_host=config.proxy_host.lower(),
    )


def list_servable_methods() -> dict[str, str]:
    """Return the registry name for each name and alias of a method that needs no offline pass over all cases."""
    online_entries = [entry for entry in METHODS.values() if entry.protocol.pass_count == 0]
    return {name: entry.name for entry in online_entries for name in (entry.name, *entry.aliases)}


def get_default_state_directory(model: SourceModel, studies: str) -> Path:
    """Return a directory in the user's data directory that is unique to the weights of `model` and to `studies`."""
    digest = hashlib.sha256(f"{model.fingerprint} {studies}".encode()).hexdigest()[:12]
    return user_data_path("adaptlabel") / f"{model.name}-{digest}"
