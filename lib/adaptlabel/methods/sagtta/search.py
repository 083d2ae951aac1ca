"""Exploration of all sub-policies on a first scan, and fine-tuning of the best on later ones."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from adaptlabel.methods.sagtta.objective import PolicyObjective
from adaptlabel.methods.sagtta.policy import PolicyOptimizerState, SubPolicy, clamp_values

WEIGHT_DECAY = 1e-4
MAX_GRADIENT = 1


class SearchStage(NamedTuple):
    """Each of the best `candidate_count` sub-policies trains for `step_count` more steps."""

    candidate_count: int
    step_count: int


@dataclass(frozen=True)
class SearchSchedule:
    """The effort of a search and of its ensemble.

    Attributes:
        stages: The successive halving on a first scan.
        learning_rate: AdamW's rate on a first scan.
        fine_tuning_step_count: Steps for each retained sub-policy on a later scan.
        fine_tuning_rate: AdamW's rate on a later scan.
        batch_size: Slices per step.
        view_count: Views of each sub-policy in the ensemble.
        initial_blur_sigma: The blur that candidates start with, in pixels.
    """

    stages: tuple[SearchStage, ...]
    learning_rate: float
    fine_tuning_step_count: int
    fine_tuning_rate: float
    batch_size: int
    view_count: int
    initial_blur_sigma: float

    @property
    def step_count(self) -> int:
        """All steps on a first scan."""
        return sum(stage.candidate_count * stage.step_count for stage in self.stages)

    def merge_stages(self) -> Self:
        """Return a schedule with as many steps and no halving."""
        return replace(self, stages=(SearchStage(1, self.step_count),))

    def scale_to(self, step_count: int) -> Self:
        """Return a schedule of the same proportions, with about `step_count` steps on a first scan."""
        scale = step_count / self.step_count
        stages = tuple(SearchStage(stage.candidate_count, int(stage.step_count * scale)) for stage in self.stages)
        return replace(self, stages=stages, fine_tuning_step_count=round(self.fine_tuning_step_count * scale))


SCHEDULES = {
    "short": SearchSchedule(
        stages=(SearchStage(21, 8), SearchStage(7, 16), SearchStage(3, 32)),
        learning_rate=0.04,
        fine_tuning_step_count=10,
        fine_tuning_rate=0.015,
        batch_size=4,
        view_count=4,
        initial_blur_sigma=0.5,
    ),
    "published": SearchSchedule(
        stages=(SearchStage(21, 1000),),
        learning_rate=1e-3,
        fine_tuning_step_count=100,
        fine_tuning_rate=1e-3,
        batch_size=12,
        view_count=128,
        initial_blur_sigma=1,
    ),
}


class PolicySearch:
    """One search on one scan.

    Args:
        objective: The loss to minimize.
        schedule: The step counts and rates.
        generator: Source of all batches.
        progress_callback: Called before each step with the completed and total step counts. It may raise to cancel.
    """

    def __init__(
        self,
        objective: PolicyObjective,
        schedule: SearchSchedule,
        generator: torch.Generator,
        progress_callback: Callable[[int, int], None],
    ) -> None:
        self._objective = objective
        self._schedule = schedule
        self._generator = generator
        self._progress_callback = progress_callback
        self._completed_step_count = 0
        self._total_step_count = 0

    def explore_candidates(self, policy_count: int) -> list[SubPolicy]:
        """Train all candidates, and return the best `policy_count` in order."""
        schedule = self._schedule
        self._total_step_count = schedule.step_count
        policies = SubPolicy.create_candidates(blur_sigma=schedule.initial_blur_sigma)
        for stage in schedule.stages:
            candidates = policies[: max(stage.candidate_count, policy_count)]
            trained = [self.train_policy(policy, stage.step_count, schedule.learning_rate) for policy in candidates]
            policies = self._rank_policies(trained)
        return policies[:policy_count]

    def fine_tune_policies(self, policies: Sequence[SubPolicy]) -> list[SubPolicy]:
        """Train `policies` further, and keep their order."""
        step_count = self._schedule.fine_tuning_step_count
        self._total_step_count = len(policies) * step_count
        return [self.train_policy(policy, step_count, self._schedule.fine_tuning_rate) for policy in policies]

    def _rank_policies(self, policies: list[SubPolicy]) -> list[SubPolicy]:
        generator_state = self._generator.get_state()
        losses = [
            self._objective.compute_loss(policy, torch.Generator().set_state(generator_state)) for policy in policies
        ]
        return [policies[index] for index in torch.stack(losses).argsort(stable=True).tolist()]

    def train_policy(self, policy: SubPolicy, step_count: int, learning_rate: float) -> SubPolicy:
        """Return `policy` after `step_count` steps of AdamW at `learning_rate`."""
        values = policy.values.clone()
        if not step_count:
            return replace(policy, values=values)
        optimizer = torch.optim.AdamW([values], learning_rate, weight_decay=WEIGHT_DECAY)
        if policy.optimizer_state:
            optimizer.state[values] = policy.optimizer_state.to_tensors()
        for _ in range(step_count):
            self._progress_callback(self._completed_step_count, self._total_step_count)
            current_policy = replace(policy, values=values)
            gradient = self._objective.compute_gradient(current_policy, self._schedule.batch_size, self._generator)
            values.grad = gradient.clamp(-MAX_GRADIENT, MAX_GRADIENT)
            optimizer.step()
            values.copy_(clamp_values(values))
            self._completed_step_count += 1
        return SubPolicy(policy.operations, values.detach(), PolicyOptimizerState.from_tensors(optimizer.state[values]))
