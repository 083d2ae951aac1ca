"""Voxels that an annotator labeled."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from adaptlabel.data.labels import ABSENT, BACKGROUND
from adaptlabel.data.scan import Mask
from adaptlabel.utils.errors import InputError, get_choice
from adaptlabel.utils.formatting import format_list, format_shape

# A voxel's three indices and its label value are packed into one integer, for set operations.
_VOXEL_KEY_STRIDES = np.array([1 << 36, 1 << 18, 1])
_LABEL_BITS = 8


@dataclass(frozen=True, eq=False)
class Annotations:
    """Labeled voxels of one scan, in the order in which they were given.

    Attributes:
        points: Voxel indices (i, j, k), shape (N, 3).
        labels: The label value of each point, shape (N,).
        absent: Label values declared absent from the scan. That overrides earlier points, and a later point of the
            same value revokes it.
    """

    points: np.ndarray = field(default_factory=lambda: np.empty((0, 3), np.int64))
    labels: Mask = field(default_factory=lambda: np.empty(0, np.uint8))
    absent: frozenset[int] = frozenset()

    @classmethod
    def from_mask(cls, mask: Mask, points: np.ndarray) -> Self:
        """Label `points`, shape (N, 3), with their values in `mask`."""
        return cls(points, mask[tuple(points.T)])

    @classmethod
    def from_mapping(cls, points_by_name: Mapping[str, Any], labels: Mapping[str, int]) -> Self:
        """Parse annotations that are given by class name.

        Args:
            points_by_name: Voxel indices of shape (N, 3) under each class name or `background`, and a list of class
                names under `absent`.
            labels: The model's label values by name.

        Raises:
            InputError: If a name is unknown or a value is malformed.
        """
        parts = []
        for name, raw_points in points_by_name.items():
            if name != ABSENT:
                label_value = get_choice("label", name, {**labels, BACKGROUND: 0})
                points = _parse_points(raw_points, f"annotations[{name!r}]")
                parts.append(cls(points, np.full(len(points), label_value, np.uint8)))
        absent_names = points_by_name.get(ABSENT, [])
        if not isinstance(absent_names, list | tuple | set | frozenset):
            raise InputError(f"annotations[{ABSENT!r}] must be a list of label names, got {absent_names!r:.80}.")
        absent = frozenset(get_choice("label", str(name), labels) for name in absent_names)
        return cls.concatenate([*parts, cls(absent=absent)])

    @classmethod
    def concatenate(cls, parts: Iterable["Annotations"]) -> Self:
        """Join `parts` in order, keeping every repetition and contradiction."""
        all_parts: list[Annotations] = [cls(), *parts]
        absent: frozenset[int] = frozenset()
        for part in all_parts:
            absent = (absent - part.foreground_labels) | part.absent
        points = np.concatenate([part.points for part in all_parts])
        labels = np.concatenate([part.labels for part in all_parts])
        return cls(points, labels, absent)

    def __len__(self) -> int:
        return len(self.labels)

    def __bool__(self) -> bool:
        return bool(len(self) or self.absent)

    def __getitem__(self, point_indices: np.ndarray) -> "Annotations":
        return Annotations(self.points[point_indices], self.labels[point_indices], self.absent)

    @cached_property
    def foreground_labels(self) -> frozenset[int]:
        """The non-zero label values that occur among the points."""
        label_values = np.flatnonzero(np.bincount(self.labels))
        return frozenset(label_values.tolist()) - {0}

    def keep_latest(self) -> "Annotations":
        """Return the last label of each voxel, in an order that depends only on the voxels."""
        reversed_keys = self._compute_voxel_keys()[::-1]
        _, indices_from_end = np.unique(reversed_keys, return_index=True)
        return self[len(self) - 1 - indices_from_end]

    def exclude_stored(
        self, history: "Annotations", annotator_history: "Annotations", in_effect: "Annotations | None" = None
    ) -> "Annotations":
        """Return the annotations that are no repeats.

        A repeat is still in effect, and was given before by the same annotator. Viewers resend all of their points,
        so a corrected voxel arrives under both labels. The correction is then the one that was never given before.

        Args:
            history: All earlier annotations of the scan, in order.
            annotator_history: The part of `history` by the author of these annotations.
            in_effect: What the mask shows, in order, if something other than `history` has changed it.
        """
        in_effect = history if in_effect is None else in_effect
        pair_keys = self._compute_pair_keys()
        voxel_keys, label_counts = np.unique(np.unique(pair_keys) >> _LABEL_BITS, return_counts=True)
        has_several_labels = np.isin(pair_keys >> _LABEL_BITS, voxel_keys[label_counts > 1])
        was_ever_given = np.isin(pair_keys, history._compute_pair_keys())
        was_given_by_annotator = np.isin(pair_keys, annotator_history._compute_pair_keys())
        is_latest = np.isin(pair_keys, in_effect.keep_latest()._compute_pair_keys())
        revokes_absence = np.isin(self.labels, list(in_effect.absent - self.absent))
        is_repeat = np.where(has_several_labels, was_ever_given, was_given_by_annotator & is_latest & ~revokes_absence)
        new_absent = self.absent - (in_effect.absent & annotator_history.absent)
        return Annotations(self.points[~is_repeat], self.labels[~is_repeat], new_absent)

    def apply_to_mask(self, mask: Mask) -> Mask:
        """Return a copy of `mask` with the points set and the absent labels removed."""
        result = mask.copy(order="K")
        result[tuple(self.points.T)] = self.labels
        for label_value in self.absent:
            result[result == label_value] = 0
        return result

    def find_annotated(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of `points`, shape (N, 3), is among these annotations' points, shape (N,)."""
        return np.isin(points.astype(np.int64) @ _VOXEL_KEY_STRIDES, self._compute_voxel_keys())

    def build_annotated_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a boolean array of `shape` that is true at the points."""
        annotated_mask = np.zeros(shape, bool)
        annotated_mask[tuple(self.points.T)] = True
        return annotated_mask

    def validate(self, shape: tuple[int, ...], label_values: Collection[int]) -> "Annotations":
        """Return these annotations with the standard data types.

        Raises:
            InputError: If they are malformed, lie outside an image of `shape`, or use other than `label_values`.
        """
        points = _parse_points(self.points, "annotations.points")
        labels = np.asarray(self.labels)
        if labels.shape != (len(points),):
            raise InputError(f"annotations.labels must have shape ({len(points)},), got {labels.shape}.")
        unknown_values = set(np.unique(labels).tolist()) - set(label_values)
        unknown_values |= self.absent - (set(label_values) - {0})
        if unknown_values:
            raise InputError(
                f"The model has no label value {format_list(unknown_values)}. Choose from: {format_list(label_values)}."
            )
        annotations = Annotations(points, labels.astype(np.uint8), frozenset(map(int, self.absent)))
        annotations.check_inside(shape)
        return annotations

    def check_inside(self, shape: tuple[int, ...]) -> None:
        """Raise `InputError` if a point lies outside an image of `shape`."""
        is_outside = ((self.points < 0) | (self.points >= shape)).any(axis=1)
        if is_outside.any():
            point = self.points[is_outside][0].tolist()
            raise InputError(f"Point {point} is outside the image, which is {format_shape(shape)}.")

    def _compute_voxel_keys(self) -> np.ndarray:
        return self.points.astype(np.int64) @ _VOXEL_KEY_STRIDES

    def _compute_pair_keys(self) -> np.ndarray:
        return self._compute_voxel_keys() << _LABEL_BITS | self.labels


def _parse_points(raw_points: Any, parameter_name: str) -> np.ndarray:
    """Return `raw_points`, a nested list, an array or a tensor, as integers of shape (N, 3)."""
    try:
        points = np.asarray(raw_points)
    except (TypeError, ValueError):
        points = np.asarray(None)
    if points.shape == (0,):
        return np.empty((0, 3), np.int64)
    is_numeric_table = points.ndim == 2 and points.shape[1] == 3 and points.dtype.kind in "iuf"
    if not is_numeric_table or (points.dtype.kind == "f" and not _is_integral(points)):
        raise InputError(f"{parameter_name} must be a list of [i, j, k] voxel indices, got {raw_points!r:.80}.")
    return points.astype(np.int64)


def _is_integral(values: np.ndarray) -> bool:
    return bool(((np.abs(values) < 1 << 31) & (values == values.round())).all())
