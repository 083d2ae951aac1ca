"""Named regions of a label, and the classes that their names stand for."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from adaptlabel.data.labels import BACKGROUND
from adaptlabel.data.scan import Mask
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

# The MONAI Label extension of Slicer adds the two scribble segments by itself.
IGNORED_NAMES = (BACKGROUND, "foreground_scribbles", "background_scribbles")


@dataclass(frozen=True, eq=False)
class Segment:
    """A named region.

    Attributes:
        name: The name that the user gave it.
        region: Booleans on the scan's grid, shape (I, J, K).
        coded_name: The meaning of its anatomy code, if it has one.
    """

    name: str
    region: np.ndarray
    coded_name: str = ""

    @property
    def normalized_name(self) -> str:
        """`name` without case and surrounding spaces."""
        return _normalize_name(self.name)


def match_class(name: str, class_names: Iterable[str]) -> str | None:
    """Return the class that `name` stands for, or None.

    Case is ignored. So are separators and word order if that leaves one class: "Kidney_Left" is "left kidney".
    """
    for normalize in (str, _normalize_name, _sort_words):
        matches = [class_name for class_name in class_names if normalize(class_name) == normalize(name)]
        if len(matches) == 1:
            return matches[0]
    return None


class MaskBuilder:
    """Merges segments into a label map of `shape`, with the values that `labels` gives their names.

    Segments that match `ignored_labels` stay background.
    """

    def __init__(
        self, shape: tuple[int, ...], labels: Mapping[str, int], ignored_labels: Mapping[str, int] | None = None
    ) -> None:
        self._mask = np.zeros(shape, np.uint8, order="F")
        self._labels = labels
        self._class_names = [*labels, *(ignored_labels or ())]
        self._unknown_names: list[str] = []

    def add_segment(self, segment: Segment) -> bool:
        """Add `segment`, and return whether it is a class.

        Raises:
            InputError: If it overlaps another class.
        """
        class_name = match_class(segment.name, self._class_names) or match_class(segment.coded_name, self._class_names)
        if class_name is None and segment.normalized_name not in IGNORED_NAMES and segment.region.any():
            self._unknown_names.append(repr(segment.name))
        if class_name is None or class_name not in self._labels:
            return False
        value = self._labels[class_name]
        covered_values = self._mask[segment.region]
        other_values = covered_values[(covered_values != 0) & (covered_values != value)]
        if len(other_values):
            other_name = next(name for name in self._labels if self._labels[name] == other_values[0])
            raise InputError(
                f"The segments {other_name!r} and {segment.name!r} overlap in {len(other_values)} voxels. "
                "A voxel has one label."
            )
        self._mask[segment.region] = value
        return True

    def build_mask(self) -> Mask:
        """Return the label map, or raise `InputError` if a non-empty segment matched no class."""
        if self._unknown_names:
            raise InputError(
                f"The model has no label {format_list(self._unknown_names)}. Rename or delete it. "
                f"Labels: {format_list(self._labels)}."
            )
        return self._mask


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _sort_words(name: str) -> list[str]:
    return sorted(re.findall(r"[^\W_]+", _normalize_name(name)))
