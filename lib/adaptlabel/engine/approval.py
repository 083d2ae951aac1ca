"""The two ways in which a mask becomes a label: approving what was served, and submitting a viewer's edit."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from adaptlabel.data.scan import Mask
from adaptlabel.engine.annotation_recorder import AnnotationRecorder
from adaptlabel.engine.arguments import check_annotator_id, check_row_id, parse_mask
from adaptlabel.engine.label_files import FINAL_TAG
from adaptlabel.engine.labels import LabelDraft, LabelManager
from adaptlabel.engine.learning_progress import LearningProgress
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.engine.scan_cache import LoadedScan, ScanCache
from adaptlabel.engine.scheduler import Scheduler
from adaptlabel.engine.segmenter import Segmenter
from adaptlabel.engine.submission import interpret_submission
from adaptlabel.io.viewer_segmentation import ViewerSegmentation
from adaptlabel.models.source_model import SourceModel
from adaptlabel.storage.label_store import LabelRevision, RevisionKind
from adaptlabel.storage.served_mask_store import ServedMask
from adaptlabel.storage.stores import Stores
from adaptlabel.utils.errors import AdaptationError, InputError, NotFoundError


@dataclass(frozen=True)
class SubmissionResult:
    """The outcome of a Submit.

    Attributes:
        revision: The new label, or None if the tag was not `final`.
        annotated_voxel_count: The voxels that count as annotations.
        warning: Why learning from them failed, if it did. The label is stored all the same.
        learning: The progress on them, if they are learned in the background.
    """

    revision: LabelRevision | None
    annotated_voxel_count: int = 0
    warning: str | None = None
    learning: LearningProgress | None = None


class ApprovalService:
    """Turns masks into label revisions. The methods of `AdaptationEngine` that call it describe the parameters."""

    def __init__(
        self,
        model: SourceModel,
        stores: Stores,
        scans: ScanCache,
        segmenter: Segmenter,
        recorder: AnnotationRecorder,
        scheduler: Scheduler,
        labels: LabelManager,
    ) -> None:
        self._model = model
        self._stores = stores
        self._scans = scans
        self._segmenter = segmenter
        self._recorder = recorder
        self._scheduler = scheduler
        self._labels = labels

    def record_served_mask(
        self,
        loaded_scan: LoadedScan,
        result: SegmentationResult,
        method_name: str,
        annotator_id: str,
        response_mask: Mask | None,
        *,
        framed: bool,
    ) -> str:
        """Record that `result` was served, and return its mask's digest."""
        check_annotator_id(annotator_id)
        scan_id = self._scans.get_scan_id(loaded_scan)
        patches = result.query_patches if framed else ()
        served_mask = ServedMask(result.mask, patches, result.diagnostics.version, result.last_annotation_id)
        with self._stores.transaction():
            self._stores.labels.record_view(scan_id, annotator_id, result.revision_id)
            return self._stores.served_masks.add(scan_id, method_name, served_mask, response_mask)

    def get_served_mask(self, loaded_scan: LoadedScan, mask_digest: str) -> ServedMask:
        """Return the mask with `mask_digest` that was served for `loaded_scan`."""
        scan_id = self._scans.get_scan_id(loaded_scan)
        served_masks = self._stores.served_masks.list_recent(scan_id, loaded_scan.scan.shape, str(mask_digest))
        if not served_masks:
            raise NotFoundError(
                f"No mask with mask_digest={mask_digest!r:.80} was served for case {loaded_scan.case_id!r}. "
                "Open the case again."
            )
        return served_masks[0]

    def approve(
        self,
        loaded_scan: LoadedScan,
        annotator_id: str,
        mask: Any,
        mask_digest: str | None,
        base_revision_id: int | None,
        last_annotation_id: int | None,
    ) -> LabelRevision:
        """Make `mask`, the served mask with `mask_digest`, or else the current one, the label of `loaded_scan`."""
        if last_annotation_id is not None:
            check_row_id("last_annotation_id", last_annotation_id)
        if mask is not None and mask_digest is not None:
            raise InputError(f"Give mask or mask_digest, not both. Got mask_digest={mask_digest!r:.80}.")
        if mask is not None:
            mask = parse_mask(mask, loaded_scan.scan.shape, self._model.values)
            version_id = self._stores.served_masks.find_last_version_id(self._scans.get_scan_id(loaded_scan))
        else:
            served_mask = self.get_served_mask(loaded_scan, mask_digest) if mask_digest else self._segment(loaded_scan)
            mask = served_mask.mask
            version_id = served_mask.version_id
            last_annotation_id = served_mask.last_annotation_id
        draft = LabelDraft(RevisionKind.APPROVED, mask, annotator_id, base_revision_id, version_id, last_annotation_id)
        return self._labels.add_revision(loaded_scan, draft)

    def submit(
        self,
        loaded_scan: LoadedScan,
        segmentation: ViewerSegmentation,
        annotator_id: str,
        tag: str,
        base_revision_id: int | None,
        *,
        fully_annotated: bool,
    ) -> SubmissionResult:
        """Store `segmentation` as the label of `loaded_scan`, and learn from its edits."""
        shape = loaded_scan.scan.shape
        parse_mask(segmentation.mask, shape, self._model.values)
        scan_id = self._scans.get_scan_id(loaded_scan)
        served_masks = self._stores.served_masks.list_recent(scan_id, shape)
        # A viewer may also have downloaded the label file.
        if label := self._stores.labels.find_label(scan_id):
            served_masks.insert(0, ServedMask(self._stores.labels.load_mask(label.id, shape), (), label.version_id))
        submission = interpret_submission(
            segmentation, served_masks, loaded_scan.slice_axis, fully_annotated=fully_annotated
        )
        if tag != FINAL_TAG:
            self._labels.write_file(loaded_scan, submission.mask, tag)
            return SubmissionResult(None)

        def store_annotations() -> None:
            self._recorder.store(loaded_scan, submission.annotations, annotator_id, "global")

        draft = LabelDraft(
            RevisionKind.SUBMITTED, submission.mask, annotator_id, base_revision_id, submission.version_id
        )
        revision = self._labels.add_revision(loaded_scan, draft, store_annotations)
        try:
            self._scheduler.adapt(loaded_scan)
        except AdaptationError as error:
            return SubmissionResult(revision, len(submission.annotations), str(error))
        return SubmissionResult(revision, len(submission.annotations))

    def _segment(self, loaded_scan: LoadedScan) -> ServedMask:
        # Stored answers are applied to the mask even if learning from them fails.
        with suppress(AdaptationError):
            self._scheduler.adapt_to_answers(loaded_scan)
        # The cached prediction is the one that was last shown, even if the model has learned other cases since.
        result = self._segmenter.segment(loaded_scan, 0, allow_outdated=True)
        return ServedMask(result.mask, (), result.diagnostics.version, result.last_annotation_id)
