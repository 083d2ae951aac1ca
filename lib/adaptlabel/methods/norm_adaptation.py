"""What ODES shares with most of its baselines: volume statistics, and one Adam step per case on the norm layers."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Self, TypeVar

import torch
from pydantic import Field
from torch import Tensor

from adaptlabel.methods.base import (
    AdaptationResult,
    CaseInput,
    MethodConfig,
    OnlineMethod,
    Prediction,
    TensorDict,
    add_prefixes,
    extract_prefix,
)
from adaptlabel.models.network import NetworkRunner, Weights
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.utils.errors import InputError

LearningRate = Annotated[float, Field(alias="rate", gt=0, le=1, description="Learning rate of the optimizer.")]


class OptimizerConfig(MethodConfig):
    """Hyperparameters of a method that trains weights, and holds a whole volume's logits."""

    learning_rate: LearningRate = 0.001
    max_logits_gb: float = Field(
        default=1, gt=0, description="Larger logits of one scan are refused. An update holds several copies."
    )


def check_logits_size(method: OnlineMethod, case: CaseInput) -> None:
    """Raise `InputError` if the float32 logits of `case` exceed the `max_logits_gb` of `method`."""
    class_count = len(method.model.values)
    voxel_count = case.volume.slices[:, 0].numel()
    logits_gb = class_count * voxel_count * torch.float32.itemsize / 1e9
    max_logits_gb = method.config.max_logits_gb
    if logits_gb > max_logits_gb:
        raise InputError(
            f"Method {method.name!r} holds several copies of a scan's logits. For {class_count - 1} classes on "
            f"{voxel_count:,} voxels each takes {logits_gb:.2g} GB, over max_logits_gb={max_logits_gb:g}. "
            "Use the default method, choose fewer classes with --classes, or raise the limit with --conf."
        )


@dataclass(frozen=True)
class AdamState:
    """Trained weights with their optimizer state. All mappings are by parameter name, and empty before the first step.

    Attributes:
        weights: The trained parameters. The others keep their source values.
        first_moments: Adam's moving average of each gradient.
        second_moments: Adam's moving average of each squared gradient.
        step_count: Steps taken so far.
    """

    weights: Weights = field(default_factory=dict)
    first_moments: Mapping[str, Tensor] = field(default_factory=dict)
    second_moments: Mapping[str, Tensor] = field(default_factory=dict)
    step_count: int = 0

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`, which may be empty."""
        return cls(
            weights=extract_prefix(tensors, "weights"),
            first_moments=extract_prefix(tensors, "exp_avg"),
            second_moments=extract_prefix(tensors, "exp_avg_sq"),
            step_count=int(tensors.get("steps", 0)),
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        groups = {"weights": self.weights, "exp_avg": self.first_moments, "exp_avg_sq": self.second_moments}
        return {"steps": torch.tensor(self.step_count), **add_prefixes(groups)}


def run_adam_step(parameters: dict[str, Tensor], loss: Tensor, state: AdamState, *, learning_rate: float) -> AdamState:
    """Continue an Adam optimizer by one step.

    Args:
        parameters: The trainable tensors by name, which are updated in place.
        loss: A scalar computed from `parameters`.
        state: The optimizer's state before the step. It is not modified.
        learning_rate: Adam's learning rate.
    """
    optimizer = torch.optim.Adam(parameters.values(), learning_rate)
    if state.step_count:
        for name, parameter in parameters.items():
            optimizer.state[parameter] = {
                "step": torch.tensor(float(state.step_count)),
                "exp_avg": state.first_moments[name].to(parameter, copy=True),
                "exp_avg_sq": state.second_moments[name].to(parameter, copy=True),
            }
    loss.backward()
    for parameter in parameters.values():
        # A layer that the logits do not pass through, such as a head for deep supervision, has no gradient.
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return AdamState(
        weights={name: parameter.detach() for name, parameter in parameters.items()},
        first_moments={name: optimizer.state[parameter]["exp_avg"] for name, parameter in parameters.items()},
        second_moments={name: optimizer.state[parameter]["exp_avg_sq"] for name, parameter in parameters.items()},
        step_count=state.step_count + 1,
    )


OptimizerConfigT = TypeVar("OptimizerConfigT", bound=OptimizerConfig)


class NormAdaptationMethod(OnlineMethod[OptimizerConfigT]):
    """Normalizes with each volume's statistics, and trains the norm layers' scale and shift by one step per case."""

    config_type: ClassVar[Any] = OptimizerConfig

    @abstractmethod
    def compute_loss(self, logits: Tensor, case: CaseInput) -> Tensor | None:
        """Return the scalar loss of `logits`, shape (D, C, H, W), or None if `case` gives nothing to learn from."""

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with the weights in `shared_state` and the volume's batch-norm statistics."""
        check_logits_size(self, case)
        network = self._create_network(shared_state)
        return Prediction(ClassMaps(network.forward_with_volume_statistics(case.volume.slices)))

    def get_saliency_inputs(
        self, case: CaseInput, prediction: Prediction, shared_state: TensorDict
    ) -> tuple[NetworkRunner, Tensor]:
        """Return the network of `shared_state` with the statistics of `case`, which made `prediction`."""
        network = self._create_network(shared_state)
        network.store_volume_statistics(case.volume.slices)
        return network, case.volume.slices

    def adapt(self, case: CaseInput, prediction: Prediction, base_state: TensorDict) -> AdaptationResult:
        """Take one step from `base_state` on the loss of `case`. The logits of `prediction` are not used.

        Raises:
            InputError: If the network has no normalization layer.
        """
        network = self._create_network(base_state)
        parameters = network.unfreeze_norms()
        if not parameters:
            raise InputError(f"Method {self.name!r} trains normalization layers, and {self.model.name!r} has none.")
        logits = network.forward_with_volume_statistics(case.volume.slices)
        loss = self.compute_loss(logits, case)
        if loss is None:
            return AdaptationResult(base_state)
        state = AdamState.from_tensors(base_state)
        updated_state = run_adam_step(parameters, loss, state, learning_rate=self.config.learning_rate)
        return AdaptationResult(updated_state.to_tensors())

    def _create_network(self, shared_state: TensorDict) -> NetworkRunner:
        return self.model.create_network(AdamState.from_tensors(shared_state).weights)
