"""The default search: it selects intensity mappings on a probe, and then trains a sub-policy behind each."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch

from adaptlabel.methods.sagtta.config import SagttaConfig
from adaptlabel.methods.sagtta.intensity_mapping import IntensityMapping
from adaptlabel.methods.sagtta.objective import PolicyObjective
from adaptlabel.methods.sagtta.policy import Operation, SubPolicy
from adaptlabel.methods.sagtta.predictor import MappedPredictors
from adaptlabel.methods.sagtta.probe import MIN_SCORE_GAIN, ScanProbe
from adaptlabel.methods.sagtta.search import PolicySearch, SearchSchedule
from adaptlabel.methods.sagtta.state import MappedPolicy

CONTROL_POINT_COUNT = 13
# The (input, output) corners of each candidate curve. All keep air dark. The first six differ in the tissue that they
# make brightest.
CURVE_CORNERS = (
    *(((0, 0), (peak_index / 12, 1), (1, 0)) for peak_index in range(3, 9)),
    ((0, 0), (1 / 3, 1), (2 / 3, 0.3), (1, 0.6)),
    ((0, 0), (1 / 4, 1), (1, 0.4)),
)
# A curve that is not monotonic draws a bright line along every border that crosses its peak. An opening removes it.
CURVE_CLOSING_WEIGHT = -0.7
CURVE_SHADING_EXPONENT = 1.5
# Under the mode `auto`, no curve is tried if the scan reaches this score without one.
SUFFICIENT_SCORE = 0.8
# Under that mode, the best curve must exceed the source and every mapping without a curve by this much.
MIN_CURVE_GAIN = 0.05
# A variant of a curve must exceed it by this much.
MIN_VARIANT_GAIN = 0.01
# This many more of the best-scoring candidates than the ensemble takes are examined further.
SPARE_CANDIDATE_COUNT = 2
# A policy with a lower Dice against the best one contradicts it, and is not averaged with it.
MIN_MEMBER_AGREEMENT = 0.4
INTENSITY_OPERATIONS = (Operation.GAMMA, Operation.BLUR, Operation.CONTRAST, Operation.BRIGHTNESS)
# An offset undoes a normalization that another field of view has shifted. The scan's statistics would cancel it.
INITIAL_SUB_POLICY, *OFFSET_SUB_POLICIES = (
    SubPolicy.create_untrained((*INTENSITY_OPERATIONS, Operation.IDENTITY), blur_sigma=0.3, brightness=brightness)
    for brightness in (0, -0.1, 0.1)
)
# These fill an ensemble that has too few mappings.
SPATIAL_SUB_POLICIES = tuple(
    SubPolicy.create_untrained((*INTENSITY_OPERATIONS, operation), blur_sigma=0.5)
    for operation in (Operation.RESIZE_CROP, Operation.FLIP_ROTATE)
)


class MappingSearch:
    """One search on one scan.

    Args:
        predictors: The network and the scan.
        probe: Scores the policies.
        config: The number of policies, the mode of the curves, and the weights of the loss.
        schedule: The step counts and rates.
        progress_callback: Called before each step with the completed and total step counts. It may raise to cancel.
    """

    def __init__(
        self,
        predictors: MappedPredictors,
        probe: ScanProbe,
        config: SagttaConfig,
        schedule: SearchSchedule,
        progress_callback: Callable[[int, int], None],
    ) -> None:
        self._predictors = predictors
        self._probe = probe
        self._config = config
        self._schedule = schedule
        self._progress_callback = progress_callback
        self._has_batch_norm = bool(predictors.source.network.norms)

    def select_policies(self) -> list[MappedPolicy]:
        """Return untrained policies, best first. Without grounds for a mapping, they augment the unchanged scan."""
        monotonic_policies = self._rank_policies(self._list_monotonic_policies()) or [MappedPolicy()]
        monotonic_score = self._probe.compute_score(monotonic_policies[0])
        ranked_policies = self._select_curves(monotonic_score) or monotonic_policies
        policies = [
            policy
            for policy in ranked_policies
            if self._probe.compute_agreement(policy, ranked_policies[0]) >= MIN_MEMBER_AGREEMENT
        ]
        spatial_policies = itertools.cycle([MappedPolicy(policies[0].mapping, view) for view in SPATIAL_SUB_POLICIES])
        return list(itertools.islice(itertools.chain(policies, spatial_policies), self._config.policy_count))

    def train_policies(
        self, policies: Sequence[MappedPolicy], generator: torch.Generator, *, is_first_scan: bool
    ) -> list[MappedPolicy]:
        """Train the sub-policies of `policies` on slices from `generator`, and keep each whose score confirms it.

        `is_first_scan` chooses between the schedule's exploration and its fine-tuning.
        """
        schedule = self._schedule
        step_count = schedule.step_count // len(policies) if is_first_scan else schedule.fine_tuning_step_count
        if not step_count:
            return list(policies)
        learning_rate = schedule.learning_rate if is_first_scan else schedule.fine_tuning_rate

        def train_policy(policy_index: int, policy: MappedPolicy) -> MappedPolicy:
            def report_progress(completed_count: int, _: int) -> None:
                self._progress_callback(policy_index * step_count + completed_count, len(policies) * step_count)

            objective = PolicyObjective(self._predictors.create_training_predictor(policy.mapping), self._config)
            search = PolicySearch(objective, schedule, generator, report_progress)
            sub_policy = INITIAL_SUB_POLICY if policy.sub_policy.is_identity else policy.sub_policy
            return replace(policy, sub_policy=search.train_policy(sub_policy, step_count, learning_rate))

        trained_policies = list(itertools.starmap(train_policy, enumerate(policies)))
        self._probe.evaluate_policies(trained_policies)
        # The loss also falls when a class spreads past its border, so a small gain is no evidence.
        return [
            self._choose_policy(policy, trained, MIN_SCORE_GAIN)
            for policy, trained in zip(policies, trained_policies, strict=True)
        ]

    def _list_monotonic_policies(self) -> list[MappedPolicy]:
        statistics_choices = (False, True) if self._has_batch_norm else (False,)
        mappings = [
            IntensityMapping(corrects_bias_field=corrects, closing_weight=weight, uses_scan_statistics=uses_statistics)
            for corrects, weight, uses_statistics in itertools.product((False, True), (0, 1), statistics_choices)
        ]
        offset_policies = [
            MappedPolicy(IntensityMapping(corrects_bias_field=corrects), sub_policy)
            for corrects, sub_policy in itertools.product((False, True), OFFSET_SUB_POLICIES)
        ]
        return [MappedPolicy(mapping) for mapping in mappings[1:]] + offset_policies

    def _select_curves(self, monotonic_score: float) -> list[MappedPolicy]:
        """Return the best policies with curves, or none if they do not clearly exceed `monotonic_score`."""
        is_automatic = self._config.curve_mode == "auto"
        # With one label, a curve that makes any other structure resemble the class scores as well as a right one.
        has_single_label = len(self._probe.source_result.confidences) == 1
        if is_automatic and (has_single_label or monotonic_score >= SUFFICIENT_SCORE):
            return []
        candidates = self._rank_policies([self._choose_shading(corners) for corners in CURVE_CORNERS])
        candidates.sort(key=self._compute_mean_consistency, reverse=True)
        policies = [self._choose_opening(policy) for policy in candidates[: self._config.policy_count]]
        min_score = monotonic_score + (MIN_CURVE_GAIN if is_automatic else MIN_SCORE_GAIN)
        return policies if policies and self._probe.compute_score(policies[0]) >= min_score else []

    def _compute_mean_consistency(self, policy: MappedPolicy) -> float:
        return float(self._probe.compute_consistencies(policy).nan_to_num().mean())

    def _choose_shading(self, corners: Sequence[tuple[float, float]]) -> MappedPolicy:
        """Return the curve through `corners` with opening and shading, unless it is clearly better without both."""
        inputs, outputs = zip(*corners, strict=True)
        control_points = torch.tensor(np.interp(np.linspace(0, 1, CONTROL_POINT_COUNT), inputs, outputs)).float()
        plain = IntensityMapping(control_points=control_points, uses_scan_statistics=self._has_batch_norm)
        shaded = replace(plain, closing_weight=CURVE_CLOSING_WEIGHT, shading_exponent=CURVE_SHADING_EXPONENT)
        shaded_policy = MappedPolicy(shaded)
        plain_policy = MappedPolicy(plain)
        shaded_result, plain_result = self._probe.evaluate_policies([shaded_policy, plain_policy])
        return plain_policy if plain_result.score >= shaded_result.score + MIN_VARIANT_GAIN else shaded_policy

    def _choose_opening(self, policy: MappedPolicy) -> MappedPolicy:
        """Return `policy` with its opening added or removed, if that is clearly better."""
        closing_weight = 0 if policy.mapping.closing_weight else CURVE_CLOSING_WEIGHT
        variant = MappedPolicy(replace(policy.mapping, closing_weight=closing_weight))
        return self._choose_policy(policy, variant, MIN_VARIANT_GAIN)

    def _choose_policy(self, current: MappedPolicy, candidate: MappedPolicy, min_gain: float) -> MappedPolicy:
        is_better = self._probe.compute_score(candidate) >= self._probe.compute_score(current) + min_gain
        return candidate if is_better and self._probe.has_grounds(candidate) else current

    def _rank_policies(self, policies: Sequence[MappedPolicy]) -> list[MappedPolicy]:
        """Return the best-scoring of `policies` that have grounds, best first."""
        self._probe.evaluate_policies(policies)
        candidates = sorted(filter(self._probe.raises_score, policies), key=self._probe.compute_score, reverse=True)
        candidates = candidates[: self._config.policy_count + SPARE_CANDIDATE_COUNT]
        return list(filter(self._probe.has_grounds, candidates))
