"""Checks of the arguments that callers pass to the engine. Each raises `InputError` with the parameter and value."""

from collections.abc import Collection
from numbers import Integral
from typing import Any

import numpy as np

from adaptlabel.data.scan import Mask
from adaptlabel.io.scan_inputs import convert_to_array
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

MAX_ROW_ID = 1 << 62
MAX_QUERY_COUNT = 1000


def check_row_id(parameter_name: str, value: object) -> None:
    """Check that `value`, given as `parameter_name`, can be an id in the store."""
    _check_integer(parameter_name, value, MAX_ROW_ID)


def check_query_count(query_count: object) -> None:
    """Check that `query_count` is a usable number of query patches."""
    _check_integer("query_count", query_count, MAX_QUERY_COUNT)


def check_seconds(parameter_name: str, value: object) -> None:
    """Check that `value`, given as `parameter_name`, is a duration. It may be infinite."""
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise InputError(f"{parameter_name} must be a number of seconds from 0, got {value!r:.80}.")


def check_wait(wait: object) -> None:
    """Check that `wait` says whether to wait for learning, or leaves that to the engine."""
    if wait is not None and not isinstance(wait, bool):
        raise InputError(f"wait must be True, False or None, got {wait!r:.80}.")


def check_annotator_id(annotator_id: object) -> None:
    """Check that `annotator_id` is text that can be stored."""
    if not isinstance(annotator_id, str) or annotator_id != annotator_id.encode(errors="replace").decode():
        raise InputError(f"annotator_id must be a valid Unicode string, got {annotator_id!r:.80}.")


def parse_mask(mask: Any, shape: tuple[int, ...], label_values: Collection[int]) -> Mask:
    """Return `mask`, an array or a tensor that must have `shape` and only `label_values`, as uint8."""
    voxels = convert_to_array("mask", mask)
    if voxels.shape not in (shape, (1, *shape)):
        raise InputError(f"mask must have the scan's shape {shape}, got {voxels.shape}.")
    is_known = np.isin(voxels, list(label_values))
    if not is_known.all():
        unknown_values = format_list(np.unique(voxels[~is_known]))
        raise InputError(f"mask holds unknown values: {unknown_values}. Known: {format_list(label_values)}.")
    return voxels.reshape(shape).astype(np.uint8)


def _check_integer(parameter_name: str, value: Any, max_value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not 0 <= int(value) <= max_value:
        raise InputError(f"{parameter_name} must be an integer from 0 to {max_value}, got {value!r:.80}.")
