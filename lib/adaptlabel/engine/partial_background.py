"""Background that was annotated while some of the present classes were not served.

It means "none of the classes that its author saw", so it may lie inside another class. It erases and bounds the classes
that its author saw, and says nothing of the others.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import ndimage

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.storage.annotation_store import AnnotationRecord, merge_voxels

# Within this many voxels of the finest spacing from a reviewed class, background marks its border, as in a query patch.
BORDER_WIDTH = 4


def resolve_background(records: list[AnnotationRecord], mask: Mask, scan: Scan) -> list[AnnotationRecord]:
    """Return `records` with only the partial background that applies to `mask`, a prediction or label of `scan`.

    A point applies on or beside a class that its author saw, unless the voxel has a class that they did not see.
    """
    if not any(record.unreviewed_values for record in records):
        return records
    annotated_mask = merge_voxels(drop_partial_background(records)).apply_to_mask(mask)
    radii = np.rint(BORDER_WIDTH * scan.spacing.min() / scan.spacing).astype(int)

    @cache
    def find_applicable_voxels(unreviewed_values: frozenset[int]) -> np.ndarray:
        is_unreviewed = np.isin(annotated_mask, list(unreviewed_values))
        is_reviewed = (annotated_mask > 0) & ~is_unreviewed
        return ndimage.maximum_filter(is_reviewed, 2 * radii + 1) & ~is_unreviewed

    return [
        _filter_record(record, find_applicable_voxels(record.unreviewed_values)) if record.unreviewed_values else record
        for record in records
    ]


def drop_partial_background(
    records: list[AnnotationRecord], except_values: frozenset[int] = frozenset()
) -> list[AnnotationRecord]:
    """Return `records` without the background that may lie in any class other than `except_values`."""
    return [_filter_record(record, None) if record.unreviewed_values - except_values else record for record in records]


def _filter_record(record: AnnotationRecord, is_applicable: np.ndarray | None) -> AnnotationRecord:
    def filter_points(annotations: Annotations) -> Annotations:
        is_retained = annotations.labels > 0
        if is_applicable is not None:
            is_retained |= is_applicable[tuple(annotations.points.T)]
        return annotations[is_retained]

    return replace(record, annotations=filter_points(record.annotations), region=filter_points(record.region))
