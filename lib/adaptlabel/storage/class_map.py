"""Classes are stored by name, so that annotations and labels outlive a change of the model's label values."""

import json
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from adaptlabel.storage.database import Database
from adaptlabel.utils.errors import InputError

_VALUE_COUNT = 256


@dataclass(frozen=True)
class ClassMap:
    """Tables for `bytes.translate` between the model's label values and the store's.

    Attributes:
        labels: All of the model's classes, also those that are not served.
        to_stored: The stored value of each model value.
        to_model: The model value of each stored value. It is 0 for a class that the model lacks.
        to_served: The same, but also 0 for a class that is not served.
        unknown_names: The stored classes that the model lacks.
    """

    labels: Mapping[str, int]
    to_stored: bytes
    to_model: bytes
    to_served: bytes
    unknown_names: tuple[str, ...]

    @property
    def served_values(self) -> frozenset[int]:
        """The model values of the served classes."""
        return frozenset(self.to_served) - {0}

    def encode_classes(self, model_values: Iterable[int]) -> str:
        """Return the classes with `model_values` as the column `reviewed_classes` holds them."""
        return json.dumps(sorted(self.to_stored[value] for value in model_values))

    def decode_classes(self, encoded_classes: str) -> frozenset[int]:
        """Return the model values of `encoded_classes`, without the classes that the model lacks."""
        return frozenset(self.to_model[value] for value in json.loads(encoded_classes)) - {0}


def register_classes(database: Database, labels: Mapping[str, int], served_names: Collection[str]) -> ClassMap:
    """Add `labels`, the model's values by name, to `database`, and return the mapping for `served_names`."""
    with database.transaction():
        stored_values: dict[str, int] = dict(database.execute("SELECT name, value FROM classes"))
        for name, model_value in labels.items():
            if name not in stored_values:
                stored_values[name] = _choose_stored_value(name, model_value, set(stored_values.values()))
                database.execute("INSERT INTO classes (value, name) VALUES (?, ?)", stored_values[name], name)

    to_stored = bytearray(_VALUE_COUNT)
    to_model = bytearray(_VALUE_COUNT)
    to_served = bytearray(_VALUE_COUNT)
    for name, model_value in labels.items():
        to_stored[model_value] = stored_values[name]
        to_model[stored_values[name]] = model_value
        if name in served_names:
            to_served[stored_values[name]] = model_value
    unknown_names = tuple(name for name in stored_values if name not in labels)
    return ClassMap(labels, bytes(to_stored), bytes(to_model), bytes(to_served), unknown_names)


def has_unnamed_values(database: Database) -> bool:
    """Return whether `database` has scans but no classes, as it does just after its upgrade from format 1."""
    return bool(database.execute("SELECT 1 FROM scans WHERE NOT EXISTS (SELECT 1 FROM classes) LIMIT 1"))


def _choose_stored_value(name: str, model_value: int, used_values: set[int]) -> int:
    # The highest free value is the least likely to be another class's model value.
    for value in (model_value, *range(_VALUE_COUNT - 1, 0, -1)):
        if value not in used_values:
            return value
    raise InputError(f"Cannot add the class {name!r}: the store already has {_VALUE_COUNT - 1} classes.")
