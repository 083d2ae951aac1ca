"""What a model is, what would be adapted in it, and how its mask compares with that of its own pipeline."""

import importlib.util
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.evaluation.plots import Overlay, plot_overlays, select_display_slice
from adaptlabel.io.images import read_scan
from adaptlabel.io.scan_sources import find_labeled_cases
from adaptlabel.models.formats.nnunet_pipeline import run_nnunet_pipeline
from adaptlabel.models.formats.nnunet_results import is_nnunet
from adaptlabel.models.normalization import NORMALIZATION_LAYER_TYPES, AdaptiveBatchNorm
from adaptlabel.models.source_model import SourceModel
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY

CUBIC_MM_PER_ML = 1000


@dataclass(frozen=True)
class NetworkSummary:
    """What adaptation finds in a network.

    Attributes:
        norm_layer_counts: The number of normalization layers of each kind.
        parameter_count: The number of weights that the default method adapts.
        norm_parameter_count: The number of scales and shifts in the normalization layers.
        has_stored_statistics: Whether there is a batch norm layer.
    """

    norm_layer_counts: dict[str, int]
    parameter_count: int
    norm_parameter_count: int
    has_stored_statistics: bool


@dataclass(frozen=True)
class SamplePrediction:
    """The unadapted model's result for one scan.

    Attributes:
        scan_name: The name of the scan's file.
        scan: The scan.
        mask: The mask that the method `source` gives.
        volumes_ml: The volume of each class that occurs in `mask`.
    """

    scan_name: str
    scan: Scan
    mask: Mask
    volumes_ml: dict[str, float]


@dataclass(frozen=True)
class PipelineComparison:
    """A mask, compared with that of the model's own pipeline.

    Attributes:
        foreground_count: The number of voxels that are foreground in either mask.
        equal_count: The number of those that have the same label in both.
        failure: Why the model's own pipeline could not be run, if so. Both counts are then 0.
    """

    foreground_count: int = 0
    equal_count: int = 0
    failure: str | None = None

    @property
    def agreement(self) -> float | None:
        """The percentage of the foreground that has the same label, or None if there is no foreground."""
        return 100 * self.equal_count / self.foreground_count if self.foreground_count else None


def summarize_network(model: SourceModel) -> NetworkSummary:
    """Count the layers and weights of `model` that the methods adapt."""
    network = model.create_network()
    norm_layer_counts = Counter(
        "BatchNorm" if isinstance(layer, AdaptiveBatchNorm) else type(layer).__name__
        for layer in network.module.modules()
        if isinstance(layer, NORMALIZATION_LAYER_TYPES)
    )
    norm_parameter_count = sum(parameter.numel() for parameter in network.unfreeze_norms().values())
    parameter_count = sum(parameter.numel() for parameter in network.unfreeze_all().values())
    return NetworkSummary(dict(norm_layer_counts), parameter_count, norm_parameter_count, bool(network.norms))


def predict_sample(model: SourceModel, scan_path: Path | None, image_path: Path) -> SamplePrediction:
    """Segment one scan with the unadapted model, and draw one slice.

    Args:
        model: The model.
        scan_path: The scan. The default is a synthetic abdominal MR.
        image_path: Receives the drawing.
    """
    location = scan_path or find_labeled_cases(SAMPLE_DATA_DIRECTORY / "synthetic")[0].image_path
    scan = read_scan(location, channels=model.channels)
    volume = model.preprocess(scan)
    mask = model.segment(volume)

    slice_axis = volume.axes[0]
    overlay = Overlay(location.name, scan, None, mask, (slice_axis, select_display_slice(mask, [], slice_axis)))
    image_path.parent.mkdir(parents=True, exist_ok=True)
    plot_overlays([[overlay]], model.labels).savefig(image_path)

    voxel_ml = abs(np.linalg.det(scan.affine[:3, :3])) / CUBIC_MM_PER_ML
    voxel_counts = {name: np.count_nonzero(mask == value) for name, value in model.labels.items()}
    volumes_ml = {name: float(count * voxel_ml) for name, count in voxel_counts.items() if count}
    return SamplePrediction(location.name, scan, mask, volumes_ml)


def compare_with_own_pipeline(model: SourceModel, scan: Scan, mask: Mask) -> PipelineComparison:
    """Run MONAI or nnU-Net on `scan` with the files of `model`, and compare the result with `mask`."""
    try:
        with torch.random.fork_rng(devices=[]):
            reference = _run_own_pipeline(model, scan)
    except Exception as error:  # The pipeline is foreign code, and its failure is a result of this check.
        cause = error
        while isinstance(cause.__cause__, Exception):
            cause = cause.__cause__
        return PipelineComparison(failure=str(cause) or repr(cause))
    source_values = [value for name, value in model.labels.items() if name not in model.added_classes]
    reference = np.where(np.isin(reference, source_values), reference, 0)
    is_foreground = (mask > 0) | (reference > 0)
    return PipelineComparison(np.count_nonzero(is_foreground), np.count_nonzero(is_foreground & (mask == reference)))


def _run_own_pipeline(model: SourceModel, scan: Scan) -> Mask:
    if not is_nnunet(model.directory):
        # MONAI takes seconds to import.
        from adaptlabel.models.formats.bundle_pipeline import run_bundle_pipeline

        return run_bundle_pipeline(model.directory, scan, model.device.torch_device)
    if importlib.util.find_spec("nnunetv2") is None:
        raise InputError("it needs the package nnunetv2")
    return run_nnunet_pipeline(model.directory, scan, model.device.torch_device)
