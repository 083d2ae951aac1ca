"""Composing what an annotator sees: a label or a prediction, with the annotations applied."""

import threading
from dataclasses import replace

import numpy as np
from cachetools import LRUCache

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask
from adaptlabel.engine.answer_preview import AnswerPreview
from adaptlabel.engine.partial_background import resolve_background
from adaptlabel.engine.prediction_cache import CacheEntry, PredictionCache
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.engine.round_timer import RoundTimer
from adaptlabel.engine.scan_cache import LoadedScan, ScanCache
from adaptlabel.engine.trainer import Trainer
from adaptlabel.methods.base import CaseInput, OnlineMethod, Predictor
from adaptlabel.storage.annotation_store import AnnotationRecord, merge_points, merge_voxels
from adaptlabel.storage.label_store import LabelRevision
from adaptlabel.storage.served_mask_store import ServedMask
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.formatting import format_list

DEFAULT_QUERY_COUNT = 16
MAX_PENDING_QUERY_SCANS = 256
MAX_PENDING_QUERIES_PER_SCAN = 2000
BLANK_SCAN_DIAGNOSTICS = PredictionDiagnostics(warning="The scan is blank: all of its voxels are equal.")


class Segmenter:
    """Builds the results of `method` from `predictions` and `stores`. It never trains, and never waits for it.

    While `timer` says that the model is slow, answers are applied locally until they are learned. The predicted mask is
    then also stored, so that no annotation waits for the network after a restart or an eviction from the cache.
    """

    def __init__(
        self,
        method: Predictor,
        stores: Stores,
        scans: ScanCache,
        predictions: PredictionCache,
        trainer: Trainer,
        timer: RoundTimer,
    ) -> None:
        self._timer = timer
        self._preview = AnswerPreview()
        self._method = method
        self._stores = stores
        self._scans = scans
        self._predictions = predictions
        self._trainer = trainer
        self._pending_queries = LRUCache[int, list[QueryPatch]](MAX_PENDING_QUERY_SCANS)
        self._pending_queries_lock = threading.Lock()

    def segment(
        self,
        loaded_scan: LoadedScan,
        query_count: int,
        *,
        use_label: bool = True,
        allow_outdated: bool = False,
        needs_logits: bool = False,
    ) -> SegmentationResult:
        """Return the result for `loaded_scan`.

        Args:
            loaded_scan: The case.
            query_count: The maximum number of query patches.
            use_label: Whether the case's label, if it has one, takes the place of the prediction.
            allow_outdated: Whether the cached prediction of an earlier model version will do.
            needs_logits: Whether the result must have a `cached_prediction`, so that a stored mask will not do.
        """
        scan_id = self._scans.get_scan_id(loaded_scan)
        with self._stores.lock:
            revision = self._stores.labels.find_latest(scan_id) if use_label else None
            records = self._stores.annotations.list_records(scan_id)
            learned_id = self._stores.versions.get_last_learned_id(scan_id)
            learning = self._trainer.get_progress(scan_id)
            is_slow = self._timer.is_slow and self._trainer.is_enabled
            # A new model version must not change the mask under a correction, nor make an answer wait for a pass.
            if learning is not None and (is_slow or not self._trainer.has_pending_answers(scan_id)):
                allow_outdated = True

        if revision is not None and revision.has_mask:
            result = self._show_label(loaded_scan, revision, records)
        elif loaded_scan.volume is None:
            mask = merge_voxels(records).apply_to_mask(np.zeros(loaded_scan.scan.shape, np.uint8))
            result = SegmentationResult(mask, [], BLANK_SCAN_DIAGNOSTICS)
        else:
            entry = self._predictions.find(scan_id, allow_outdated=allow_outdated)
            may_show_stored = is_slow and allow_outdated and not needs_logits
            if may_show_stored and (stored := self._find_stored_prediction(loaded_scan, scan_id, entry)):
                result = self._show_stored_prediction(loaded_scan, scan_id, stored, records, query_count)
            else:
                entry = entry or self._predictions.get(loaded_scan, scan_id, allow_outdated=allow_outdated)
                result = self._show_prediction(loaded_scan, scan_id, entry, records, query_count)
        result = replace(
            result,
            revision_id=revision.id if revision else 0,
            last_annotation_id=records[-1].id if records else 0,
            learned_annotation_id=learned_id,
            learning=learning,
        )
        return add_warning(result, loaded_scan.scan.warning)

    def segment_with_predictor(self, loaded_scan: LoadedScan, predictor: Predictor) -> SegmentationResult:
        """Return the result of `predictor` for `loaded_scan`, without labels, annotations or learned weights."""
        if loaded_scan.volume is None:
            return SegmentationResult(np.zeros(loaded_scan.scan.shape, np.uint8), [], BLANK_SCAN_DIAGNOSTICS)
        case = CaseInput(loaded_scan.scan.fingerprint, loaded_scan.volume)
        cached = self._predictions.predict(predictor, loaded_scan.case_id, case, {})
        result = SegmentationResult(cached.mask, [], cached.prediction.diagnostics, cached)
        return add_warning(result, loaded_scan.scan.warning)

    def list_pending_queries(self, loaded_scan: LoadedScan) -> list[QueryPatch]:
        """Return the query patches that were handed out for `loaded_scan`. A case with a label has none."""
        scan_id = self._scans.get_scan_id(loaded_scan)
        if self._stores.labels.find_label(scan_id) is not None:
            return []
        with self._pending_queries_lock:
            patches = self._pending_queries.get(scan_id)
        if patches is None:
            # After a restart, the client holds the frames that it was sent, or the default queries.
            served_masks = self._stores.served_masks.list_recent(scan_id, loaded_scan.scan.shape)
            patches = [patch for served_mask in served_masks for patch in served_mask.framed_patches]
            if prediction := self._stores.served_masks.find_prediction(scan_id, loaded_scan.scan.shape):
                patches += prediction.framed_patches
            patches += self.segment(loaded_scan, DEFAULT_QUERY_COUNT, allow_outdated=True).query_patches
            self._add_pending_queries(scan_id, patches)
        return patches

    def _show_label(
        self, loaded_scan: LoadedScan, label: LabelRevision, records: list[AnnotationRecord]
    ) -> SegmentationResult:
        label_mask = self._stores.labels.load_mask(label.id, loaded_scan.scan.shape)
        records = resolve_background(records, label_mask, loaded_scan.scan)
        mask = merge_voxels(records, label.last_annotation_id).apply_to_mask(label_mask)
        diagnostics = PredictionDiagnostics(version=label.version_id or 0).model_copy(update={"needs_queries": False})
        result = SegmentationResult(mask, [], self._add_absent_labels(diagnostics, merge_points(records)), label=label)
        if unreviewed_names := self._stores.labels.list_unreviewed_names(label.id):
            names = format_list(unreviewed_names)
            return add_warning(result, f"The label was made without {names}. Complete it, and approve it again.")
        return result

    def _show_prediction(
        self,
        loaded_scan: LoadedScan,
        scan_id: int,
        entry: CacheEntry,
        records: list[AnnotationRecord],
        query_count: int,
    ) -> SegmentationResult:
        cached = entry.cached_prediction
        records = resolve_background(records, cached.mask, loaded_scan.scan)
        points = merge_points(records)
        voxels = merge_voxels(records) if any(record.region for record in records) else points
        cached = replace(cached, case=replace(cached.case, annotations=points))
        diagnostics = self._add_absent_labels(cached.prediction.diagnostics, points)
        if not isinstance(self._method, OnlineMethod):
            return SegmentationResult(voxels.apply_to_mask(cached.mask), [], diagnostics, cached)

        query_patches = cached.select_queries(query_count)
        learned_id = entry.training_round.last_annotation_id if entry.training_round else 0
        prediction = ServedMask(cached.mask, (), cached.mask_version_id, learned_id)
        if query_count:
            pending_patches = self._add_pending_queries(scan_id, query_patches)
            if self._timer.is_slow:
                self._stores.served_masks.save_prediction(scan_id, replace(prediction, framed_patches=pending_patches))
        mask = self._preview_answers(loaded_scan, scan_id, prediction, records)
        diagnostics = diagnostics.model_copy(update={"version": cached.mask_version_id})
        return SegmentationResult(self._method.apply_annotations(mask, voxels), query_patches, diagnostics, cached)

    def _find_stored_prediction(
        self, loaded_scan: LoadedScan, scan_id: int, entry: CacheEntry | None
    ) -> ServedMask | None:
        """Return the newest predicted mask in the store with its query patches, unless `entry` is as good."""
        if entry is not None and entry.training_round is not None:
            return None
        versions = self._stores.versions
        shape = loaded_scan.scan.shape
        with self._stores.lock:
            prediction = self._stores.served_masks.find_prediction(scan_id, shape)
            if entry is not None:
                # While a case is learned again from the start, `entry` is its initial prediction.
                return prediction if prediction and prediction.last_annotation_id else None
            patches = prediction.framed_patches if prediction else ()
            if pinned := versions.find_pinned_mask(scan_id, shape):
                return ServedMask(pinned.mask, patches, pinned.version_id, pinned.last_annotation_id)
            training_round = versions.find_round(scan_id)
            if training_round and (mask := versions.load_round_mask(training_round, shape)) is not None:
                return ServedMask(mask, patches, training_round.version_id, training_round.last_annotation_id)
        return prediction

    def _show_stored_prediction(
        self,
        loaded_scan: LoadedScan,
        scan_id: int,
        prediction: ServedMask,
        records: list[AnnotationRecord],
        query_count: int,
    ) -> SegmentationResult:
        """Selecting new queries needs the logits, so the unanswered ones are asked again."""
        records = resolve_background(records, prediction.mask, loaded_scan.scan)
        points = merge_points(records)
        is_annotated = points.build_annotated_mask(loaded_scan.scan.shape)
        open_patches = [patch for patch in prediction.framed_patches if not is_annotated[patch.region].any()]
        mask = self._preview_answers(loaded_scan, scan_id, prediction, records)
        diagnostics = self._add_absent_labels(PredictionDiagnostics(version=prediction.version_id), points)
        return SegmentationResult(merge_voxels(records).apply_to_mask(mask), open_patches[:query_count], diagnostics)

    def _preview_answers(
        self, loaded_scan: LoadedScan, scan_id: int, prediction: ServedMask, records: list[AnnotationRecord]
    ) -> Mask:
        if not self._timer.is_slow or not self._trainer.is_pending(scan_id):
            return prediction.mask
        later_records = [record for record in records if record.id > prediction.last_annotation_id]
        answers = [record for record in later_records if not record.is_correction]
        return self._preview.apply_answers(scan_id, loaded_scan.scan, prediction.mask, prediction.version_id, answers)

    def _add_absent_labels(self, diagnostics: PredictionDiagnostics, annotations: Annotations) -> PredictionDiagnostics:
        """The method does not know of an absence that it has yet to learn."""
        if not annotations.absent:
            return diagnostics
        reported_names = diagnostics.absent_labels or []
        labels = self._method.model.labels
        names = [name for name, value in labels.items() if value in annotations.absent or name in reported_names]
        return diagnostics.model_copy(update={"absent_labels": names})

    def _add_pending_queries(self, scan_id: int, patches: list[QueryPatch]) -> list[QueryPatch]:
        with self._pending_queries_lock:
            distinct_patches = dict.fromkeys([*patches, *self._pending_queries.get(scan_id, [])])
            self._pending_queries[scan_id] = list(distinct_patches)[:MAX_PENDING_QUERIES_PER_SCAN]
            return self._pending_queries[scan_id]


def add_warning(result: SegmentationResult, warning: str | None) -> SegmentationResult:
    """Return `result` with `warning`, if there is one, appended to the warning in its diagnostics."""
    if not warning:
        return result
    text = " ".join(filter(None, [result.diagnostics.warning, warning]))
    return replace(result, diagnostics=result.diagnostics.model_copy(update={"warning": text}))
