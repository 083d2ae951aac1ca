"""RIPU (Xie et al., CVPR 2022): offline active adaptation, which keeps every target image and annotation."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.io.scan_sources import find_labeled_cases
from adaptlabel.methods.base import (
    AdaptationResult,
    CaseInput,
    Prediction,
    ReplayBuffer,
    ReplayMethod,
    TensorDict,
    add_prefixes,
    extract_prefix,
)
from adaptlabel.methods.norm_adaptation import LearningRate, OptimizerConfig, check_logits_size
from adaptlabel.methods.odes.acquisition import compute_pixel_scores, select_top_pixels
from adaptlabel.methods.odes.budget import compute_query_budget
from adaptlabel.methods.odes.losses import compute_supervised_loss
from adaptlabel.models.network import NetworkRunner, Weights
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.training.dataset import SliceDataset

# As published, five rounds of queries come after 0, 1, 2, 3 and 4 fifteenths of the training steps.
ROUND_COUNT = 5
SCHEDULE_DIVISOR = 15
CONVOLUTION_TYPES = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)


class RipuConfig(OptimizerConfig):
    """Hyperparameters of RIPU without source data."""

    learning_rate: LearningRate = 2.5e-4
    pixel_percent: float = Field(
        default=1, alias="b", gt=0, le=100, description="Percent of each slice's pixels queried over all rounds."
    )
    step_count: int = Field(
        default=1500, alias="steps", ge=SCHEDULE_DIVISOR, description="Training steps in all. The paper has 30,000."
    )
    batch_size: int = Field(default=2, ge=1, description="Slices per step, from each domain.")
    head_rate_factor: float = Field(default=10, gt=0, description="Factor on the last convolution's learning rate.")
    sgd_momentum: float = Field(default=0.9, ge=0, lt=1, description="Momentum of SGD.")
    weight_decay: float = Field(default=5e-4, ge=0, description="Weight decay of SGD.")
    decay_power: float = Field(default=0.9, ge=0, description="Exponent of the polynomial learning-rate decay.")
    negative_threshold: float = Field(
        default=0.05, ge=0, lt=1, description="Probability below which a class is a negative pseudo-label."
    )


class RipuSourceConfig(RipuConfig):
    """Hyperparameters of RIPU with source data."""

    source_directory: Path = Field(alias="source_studies", description="Directory of labeled source-domain scans.")
    source_case_ids: str = Field(
        default="", alias="source_cases", description="Comma-separated cases in that directory. By default, all."
    )


@dataclass(frozen=True)
class RipuState:
    """The `weights` after `step_count` training steps. They are empty before the first round."""

    weights: Weights
    step_count: int

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`, which may be empty."""
        return cls(extract_prefix(tensors, "weights"), int(tensors.get("steps", 0)))

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        return {"steps": torch.tensor(self.step_count), **add_prefixes({"weights": self.weights})}


@dataclass(frozen=True)
class _AnnotatedVolume:
    slices: Tensor  # Shape (D, I, H, W).
    coordinates: Tensor  # Shape (N, 3).
    class_indices: Tensor  # Shape (N,).


def compute_negative_learning_loss(logits: Tensor, threshold: float) -> Tensor:
    """Return the mean of −ln(1 − P_c) over the entries of `logits`, shape (D, C, H, W), with P_c < `threshold`."""
    probabilities = logits.softmax(1)
    is_negative = probabilities < threshold
    return -torch.log1p(-probabilities * is_negative).sum() / is_negative.sum().clamp_min(1)


def compute_round_end(completed_step_count: int, total_step_count: int) -> int:
    """Return the step at which the round that starts at `completed_step_count` ends, of `total_step_count`."""
    round_length = total_step_count // SCHEDULE_DIVISOR
    is_last_round = completed_step_count >= (ROUND_COUNT - 1) * round_length
    return total_step_count if is_last_round else completed_step_count + round_length


class SourceFreeRipu(ReplayMethod[RipuConfig]):
    """Each pass over the cases spends a fifth of the budget, and is followed by one `consolidate`."""

    name = "ripu-sf"
    config_type: ClassVar[Any] = RipuConfig

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with the weights in `shared_state` and the source's batch-norm statistics."""
        check_logits_size(self, case)
        network = self.model.create_network(RipuState.from_tensors(shared_state).weights)
        return Prediction(ClassMaps(network.predict(case.volume.slices)))

    def select_queries(
        self, case: CaseInput, prediction: Prediction, shared_state: TensorDict, query_count: int
    ) -> list[QueryPatch]:
        """Return one round of the best pixels of `prediction` that `case` has no annotation for, in every slice.

        The budget sets their number, so `query_count` and `shared_state` are not used.
        """
        volume = case.volume
        slice_indices = torch.arange(len(prediction.logits), device=volume.slices.device)
        probabilities = volume.resample_slices_to_field(prediction.logits[:]).softmax(1)
        scores = compute_pixel_scores(probabilities)

        annotated_stack = case.annotations.build_annotated_mask(volume.shape).transpose(volume.axes)
        annotated_field = annotated_stack[:, *volume.field_of_view[1:]]
        is_annotated = annotated_field[volume.to_scan_slice_indices(slice_indices)]
        scores[torch.from_numpy(is_annotated)] = -torch.inf

        pixel_count = compute_query_budget(self.config.pixel_percent / ROUND_COUNT, volume.slice_voxels, 1)
        coordinates = select_top_pixels(scores, pixel_count)
        return volume.build_query_patches(volume.find_field_voxels(coordinates), patch_size=1)

    def adapt(self, case: CaseInput, prediction: Prediction, base_state: TensorDict) -> AdaptationResult:
        """Return `base_state`, whatever `case` and `prediction` are: all training happens in `consolidate`."""
        return AdaptationResult(base_state)

    def consolidate(
        self, shared_state: TensorDict, replay_buffer: ReplayBuffer, yield_to_requests: Callable[[], None]
    ) -> TensorDict:
        """Train `shared_state` on `replay_buffer` for one round, calling `yield_to_requests` between steps."""
        state = RipuState.from_tensors(shared_state)
        replayed_cases = filter(None, map(replay_buffer.load_case, range(len(replay_buffer))))
        volumes = [_AnnotatedVolume(case.volume.slices, *case.get_annotated_points()) for case, _ in replayed_cases]
        remaining_step_count = self.config.step_count - state.step_count
        if not volumes or remaining_step_count <= 0:
            return shared_state

        network = self.model.create_network(state.weights)
        optimizer = self._create_optimizer(network, remaining_step_count)
        scheduler = torch.optim.lr_scheduler.PolynomialLR(optimizer, remaining_step_count, self.config.decay_power)
        generator = self.create_generator(state.step_count, "training")
        round_end = compute_round_end(state.step_count, self.config.step_count)
        for _ in range(state.step_count, round_end):
            yield_to_requests()
            volume = volumes[torch.randint(len(volumes), (), generator=generator)]
            optimizer.zero_grad()
            self._compute_loss(network, volume, generator).backward()
            optimizer.step()
            scheduler.step()
        return RipuState(network.get_weights(), round_end).to_tensors()

    def _create_optimizer(self, network: NetworkRunner, remaining_step_count: int) -> torch.optim.SGD:
        """Train all convolutions, from the rate that the decay has reached. Batch norm stays frozen."""
        config = self.config
        learning_rate = config.learning_rate * (remaining_step_count / config.step_count) ** config.decay_power
        convolutions = [layer for layer in network.module.modules() if isinstance(layer, CONVOLUTION_TYPES)]
        for layer in convolutions:
            layer.requires_grad_()
        *body, head = convolutions
        parameter_groups: list[dict[str, Any]] = [
            {"params": [parameter for layer in body for parameter in layer.parameters()]},
            {"params": head.parameters(), "lr": config.head_rate_factor * learning_rate},
        ]
        return torch.optim.SGD(parameter_groups, learning_rate, config.sgd_momentum, weight_decay=config.weight_decay)

    def _compute_loss(self, network: NetworkRunner, volume: _AnnotatedVolume, generator: torch.Generator) -> Tensor:
        slice_indices = torch.randperm(len(volume.slices), generator=generator)[: self.config.batch_size]
        slice_indices = slice_indices.to(volume.slices.device)
        logits = network(volume.slices[slice_indices])
        loss = compute_negative_learning_loss(logits, self.config.negative_threshold)

        is_in_slice = volume.coordinates[:, :1].round() == slice_indices
        point_indices, batch_indices = is_in_slice.nonzero(as_tuple=True)
        if not len(point_indices):
            return loss
        batch_coordinates = torch.cat([batch_indices[:, None], volume.coordinates[point_indices, 1:]], dim=1)
        return loss + compute_supervised_loss(logits, batch_coordinates, volume.class_indices[point_indices])


class Ripu(SourceFreeRipu):
    """Also trains on the labeled source domain.

    Args:
        model: The source model.
        config: Hyperparameters. The source scans that it names are read at once.
    """

    name = "ripu"
    config_type = RipuSourceConfig

    def __init__(self, model: SourceModel, config: RipuSourceConfig) -> None:
        super().__init__(model, config)
        case_ids = [case_id for case_id in config.source_case_ids.split(",") if case_id]
        cases = find_labeled_cases(config.source_directory, case_ids, channels=model.channels)
        self._source_dataset = SliceDataset.read(
            cases, model.preprocess, model.labels, channels=model.channels, ignored_labels=model.ignored_labels
        )

    def _compute_loss(self, network: NetworkRunner, volume: _AnnotatedVolume, generator: torch.Generator) -> Tensor:
        source_slices, ground_truth = self._source_dataset.sample_batch(self.config.batch_size, generator)
        target_loss = super()._compute_loss(network, volume, generator)
        return target_loss + functional.cross_entropy(network(source_slices), ground_truth.long())
