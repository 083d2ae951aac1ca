"""The models that `/info` lists."""

import uuid
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType

from adaptlabel.data.labels import ABSENT, BACKGROUND, HEATMAP_BANDS, REVIEW
from adaptlabel.data.query_patch import draw_frames
from adaptlabel.engine.engine import DEFAULT_QUERY_COUNT, AdaptationEngine
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.engine.scan_cache import LoadedScan
from adaptlabel.io.images import write_volume
from adaptlabel.methods.base import Predictor
from adaptlabel.methods.registry import create_method
from adaptlabel.server.schemas import InferParams, parse_annotations
from adaptlabel.server.serialization import serialize_result
from adaptlabel.server.viewer_labels import OHIF_BACKGROUND_VALUE, fill_label_gaps, quantize_heatmap
from adaptlabel.utils.errors import AdaptationError

SPATIAL_DIMENSION_COUNT = 3


@dataclass(frozen=True)
class InferenceRequest:
    """A validated request to one model.

    Attributes:
        model_name: The model's name in `/info`.
        loaded_scan: The scan to segment.
        annotator_id: The sender.
        params: The options.
        raw_params: The request's whole JSON object, which also holds any points.
        output_directory: Where the result file is written.
    """

    model_name: str
    loaded_scan: LoadedScan
    annotator_id: str
    params: InferParams
    raw_params: Mapping[str, Any]
    output_directory: Path


@dataclass(frozen=True)
class InferenceOutput:
    """What a model returns: a `volume` on the scan's grid, and the `fields` of the response's JSON."""

    volume: np.ndarray
    fields: dict[str, Any]


class BaseInferTask(InferTask):
    """A model that is served by `engine`, with a `description` and an `infer_type` that selects the viewer's panel.

    Attributes:
        annotation_keys: The request keys from which the model reads annotations.
    """

    annotation_keys: tuple[str, ...] = ()

    def __init__(
        self, engine: AdaptationEngine, description: str, infer_type: InferType = InferType.SEGMENTATION
    ) -> None:
        super().__init__(infer_type, dict(engine.model.labels), SPATIAL_DIMENSION_COUNT, description)
        self.engine = engine

    @abstractmethod
    def compute_output(self, request: InferenceRequest) -> InferenceOutput:
        """Run the model for `request`."""

    def is_valid(self) -> bool:
        """Tell MONAI Label to list the model."""
        return True

    def __call__(self, request: InferenceRequest) -> tuple[str, dict[str, Any]]:
        """Return the path of a new file with the result of `request`, and the response's JSON."""
        output = self.compute_output(request)
        path = request.output_directory / f"{uuid.uuid4().hex}{request.params.result_extension}"
        write_volume(path, output.volume, request.loaded_scan.scan)
        return str(path), output.fields | {"label_names": fill_label_gaps(self.labels)}

    def _serve_mask(
        self, request: InferenceRequest, result: SegmentationResult, framed_mask: np.ndarray | None = None
    ) -> InferenceOutput:
        """Record what the annotator receives, against which Submit and approval are later interpreted."""
        digest = self.engine.record_served_mask(
            request.loaded_scan,
            result,
            method_name=request.model_name,
            annotator_id=request.annotator_id,
            framed=framed_mask is not None,
            response_mask=framed_mask,
        )
        volume = result.mask if framed_mask is None else framed_mask
        return InferenceOutput(volume, serialize_result(result) | {"digest": digest})


class AutomaticInferTask(BaseInferTask):
    """The mask of a `predictor` that takes no annotations."""

    def __init__(self, engine: AdaptationEngine, predictor: Predictor, description: str) -> None:
        super().__init__(engine, description)
        self._predictor = predictor

    def compute_output(self, request: InferenceRequest) -> InferenceOutput:
        return self._serve_mask(request, self.engine.segment_with_predictor(request.loaded_scan, self._predictor))


class AdaptedInferTask(BaseInferTask):
    """The case's current mask: its label if it has one, and otherwise the adapted model's prediction."""

    def config(self) -> dict[str, Any]:
        """Return the options that viewers show, with their defaults."""
        return {"questions": DEFAULT_QUERY_COUNT, "whole_volume_checked": False}

    def compute_output(self, request: InferenceRequest) -> InferenceOutput:
        return self._serve_mask(request, self._segment_case(request))

    def _segment_case(self, request: InferenceRequest) -> SegmentationResult:
        return self.engine.segment_case(request.loaded_scan, query_count=request.params.query_count)


class QueryOverlayInferTask(AdaptedInferTask):
    """The current mask, with a frame of the label `review` around each query patch."""

    def __init__(self, engine: AdaptationEngine) -> None:
        super().__init__(engine, "The adapted model's mask, with a frame around each place to check")
        self.labels[REVIEW] = max(engine.model.values) + 1

    def compute_output(self, request: InferenceRequest) -> InferenceOutput:
        result = self._segment_case(request)
        is_frame = draw_frames(result.query_patches, result.mask.shape, request.loaded_scan.slice_axis)
        framed_mask = result.mask.copy(order="K")
        framed_mask[is_frame] = self.labels[REVIEW]
        return self._serve_mask(request, result, framed_mask)


class InteractiveInferTask(AdaptedInferTask):
    """Stores the request's points and returns the new mask: the learned one, unless learning takes long."""

    def __init__(self, engine: AdaptationEngine) -> None:
        super().__init__(engine, "Learns from the points, then segments again", InferType.DEEPEDIT)
        self.labels[BACKGROUND] = OHIF_BACKGROUND_VALUE
        self.annotation_keys = (*self.labels, ABSENT)

    def config(self) -> dict[str, Any]:
        """Return the options that viewers show, with their defaults."""
        return super().config() | {"apply_corrections": False}

    def compute_output(self, request: InferenceRequest) -> InferenceOutput:
        annotations = parse_annotations(request.raw_params, self.labels | {BACKGROUND: 0})
        annotation_id = self.engine.store_annotations(
            request.loaded_scan, annotations, annotator_id=request.annotator_id, scope=request.params.scope
        )
        fields: dict[str, Any] = {"answer": annotation_id}
        try:
            self.engine.adapt_to_case(
                request.loaded_scan,
                apply_corrections=request.params.apply_corrections,
                wait=request.params.wait,
                annotation_id=annotation_id,
            )
        except AdaptationError as error:
            # The annotations are stored, so they are acknowledged and applied to the mask regardless.
            fields["warning"] = str(error)
        output = super().compute_output(request)
        return InferenceOutput(output.volume, output.fields | fields)


class HeatmapInferTask(BaseInferTask):
    """A heat map of the given `kind`, for the adapted model or for one of `predictors`."""

    def __init__(
        self,
        engine: AdaptationEngine,
        kind: Literal["uncertainty", "saliency"],
        predictors: Mapping[str, Predictor],
        description: str,
    ) -> None:
        super().__init__(engine, description)
        self._kind = kind
        self._predictors = predictors
        self.labels = {name: value for value, name in enumerate(HEATMAP_BANDS[kind], start=1)}

    def config(self) -> dict[str, Any]:
        """Return the options that viewers show. A list becomes a menu."""
        return {"of": ["odes", *self._predictors]}

    def compute_output(self, request: InferenceRequest) -> InferenceOutput:
        predictor = self._predictors.get(request.params.heatmap_model)
        heatmap = self.engine.compute_heatmap(request.loaded_scan, self._kind, predictor)
        volume = heatmap if request.params.continuous else quantize_heatmap(heatmap)
        return InferenceOutput(volume, {"questions": []})


def create_infer_tasks(engine: AdaptationEngine, sagtta_methods: Mapping[str, Predictor]) -> dict[str, BaseInferTask]:
    """Return the models of `engine` by name. `sagtta_methods` are the configured SaGTTA methods by name."""
    source = create_method("source", engine.model, {})
    batch_norm = create_method("bn", engine.model, {})
    heatmap_predictors = {"source": source, **sagtta_methods}
    return {
        "odes": AdaptedInferTask(engine, "The model as adapted to this site"),
        "odes_review": QueryOverlayInferTask(engine),
        "odes_clicks": InteractiveInferTask(engine),
        "sagtta": AutomaticInferTask(
            engine, sagtta_methods["sagtta"], "The frozen model, averaged over learned augmentations"
        ),
        "sagtta-paper": AutomaticInferTask(engine, sagtta_methods["sagtta-paper"], "SaGTTA with the published loss"),
        "source": AutomaticInferTask(engine, source, "The unadapted model"),
        "bn": AutomaticInferTask(engine, batch_norm, "The unadapted model with this scan's own statistics"),
        "uncertainty": HeatmapInferTask(engine, "uncertainty", heatmap_predictors, "Where the model is unsure"),
        "saliency": HeatmapInferTask(
            engine, "saliency", heatmap_predictors, "Which voxels the model relies on (Integrated Gradients)"
        ),
    }
