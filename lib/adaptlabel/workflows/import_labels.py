"""Learning at once from labels that already exist, with a held-out score before and after."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.engine.scan_cache import LoadedScan
from adaptlabel.engine.submission import subsample_annotations
from adaptlabel.io.images import read_scan
from adaptlabel.io.labels import UNLABELED, read_label
from adaptlabel.io.scan_index import SkippedFile
from adaptlabel.io.scan_sources import LabeledCase
from adaptlabel.methods.base import Predictor
from adaptlabel.methods.registry import create_method
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.metrics import compute_mean_dice, compute_mean_score
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list
from adaptlabel.utils.progress import track_progress

# Stored with the annotations, and shown in the history.
ANNOTATOR_ID = "existing labels"


@dataclass(frozen=True)
class LearningResult:
    """What was learned from existing labels. Dice is the mean in percent over the held-out cases, or None without any.

    Attributes:
        training_case_ids: The cases that were learned, in order.
        held_out_case_ids: The cases that were scored. One that the store has annotations of is left out.
        source_dice: Of the unadapted model.
        initial_dice: Of the method, before it learned these labels.
        final_dice: Of the method afterwards.
        version_id: The resulting model version.
        skipped_files: Files in the studies that belong to no case, each with the reason.
    """

    training_case_ids: list[str]
    held_out_case_ids: list[str]
    source_dice: float | None
    initial_dice: float | None
    final_dice: float | None
    version_id: int
    skipped_files: list[SkippedFile]


@dataclass(frozen=True)
class _GroundTruth:
    """A `mask` of shape (I, J, K), which is 0 wherever `is_labeled` is false."""

    mask: Mask
    is_labeled: np.ndarray


def check_labeled_cases(
    training_cases: Sequence[LabeledCase], held_out_cases: Sequence[LabeledCase], model: SourceModel
) -> None:
    """Read the scan and the label of each of `training_cases` and `held_out_cases`.

    Raises:
        InputError: If any is unusable for `model`, naming each, or if no training label holds any of its classes.
    """
    cases = [*training_cases, *held_out_cases]
    problems = []
    foreground_case_ids = set()
    for case in track_progress(cases, "Checking labels"):
        try:
            label = _read_case_label(case, read_scan(case.image_path, channels=model.channels), model)
        except InputError as error:
            problems.append(f"{case.id}: {error}")
            continue
        if np.any((label != 0) & (label != UNLABELED)):
            foreground_case_ids.add(case.id)
    if problems:
        summary = f"{len(problems)} of {len(cases)} cases cannot be used, so nothing was learned."
        raise InputError("\n".join([summary, *problems]))
    if not any(case.id in foreground_case_ids for case in training_cases):
        class_names = format_list(model.labels)
        raise InputError(f"No training label holds any of the classes {class_names}, so nothing was learned.")


def import_labels(
    engine: AdaptationEngine,
    training_cases: Sequence[LabeledCase],
    held_out_cases: Sequence[LabeledCase],
    *,
    partial: bool,
) -> LearningResult:
    """Store labels as annotations, and learn from them.

    Args:
        engine: It must not manage label files, or it would serve the held-out labels as its masks.
        training_cases: The cases to learn, in order.
        held_out_cases: The cases to score.
        partial: Whether a slice without foreground is unlabeled, rather than background.
    """
    held_out_cases = [case for case in held_out_cases if not engine.list_annotations(case.id)]
    source_dice = _score_cases(engine, held_out_cases, create_method("source", engine.model, {}), partial=partial)
    initial_dice = _score_cases(engine, held_out_cases, partial=partial)
    for case in track_progress(training_cases, "Learning"):
        _learn_case(engine, case, partial=partial)
    return LearningResult(
        training_case_ids=[case.id for case in training_cases],
        held_out_case_ids=[case.id for case in held_out_cases],
        source_dice=source_dice,
        initial_dice=initial_dice,
        final_dice=_score_cases(engine, held_out_cases, partial=partial),
        version_id=engine.version_id,
        skipped_files=list(engine.scan_source.list_skipped_files()),
    )


def _learn_case(engine: AdaptationEngine, case: LabeledCase, *, partial: bool) -> None:
    loaded_scan = engine.load_scan(case.id)
    ground_truth = _read_ground_truth(case, loaded_scan, engine.model, partial=partial)
    annotations = subsample_annotations(ground_truth.mask, ground_truth.is_labeled)
    # A label file may be older than a class. If it has no voxel of that class, it says nothing about it.
    newer_classes = {*engine.model.added_classes, *engine.labels.list_unreviewed_classes(loaded_scan)}
    unreviewed_classes = [name for name in newer_classes if engine.model.labels[name] not in ground_truth.mask]
    engine.store_annotations(
        loaded_scan, annotations, annotator_id=ANNOTATOR_ID, scope="global", unreviewed_classes=unreviewed_classes
    )
    engine.adapt_to_case(loaded_scan, wait=True)
    has_label = engine.segment_case(loaded_scan, query_count=0).label is not None
    if ground_truth.is_labeled.all() and not unreviewed_classes and not has_label:
        engine.approve_case(loaded_scan, annotator_id=ANNOTATOR_ID, mask=ground_truth.mask)
    engine.consolidate()


def _score_cases(
    engine: AdaptationEngine, cases: Sequence[LabeledCase], predictor: Predictor | None = None, *, partial: bool
) -> float | None:
    """Return the mean Dice over the labeled voxels, of `predictor` or else of the engine's method."""
    scores = []
    for case in cases:
        loaded_scan = engine.load_scan(case.id)
        if predictor is None:
            result = engine.segment_case(loaded_scan, query_count=0, use_label=False)
        else:
            result = engine.segment_with_predictor(loaded_scan, predictor)
        ground_truth = _read_ground_truth(case, loaded_scan, engine.model, partial=partial)
        scores.append(compute_mean_dice(result.mask * ground_truth.is_labeled, ground_truth.mask, engine.model.labels))
    return compute_mean_score(scores)


def _read_ground_truth(
    case: LabeledCase, loaded_scan: LoadedScan, model: SourceModel, *, partial: bool
) -> _GroundTruth:
    label = _read_case_label(case, loaded_scan.scan, model)
    is_labeled = label != UNLABELED
    mask = label * is_labeled
    if partial:
        in_plane_axes = tuple(axis for axis in range(3) if axis != loaded_scan.slice_axis)
        is_labeled &= mask.any(axis=in_plane_axes, keepdims=True)
    return _GroundTruth(mask, is_labeled)


def _read_case_label(case: LabeledCase, scan: Scan, model: SourceModel) -> Mask:
    return read_label(case.label_path, scan, model.labels, ignored_labels=model.ignored_labels, allow_unlabeled=True)
