"""A label that a viewer submits, which may hold overlay segments besides the classes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from adaptlabel.data.labels import BACKGROUND, CHECKED, OVERLAY_LABELS, REVIEW
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.io.labels import read_label_map, read_named_segments
from adaptlabel.io.segments import MaskBuilder, Segment


@dataclass(frozen=True)
class ViewerSegmentation:
    """A submitted label. All arrays have the scan's shape (I, J, K), and all but `mask` are boolean.

    Attributes:
        mask: The model's label values, and 0 where `hidden` is set.
        hidden: Where an overlay segment may have covered a class.
        marked: Where any overlay segment lies.
        frames: Where the segment with the query frames lies.
        checked: Where the annotator marked the mask as checked.
    """

    mask: Mask
    hidden: np.ndarray
    marked: np.ndarray
    frames: np.ndarray
    checked: np.ndarray


def read_viewer_segmentation(
    path: Path, scan: Scan, labels: Mapping[str, int], listing: Sequence[tuple[str, int]]
) -> ViewerSegmentation:
    """Read a submitted label like `read_label`, and separate its overlay segments.

    Args:
        path: The uploaded file.
        scan: The image that the label belongs to.
        labels: The value of each class by name.
        listing: The viewer's segment names and indices, for a file that does not name its segments. If it is empty,
            the file's values are those that were served.

    Raises:
        InputError: If the label is unreadable, lies on another grid, or holds a segment that matches no class.
    """
    segments = read_named_segments(path, scan) or _read_listed_segments(path, scan, labels, listing)
    builder = MaskBuilder(scan.shape, labels)
    hidden, marked, frames, checked = (np.zeros(scan.shape, bool, order="F") for _ in range(4))
    follows_class = False
    for segment in segments:
        name = segment.normalized_name
        if name not in (CHECKED, *OVERLAY_LABELS) or segment.name in labels:
            follows_class |= builder.add_segment(segment)
            continue
        marked |= segment.region
        if name == CHECKED:
            checked |= segment.region
        if name == REVIEW:
            frames |= segment.region
        # On export a later segment covers an earlier one. Frames replaced class voxels from the start.
        if follows_class or name in (CHECKED, REVIEW):
            hidden |= segment.region
    mask = builder.build_mask()
    return ViewerSegmentation(mask, hidden & (mask == 0), marked, frames, checked)


def _read_listed_segments(
    path: Path, scan: Scan, labels: Mapping[str, int], listing: Sequence[tuple[str, int]]
) -> Iterator[Segment]:
    named_values = _resolve_listing(listing, labels)
    class_values = [value for name, value in named_values if name not in (CHECKED, *OVERLAY_LABELS)]
    binary_value = class_values[0] if len(class_values) == 1 else None
    known_values = [value for _, value in named_values]
    label_map = read_label_map(path, scan, known_values, binary_value=binary_value, may_be_cropped=True)
    return (Segment(name, label_map == value) for name, value in named_values)


def _resolve_listing(listing: Sequence[tuple[str, int]], labels: Mapping[str, int]) -> list[tuple[str, int]]:
    """Return the name and the voxel value of each segment.

    Slicer exports a segment as its position, while its index also counts a background segment that is left out.
    """
    served_values = {**labels, REVIEW: max(labels.values()) + 1}
    foreground_listing = [(name, index) for name, index in listing if (name, index) != (BACKGROUND, 0)]
    if all(served_values.get(name) == index for name, index in foreground_listing):
        return foreground_listing or list(served_values.items())
    return [(name, position) for position, (name, _) in enumerate(foreground_listing, start=1)]
