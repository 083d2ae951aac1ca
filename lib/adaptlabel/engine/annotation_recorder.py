"""Validating and storing annotations, and telling answers from corrections.

An answer lies inside a pending query patch, and training on it may change the whole mask. Any other point is a
correction: it changes the region that it touches at once, and training on it serves later cases only.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.labels import BACKGROUND
from adaptlabel.data.query_patch import Voxel, draw_boxes
from adaptlabel.engine.partial_background import drop_partial_background
from adaptlabel.engine.scan_cache import LoadedScan, ScanCache
from adaptlabel.engine.segmenter import Segmenter
from adaptlabel.methods.interactive.local_correction import apply_correction
from adaptlabel.models.source_model import SourceModel
from adaptlabel.storage.annotation_store import AnnotationRecord, merge_points
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import InputError, get_choice
from adaptlabel.utils.formatting import format_list

AnnotationInput: TypeAlias = Annotations | Mapping[str, Any]
# "global" makes all points answers, "local" makes all corrections, and "auto" decides by the pending query patches.
AnnotationScope = Literal["auto", "global", "local"]

# More points than this outside the query patches are a dense label, not clicks or strokes.
MAX_CORRECTION_POINTS = 2000


@dataclass(frozen=True)
class AnnotationSummary:
    """One stored request, for a list.

    Attributes:
        id: What `undo_annotation` takes.
        annotator_id: Its author.
        created_at: The UTC time in ISO 8601.
        point_counts: The number of points by class name.
        absent_labels: The names of the classes that it declares absent.
        first_point: One of its points, if it has any.
        is_correction: Whether it holds no answer.
        is_undone: Whether it was undone.
    """

    id: int
    annotator_id: str
    created_at: str
    point_counts: dict[str, int]
    absent_labels: list[str]
    first_point: Voxel | None
    is_correction: bool
    is_undone: bool


class AnnotationRecorder:
    """Stores annotations for `model` in `stores`. `segmenter` supplies the masks that corrections apply to."""

    def __init__(self, model: SourceModel, stores: Stores, scans: ScanCache, segmenter: Segmenter) -> None:
        self._model = model
        self._store = stores.annotations
        self._label_store = stores.labels
        self._scans = scans
        self._segmenter = segmenter

    def store(
        self,
        loaded_scan: LoadedScan,
        annotation_input: AnnotationInput,
        annotator_id: str,
        scope: AnnotationScope,
        region: Annotations | None = None,
        unreviewed_classes: Collection[str] = (),
    ) -> int | None:
        """Store `annotation_input`, and return its id. `AdaptationEngine.store_annotations` describes the rest."""
        if scope not in get_args(AnnotationScope):
            raise InputError(f"scope must be one of {format_list(get_args(AnnotationScope))}, got {scope!r:.80}.")
        if region is not None and scope != "local":
            raise InputError(f"region needs scope='local', got scope={scope!r}.")
        unreviewed_values = frozenset(get_choice("class", name, self._model.labels) for name in unreviewed_classes)
        annotations = self._parse(annotation_input, loaded_scan)
        scan_id = self._scans.get_scan_id(loaded_scan)
        # Background that covers fewer classes than this request is not repeated by it, and must not bound its regions.
        records = drop_partial_background(self._store.list_records(scan_id), except_values=unreviewed_values)
        # Only viewers resend points. A client that asks for a correction means each one.
        if scope != "local":
            in_effect = self._collect_voxels_in_effect(loaded_scan, annotations.points, records)
            annotations = _exclude_repeats(annotations, records, annotator_id, in_effect)
        if not annotations:
            return None

        is_answer = self._find_answers(loaded_scan, annotations, scope)
        if region is None:
            corrections = Annotations(annotations.points[~is_answer], annotations.labels[~is_answer])
            region = self._grow_region(loaded_scan, corrections, records)
        else:
            region = self._parse(region, loaded_scan)
        is_correction = scope != "global" and not is_answer.any()
        return self._store.add(
            scan_id,
            annotations,
            annotator_id,
            region=region,
            is_correction=is_correction,
            unreviewed_values=unreviewed_values,
        )

    def list_summaries(self, loaded_scan: LoadedScan) -> list[AnnotationSummary]:
        """Return all requests on `loaded_scan`, oldest first."""
        records = self._store.list_records(self._scans.get_scan_id(loaded_scan), include_undone=True)
        return [self._summarize(record) for record in records]

    def _parse(self, annotation_input: AnnotationInput, loaded_scan: LoadedScan) -> Annotations:
        if isinstance(annotation_input, Mapping):
            annotation_input = Annotations.from_mapping(annotation_input, self._model.labels)
        if not isinstance(annotation_input, Annotations):
            raise InputError(
                f"annotations must map label names to lists of [i, j, k] voxel indices, got {annotation_input!r:.80}."
            )
        return annotation_input.validate(loaded_scan.scan.shape, self._model.values)

    def _collect_voxels_in_effect(
        self, loaded_scan: LoadedScan, points: np.ndarray, records: list[AnnotationRecord]
    ) -> Annotations:
        """Return what `records` set, in order. At `points`, shape (N, 3), a label overrides the records before it."""
        label = self._label_store.find_label(self._scans.get_scan_id(loaded_scan))
        if label is None:
            return Annotations.concatenate(record.voxels for record in records)
        mask = self._label_store.load_mask(label.id, loaded_scan.scan.shape)
        missing_values = frozenset(self._model.labels.values()) - frozenset(np.unique(mask).tolist())
        label_voxels = Annotations(points, mask[tuple(points.T)], missing_values)
        later_voxels = [record.voxels for record in records if record.id > label.last_annotation_id]
        return Annotations.concatenate([label_voxels, *later_voxels])

    def _find_answers(self, loaded_scan: LoadedScan, annotations: Annotations, scope: AnnotationScope) -> np.ndarray:
        """Return whether each point is an answer, shape (N,)."""
        if scope != "auto" or len(annotations) == 0:
            return np.full(len(annotations), scope == "global")
        box_mask = draw_boxes(self._segmenter.list_pending_queries(loaded_scan), loaded_scan.scan.shape)
        is_answer = box_mask[tuple(annotations.points.T)]
        is_dense_label = np.count_nonzero(~is_answer) > MAX_CORRECTION_POINTS
        return is_answer | is_dense_label

    def _grow_region(
        self, loaded_scan: LoadedScan, corrections: Annotations, records: list[AnnotationRecord]
    ) -> Annotations:
        if not corrections or loaded_scan.volume is None:
            return Annotations()
        mask = self._segmenter.segment(loaded_scan, 0, allow_outdated=True).mask
        corrected_mask = apply_correction(mask, corrections, loaded_scan.scan, protected=merge_points(records))
        return Annotations.from_mask(corrected_mask, np.argwhere(corrected_mask != mask))

    def _summarize(self, record: AnnotationRecord) -> AnnotationSummary:
        annotations = record.annotations
        labels = {**self._model.labels, BACKGROUND: 0}
        counts = np.bincount(annotations.labels, minlength=max(labels.values()) + 1)
        return AnnotationSummary(
            id=record.id,
            annotator_id=record.annotator_id,
            created_at=record.created_at,
            point_counts={name: int(counts[value]) for name, value in labels.items() if counts[value]},
            absent_labels=[name for name, value in labels.items() if value in annotations.absent],
            first_point=tuple(annotations.points[0].tolist()) if len(annotations) else None,
            is_correction=record.is_correction,
            is_undone=record.is_undone,
        )


def _exclude_repeats(
    annotations: Annotations, records: list[AnnotationRecord], annotator_id: str, in_effect: Annotations
) -> Annotations:
    history = Annotations.concatenate(record.annotations for record in records)
    annotator_records = [record for record in records if record.annotator_id == annotator_id]
    annotator_history = Annotations.concatenate(record.annotations for record in annotator_records)
    return annotations.exclude_stored(history, annotator_history, in_effect)
