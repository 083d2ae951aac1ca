"""How the page and the server exchange voxels. static/data/run_length.js is the page's side.

A voxel's flat index runs fastest along the first axis. A mask is the lengths of its runs as little-endian uint32,
followed by their values as uint8. An edit is a JSON list of runs, each [first flat index, length, label value].
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

BYTES_PER_RUN = 5
UNLABELED = -1

Run = tuple[int, int, int]


def encode_mask(mask: Mask) -> bytes:
    """Return the run-length encoding of `mask`, shape (I, J, K)."""
    _, run_lengths, run_values = _find_runs(mask.ravel("F"))
    return run_lengths.astype("<u4").tobytes() + run_values.tobytes()


def decode_mask(content: bytes, shape: tuple[int, ...], label_values: Collection[int]) -> Mask:
    """Return the mask of `shape` that `content` encodes.

    Raises:
        InputError: If the runs do not cover `shape` exactly, or have a value that is not among `label_values`.
    """
    run_count, remainder = divmod(len(content), BYTES_PER_RUN)
    run_lengths = np.frombuffer(content, "<u4", run_count)
    run_values = np.frombuffer(content, np.uint8, run_count, offset=run_lengths.nbytes)
    voxel_count = int(run_lengths.sum(dtype=np.int64))
    if remainder or voxel_count != math.prod(shape):
        raise InputError(f"The mask has {voxel_count:,} voxels in {len(content):,} bytes, but the scan is {shape}.")
    _check_label_values(run_values, label_values)
    return np.repeat(run_values, run_lengths).reshape(shape, order="F")


def encode_region(region: np.ndarray, label_value: int) -> list[Run]:
    """Return the edit that sets the boolean `region`, shape (I, J, K), to `label_value`."""
    run_starts, run_lengths, is_inside = _find_runs(region.ravel("F"))
    runs = zip(run_starts[is_inside].tolist(), run_lengths[is_inside].tolist(), strict=True)
    return [(start, length, label_value) for start, length in runs]


def encode_window_edit(annotations: Annotations, window: QueryPatch) -> list[Run]:
    """Return the edit that sets `annotations`, which lie in `window`. Its flat indices count only that box's voxels."""
    low, high = np.array(window.box)
    values = np.full(high - low + 1, UNLABELED)
    values[*(annotations.points - low).T] = annotations.labels
    runs = np.column_stack(_find_runs(values.ravel("F"))).tolist()
    return [(start, length, value) for start, length, value in runs if value != UNLABELED]


def decode_edit(runs: Sequence[Run], shape: tuple[int, ...], label_values: Collection[int]) -> Annotations:
    """Return the voxels that `runs` label in a scan of `shape`.

    Raises:
        InputError: If a run leaves the scan, if the runs overlap or descend, or if a value is not in `label_values`.
    """
    run_starts, run_lengths, run_values = np.array(runs, np.int64).reshape(-1, 3).T
    boundaries = np.column_stack([run_starts, run_starts + run_lengths]).ravel()
    if (np.diff(boundaries, prepend=0, append=math.prod(shape)) < 0).any():
        raise InputError(f"The runs of an edit must ascend, and lie inside the scan, which is {shape}.")
    _check_label_values(run_values, label_values)
    preceding_counts = np.cumsum(run_lengths) - run_lengths
    flat_indices = np.arange(run_lengths.sum()) + np.repeat(run_starts - preceding_counts, run_lengths)
    points = np.column_stack(np.unravel_index(flat_indices, shape, order="F"))
    return Annotations(points, np.repeat(run_values.astype(np.uint8), run_lengths))


def _find_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the first index, the length and the value of each run of equal `values`, shape (N,)."""
    run_starts = np.append(0, np.flatnonzero(values[1:] != values[:-1]) + 1)
    return run_starts, np.diff(run_starts, append=len(values)), values[run_starts]


def _check_label_values(run_values: np.ndarray, label_values: Collection[int]) -> None:
    unknown_values = np.setdiff1d(run_values, [0, *label_values])
    if unknown_values.size:
        raise InputError(f"The model has no label value {format_list(unknown_values.tolist())}.")
