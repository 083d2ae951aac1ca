"""Validating the arguments that several public functions share."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.utils.errors import InputError

PathInput: TypeAlias = str | os.PathLike[str]
Settings: TypeAlias = Mapping[str, object]


def convert_to_path(parameter_name: str, value: PathInput) -> Path:
    """Return `value` as a path, with `~` expanded.

    Raises:
        InputError: If it is empty, or no string or path. The message names `parameter_name`.
    """
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"{parameter_name} must be a path, got {value!r:.60}.")
    return Path(value).expanduser()


def convert_to_optional_path(parameter_name: str, value: PathInput | None) -> Path | None:
    """Like `convert_to_path`, for a `parameter_name` whose `value` may be None."""
    return None if value is None else convert_to_path(parameter_name, value)


def convert_to_list(value: object) -> list[Any]:
    """Return the items of `value`. A string or any other single value becomes a list of one."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return list(value)


def check_settings(settings: Settings | None) -> Settings:
    """Return `settings`, or an empty mapping for None.

    Raises:
        InputError: If it is no mapping with strings as keys.
    """
    if settings is None:
        return {}
    if not isinstance(settings, Mapping) or not all(isinstance(name, str) for name in settings):
        raise InputError(f"settings must map option names to values, got {settings!r:.60}.")
    return settings


def create_series_filter(modality: str | None, series_description: str | None) -> SeriesFilter | None:
    """Return the filter for `modality` and `series_description`, or None if both are None.

    Raises:
        InputError: If either is invalid.
    """
    options = {"modality": modality, "series_description": series_description}
    given_options = {name: value for name, value in options.items() if value is not None}
    return SeriesFilter.parse(given_options) if given_options else None
