"""The exceptions that adaptlabel raises on purpose. Their message is all that a user sees."""

from collections.abc import Mapping
from typing import TypeVar

from adaptlabel.utils.formatting import format_list

T = TypeVar("T")


class AdaptLabelError(Exception):
    """The base class of adaptlabel's exceptions."""


class InputError(AdaptLabelError):
    """An argument, request or file is invalid."""


class NotFoundError(InputError):
    """A name matches no case, model, method or version."""


class ServiceUnavailableError(AdaptLabelError):
    """A required service is unreachable, or the work was cancelled. A retry may succeed."""


class AdaptationError(AdaptLabelError):
    """Training failed. The annotations remain stored, and the served model is unchanged."""


def get_choice(parameter_name: str, name: str, choices: Mapping[str, T]) -> T:
    """Return `choices[name]`.

    Raises:
        NotFoundError: If `name` is missing. The message gives `parameter_name` and the valid choices.
    """
    if name not in choices:
        raise NotFoundError(f"Unknown {parameter_name} {name!r}. Choose from: {format_list(choices)}.")
    return choices[name]
