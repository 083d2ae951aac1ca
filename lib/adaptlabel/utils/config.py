"""The base class of every configuration, which is validated once where it enters."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

MAX_LISTED_OPTIONS = 50


class BaseConfig(BaseModel):
    """An immutable configuration. A field's alias, where it has one, is the option name that users see."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, validate_by_name=True, serialize_by_alias=True
    )

    @classmethod
    def get_option_names(cls) -> list[str]:
        """Return the names of the top-level options."""
        return [field.alias or name for name, field in cls.model_fields.items()]

    @classmethod
    def accepts_option(cls, option_name: str) -> bool:
        """Return whether `option_name`, up to its first dot, is a field's name or alias."""
        top_level_name = option_name.partition(".")[0]
        return top_level_name in cls.model_fields or top_level_name in cls.get_option_names()

    @classmethod
    def parse(cls, values: Mapping[str, object], *, extra_option_names: tuple[str, ...] = ()) -> Self:
        """Validate user input.

        Args:
            values: Values by option name. `GROUP.NAME` addresses a field of a nested configuration.
            extra_option_names: Options that the caller handles itself, to list in an error message.

        Raises:
            InputError: If an option is unknown, missing or invalid.
        """
        for option_name in values:
            if not cls.accepts_option(option_name):
                choices = format_list([*extra_option_names, *cls.get_option_names()], max_items=MAX_LISTED_OPTIONS)
                raise InputError(f"Unknown option {option_name!r}. Choose from: {choices}.")
        try:
            return cls.model_validate(_nest_dotted_keys(values))
        except ValidationError as error:
            raise InputError(_describe_validation_error(error)) from None


def _nest_dotted_keys(values: Mapping[str, object]) -> dict[str, Any]:
    nested: dict[str, Any] = {name: value for name, value in values.items() if "." not in name}
    for option_name, value in values.items():
        group_name, dot, field_name = option_name.partition(".")
        if not dot:
            continue
        group = nested.get(group_name, {})
        if not isinstance(group, Mapping):
            raise InputError(f"Option {option_name!r} cannot be combined with {group_name}={group!r:.60}.")
        nested[group_name] = {**group, field_name: value}
    return nested


def _describe_validation_error(error: ValidationError) -> str:
    details = error.errors()[0]
    option_name = ".".join(part for part in details["loc"] if isinstance(part, str))
    if details["type"] == "missing":
        return f"Option {option_name!r} is required."
    if details["type"] == "extra_forbidden":
        return f"Unknown option {option_name!r}."
    return f"Option {option_name!r} cannot be {details['input']!r:.60}. {details['msg']}."
