"""Streaming labeled cases through an engine, with a simulated annotator."""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask
from adaptlabel.engine.annotation_recorder import AnnotationScope
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.evaluation.annotators import AnnotatorInput, SimulatedAnnotator
from adaptlabel.evaluation.config import CasePaths, SimulationConfig
from adaptlabel.evaluation.memory import MemoryMonitor
from adaptlabel.evaluation.plots import SliceLocation, plot_saliency_change, select_display_slice
from adaptlabel.evaluation.results import (
    CORRECTED_MASK_DIRECTORY,
    INITIAL_MASK_DIRECTORY,
    RESULT_FILE,
    SALIENCY_FIGURE_FILE,
    CaseResult,
    RoundResult,
    SegmentationMetrics,
    SimulationResult,
)
from adaptlabel.io.file_names import parse_case_id
from adaptlabel.io.images import write_volume
from adaptlabel.io.labels import read_label
from adaptlabel.io.locations import ScanLocation, compute_signature
from adaptlabel.io.scan_sources import FileListSource
from adaptlabel.methods.base import TestTimeOptimizer
from adaptlabel.methods.registry import create_method
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.detection import count_detections
from adaptlabel.ops.metrics import (
    ReliabilityBin,
    compute_dice,
    compute_hd95,
    compute_mean_dice,
    compute_reliability_bins,
)

ANNOTATOR_ID = "simulated"
MAX_DISPLAYED_QUERIES = 100


@dataclass
class _Stopwatch:
    seconds: float = 0

    @contextmanager
    def measure(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start


@dataclass
class _CaseProgress:
    """One case of the stream, and what has happened to it so far."""

    case_id: str
    image_path: ScanLocation
    label_path: Path
    initial_metrics: SegmentationMetrics | None = None
    initial_diagnostics: PredictionDiagnostics = field(default_factory=PredictionDiagnostics)
    reliability: list[ReliabilityBin] = field(default_factory=list)
    rounds: list[RoundResult] = field(default_factory=list)
    query_patches: list[QueryPatch] = field(default_factory=list)
    annotations: Annotations = field(default_factory=Annotations)
    waiting_time: _Stopwatch = field(default_factory=_Stopwatch)
    background_time: _Stopwatch = field(default_factory=_Stopwatch)


class Simulation:
    """One run. The constructor validates the method, its options and the annotator, and `run` does the work.

    Args:
        config: What to run.
        model: The source model.
        output_directory: Receives `result.json` and the masks.
    """

    def __init__(self, config: SimulationConfig, model: SourceModel, output_directory: Path) -> None:
        self.config = config
        self.model = model
        self.output_directory = output_directory
        self._method = create_method(config.method, model, {"seed": config.seed} | config.settings)
        self._annotator = SimulatedAnnotator(
            config.protocol.annotator or "patches",
            model.values,
            seed=config.seed,
            skip_fraction=config.skip_fraction,
            error_fraction=config.error_fraction,
        )
        self._read_label = lru_cache(maxsize=1)(
            partial(read_label, labels=model.labels, ignored_labels=model.ignored_labels)
        )

    def load_result(self) -> SimulationResult | None:
        """Return the stored result, if it has the same configuration, hyperparameters, model and files."""
        try:
            result = SimulationResult.read(self.output_directory)
        except (OSError, ValueError):
            return None
        is_current = (
            result.config == self.config
            and result.hyperparameters == self._method.config.model_dump(mode="json")
            and result.input_fingerprint == self._compute_input_fingerprint()
        )
        return result if is_current else None

    def run(self, on_case: Callable[[CaseResult], None] = lambda case_result: None) -> SimulationResult:
        """Run all cases, calling `on_case` after each, and write and return the result."""
        (self.output_directory / RESULT_FILE).unlink(missing_ok=True)
        (self.output_directory / SALIENCY_FIGURE_FILE).unlink(missing_ok=True)
        cases = _name_cases([*self.config.cases, *self.config.test_cases])
        scan_source = FileListSource({case.case_id: case.image_path for case in cases})
        stream_length = len(self.config.cases)
        case_results = []
        with MemoryMonitor() as self._memory, AdaptationEngine(self._method, scan_source) as self._engine:
            for case_result in self._run_cases(cases[:stream_length], cases[stream_length:]):
                case_results.append(case_result)
                on_case(case_result)
        self._read_label.cache_clear()
        del self._engine
        result = SimulationResult(
            config=self.config,
            hyperparameters=self._method.config.model_dump(mode="json"),
            input_fingerprint=self._compute_input_fingerprint(),
            device=str(self.model.device),
            cases=case_results[:stream_length],
            test_cases=case_results[stream_length:],
        )
        result.write(self.output_directory)
        return result

    def _run_cases(self, stream: list[_CaseProgress], test_cases: list[_CaseProgress]) -> Iterator[CaseResult]:
        offline_pass_count = self.config.protocol.pass_count
        for _ in range(offline_pass_count):
            for case in stream:
                self._annotate(case)
            self._consolidate(stream[-1])
        for case in stream:
            result = self._segment(case) if offline_pass_count else self._annotate(case)
            with case.background_time.measure():
                self._engine.finish_case(case.case_id)
            if case is not stream[-1] or test_cases:
                self._consolidate(case)
            yield self._build_case_result(case, result.mask)
        for case in test_cases:
            yield self._build_case_result(case, self._segment(case).mask)

    def _segment(self, case: _CaseProgress) -> SegmentationResult:
        with case.waiting_time.measure():
            result = self._engine.segment_case(case.case_id, query_count=self.config.query_count)
        if case.initial_metrics is None:
            self._record_initial_prediction(case, result)
        return result

    def _annotate(self, case: _CaseProgress) -> SegmentationResult:
        result = self._segment(case)
        if self.config.protocol.annotator is None or self._engine.load_scan(case.case_id).scan.is_blank:
            return result
        for _ in range(self.config.protocol.round_count):
            result = self._run_round(case, result)
        return result

    def _run_round(self, case: _CaseProgress, previous_result: SegmentationResult) -> SegmentationResult:
        loaded_scan = self._engine.load_scan(case.case_id)
        ground_truth = self._read_ground_truth(case)
        annotator_input = AnnotatorInput(previous_result, ground_truth, loaded_scan.slice_axis, self.config.query_count)
        interactions = self._annotator.annotate(annotator_input)
        annotations = Annotations.concatenate(interactions).keep_latest()

        # Clicks on errors are corrections, as on a server. The other annotators supply a method's training labels.
        scope: AnnotationScope = "auto" if self.config.protocol.annotator == "errors" else "global"

        earlier_seconds = case.waiting_time.seconds
        with case.waiting_time.measure():
            result = self._engine.annotate_case(
                loaded_scan, annotations, annotator_id=ANNOTATOR_ID, scope=scope, query_count=self.config.query_count
            )

        case.query_patches += previous_result.query_patches
        case.annotations = Annotations.concatenate([case.annotations, annotations]).keep_latest()
        round_result = RoundResult(
            query_count=len(previous_result.query_patches),
            interaction_count=len(interactions),
            pixel_count=len(annotations),
            seconds=case.waiting_time.seconds - earlier_seconds,
            dice=compute_mean_dice(result.mask, ground_truth, self.model.labels),
            diagnostics=result.diagnostics,
        )
        case.rounds.append(round_result)
        return result

    def _consolidate(self, case: _CaseProgress) -> None:
        with case.background_time.measure():
            self._engine.consolidate()

    def _read_ground_truth(self, case: _CaseProgress) -> Mask:
        return self._read_label(case.label_path, self._engine.load_scan(case.case_id).scan)

    def _record_initial_prediction(self, case: _CaseProgress, result: SegmentationResult) -> None:
        case.initial_metrics = self._save_and_score(case, result.mask, INITIAL_MASK_DIRECTORY)
        case.initial_diagnostics = result.diagnostics
        ground_truth = self._read_ground_truth(case)
        case.reliability = compute_reliability_bins(result.compute_confidence(), result.mask, ground_truth)
        figure_path = self.output_directory / SALIENCY_FIGURE_FILE
        if isinstance(self._method, TestTimeOptimizer) and not figure_path.exists():
            loaded_scan = self._engine.load_scan(case.case_id)
            source_result = self._engine.segment_with_predictor(loaded_scan, create_method("source", self.model, {}))
            slice_index = select_display_slice(ground_truth, [], loaded_scan.slice_axis)
            location = SliceLocation(loaded_scan.slice_axis, slice_index)
            saliency_maps = source_result.compute_saliency(), result.compute_saliency()
            plot_saliency_change(loaded_scan.scan, *saliency_maps, location).savefig(figure_path)

    def _save_and_score(self, case: _CaseProgress, mask: Mask, subdirectory: str) -> SegmentationMetrics:
        scan = self._engine.load_scan(case.case_id).scan
        ground_truth = self._read_ground_truth(case)
        write_volume(self.output_directory / subdirectory / f"{case.case_id}.nii.gz", mask, scan)
        return SegmentationMetrics(
            dice_by_class=compute_dice(mask, ground_truth, self.model.labels),
            hd95_by_class=compute_hd95(mask, ground_truth, self.model.labels, scan.spacing),
            detections=count_detections(mask, ground_truth, self.model.labels.values()),
        )

    def _build_case_result(self, case: _CaseProgress, corrected_mask: Mask) -> CaseResult:
        assert case.initial_metrics is not None
        labels = self.model.labels
        ground_truth = self._read_ground_truth(case)
        erasure = Annotations(case.annotations.points, np.zeros_like(case.annotations.labels))
        unannotated_dice = compute_dice(
            erasure.apply_to_mask(corrected_mask), erasure.apply_to_mask(ground_truth), labels
        )
        slice_axis = self._engine.load_scan(case.case_id).slice_axis
        slice_index = select_display_slice(ground_truth, case.query_patches, slice_axis)
        display_queries = [patch for patch in case.query_patches if patch.center[slice_axis] == slice_index]
        return CaseResult(
            case_id=case.case_id,
            image_path=case.image_path,
            label_path=case.label_path,
            initial=case.initial_metrics,
            corrected=self._save_and_score(case, corrected_mask, CORRECTED_MASK_DIRECTORY),
            corrected_unannotated=SegmentationMetrics(dice_by_class=unannotated_dice),
            diagnostics=case.initial_diagnostics,
            reliability=case.reliability,
            rounds=case.rounds,
            query_count=len(case.query_patches),
            pixel_count=len(case.annotations),
            pixels_by_class={
                name: np.count_nonzero(case.annotations.labels == value) for name, value in labels.items()
            },
            seconds=case.waiting_time.seconds,
            background_seconds=case.background_time.seconds,
            peak_memory_mb=self._memory.peak_mb,
            display_slice=(slice_axis, slice_index),
            display_queries=display_queries[:MAX_DISPLAYED_QUERIES],
        )

    def _compute_input_fingerprint(self) -> str:
        paths = [path for case_paths in (*self.config.cases, *self.config.test_cases) for path in case_paths]
        signatures = [compute_signature(path) for path in paths]
        return hashlib.sha256(repr((self.model.configuration_fingerprint, signatures)).encode()).hexdigest()


def _name_cases(all_case_paths: Sequence[CasePaths]) -> list[_CaseProgress]:
    """A case that occurs again becomes a new case, `CASE~2`, so that it does not inherit its earlier annotations."""
    occurrence_counts: Counter[str] = Counter()
    cases = []
    for image_path, label_path in all_case_paths:
        case_id = parse_case_id(image_path) if isinstance(image_path, Path) else None
        case_id = case_id or image_path.name
        occurrence_counts[case_id] += 1
        suffix = f"~{occurrence_counts[case_id]}" if occurrence_counts[case_id] > 1 else ""
        cases.append(_CaseProgress(case_id + suffix, image_path, label_path))
    return cases
