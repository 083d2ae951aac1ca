"""Prequential evaluation: annotations score the predictions that were made before them."""

from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from adaptlabel.methods.interactive.config import DiceEstimateConfig, PrequentialConfig
from adaptlabel.methods.interactive.ensemble import MEMBER_NAMES, NOT_EVALUATED, MemberEvidence, MemberKind
from adaptlabel.methods.interactive.points import AnnotatedPoints

PREDICTION_NAMES = (*MEMBER_NAMES, "served")
SERVED_INDEX = len(MEMBER_NAMES)
# The members with the source's weights and input.
BASELINES = slice(MemberKind.ADAPTED)
_create_zero_sums = partial(torch.zeros, len(PREDICTION_NAMES))


@dataclass(frozen=True)
class PrequentialScores:
    """Exponentially decaying sums over the cases so far, on the CPU, with one entry for each of `PREDICTION_NAMES`.

    Attributes:
        score_sums: Dice on a case's annotated points.
        margin_sums: How far that Dice exceeds the better of the two members with the source's weights and input.
        recall_margin_sums: How far the recall on those points exceeds the source's.
        weight_sums: The cases' weights, by which the other sums are divided.
        win_count: The total weight of the latest cases in a row on which the adapted network was clearly the best.
    """

    score_sums: Tensor = field(default_factory=_create_zero_sums)
    margin_sums: Tensor = field(default_factory=_create_zero_sums)
    recall_margin_sums: Tensor = field(default_factory=_create_zero_sums)
    weight_sums: Tensor = field(default_factory=_create_zero_sums)
    win_count: float = 0

    def add_case(self, label_maps: Tensor, points: AnnotatedPoints, config: PrequentialConfig) -> "PrequentialScores":
        """Return the sums with one more case.

        Args:
            label_maps: The initial class indices of each of `PREDICTION_NAMES` or `NOT_EVALUATED`, shape (5, D, H, W).
            points: The case's annotations.
            config: Hyperparameters.
        """
        scores = torch.stack(
            [points.compute_dice(label_map, config.background_weight) for label_map in label_maps]
        ).cpu()
        recalls = torch.stack([points.compute_recall(label_map) for label_map in label_maps]).cpu()
        recall_margins = recalls - recalls[MemberKind.SOURCE]
        was_evaluated = (label_maps[:, 0, 0, 0] != NOT_EVALUATED).cpu()
        if not was_evaluated[MemberKind.SOURCE]:
            # The adapted network ran alone, and must keep exceeding the last known scores of the others.
            known_weights = self.weight_sums.clamp_min(1e-6)
            scores[BASELINES] = (self.score_sums / known_weights)[BASELINES]
            was_evaluated[BASELINES] = self.weight_sums[BASELINES] > 0
            recall_margins = self.recall_margin_sums / known_weights
        clamped_scores = scores.clamp_min(config.chance_score)
        margins = clamped_scores - clamped_scores[BASELINES].max()

        case_weights = was_evaluated * min(1, float(points.weights.sum()) / config.full_weight_point_count)
        decay = config.decay_factor ** float(case_weights.max())
        has_won = scores[MemberKind.ADAPTED] >= scores[BASELINES].max() + config.min_win_margin
        return PrequentialScores(
            score_sums=decay * self.score_sums + case_weights * scores,
            margin_sums=decay * self.margin_sums + case_weights * margins,
            recall_margin_sums=decay * self.recall_margin_sums + case_weights * recall_margins,
            weight_sums=decay * self.weight_sums + case_weights,
            win_count=self.win_count + float(case_weights[MemberKind.ADAPTED]) if has_won else 0,
        )

    def compute_evidence(self, config: PrequentialConfig) -> MemberEvidence:
        """Return the mean margins, shrunk and scaled as in `config`."""
        case_counts = self.weight_sums + config.prior_case_count
        return MemberEvidence(
            is_adapted_proven=self.win_count >= config.min_win_count,
            score_biases=config.score_bias_scale * self.margin_sums / case_counts,
            recall_margins=self.recall_margin_sums / case_counts,
        )

    def has_accurate_history(self, config: DiceEstimateConfig) -> bool:
        """Return whether annotations agreed with enough recent initial masks, by the limits in `config`."""
        case_weight = float(self.weight_sums[SERVED_INDEX])
        score_sum = float(self.score_sums[SERVED_INDEX])
        return case_weight >= config.min_case_weight and score_sum >= config.min_served_score * case_weight

    def compute_mean_scores(self) -> dict[str, float]:
        """Return the mean Dice in percent of each prediction that has been scored, by name."""
        rows = zip(PREDICTION_NAMES, self.score_sums.tolist(), self.weight_sums.tolist(), strict=True)
        return {name: round(100 * score_sum / weight_sum, 1) for name, score_sum, weight_sum in rows if weight_sum > 0}
