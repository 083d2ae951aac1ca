"""Training a source model, and scoring it on cases that it has not seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from adaptlabel.io.scan_sources import LabeledCase, find_labeled_cases
from adaptlabel.io.series_filter import SeriesFilter
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.ops.metrics import compute_dice, compute_mean_score
from adaptlabel.training.config import TrainingConfig
from adaptlabel.training.source_training import train_bundle
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.filesystem import check_empty_directory

HELD_OUT_STRIDE = 5


@dataclass(frozen=True)
class TrainingResult:
    """A trained model's Dice in percent on the held-out cases. A score is None where there is nothing to score.

    Attributes:
        mean_dice: The mean over the cases of each case's mean over its classes.
        class_dice: The mean over the cases for each class.
    """

    mean_dice: float | None
    class_dice: dict[str, float | None]


def split_cases(
    studies: Path,
    case_ids: Sequence[str],
    held_out_ids: Sequence[str] | None = None,
    *,
    channels: int = 1,
    series_filter: SeriesFilter | None = None,
    skip_unlabeled: bool = False,
) -> tuple[list[LabeledCase], list[LabeledCase]]:
    """Return the cases to train on, and the cases to score.

    Args:
        studies: A directory with labels in `labels/final`.
        case_ids: The cases to use. Empty means all.
        held_out_ids: The cases to score. The default is every fifth, counting from the last.
        channels: The number of channels of each scan.
        series_filter: Selects DICOM series.
        skip_unlabeled: Whether to leave out cases that have no label, unless they are named.

    Raises:
        InputError: If a case is unknown or unlabeled, or none is left to train on.
    """
    cases = find_labeled_cases(
        studies, case_ids, channels=channels, series_filter=series_filter, skip_unlabeled=skip_unlabeled
    )
    if held_out_ids is None:
        held_out_cases = cases[::-HELD_OUT_STRIDE][::-1]
    elif held_out_ids:
        held_out_cases = find_labeled_cases(studies, held_out_ids, channels=channels, series_filter=series_filter)
    else:
        held_out_cases = []
    training_cases = [case for case in cases if case not in held_out_cases]
    if not training_cases:
        raise InputError("No case is left to train on. Add cases, or hold out none.")
    return training_cases, held_out_cases


def train_model(
    training_cases: Sequence[LabeledCase],
    held_out_cases: Sequence[LabeledCase],
    labels: dict[str, int],
    output_directory: Path,
    *,
    config: TrainingConfig,
    device: DeviceConfig,
    encoder_path: Path | None = None,
) -> TrainingResult:
    """Train on `training_cases`, write the bundle, and score it on `held_out_cases`.

    See `train_bundle` for `labels`, `output_directory`, `config`, `device` and `encoder_path`.

    Raises:
        InputError: Before training, if a case is unreadable or `output_directory` is not empty.
    """
    check_empty_directory(output_directory)
    # Neither an unreadable case nor an unwritable directory should show only after the training.
    for case in held_out_cases:
        case.read(labels)
    output_directory.mkdir(parents=True, exist_ok=True)
    train_bundle(training_cases, labels, output_directory, config=config, device=device, encoder_path=encoder_path)

    model = SourceModel(output_directory.resolve(), device)
    case_scores = []
    for case in held_out_cases:
        scan, ground_truth = case.read(labels)
        case_scores.append(compute_dice(model.segment(model.preprocess(scan)), ground_truth, labels))
    mean_dice = compute_mean_score(compute_mean_score(scores.values()) for scores in case_scores)
    class_dice = {name: compute_mean_score(scores[name] for scores in case_scores) for name in labels}
    return TrainingResult(mean_dice, class_dice)
