"""The use cases: segment, annotate, learn, approve. The server, the command line and simulations all drive these."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Mask
from adaptlabel.engine.annotation_recorder import (
    AnnotationInput,
    AnnotationRecorder,
    AnnotationScope,
    AnnotationSummary,
)
from adaptlabel.engine.approval import ApprovalService, SubmissionResult
from adaptlabel.engine.archive_uploader import ArchiveUploader
from adaptlabel.engine.arguments import check_annotator_id, check_query_count, check_row_id, check_seconds, check_wait
from adaptlabel.engine.background_worker import BackgroundThreads
from adaptlabel.engine.case_catalog import CaseCatalog
from adaptlabel.engine.label_files import FINAL_TAG, LabelFiles
from adaptlabel.engine.label_synchronizer import LabelSynchronizer
from adaptlabel.engine.labels import LabelManager
from adaptlabel.engine.learning_progress import LearningProgress
from adaptlabel.engine.leases import LeaseTable
from adaptlabel.engine.maintenance import ForgetResult, Maintenance
from adaptlabel.engine.policy_search import PolicySearchRunner
from adaptlabel.engine.prediction_cache import PredictionCache
from adaptlabel.engine.replay_buffer import StoredReplayBuffer
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.engine.round_timer import RoundTimer
from adaptlabel.engine.scan_cache import Case, LoadedScan, ScanCache
from adaptlabel.engine.scheduler import Scheduler
from adaptlabel.engine.segmenter import DEFAULT_QUERY_COUNT, Segmenter, add_warning
from adaptlabel.engine.shift_scorer import ShiftScorer
from adaptlabel.engine.trainer import Trainer
from adaptlabel.engine.worklist import Worklist
from adaptlabel.io.scan_sources import FileListSource, ScanSource
from adaptlabel.io.viewer_segmentation import ViewerSegmentation
from adaptlabel.methods.base import OnlineMethod, Predictor, ReplayBuffer, TensorDict
from adaptlabel.models.network import Weights
from adaptlabel.storage.label_store import LabelRevision
from adaptlabel.storage.serialization import pack_state, unpack_state
from adaptlabel.storage.stores import Stores
from adaptlabel.storage.version_store import VersionSummary
from adaptlabel.utils.errors import AdaptationError, InputError, get_choice
from adaptlabel.utils.formatting import format_list

if TYPE_CHECKING:
    from adaptlabel.io.dicomweb import DicomWebSource


class AdaptationEngine:
    """Adapts one model to one collection of scans. It is a context manager, and safe to share between threads.

    `case` is a case id, a `LoadedScan`, or an image from outside the studies: a `Path`, a `Scan` or a `MetaTensor`.
    A bad argument raises `InputError`.

    Args:
        method: The method, with its source model.
        scan_source: Where the cases are.
        state_directory: Where everything is stored. With None, nothing is.
        frozen: Whether annotations are stored and shown, but not learned.
        studies: The location of `scan_source`, recorded so that later commands can reopen it.
        series_filter: The options that select its series, recorded with it.
        label_directory: The directory whose `final/` mirrors the labels. With None, no label file is touched.
        archive: Where approved labels are sent.
        initial_state: What `export_shared_state` returned in another engine, to start from.

    Attributes:
        labels: The history of each case's label.
        worklist: The cases, their status and their leases.
    """

    def __init__(
        self,
        method: Predictor,
        scan_source: ScanSource | None = None,
        state_directory: Path | None = None,
        *,
        frozen: bool = False,
        studies: str = "",
        series_filter: Mapping[str, Any] | None = None,
        label_directory: Path | None = None,
        archive: "DicomWebSource | None" = None,
        initial_state: bytes | None = None,
    ) -> None:
        self.method = method
        self.model = model = method.model
        self.frozen = frozen
        self.scan_source = FileListSource({}) if scan_source is None else scan_source
        self._is_closed = False
        self._timer = timer = RoundTimer(method, state_directory)
        self._threads = threads = BackgroundThreads(pauses_rounds=lambda: timer.is_slow)

        self._stores = stores = Stores(state_directory, model, method.name, studies, series_filter)
        if initial_state is not None:
            stores.versions.add_initial_state(unpack_state(initial_state, model.device.torch_device))
        self._notice = self._describe_configuration_change()
        self._scans = scans = ScanCache(model, self.scan_source, stores.scans)
        self._policy_search = PolicySearchRunner(stores.policies, frozen=frozen)
        predictions = PredictionCache(method, stores, self._policy_search, timer, frozen=frozen)
        self._trainer = trainer = Trainer(method, stores, scans, predictions, threads, timer, frozen=frozen)
        self._maintenance = Maintenance(stores, scans, trainer)
        self._segmenter = Segmenter(method, stores, scans, predictions, trainer, timer)
        self._recorder = AnnotationRecorder(model, stores, scans, self._segmenter)

        files = None if label_directory is None else LabelFiles(label_directory, self.scan_source)
        self._synchronizer = LabelSynchronizer(stores, scans, files)
        self._uploader = None if archive is None else ArchiveUploader(archive, model.name, stores, scans)
        self.labels = LabelManager(stores, scans, files, self._synchronizer, self._uploader)

        leases = LeaseTable()
        self._scorer = ShiftScorer(model, scans, stores.shifts)
        catalog = CaseCatalog(stores, scans, files, self._synchronizer, trainer, self._scorer, leases)
        self.worklist = Worklist(stores, self.scan_source, model.labels, catalog, self._scorer, leases, threads, timer)
        self._scheduler = scheduler = Scheduler(method, scans, predictions, trainer, self.worklist, threads, timer)
        self._approval = ApprovalService(model, stores, scans, self._segmenter, self._recorder, scheduler, self.labels)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *exception_details: object) -> None:
        if exception_type is None:
            self.close()
        else:
            self._release()

    # Scans

    def load_scan(self, case: Case) -> LoadedScan:
        """Return `case`, read and preprocessed. Recent cases are cached."""
        if self._is_closed:
            raise InputError("The engine is closed.")
        return self._scans.load(case)

    def read_scan(self, case_id: str, path: Path | None = None) -> LoadedScan:
        """Return `case_id` without caching it. `path` gives a file from outside the studies."""
        return self._scans.read(case_id, path)

    def add_case(self, case_id: str, image_path: Path) -> None:
        """Copy `image_path` into the studies as `case_id`. Annotations already given on that image are kept."""
        self._scans.add_case(case_id, image_path)
        self._load_synchronized(case_id)
        self.refresh()

    # Segmenting

    def segment_case(
        self,
        case: Case,
        *,
        query_count: int = DEFAULT_QUERY_COUNT,
        process_pending: bool = True,
        use_label: bool = True,
    ) -> SegmentationResult:
        """Return the mask of `case`, with all of its annotations applied, and its next queries.

        Args:
            case: The case.
            query_count: The maximum number of query patches.
            process_pending: Whether a new case first waits for overdue training on earlier ones. It never does if the
                model is slow, or after `start_background_work`.
            use_label: Whether a case with a label shows that label rather than a prediction. It then has no queries.
        """
        check_query_count(query_count)
        loaded_scan = self.load_scan(case)
        file_error = self._synchronizer.synchronize(loaded_scan)
        is_new = not self._stores.annotations.get_last_id(self._scans.get_scan_id(loaded_scan))
        if process_pending and is_new:
            self._scheduler.process_overdue_work()
        with self._threads.prioritize_request():
            result = self._segmenter.segment(loaded_scan, int(query_count), use_label=use_label)
        return add_warning(result, file_error and f"The case's label file cannot be opened. {file_error}")

    def segment_with_predictor(self, case: Case, predictor: Predictor) -> SegmentationResult:
        """Return the mask that `predictor` alone gives for `case`: no label, annotation or learned weight is used."""
        with self._threads.prioritize_request():
            return self._segmenter.segment_with_predictor(self.load_scan(case), predictor)

    def compute_heatmap(
        self, case: Case, kind: Literal["uncertainty", "saliency"], predictor: Predictor | None = None
    ) -> np.ndarray:
        """Return the heatmap `kind` of `case`, shape (I, J, K), for `predictor` or else for the engine's method."""
        functions = {
            "uncertainty": SegmentationResult.compute_uncertainty,
            "saliency": SegmentationResult.compute_saliency,
        }
        compute = get_choice("kind", kind, functions)
        with self._threads.prioritize_request():
            if predictor is None:
                return compute(self._segmenter.segment(self.load_scan(case), 0, use_label=False, needs_logits=True))
            return compute(self.segment_with_predictor(case, predictor))

    # Annotating

    def annotate_case(
        self,
        case: Case,
        annotations: AnnotationInput,
        *,
        annotator_id: str = "",
        scope: AnnotationScope = "auto",
        query_count: int = DEFAULT_QUERY_COUNT,
        wait: bool | None = None,
    ) -> SegmentationResult:
        """Store `annotations`, learn from them, and return the new result with up to `query_count` queries.

        `store_annotations` describes `case`, `annotations`, `annotator_id` and `scope`, and `adapt_to_case` describes
        `wait`. The result's `learning` says whether learning goes on.

        Raises:
            AdaptationError: If learning fails. The annotations stay stored.
        """
        check_query_count(query_count)
        check_wait(wait)
        loaded_scan = self.load_scan(case)
        annotation_id = self.store_annotations(loaded_scan, annotations, annotator_id=annotator_id, scope=scope)
        self.adapt_to_case(loaded_scan, wait=wait, annotation_id=annotation_id)
        return self.segment_case(loaded_scan, query_count=query_count)

    def store_annotations(
        self,
        case: Case,
        annotations: AnnotationInput,
        *,
        annotator_id: str = "",
        scope: AnnotationScope = "auto",
        region: Annotations | None = None,
        unreviewed_classes: Collection[str] = (),
    ) -> int | None:
        """Store annotations without learning them, and without waiting for any training.

        Args:
            case: The case.
            annotations: `Annotations`, or voxel indices by class name, such as
                `{"liver": [[60, 70, 12]], "background": [[5, 5, 12]], "absent": ["spleen"]}`.
            annotator_id: Their author.
            scope: With "auto", a point in a query patch that was handed out is an answer, which may improve the whole
                mask. Any other is a correction, which changes only the region that it touches. "global" makes all
                points answers, and "local" makes all corrections.
            region: With scope "local", the voxels to change beside the points, in place of a grown region.
            unreviewed_classes: The names of classes that the author did not look for, and that may therefore lie in
                their background.

        Returns:
            The id for `undo_annotation`, or None if the annotations only repeat stored ones.
        """
        check_annotator_id(annotator_id)
        with self._threads.prioritize_request():
            loaded_scan = self._load_synchronized(case)
            return self._recorder.store(loaded_scan, annotations, annotator_id, scope, region, unreviewed_classes)

    def list_annotations(self, case: Case) -> list[AnnotationSummary]:
        """Return the annotations of `case`, oldest first, also the undone ones."""
        return self._recorder.list_summaries(self.load_scan(case))

    def undo_annotation(
        self, case: Case, *, annotator_id: str = "", annotation_id: int | None = None, adapt: bool = True
    ) -> bool:
        """Undo one annotation. If it was learned, the case is learned again without it. A label stays as it is.

        Args:
            case: The case.
            annotator_id: Whose newest annotation to undo, if `annotation_id` is None.
            annotation_id: The annotation to undo, whoever gave it.
            adapt: Whether to learn the case again as `adapt_to_case` does, rather than always in the background.

        Returns:
            Whether there was such an annotation in effect.
        """
        check_annotator_id(annotator_id)
        loaded_scan = self.load_scan(case)
        scan_id = self._scans.get_scan_id(loaded_scan)
        if annotation_id is None:
            annotation_id = self._stores.annotations.get_last_id(scan_id, annotator_id)
        check_row_id("annotation_id", annotation_id)
        was_learned = annotation_id <= self._stores.versions.get_last_learned_id(scan_id)
        if not self._trainer.undo(scan_id, int(annotation_id)):
            return False
        if was_learned and adapt:
            # The undo stands even if learning fails, and the status reports the failure.
            with suppress(AdaptationError):
                self.adapt_to_case(loaded_scan)
        elif was_learned:
            self.schedule_adaptation()
        return True

    # Learning

    @property
    def max_wait_seconds(self) -> float:
        """A model whose round is expected to take this long is *slow*: no call waits for its training unasked.

        It is infinite at first. Such an engine learns everything inside its calls, until `start_background_work`.
        """
        return self._timer.max_wait_seconds

    @max_wait_seconds.setter
    def max_wait_seconds(self, seconds: float) -> None:
        check_seconds("max_wait_seconds", seconds)
        self._timer.max_wait_seconds = seconds

    @property
    def is_slow(self) -> bool:
        """Whether rounds are expected to take `max_wait_seconds`, and so run in the background."""
        return self._trainer.is_enabled and self._timer.is_slow

    def adapt_to_case(
        self,
        case: Case,
        *,
        apply_corrections: bool = False,
        wait: bool | None = None,
        annotation_id: int | None = None,
    ) -> None:
        """Learn the stored annotations of `case`, now or in the background.

        Args:
            case: The case.
            apply_corrections: Whether its corrections become answers, and so may change its whole mask.
            wait: Whether to return only when they are learned. With None, the call waits for answers unless the model
                is slow, and does not wait for corrections.
            annotation_id: What the caller has just stored. A correction does not wait for earlier answers either.

        Raises:
            AdaptationError: If learning fails. The last good version keeps serving.
        """
        check_wait(wait)
        loaded_scan = self.load_scan(case)
        if apply_corrections:
            self._trainer.convert_corrections_to_answers(self._scans.get_scan_id(loaded_scan))
            annotation_id = None
        self._scheduler.adapt(loaded_scan, wait=wait, annotation_id=annotation_id)

    def get_learning_progress(self, case: "Case | None" = None) -> LearningProgress | None:
        """Return the progress on `case`, or by default on the case that is learned now or next, if it is pending."""
        scan_id = None if case is None else self._scans.get_scan_id(self.load_scan(case))
        return self._trainer.get_progress(scan_id)

    def schedule_adaptation(self) -> None:
        """Have the background learn all stored annotations. Those stored during a round form the next one."""
        self._threads.adaptation.wake()

    def finish_case(self, case: Case) -> None:
        """Let a method that needs no annotations adapt to `case`. No label is stored."""
        self._trainer.adapt_unsupervised(self.load_scan(case))

    def consolidate(self) -> bool:
        """Learn what is pending, then train on all cases, which helps later ones. Return whether that was due."""
        self._trainer.process_all_annotations()
        return self._trainer.consolidate()

    # Approving

    def record_served_mask(
        self,
        case: Case,
        result: SegmentationResult,
        *,
        method_name: str,
        annotator_id: str = "",
        framed: bool = False,
        response_mask: Mask | None = None,
    ) -> str:
        """Record a mask that goes to a client, for approvals, Submit and tracing, and return its digest.

        Args:
            case: The case.
            result: What is served.
            method_name: The name under which the client asked for it.
            annotator_id: Who receives it.
            framed: Whether the query patches are framed in what is sent.
            response_mask: What is sent, if that differs from `result.mask`.
        """
        loaded_scan = self.load_scan(case)
        return self._approval.record_served_mask(
            loaded_scan, result, method_name, annotator_id, response_mask, framed=framed
        )

    def get_served_mask(self, case: Case, mask_digest: str) -> Mask:
        """Return the mask of `case` for which `record_served_mask` returned `mask_digest`."""
        return self._approval.get_served_mask(self.load_scan(case), mask_digest).mask

    def approve_case(
        self,
        case: Case,
        *,
        annotator_id: str = "",
        mask: Any = None,
        mask_digest: str | None = None,
        base_revision_id: int | None = None,
        last_annotation_id: int | None = None,
    ) -> LabelRevision:
        """Store a mask as the label of `case`, write its file, and queue it for the archive.

        Args:
            case: The case.
            annotator_id: Who approves it.
            mask: The label, an array or a tensor of shape (I, J, K). The default is the case's current mask.
            mask_digest: Approves that served mask instead.
            base_revision_id: The `revision_id` of the result that the approval builds on. The default is that of the
                last mask served to `annotator_id`.
            last_annotation_id: The newest annotation that `mask` includes. The default is the newest of all.

        Raises:
            ConflictError: If the label has changed since. The mask is kept as a rejected revision.
        """
        loaded_scan = self._load_synchronized(case)
        with self._threads.idle.suspend():
            revision = self._approval.approve(
                loaded_scan, annotator_id, mask, mask_digest, base_revision_id, last_annotation_id
            )
        self._finish_approval(loaded_scan)
        return revision

    def submit_case(
        self,
        case: Case,
        segmentation: ViewerSegmentation,
        *,
        annotator_id: str = "",
        fully_annotated: bool = False,
        tag: str = FINAL_TAG,
        base_revision_id: int | None = None,
    ) -> SubmissionResult:
        """Store a viewer's segmentation as the label of `case`, and learn from what its author changed.

        Args:
            case: The case.
            segmentation: What the viewer sent.
            annotator_id: Its author.
            fully_annotated: Whether every voxel counts as an annotation.
            tag: With another tag than `final`, only a file is written.
            base_revision_id: As in `approve_case`.

        Raises:
            ConflictError: If the label has changed since. The segmentation is kept as a rejected revision.
        """
        loaded_scan = self._load_synchronized(case)
        result = self._approval.submit(
            loaded_scan, segmentation, annotator_id, tag, base_revision_id, fully_annotated=fully_annotated
        )
        if result.revision is not None:
            self._finish_approval(loaded_scan)
        return replace(result, learning=self.get_learning_progress(loaded_scan))

    # Versions

    @property
    def version_id(self) -> int:
        """The model version that serves new cases. 0 is the source model."""
        return self._stores.versions.get_current_id()

    def list_versions(self, max_count: int | None = None) -> list[VersionSummary]:
        """Return the newest `max_count` versions of this method and model configuration, newest first."""
        return self._stores.versions.list_summaries(max_count)

    def roll_back(self, version_id: int) -> None:
        """Serve the weights of `version_id` again, with its training set, as a new version. Annotations are kept."""
        check_row_id("version_id", version_id)
        self._trainer.roll_back(int(version_id))
        self._threads.idle.wake()

    def rebuild(self, *, skip_missing: bool = False) -> list[str]:
        """Learn every stored round again from the source model, and return the cases whose scans are missing.

        If all are missing, nothing is changed unless `skip_missing` is set. A failure changes nothing either.
        """
        with self._threads.idle.suspend():
            return self._maintenance.rebuild(skip_missing=skip_missing)

    def forget(
        self, *, case_id: str | None = None, annotator_id: str | None = None, skip_missing: bool = False
    ) -> ForgetResult:
        """Erase the annotations and labels of `case_id` or `annotator_id` and all weights, then `rebuild`.

        Label files are left alone. `skip_missing` is that of `rebuild`, and a failure changes nothing.
        """
        with self._threads.idle.suspend():
            return self._maintenance.forget(case_id, annotator_id, skip_missing=skip_missing)

    def get_shared_state(self) -> TensorDict:
        """Return the method's state in the current version."""
        return self._stores.versions.get_current().shared_state

    def export_shared_state(self) -> bytes:
        """Return the current version's state, as the `initial_state` of an engine in another process."""
        return pack_state(self.get_shared_state())

    def get_adapted_weights(self) -> Weights:
        """Return the network weights that serve a new case. They are empty if nothing was learned."""
        return self.method.get_adapted_weights(self.get_shared_state()) if isinstance(self.method, OnlineMethod) else {}

    def get_replay_buffer(self) -> ReplayBuffer:
        """Return the current version's training set."""
        return StoredReplayBuffer(self._scans, self._stores, self.version_id)

    def get_case_signatures(self) -> dict[str, str]:
        """Return, by case id, a string that changes with the case's annotations and labels, if it has any."""
        return self._stores.scans.list_change_signatures()

    # Running

    def get_status(self) -> dict[str, Any]:
        """Return the engine's state as JSON."""
        # It is read before the version that the work adds.
        is_idle = self._threads.is_idle
        learning = self._trainer.get_progress()
        version = self._stores.versions.get_current()
        method_status = self.method.get_status(version.shared_state) if isinstance(self.method, OnlineMethod) else {}
        return {
            "model": self.model.name,
            "learner": self.method.name,
            "device": str(self.model.device),
            "version": version.id,
            "frozen": self.frozen,
            "idle": is_idle,
            "slow": self.is_slow,
            "learning": learning and learning.model_dump(),
            "search": self._policy_search.progress,
            "last_failure": self._trainer.last_failure,
            "notice": self._notice,
            "archive_queue": len(self.labels.list_uploads()),
            **method_status,
        }

    def start_background_work(self) -> None:
        """Start the threads that learn, score cases, prepare the next case and send labels to the archive.

        Raises:
            DamagedStoreError: If the current version's weights are damaged.
        """
        self._stores.versions.get_current()
        self._scheduler.start()
        if self._uploader is not None:
            self._uploader.start()

    def refresh(self) -> None:
        """Look for new cases, and try those again that have failed."""
        self.scan_source.refresh()
        self._scorer.clear_failures()
        self._trainer.clear_failures()
        self._threads.wake()

    def cancel_search(self) -> None:
        """Cancel the running policy search, if there is one."""
        self._policy_search.cancel()

    def close(self) -> None:
        """Learn a fast model's remaining corrections, stop the background threads, and unlock the state directory."""
        try:
            if not self._is_closed:
                self._scheduler.process_deferred_corrections()
        finally:
            self._release()

    def _release(self) -> None:
        self._is_closed = True
        self._threads.stop()
        if self._uploader is not None:
            self._uploader.stop()
        self._stores.close()

    def _load_synchronized(self, case: Case) -> LoadedScan:
        loaded_scan = self.load_scan(case)
        self._synchronizer.synchronize(loaded_scan)
        return loaded_scan

    def _finish_approval(self, loaded_scan: LoadedScan) -> None:
        self.worklist.leases.release_case(loaded_scan.case_id)
        self._scheduler.finish_case(loaded_scan)

    def _describe_configuration_change(self) -> str:
        sentences = []
        if self._stores.versions.has_other_configurations() and self._stores.versions.list_pending_scans():
            sentences.append(
                "The store has learned under another configuration of this model. Annotations and labels are kept by "
                "class name, and the weights for this configuration must be learned again from them."
            )
        if unknown_names := self._stores.class_map.unknown_names:
            sentences.append(
                f"The model has no class {format_list(unknown_names)}. Their annotations are kept unused, unless "
                "--add-class names them."
            )
        return " ".join(sentences)
