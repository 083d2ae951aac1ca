"""CoTTA (Wang et al., CVPR 2022): a student learns from its moving average, and is partly reset at random."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from adaptlabel.methods.base import (
    AdaptationResult,
    CaseInput,
    Prediction,
    TensorDict,
    UnsupervisedMethod,
    add_prefixes,
    extract_prefix,
)
from adaptlabel.methods.norm_adaptation import AdamState, OptimizerConfig, check_logits_size, run_adam_step
from adaptlabel.models.network import NetworkRunner, Weights
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.transforms.intensity import jitter_intensity


class CottaConfig(OptimizerConfig):
    """Hyperparameters of CoTTA."""

    teacher_momentum: float = Field(
        default=0.999, alias="momentum", ge=0, le=1, description="Fraction of its weights that the teacher keeps."
    )
    restore_probability: float = Field(
        default=0.01, alias="restore", ge=0, le=1, description="Probability of resetting a weight after each step."
    )
    confidence_threshold: float = Field(
        default=0.92,
        alias="confidence",
        ge=0,
        le=1,
        description="Mean top probability of the source model below which the teacher is averaged over views.",
    )
    view_count: int = Field(default=32, alias="views", ge=1, description="Augmented views in that average.")
    jitter_magnitude: float = Field(
        default=0.3, ge=0, description="Largest change of a view's gain, and of its offset in normalized intensity."
    )
    noise_std: float = Field(
        default=0.02, ge=0, description="Standard deviation of a view's noise, in normalized intensity."
    )


@dataclass(frozen=True)
class CottaState:
    """The `student` with its optimizer state, and the `teacher_weights`. Both are empty before the first step."""

    student: AdamState
    teacher_weights: Weights

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`, which may be empty."""
        return cls(AdamState.from_tensors(tensors), extract_prefix(tensors, "teacher"))

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        return self.student.to_tensors() | add_prefixes({"teacher": self.teacher_weights})


def compute_consistency_loss(student_logits: Tensor, teacher_logits: Tensor) -> Tensor:
    """Return the mean of −Σ_c q_c ln p_c, for p from `student_logits` and q from `teacher_logits`, (D, C, H, W)."""
    return functional.cross_entropy(student_logits, teacher_logits.softmax(1))


def update_teacher(teacher_weights: Weights, student_weights: Weights, momentum: float) -> Weights:
    """Return `momentum`·teacher + (1 − `momentum`)·student, for the entries of `student_weights`.

    `teacher_weights` must contain all of them.
    """
    return {name: weight.lerp(teacher_weights[name], momentum) for name, weight in student_weights.items()}


def restore_weights(
    weights: Weights, source_weights: Weights, probability: float, generator: torch.Generator
) -> Weights:
    """Return `weights` with each element reset to `source_weights` with `probability`, drawn from `generator`."""
    restored_weights = {}
    for name, weight in weights.items():
        is_restored = torch.rand(weight.shape, generator=generator) < probability
        restored_weights[name] = torch.where(is_restored.to(weight.device), source_weights[name], weight)
    return restored_weights


class Cotta(UnsupervisedMethod[CottaConfig]):
    """Continual test-time adaptation of all weights. The teacher makes the predictions."""

    name = "cotta"
    config_type = CottaConfig

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with the teacher in `shared_state`, averaged over views if the source model is uncertain."""
        check_logits_size(self, case)
        slices = case.volume.slices
        teacher = self.model.create_network(self.get_adapted_weights(shared_state))
        source_confidence = self.model.create_network().predict(slices).softmax(1).amax(1).mean()
        if source_confidence >= self.config.confidence_threshold:
            return Prediction(ClassMaps(teacher.forward_with_volume_statistics(slices)))
        probabilities = self._average_views(teacher, case)
        return Prediction(ClassMaps(probabilities.clamp_min(1e-12).log()))

    def adapt(self, case: CaseInput, prediction: Prediction, base_state: TensorDict) -> AdaptationResult:
        """Take one step from `base_state` towards the teacher's `prediction` for `case`."""
        config = self.config
        source_weights = self.model.source_weights
        state = CottaState.from_tensors(base_state)
        network = self.model.create_network(state.student.weights)
        parameters = network.unfreeze_all()
        student_logits = network.forward_with_volume_statistics(case.volume.slices)
        loss = compute_consistency_loss(student_logits, prediction.logits[:])
        student = run_adam_step(parameters, loss, state.student, learning_rate=config.learning_rate)

        previous_teacher_weights = state.teacher_weights or source_weights
        teacher_weights = update_teacher(previous_teacher_weights, student.weights, config.teacher_momentum)
        generator = self.create_generator(state.student.step_count, "restore")
        restored_weights = restore_weights(student.weights, source_weights, config.restore_probability, generator)
        updated_state = CottaState(replace(student, weights=restored_weights), teacher_weights)
        return AdaptationResult(updated_state.to_tensors())

    def get_adapted_weights(self, shared_state: TensorDict) -> Weights:
        """Return the teacher's weights in `shared_state`."""
        return CottaState.from_tensors(shared_state).teacher_weights

    def _average_views(self, teacher: NetworkRunner, case: CaseInput) -> Tensor:
        """Views differ in intensity and noise only, because a flip would swap paired organs."""
        config = self.config
        slices = case.volume.slices
        generator = self.create_generator(case.fingerprint, "views")
        probability_sum = slices.new_zeros(())
        for _ in range(config.view_count):
            noise = config.noise_std * torch.randn(slices.shape, generator=generator).to(slices.device)
            view = jitter_intensity(slices, generator, magnitude=config.jitter_magnitude) + noise
            probability_sum = probability_sum + teacher.forward_with_volume_statistics(view).softmax(1)
        return probability_sum / config.view_count
