"""Scores of policies on a few slices or one window, and the grounds on which a policy may replace the source."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from adaptlabel.methods.sagtta.losses import ConfidenceAccumulator
from adaptlabel.methods.sagtta.policy import NOISE_SIZE
from adaptlabel.methods.sagtta.predictor import MappedPredictors
from adaptlabel.methods.sagtta.state import MappedPolicy
from adaptlabel.ops.class_maps import argmax_classes, compute_label_map_dice

# A policy whose Dice against the source reaches this cannot be much worse than the source.
MIN_HARMLESS_AGREEMENT = 0.9
# A class that the source predicts with this confidence may change only if it loses at most that much of it.
PROTECTED_CONFIDENCE = 0.9
MAX_PROTECTED_LOSS = 0.02
# A single small structure gains confidence as easily in a wrong location as in the right one.
MIN_SINGLE_LABEL_SCORE = 0.8
# The gain in score over the source that a new policy needs.
MIN_SCORE_GAIN = 0.02
# The source does not detect a class of a lower confidence. The scan may not contain it.
MIN_DETECTED_CONFIDENCE = 0.3
# Predicting such a class counts against a policy unless the class reaches this consistency.
MIN_NEW_CLASS_CONSISTENCY = 0.6
# The second view of the consistency.
VIEW_CROP_FRACTION = 0.1
VIEW_ROTATION_RADIANS = 0.16


@dataclass(frozen=True)
class ProbeResult:
    """A policy's prediction on the probe, on the CPU.

    Attributes:
        confidences: Each foreground class's confidence at half resolution, shape (C - 1,).
        class_scores: The mean of that and of the pooled confidence, shape (C - 1,).
        label_map: Class indices, shape (N, H, W).
        coverage: Whether the policy's view shows each pixel, shape (N, H, W).
    """

    confidences: Tensor
    class_scores: Tensor
    label_map: Tensor
    coverage: Tensor

    @property
    def score(self) -> float:
        """The mean of the class scores."""
        return float(self.class_scores.mean())

    def compute_dice(self, other: "ProbeResult") -> Tensor:
        """Return each class's Dice against `other` where both cover, shape (C - 1,), or NaN if neither has it."""
        coverage = self.coverage & other.coverage
        return compute_label_map_dice(self.label_map * coverage, other.label_map * coverage, len(self.confidences) + 1)


class ScanProbe:
    """Evaluates policies on the same part of one scan, each at most once.

    Args:
        predictors: The network and the scan.
        check_cancelled: Called before each evaluation. It may raise.
    """

    def __init__(self, predictors: MappedPredictors, check_cancelled: Callable[[], None]) -> None:
        self._predictors = predictors
        self._check_cancelled = check_cancelled
        self._source_policy = MappedPolicy()
        self._results: dict[MappedPolicy, ProbeResult] = {}
        self._consistencies: dict[MappedPolicy, Tensor] = {}

    @cached_property
    def source_result(self) -> ProbeResult:
        """The result for the unchanged scan."""
        return self.evaluate_policies([self._source_policy])[0]

    def evaluate_policies(self, policies: Sequence[MappedPolicy]) -> list[ProbeResult]:
        """Return the result of each of `policies`. All their passes are queued before any output is read."""
        keys = [self._source_policy if policy.is_identity else policy for policy in policies]
        outputs = {policy: self._predict(policy) for policy in dict.fromkeys(keys) if policy not in self._results}
        self._results.update({policy: _build_result(*output) for policy, output in outputs.items()})
        return [self._results[policy] for policy in keys]

    def compute_score(self, policy: MappedPolicy) -> float:
        """Return the score of `policy`."""
        return self.evaluate_policies([policy])[0].score

    def compute_agreement(self, first: MappedPolicy, second: MappedPolicy) -> float:
        """Return the mean Dice between the masks of `first` and `second`, or 1 if both are empty."""
        first_result, second_result = self.evaluate_policies([first, second])
        return float(first_result.compute_dice(second_result).nanmean().nan_to_num(1))

    def compute_consistencies(self, policy: MappedPolicy) -> Tensor:
        """Return each class's Dice between the mask of `policy` and that of a cropped, rotated view, shape (C - 1,).

        It is NaN for a class in neither. An invented class is often as confident as a real one, but changes with
        the view.
        """
        if policy not in self._consistencies:
            view = policy.sub_policy.add_spatial_offsets(VIEW_CROP_FRACTION, VIEW_ROTATION_RADIANS)
            result, view_result = self.evaluate_policies([policy, replace(policy, sub_policy=view)])
            self._consistencies[policy] = result.compute_dice(view_result)
        return self._consistencies[policy]

    def raises_score(self, policy: MappedPolicy, min_gain: float = MIN_SCORE_GAIN) -> bool:
        """Return whether `policy` exceeds the source's score by `min_gain`, at no cost to a confident class."""
        [result] = self.evaluate_policies([policy])
        source = self.source_result
        if len(result.confidences) == 1 and result.score < MIN_SINGLE_LABEL_SCORE:
            return False
        is_protected = source.confidences >= PROTECTED_CONFIDENCE
        is_weakened = result.confidences < source.confidences - MAX_PROTECTED_LOSS
        is_changed = result.compute_dice(source) < MIN_HARMLESS_AGREEMENT
        return result.score >= source.score + min_gain and not (is_protected & is_weakened & is_changed).any()

    def has_grounds(self, policy: MappedPolicy) -> bool:
        """Return whether this scan alone justifies `policy`.

        It must raise the score, also when the classes that only it detects count by their consistency instead.
        """
        if not self.raises_score(policy):
            return False
        [result] = self.evaluate_policies([policy])
        source = self.source_result
        is_new = (source.confidences < MIN_DETECTED_CONFIDENCE) & (result.confidences > source.confidences)
        if not is_new.any():
            return True
        consistency_gains = (self.compute_consistencies(policy) - MIN_NEW_CLASS_CONSISTENCY).nan_to_num()
        gains = torch.where(is_new, consistency_gains, result.class_scores - source.class_scores)
        return bool(gains.mean() >= MIN_SCORE_GAIN)

    def is_harmless(self, policy: MappedPolicy) -> bool:
        """Return whether `policy` hardly changes the source's mask."""
        return self.compute_agreement(policy, self._source_policy) >= MIN_HARMLESS_AGREEMENT

    def is_safe(self, policy: MappedPolicy) -> bool:
        """Return whether `policy` is harmless, or else has grounds."""
        return self.is_harmless(policy) or self.has_grounds(policy)

    @torch.no_grad()
    def _predict(self, policy: MappedPolicy) -> tuple[Tensor, Tensor, Tensor]:
        """Return the confidences at both scales, shape (2, C - 1), the class indices and the coverage."""
        self._check_cancelled()
        predictor = self._predictors.create_probe_predictor(policy.mapping)
        accumulator = ConfidenceAccumulator()
        label_slabs = []
        coverage_slabs = []
        for logits, coverage in predictor.iterate_view_logits(policy.sub_policy, torch.zeros(1, NOISE_SIZE)):
            accumulator.add(logits.softmax(1).mul_(coverage))
            label_slabs.append(argmax_classes(logits))
            coverage_slabs.append(coverage[:, 0].bool())
        return accumulator.compute_confidences(), torch.cat(label_slabs), torch.cat(coverage_slabs)


def _build_result(confidences: Tensor, label_map: Tensor, coverage: Tensor) -> ProbeResult:
    confidences = confidences.cpu().nan_to_num()
    return ProbeResult(confidences[0], confidences.mean(0), label_map.cpu(), coverage.cpu())
