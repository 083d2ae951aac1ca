"""The average of the predictions over augmented views. Only the running mean and one view are held at a time."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from adaptlabel.methods.sagtta.losses import ConfidenceAccumulator
from adaptlabel.methods.sagtta.policy import NOISE_SIZE, SubPolicy
from adaptlabel.methods.sagtta.predictor import FrozenPredictor, MappedPredictors
from adaptlabel.methods.sagtta.state import MappedPolicySet, PolicySet
from adaptlabel.ops.class_maps import compute_label_map_dice, prepend_background
from adaptlabel.ops.compact_maps import ClassMaps, ClassMapsBuilder

# The weight of the unaugmented prediction. It matters only at pixels that no view covers.
FALLBACK_WEIGHT = 1e-6
# A view whose pooled confidence is lower by this much has 1/e of the weight.
WEIGHTING_TEMPERATURE = 0.05
# The remaining policies are skipped if the first has this mean confidence, or once a policy's mask has this mean Dice
# against that of the earlier ones.
MIN_CONVERGED_CONFIDENCE = 0.9
MIN_CONVERGED_DICE = 0.85


@dataclass(frozen=True)
class EnsembleSettings:
    """How views are drawn and averaged.

    Attributes:
        view_count: Views of each policy. Their noise is drawn in pairs of opposite sign.
        generator: Source of the noise.
        temperature: Divisor of the logits.
        check_cancelled: Called before each view. It may raise.
    """

    view_count: int
    generator: torch.Generator
    temperature: float = 1
    check_cancelled: Callable[[], None] = lambda: None


@torch.no_grad()
def average_sub_policies(predictor: FrozenPredictor, policy_set: PolicySet, settings: EnsembleSettings) -> ClassMaps:
    """Return the mean probabilities, shape (D, C, H, W), of the views that cover each pixel.

    Args:
        predictor: The network and the scan.
        policy_set: The augmentations. Its dihedral transforms are used in turn.
        settings: The views.
    """
    plain_slabs = predictor.iterate_view_logits(SubPolicy.create_identity(), torch.zeros(1, NOISE_SIZE))
    mean, coverage = _collect_view(plain_slabs, len(predictor.slices), settings)
    weight_sum = FALLBACK_WEIGHT * coverage
    dihedral_transforms = itertools.cycle(policy_set.dihedral_transforms)
    noise_by_policy = _sample_view_noise(predictor, len(policy_set.policies), settings)
    for policy, view_noise in zip(policy_set.policies, noise_by_policy, strict=True):
        for noise_samples in view_noise:
            slabs = predictor.iterate_view_logits(policy, noise_samples, next(dihedral_transforms))
            probabilities, coverage = _collect_view(slabs, len(predictor.slices), settings)
            weight_sum += coverage
            mean = mean.map(torch.lerp, probabilities, coverage / weight_sum)
            del probabilities
    return mean


@torch.no_grad()
def average_mapped_policies(
    predictors: MappedPredictors, policy_set: MappedPolicySet, settings: EnsembleSettings
) -> ClassMaps:
    """Return the mean probabilities, shape (D, C, H, W), with views weighted class by class by pooled confidence.

    Args:
        predictors: The network and the scan.
        policy_set: The augmentations. The first must cover every pixel.
        settings: The views.
    """
    average = _ClassWeightedAverage()
    noise_by_policy = _sample_view_noise(predictors.source, len(policy_set.policies), settings)
    for policy, view_noise in zip(policy_set.policies, noise_by_policy, strict=True):
        predictor = predictors.create_predictor(policy.mapping)
        convergence_flags = []
        for noise_samples in view_noise:
            accumulator = ConfidenceAccumulator()
            slabs = predictor.iterate_view_logits(policy.sub_policy, noise_samples)
            probabilities, coverage = _collect_view(slabs, len(predictor.slices), settings, accumulator)
            convergence_flags.append(average.add(probabilities, coverage, accumulator.compute_confidences()))
            del probabilities
        # Only a policy's first view is compared with other policies alone.
        if policy_set.stops_early and convergence_flags[0]:
            break
    return average.get_mean()


class _ClassWeightedAverage:
    def __init__(self) -> None:
        self._mean: ClassMaps | None = None
        self._weight_sums = torch.zeros(())

    def add(self, probabilities: ClassMaps, coverage: Tensor, confidences: Tensor) -> Tensor:
        """Add a view with its `confidences` at both scales, and return whether further views would change little."""
        half_resolution_confidences, pooled_confidences = confidences
        class_scores = (pooled_confidences + pooled_confidences.mean()) / 2
        weights = torch.exp(class_scores / WEIGHTING_TEMPERATURE)[:, None, None]
        self._weight_sums = self._weight_sums + weights
        if self._mean is None:
            self._mean = probabilities
            return half_resolution_confidences.mean() >= MIN_CONVERGED_CONFIDENCE
        dice = compute_label_map_dice(self._mean.argmax(), probabilities.argmax(), probabilities.shape[1])
        blend = partial(_blend_foreground, fractions=weights / self._weight_sums)
        self._mean = self._mean.map(blend, probabilities, coverage)
        return dice.nanmean().nan_to_num(1) >= MIN_CONVERGED_DICE

    def get_mean(self) -> ClassMaps:
        assert self._mean is not None
        return self._mean


def _sample_view_noise(predictor: FrozenPredictor, policy_count: int, settings: EnsembleSettings) -> Tensor:
    """Return shape (`policy_count`, views, D or 1, `NOISE_SIZE`). Stored policies' masks depend on the draws' order."""
    pair_count = (settings.view_count + 1) // 2
    batch_draws = [
        torch.stack([predictor.sample_noise(len(batch), settings.generator) for _ in range(policy_count * pair_count)])
        for batch in predictor.network.split_batches(predictor.slices)
    ]
    draws = torch.cat(batch_draws, dim=1).unflatten(0, (policy_count, pair_count))
    return torch.stack([draws, -draws], dim=2).flatten(1, 2)[:, : settings.view_count]


def _collect_view(
    slabs: Iterable[tuple[Tensor, Tensor]],
    slice_count: int,
    settings: EnsembleSettings,
    accumulator: ConfidenceAccumulator | None = None,
) -> tuple[ClassMaps, Tensor]:
    """Return the probabilities and the boolean coverage (D, 1, H, W) of `slabs`, and feed `accumulator` with them."""
    settings.check_cancelled()
    builder = ClassMapsBuilder(slice_count)
    coverage_slabs = []
    for logits, coverage in slabs:
        if accumulator:
            accumulator.add(logits.softmax(1).mul_(coverage))
        builder.append((logits / settings.temperature).softmax(1))
        coverage_slabs.append(coverage.bool())
    return builder.build(), torch.cat(coverage_slabs)


def _blend_foreground(mean: Tensor, added: Tensor, coverage: Tensor, *, fractions: Tensor) -> Tensor:
    return prepend_background(mean[:, 1:].lerp(added[:, 1:], fractions * coverage))
