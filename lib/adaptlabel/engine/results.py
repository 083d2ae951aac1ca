"""What the engine returns for a case: its mask, its queries and its heatmaps."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from adaptlabel.data.candidate_outlines import CandidateOutlines
from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask
from adaptlabel.engine.learning_progress import LearningProgress
from adaptlabel.methods.base import CaseInput, OnlineMethod, Prediction, Predictor, TensorDict
from adaptlabel.methods.interactive.candidates import build_candidate_outlines
from adaptlabel.methods.interactive.method import InteractiveAdaptation
from adaptlabel.models.network import NetworkRunner
from adaptlabel.ops.filters import compute_window_mean
from adaptlabel.ops.saliency import compute_integrated_gradients
from adaptlabel.ops.sampling import subsample_strided
from adaptlabel.storage.label_store import LabelRevision

SALIENCY_WINDOW_SIZE = 3
SALIENCY_PEAK_QUANTILE = 0.999
MAX_QUANTILE_SAMPLES = 1_000_003


@dataclass(frozen=True)
class CachedPrediction:
    """A method's prediction for a case, with its inputs.

    Attributes:
        mask: The predicted mask on the scan's grid, before annotations are applied.
        mask_version_id: The model version that made `mask`.
        initial_queries: The query patches of a case without annotations, by query count.
    """

    method: Predictor
    case: CaseInput
    shared_state: TensorDict
    prediction: Prediction
    mask: Mask
    mask_version_id: int = 0
    initial_queries: dict[int, list[QueryPatch]] = field(default_factory=dict)

    def select_queries(self, query_count: int) -> list[QueryPatch]:
        """Return up to `query_count` patches to annotate."""
        if not isinstance(self.method, OnlineMethod) or query_count == 0:
            return []
        cache = {} if self.case.annotations else self.initial_queries
        if query_count not in cache:
            cache[query_count] = self.method.select_queries(self.case, self.prediction, self.shared_state, query_count)
        return list(cache[query_count])


@dataclass(frozen=True)
class SegmentationResult:
    """A case as an annotator sees it. Heatmaps have the mask's shape, and values from 0 to 1.

    Attributes:
        mask: Label values on the scan's grid, shape (I, J, K), with all annotations applied.
        query_patches: The patches to annotate next.
        diagnostics: What the method reports. Its `version` is the model version that made the mask.
        cached_prediction: What the heatmaps come from. It is None for a blank scan, for a label, and for a
            stored mask that is shown while a slow model learns.
        label: The label that `mask` shows, if the case has one.
        revision_id: The newest entry in the label's history, or 0. An approval names it as its base.
        last_annotation_id: The newest annotation that `mask` includes, or 0.
        learned_annotation_id: The newest annotation that the prediction has learned, or 0.
        learning: The progress on the stored annotations that have yet to be learned, or None if there are none.
    """

    mask: Mask
    query_patches: list[QueryPatch]
    diagnostics: PredictionDiagnostics
    cached_prediction: CachedPrediction | None = field(default=None, repr=False)
    label: LabelRevision | None = None
    revision_id: int = 0
    last_annotation_id: int = 0
    learned_annotation_id: int = 0
    learning: LearningProgress | None = None

    @property
    def has_unapproved_changes(self) -> bool:
        """Whether the case has a label, and `mask` also includes later annotations."""
        return self.label is not None and self.last_annotation_id > self.label.last_annotation_id

    def build_candidate_outlines(self, patch: QueryPatch) -> CandidateOutlines | None:
        """Return the outlines to choose from around `patch`, one of `query_patches`.

        It is None without `cached_prediction`, and for the published methods, whose queries are only boxes.
        """
        cached = self.cached_prediction
        if cached is None or not isinstance(cached.method, InteractiveAdaptation):
            return None
        return build_candidate_outlines(cached.case, cached.prediction.logits, self.mask, patch)

    def compute_uncertainty(self) -> np.ndarray:
        """Return the method's uncertainty. It is 0 at annotated voxels."""
        cached = self.cached_prediction
        if cached is None:
            return np.zeros(self.mask.shape, np.float32)
        uncertainty = cached.method.compute_uncertainty(cached.case, cached.prediction)
        heatmap = cached.case.volume.resample_to_scan(uncertainty)
        heatmap[tuple(cached.case.annotations.points.T)] = 0
        return heatmap

    def compute_confidence(self) -> np.ndarray:
        """Return the probability of the most probable class. It is 1 outside the network's field of view."""
        cached = self.cached_prediction
        if cached is None:
            return np.ones(self.mask.shape, np.float32)
        max_probabilities = cached.prediction.logits.reduce_classes(lambda slab: slab.contiguous().softmax(1).amax(1))
        return 1 - cached.case.volume.resample_to_scan(1 - max_probabilities)

    def compute_saliency(self) -> np.ndarray:
        """Return how much the foreground prediction depends on each voxel."""
        cached = self.cached_prediction
        if cached is None:
            return np.zeros(self.mask.shape, np.float32)
        network, slices = cached.method.get_saliency_inputs(cached.case, cached.prediction, cached.shared_state)
        return cached.case.volume.resample_to_scan(compute_foreground_saliency(network, slices))


def compute_foreground_saliency(network: NetworkRunner, slices: Tensor) -> Tensor:
    """Return the smoothed magnitude of the Integrated Gradients of all foreground classes together.

    Args:
        network: The network to explain.
        slices: Its input, shape (D, I, H, W).

    Returns:
        A map of shape (D, H, W), scaled so that its 99.9th percentile is 1, and clipped there.
    """

    def compute_binary_logits(batch: Tensor) -> Tensor:
        logits = network(batch)
        return torch.cat([logits[:, :1], logits[:, 1:].logsumexp(1, keepdim=True)], dim=1)

    class_weights = torch.tensor([[0.0, 1.0]])
    attributions = [
        compute_integrated_gradients(compute_binary_logits, batch, class_weights)[0]
        for batch in network.split_batches(slices)
    ]
    magnitudes = compute_window_mean(torch.cat(attributions).abs().sum(1), SALIENCY_WINDOW_SIZE)
    peak = subsample_strided(magnitudes, MAX_QUANTILE_SAMPLES).quantile(SALIENCY_PEAK_QUANTILE)
    return (magnitudes / peak.clamp_min(1e-12)).clamp_max(1)
