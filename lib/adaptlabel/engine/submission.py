"""Which annotations a submitted label holds, given what its author was shown. An untouched prediction holds none."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.query_patch import QueryPatch, draw_boxes, draw_frames
from adaptlabel.data.scan import Mask
from adaptlabel.io.viewer_segmentation import ViewerSegmentation
from adaptlabel.storage.served_mask_store import ServedMask

# More are subsampled for training. The label is kept whole.
MAX_ANNOTATED_VOXELS = 4_000_000


@dataclass(frozen=True)
class Submission:
    """A viewer's segmentation, interpreted.

    Attributes:
        mask: The label, without marks and the holes that they left, shape (I, J, K).
        annotations: The voxels that its author changed or checked.
        version_id: The model version of the mask that its author started from, if any.
    """

    mask: Mask
    annotations: Annotations
    version_id: int | None


def interpret_submission(
    segmentation: ViewerSegmentation, served_masks: Sequence[ServedMask], slice_axis: int, *, fully_annotated: bool
) -> Submission:
    """Compare a submitted segmentation with the most similar mask that was served.

    Args:
        segmentation: What the viewer sent.
        served_masks: The masks that it may have started from, the most likely first.
        slice_axis: The axis normal to the frames.
        fully_annotated: Whether its author checked every voxel.
    """
    submitted_mask = segmentation.mask
    shape = submitted_mask.shape
    candidates = [*served_masks, ServedMask(np.zeros_like(submitted_mask))]
    base = min(candidates, key=lambda candidate: _count_differences(segmentation, candidate, slice_axis))
    patches = _find_framed_patches(base, served_masks)

    frame_mask = draw_frames(patches, shape, slice_axis)
    is_covered = segmentation.hidden | (frame_mask & (submitted_mask == 0))
    is_changed = (submitted_mask != base.mask) & ~is_covered
    mask = np.where(is_covered, base.mask, submitted_mask)
    _extend_edits(mask, is_covered & ~segmentation.checked, is_changed & ~draw_boxes(patches, shape), slice_axis)

    if fully_annotated:
        annotated_mask = np.ones(shape, bool)
    else:
        reviewed_patches = [
            patch
            for patch in patches
            if is_changed[patch.region].any() or _is_frame_erased(patch, segmentation, frame_mask, slice_axis)
        ]
        annotated_mask = is_changed | segmentation.checked | draw_boxes(reviewed_patches, shape)
    return Submission(mask, subsample_annotations(mask, annotated_mask), base.version_id)


def subsample_annotations(mask: Mask, annotated_mask: np.ndarray) -> Annotations:
    """Return the values of `mask` where `annotated_mask` is true, on an in-plane grid if there are too many.

    Both have shape (I, J, K). The shortest axis keeps every slice.
    """
    excess_ratio = np.count_nonzero(annotated_mask) / MAX_ANNOTATED_VOXELS
    in_plane_stride = max(1, int(np.ceil(np.sqrt(excess_ratio))))
    strides = np.where(np.arange(3) == np.argmin(mask.shape), 1, in_plane_stride)
    strided_mask = annotated_mask[:: strides[0], :: strides[1], :: strides[2]]
    return Annotations.from_mask(mask, np.argwhere(strided_mask) * strides)


def _count_differences(segmentation: ViewerSegmentation, served_mask: ServedMask, slice_axis: int) -> int:
    is_different = (segmentation.mask != served_mask.mask) & ~segmentation.hidden
    if served_mask.framed_patches:
        is_different &= ~draw_frames(served_mask.framed_patches, is_different.shape, slice_axis)
    return int(np.count_nonzero(is_different))


def _find_framed_patches(base: ServedMask, served_masks: Sequence[ServedMask]) -> Sequence[QueryPatch]:
    """The same mask may have been served with and without frames."""
    for served_mask in served_masks:
        if served_mask.framed_patches and np.array_equal(served_mask.mask, base.mask):
            return served_mask.framed_patches
    return ()


def _is_frame_erased(
    patch: QueryPatch, segmentation: ViewerSegmentation, frame_mask: np.ndarray, slice_axis: int
) -> bool:
    """If no frame is left at all, the segment was deleted or never shown, which confirms nothing."""
    region = patch.get_framed_region(slice_axis)
    is_drawn = segmentation.marked[region] | (segmentation.mask[region] > 0)
    is_frame_left = is_drawn[frame_mask[region]].any()
    return not is_frame_left and bool((segmentation.frames & frame_mask).any())


def _extend_edits(mask: Mask, is_covered: np.ndarray, is_changed: np.ndarray, slice_axis: int) -> None:
    """Continue in `mask` each edit that touches a frame, which would otherwise leave a ring of the old label."""
    covered_points = np.argwhere(is_covered)
    edited_mask = mask.copy()
    offsets_by_axis = [(0,) if axis == slice_axis else (-1, 0, 1) for axis in range(3)]
    for offset in itertools.product(*offsets_by_axis):
        neighbors = tuple((covered_points + offset).clip(0, np.array(mask.shape) - 1).T)
        has_changed_neighbor = is_changed[neighbors]
        mask[tuple(covered_points[has_changed_neighbor].T)] = edited_mask[neighbors][has_changed_neighbor]
