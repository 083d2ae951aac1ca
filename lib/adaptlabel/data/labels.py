"""Label names and values. Names become request keys and viewer segments, so some are reserved."""

from collections.abc import Mapping, Sequence

from adaptlabel.utils.errors import InputError

ABSENT = "absent"
BACKGROUND = "background"
REVIEW = "review"
CHECKED = "checked"
HEATMAP_BANDS = {
    "uncertainty": ("slightly uncertain", "uncertain", "very uncertain"),
    "saliency": ("slightly salient", "salient", "very salient"),
}
# Segments that are drawn over a mask and are no part of it.
OVERLAY_LABELS = (REVIEW, *HEATMAP_BANDS["uncertainty"], *HEATMAP_BANDS["saliency"])
_REQUEST_KEYS = ("image", "model", "label", "device", "questions", "client_id")
RESERVED_NAMES = {BACKGROUND, CHECKED, ABSENT, *OVERLAY_LABELS, *_REQUEST_KEYS}
MAX_LABEL_VALUE = 240


def check_labels(labels: Mapping[str, int]) -> None:
    """Raise `InputError` unless `labels` maps unreserved names to distinct foreground values."""
    if not labels:
        raise InputError("Name at least one label, in the order of their values from 1.")
    label_values = list(labels.values())
    for name, value in labels.items():
        if name in RESERVED_NAMES or not name:
            raise InputError(f"A label cannot be named {name!r}. Name only the foreground values, from 1.")
        if not 0 < value <= MAX_LABEL_VALUE or label_values.count(value) > 1:
            raise InputError(f"The label {name!r} needs a unique value from 1 to {MAX_LABEL_VALUE}, not {value}.")


def parse_labels(definitions: Sequence[str]) -> dict[str, int]:
    """Return label values by name.

    Args:
        definitions: Each is `NAME=VALUE`, or `NAME` for the value after the previous one.

    Raises:
        InputError: If a definition is malformed, or a name or value is invalid.
    """
    labels: dict[str, int] = {}
    value = 0
    for definition in definitions:
        name, _, raw_value = (part.strip() for part in definition.partition("="))
        if raw_value and not raw_value.isdecimal():
            raise InputError(f"Write the label {definition!r} as NAME or NAME=VALUE.")
        if name in labels:
            raise InputError(f"The label {name!r} is named twice.")
        value = int(raw_value) if raw_value else value + 1
        labels[name] = value
    check_labels(labels)
    return labels
