"""The interfaces that methods implement.

A method holds no state. It receives tensors and returns new ones, so that the engine can store them, repeat a case
from the state before it, and discard a failed update. *Shared state* serves later cases, and *case state* one case.
Both are empty until something has been learned. Each method converts them to typed state in its own serializers.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask
from adaptlabel.models.network import NetworkRunner, Weights
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.compact_maps import ClassMaps, ClassMapsBuilder
from adaptlabel.ops.uncertainty import compute_entropy
from adaptlabel.transforms.volume import PreprocessedVolume
from adaptlabel.utils.config import BaseConfig

TensorDict = Mapping[str, Tensor]


@dataclass(frozen=True)
class CaseInput:
    """One scan as a method receives it.

    Attributes:
        fingerprint: Content hash of the scan.
        volume: The scan, preprocessed for the network.
        annotations: All annotations of the scan so far.
        case_state: What the method returned for this scan last time.
        progress_callback: Called during long work with the completed and total step counts. It may raise to cancel.
    """

    fingerprint: str
    volume: PreprocessedVolume
    annotations: Annotations = field(default_factory=Annotations)
    case_state: TensorDict = field(default_factory=dict)
    progress_callback: Callable[[int, int], None] = lambda completed_count, total_count: None

    def get_annotated_points(self) -> tuple[Tensor, Tensor]:
        """Return the annotations inside the network's field of view.

        Returns:
            (slice, row, column) coordinates of shape (N, 3), and class indices of shape (N,). A point of a class that
            was later declared absent counts as background.
        """
        coordinates, in_field_of_view = self.volume.locate_voxels(self.annotations.points)
        label_values = self.annotations.labels[in_field_of_view]
        is_absent = np.isin(label_values, list(self.annotations.absent))
        label_values[is_absent] = 0
        return coordinates, self.volume.to_class_indices(label_values).long()


@dataclass(frozen=True)
class Prediction:
    """A method's output for one scan.

    Attributes:
        logits: Class logits on the network's grid, shape (D, C, H, W).
        case_state: What the method needs to select queries for, and adapt from, this prediction.
        diagnostics: What is reported to the user.
        shared_state: The updated shared state of a `TestTimeOptimizer`. Other methods leave it empty.
        mask: The mask on the scan's grid, if it was computed from exact logits. Otherwise `logits` give it.
    """

    logits: ClassMaps
    case_state: TensorDict = field(default_factory=dict)
    diagnostics: PredictionDiagnostics = field(default_factory=PredictionDiagnostics)
    shared_state: TensorDict = field(default_factory=dict)
    mask: Mask | None = None

    @classmethod
    def from_slabs(cls, volume: PreprocessedVolume, slabs: Iterable[Tensor]) -> Self:
        """Return the prediction for `volume` with the exact mask of consecutive `slabs` of logits (n, C, H, W)."""
        builder = ClassMapsBuilder(len(volume.slices))
        mask = volume.compute_mask(map(builder.append, slabs))
        return cls(builder.build(), mask=mask)


@dataclass(frozen=True)
class AdaptationResult:
    """The state after an update: `shared_state` serves later cases, and `case_state` this one."""

    shared_state: TensorDict
    case_state: TensorDict = field(default_factory=dict)


class ReplayBuffer(Protocol):
    """The annotated cases, oldest first."""

    def __len__(self) -> int: ...

    def load_case(self, index: int) -> tuple[CaseInput, Mask] | None:
        """Return case `index` with its corrected mask, or None if its scan is missing or was replaced."""


class MethodConfig(BaseConfig):
    """Hyperparameters that every method has."""

    seed: int = Field(0, ge=0, description="Seed of all random draws.")


ConfigT = TypeVar("ConfigT", bound=MethodConfig)


class Predictor(ABC, Generic[ConfigT]):
    """A method that segments a scan. On its own, it learns nothing.

    Args:
        model: The source model, which is never modified.
        config: Hyperparameters, an instance of `config_type`.
    """

    name: ClassVar[str]
    config_type: ClassVar[Any] = MethodConfig

    def __init__(self, model: SourceModel, config: ConfigT) -> None:
        self.model = model
        self.config = config

    @abstractmethod
    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case`, using what `shared_state` has learned."""

    def get_saliency_inputs(
        self, case: CaseInput, prediction: Prediction, shared_state: TensorDict
    ) -> tuple[NetworkRunner, Tensor]:
        """Return the network that made `prediction` for `case` under `shared_state`, and its input (D, I, H, W)."""
        return self.model.create_network(), case.volume.slices

    def compute_uncertainty(self, case: CaseInput, prediction: Prediction) -> Tensor:
        """Return the entropy in bits of `prediction` for `case`, clipped to [0, 1], shape (D, H, W)."""
        entropy = prediction.logits.reduce_classes(lambda logits: compute_entropy(logits.softmax(1)))
        return (entropy / math.log(2)).clamp(0, 1)

    def create_generator(self, *purpose: object) -> torch.Generator:
        """Return a generator that depends on the seed and `purpose` only, never on earlier draws."""
        key = repr((self.config.seed, *purpose))
        digest = hashlib.sha256(key.encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:7]))


class TestTimeOptimizer(Predictor[ConfigT]):
    """A method that optimizes something other than weights on each new scan, inside `predict`.

    The engine stores the prediction's `case_state` for the scan, and its `shared_state` for later scans.
    """

    __test__ = False  # Keeps pytest from collecting the class by its name.


class OnlineMethod(Predictor[ConfigT]):
    """A method that learns from each case's annotations."""

    @abstractmethod
    def adapt(self, case: CaseInput, prediction: Prediction, base_state: TensorDict) -> AdaptationResult:
        """Learn from one case while the annotator waits.

        Args:
            case: The scan with all of its annotations.
            prediction: The latest prediction, made before the newest annotations.
            base_state: The shared state when work on this case began, so that later rounds replace earlier ones.
        """

    def select_queries(
        self, case: CaseInput, prediction: Prediction, shared_state: TensorDict, query_count: int
    ) -> list[QueryPatch]:
        """Return up to `query_count` patches of `case` to annotate, given `prediction` and `shared_state`."""
        return []

    def apply_annotations(self, mask: Mask, annotations: Annotations) -> Mask:
        """Return the mask to serve, given the predicted `mask` on the scan's grid and the case's `annotations`."""
        return annotations.apply_to_mask(mask)

    def get_adapted_weights(self, shared_state: TensorDict) -> Weights:
        """Return the weights in `shared_state` that serve a new case."""
        return extract_prefix(shared_state, "weights")

    @torch.no_grad()
    def predict_adapted(self, shared_state: TensorDict, slices: Tensor) -> Iterator[Tensor]:
        """Yield slabs of the logits that the adapted network in `shared_state` gives for the volume `slices`."""
        network = self.model.create_network(self.get_adapted_weights(shared_state))
        yield from network.iterate_with_volume_statistics(slices)

    def uses_volume_statistics(self, shared_state: TensorDict) -> bool:
        """Return whether the adapted network in `shared_state` normalizes each scan with its own statistics."""
        return True

    def compute_export_weights(self, shared_state: TensorDict, replay_buffer: ReplayBuffer) -> Weights:
        """Return weights for the source's architecture alone, from `shared_state`. It may train on `replay_buffer`."""
        return self.get_adapted_weights(shared_state)

    def get_status(self, shared_state: TensorDict) -> dict[str, Any]:
        """Return JSON entries that describe `shared_state`, for the engine's status."""
        return {}


class UnsupervisedMethod(OnlineMethod[ConfigT]):
    """An online method that needs no annotations: the engine also calls `adapt` when a case is finished."""


class ReplayMethod(OnlineMethod[ConfigT]):
    """An online method that also trains on earlier cases, in the background."""

    @abstractmethod
    def consolidate(
        self, shared_state: TensorDict, replay_buffer: ReplayBuffer, yield_to_requests: Callable[[], None]
    ) -> TensorDict:
        """Return `shared_state` trained on `replay_buffer`, calling `yield_to_requests` between steps."""


def extract_prefix(tensors: TensorDict, prefix: str) -> dict[str, Tensor]:
    """Return the entries of `tensors` whose keys start with `prefix` and a slash, without that start."""
    start = f"{prefix}/"
    return {key.removeprefix(start): tensor for key, tensor in tensors.items() if key.startswith(start)}


def add_prefixes(groups: Mapping[str, TensorDict]) -> dict[str, Tensor]:
    """Flatten `groups` into one mapping with keys of the form `prefix/key`."""
    return {f"{prefix}/{key}": tensor for prefix, tensors in groups.items() for key, tensor in tensors.items()}
