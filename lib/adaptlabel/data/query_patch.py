"""The questions that an annotator is asked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

Voxel = tuple[int, int, int]


@dataclass(frozen=True)
class QueryPatch:
    """A small box of voxels to annotate.

    Attributes:
        center: Voxel index (i, j, k) that the query is about.
        box: The lowest and the highest voxel index, both included.
    """

    center: Voxel
    box: tuple[Voxel, Voxel]

    @classmethod
    def from_center(cls, center: Voxel, *, patch_size: int, slice_axis: int, shape: tuple[int, ...]) -> Self:
        """Return the square of `patch_size` voxels around `center`, normal to `slice_axis` and clipped to `shape`."""
        radii = [0 if axis == slice_axis else patch_size // 2 for axis in range(3)]
        low_i, low_j, low_k = (max(0, center[axis] - radii[axis]) for axis in range(3))
        high_i, high_j, high_k = (min(shape[axis] - 1, center[axis] + radii[axis]) for axis in range(3))
        return cls(center, ((low_i, low_j, low_k), (high_i, high_j, high_k)))

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        """Deserialize `fields` as written by `to_json`."""
        low, high = fields["box"]
        return cls(tuple(fields["center"]), (tuple(low), tuple(high)))

    def to_json(self) -> dict[str, Any]:
        """Return the form that HTTP replies and the store use."""
        return {"center": self.center, "box": self.box}

    @property
    def region(self) -> tuple[slice, ...]:
        """The box as an array index."""
        return tuple(slice(low, high + 1) for low, high in zip(*self.box, strict=True))

    @property
    def points(self) -> np.ndarray:
        """The indices of all voxels in the box, shape (N, 3)."""
        return np.mgrid[self.region].reshape(3, -1).T

    def contains(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of `points`, shape (N, 3), lies in the box, shape (N,)."""
        low, high = self.box
        return ((points >= low) & (points <= high)).all(axis=1)

    def get_framed_region(self, slice_axis: int) -> tuple[slice, ...]:
        """Return `region` with a margin of one voxel on every axis but `slice_axis`."""
        framed_region = []
        for axis, axis_slice in enumerate(self.region):
            margin = 0 if axis == slice_axis else 1
            framed_region.append(slice(max(0, axis_slice.start - margin), axis_slice.stop + margin))
        return tuple(framed_region)


def draw_boxes(query_patches: Sequence[QueryPatch], shape: tuple[int, ...]) -> np.ndarray:
    """Return a boolean array of `shape` that is true inside `query_patches`."""
    box_mask = np.zeros(shape, bool, order="F")
    for patch in query_patches:
        box_mask[patch.region] = True
    return box_mask


def draw_frames(query_patches: Sequence[QueryPatch], shape: tuple[int, ...], slice_axis: int) -> np.ndarray:
    """Return a boolean array of `shape` with a one-voxel frame around each of `query_patches`.

    Frames lie in the plane normal to `slice_axis`, and never cover a queried voxel.
    """
    frame_mask = np.zeros(shape, bool, order="F")
    for patch in query_patches:
        frame_mask[patch.get_framed_region(slice_axis)] = True
    for patch in query_patches:
        frame_mask[patch.region] = False
    return frame_mask
