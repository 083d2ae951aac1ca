"""The upper bound: all weights trained on fully labeled target volumes."""

from collections.abc import Callable, Iterator

from pydantic import Field

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Mask
from adaptlabel.methods.base import (
    AdaptationResult,
    CaseInput,
    MethodConfig,
    Prediction,
    ReplayBuffer,
    ReplayMethod,
    TensorDict,
)
from adaptlabel.methods.norm_adaptation import LearningRate
from adaptlabel.models.network import Weights
from adaptlabel.training.config import TrainingConfig
from adaptlabel.training.dataset import SliceDataset
from adaptlabel.training.source_training import train_network


class SupervisedConfig(MethodConfig):
    """Hyperparameters of full supervision."""

    learning_rate: LearningRate = 0.004
    step_count: int = Field(default=600, alias="steps", ge=1, description="Training steps.")


class FullSupervision(ReplayMethod[SupervisedConfig]):
    """Trains the source model on all annotated cases at once. Its shared state is the network's weights."""

    name = "full"
    config_type = SupervisedConfig

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with the weights in `shared_state` and the volume's batch-norm statistics."""
        network = self.model.create_network(self.get_adapted_weights(shared_state))
        return Prediction.from_slabs(case.volume, network.iterate_with_volume_statistics(case.volume.slices))

    def adapt(self, case: CaseInput, prediction: Prediction, base_state: TensorDict) -> AdaptationResult:
        """Return `base_state`, whatever `case` and `prediction` are: all training happens in `consolidate`."""
        return AdaptationResult(base_state)

    def apply_annotations(self, mask: Mask, annotations: Annotations) -> Mask:
        """Return `mask` unchanged. `annotations` are the whole ground truth, so applying them would measure nothing."""
        return mask

    def get_adapted_weights(self, shared_state: TensorDict) -> Weights:
        """Return `shared_state`, which stores the weights without a prefix."""
        return shared_state

    def consolidate(
        self, shared_state: TensorDict, replay_buffer: ReplayBuffer, yield_to_requests: Callable[[], None]
    ) -> TensorDict:
        """Train from the source weights on `replay_buffer`, calling `yield_to_requests` between steps.

        `shared_state` is returned only if no case can be loaded.
        """
        replayed_cases = filter(None, map(replay_buffer.load_case, range(len(replay_buffer))))
        labeled_volumes = [(case.volume, case.annotations.apply_to_mask(mask)) for case, mask in replayed_cases]
        if not labeled_volumes:
            return shared_state

        def iterate_steps() -> Iterator[int]:
            for step_index in range(self.config.step_count):
                yield_to_requests()
                yield step_index

        network = self.model.create_network()
        training_config = TrainingConfig.parse(self.config.model_dump())
        with network.use_batch_statistics():
            train_network(network, SliceDataset(labeled_volumes), training_config, iterate_steps())
        return network.get_weights()
