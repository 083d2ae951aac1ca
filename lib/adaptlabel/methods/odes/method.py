"""ODES as published (Islam et al., arXiv 2312.05407): rank slices, query pixels, and take one step per case."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor

from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.methods.base import AdaptationResult, CaseInput, Prediction, TensorDict
from adaptlabel.methods.domain_shift import DistanceName, compute_slice_shifts
from adaptlabel.methods.norm_adaptation import AdamState, LearningRate, NormAdaptationMethod, OptimizerConfig
from adaptlabel.methods.odes import acquisition
from adaptlabel.methods.odes.budget import compute_query_budget, compute_slice_budget, decay_slice_percent
from adaptlabel.methods.odes.losses import compute_continuity_loss, compute_supervised_loss
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.filters import compute_window_mean
from adaptlabel.ops.uncertainty import compute_entropy


class OdesConfig(OptimizerConfig):
    """Hyperparameters of ODES."""

    learning_rate: LearningRate = 0.01
    slice_percent: float = Field(default=10, alias="k", gt=0, le=100, description="K: percent of slices queried.")
    pixel_percent: float = Field(
        default=1, alias="b", gt=0, le=100, description="b: percent of the pixels of each queried slice."
    )
    query_mode: Literal["patch", "pixel"] = Field(
        default="patch", alias="mode", description="Whether a query is a square patch or one pixel."
    )
    patch_size: int = Field(default=5, alias="patch", ge=1, le=51, description="Side of a patch in pixels. It is odd.")
    decay_stream_length: int = Field(
        default=0, alias="decay", ge=0, description="Expected number of cases, over which K decays. 0 keeps K constant."
    )
    continuity_weight: float = Field(
        default=0.1, alias="continuity", ge=0, description="λ: weight of the continuity loss."
    )
    ranking: DistanceName | Literal["random"] = Field(
        default="kl", description="Distance between batch-norm statistics by which slices are ranked."
    )
    layer_count: int = Field(
        default=0, alias="layers", ge=0, description="Final batch-norm layers used for ranking. 0 selects all."
    )
    view_count: int = Field(
        default=6, alias="views", ge=1, le=100, description="Augmented views of each slice used for ranking."
    )
    acquisition: Literal["entropy-impurity", "entropy", "confidence", "random"] = Field(
        default="entropy-impurity", description="Score by which pixels or patches are selected."
    )

    @field_validator("patch_size")
    @classmethod
    def _check_odd(cls, patch_size: int) -> int:
        if patch_size % 2 == 0:
            raise ValueError("it must be odd")
        return patch_size

    @property
    def query_size(self) -> int:
        """The side of a query in pixels."""
        return self.patch_size if self.query_mode == "patch" else 1


@dataclass(frozen=True)
class OdesCaseState:
    """The queries of one case, which are selected once, at its first prediction.

    Attributes:
        query_centers: Voxel indices on the scan's grid, shape (N, 3).
    """

    query_centers: np.ndarray

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`."""
        return cls(query_centers=tensors["centers"].cpu().numpy())

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        return {"centers": torch.from_numpy(self.query_centers)}


class Odes(NormAdaptationMethod[OdesConfig]):
    """Online adaptation with expert guidance. It keeps no earlier scan or annotation."""

    name = "odes-paper"
    config_type = OdesConfig

    def predict(self, case: CaseInput, shared_state: TensorDict) -> Prediction:
        """Segment `case` with `shared_state`, and select its queries unless it already has them."""
        logits = super().predict(case, shared_state).logits
        if case.case_state:
            return Prediction(logits, case.case_state)
        query_centers = self._select_query_centers(case, logits, AdamState.from_tensors(shared_state))
        return Prediction(logits, OdesCaseState(query_centers).to_tensors())

    def select_queries(
        self, case: CaseInput, prediction: Prediction, shared_state: TensorDict, query_count: int
    ) -> list[QueryPatch]:
        """Return the queries of `prediction` that `case` has no annotation in.

        K and b set their number, so `query_count` and `shared_state` are not used.
        """
        annotated_mask = case.annotations.build_annotated_mask(case.volume.shape)
        query_centers = OdesCaseState.from_tensors(prediction.case_state).query_centers
        query_patches = case.volume.build_query_patches(query_centers, patch_size=self.config.query_size)
        return [patch for patch in query_patches if not annotated_mask[patch.region].any()]

    def adapt(self, case: CaseInput, prediction: Prediction, base_state: TensorDict) -> AdaptationResult:
        """Take one step from `base_state` on the annotations of `case`, and keep the queries of `prediction`."""
        shared_state = super().adapt(case, prediction, base_state).shared_state
        return AdaptationResult(shared_state, prediction.case_state)

    def compute_loss(self, logits: Tensor, case: CaseInput) -> Tensor | None:
        """Return L_sup + λ·L_cont for `logits`, shape (D, C, H, W), or None if `case` has no annotation."""
        coordinates, class_indices = case.get_annotated_points()
        if not len(class_indices):
            return None
        supervised_loss = compute_supervised_loss(logits, coordinates, class_indices)
        return supervised_loss + self.config.continuity_weight * compute_continuity_loss(logits)

    def _select_query_centers(self, case: CaseInput, logits: ClassMaps, state: AdamState) -> np.ndarray:
        config = self.config
        volume = case.volume
        slice_indices = self._select_slices(case, state).to(volume.slices.device)
        if not len(slice_indices):
            return np.empty((0, 3), np.int64)
        probabilities = volume.resample_slices_to_field(logits[slice_indices]).softmax(1)
        scores = self._compute_scores(probabilities, case)
        query_count = compute_query_budget(config.pixel_percent, volume.slice_voxels, config.query_size)
        if config.query_mode == "patch":
            coordinates = acquisition.select_top_patches(scores, query_count, config.query_size)
        else:
            coordinates = acquisition.select_top_pixels(scores, query_count)
        coordinates[:, 0] = slice_indices[coordinates[:, 0]]
        return volume.find_field_voxels(coordinates)

    def _select_slices(self, case: CaseInput, state: AdamState) -> Tensor:
        config = self.config
        slices = case.volume.slices
        slice_percent = config.slice_percent
        if config.decay_stream_length:
            slice_percent = decay_slice_percent(slice_percent, state.step_count, config.decay_stream_length)
        selected_count = compute_slice_budget(slice_percent, len(slices))
        if selected_count in (0, len(slices)):
            return torch.arange(selected_count)
        generator = self.create_generator(case.fingerprint, "ranking")
        if config.ranking == "random":
            return torch.randperm(len(slices), generator=generator)[:selected_count]
        shifts = compute_slice_shifts(
            self.model.create_network(state.weights),
            slices,
            generator,
            view_count=config.view_count,
            distance=config.ranking,
            layer_count=config.layer_count,
        )
        # The prediction was one pass over the scan, and each view another.
        case.progress_callback(1 + config.view_count, 1 + config.view_count)
        return shifts.argsort(descending=True, stable=True)[:selected_count]

    def _compute_scores(self, probabilities: Tensor, case: CaseInput) -> Tensor:
        config = self.config
        match config.acquisition:
            case "entropy-impurity" if config.query_mode == "patch":
                return acquisition.compute_patch_scores(probabilities, config.patch_size)
            case "entropy-impurity":
                return acquisition.compute_pixel_scores(probabilities)
            case "entropy":
                return compute_window_mean(compute_entropy(probabilities), config.query_size)
            case "confidence":
                return compute_window_mean(acquisition.compute_least_confidence(probabilities), config.query_size)
            case "random":
                generator = self.create_generator(case.fingerprint, "pixels")
                return torch.rand(probabilities[:, 0].shape, generator=generator).to(probabilities.device)
