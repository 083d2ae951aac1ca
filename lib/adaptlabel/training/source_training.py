"""Training a source model on labeled cases, and writing it as a MONAI bundle."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from monai.bundle import ConfigParser
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from adaptlabel.data.scan import Scan
from adaptlabel.io.images import read_scan
from adaptlabel.io.scan_sources import LabeledCase
from adaptlabel.models.formats.bundle_writer import Config, build_metadata, write_bundle
from adaptlabel.models.network import NetworkRunner
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.ops.losses import compute_dice_cross_entropy
from adaptlabel.training.config import TrainingConfig, build_bundle_config
from adaptlabel.training.dataset import SliceDataset
from adaptlabel.transforms.acquired_planes import (
    AXIS_CODES,
    AcquiredPlaneOrientationd,
    find_slice_axis,
    find_slice_direction,
)
from adaptlabel.transforms.monai_preprocessing import BundlePreprocessor
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.progress import track_progress

MAX_SLICE_WIDTH = 224
# Slices that tilt further from the nearest body plane may be nearest to another one in the next scan.
MAX_TILT_DEGREES = 30
WEIGHT_DECAY = 0.05
WARM_UP_FRACTION = 0.15
# The one-cycle schedule is this much longer than the run, which also keeps it valid for very short runs.
EXTRA_SCHEDULE_STEPS = 20


@dataclass(frozen=True)
class SliceGeometry:
    """How one scan was acquired.

    Attributes:
        direction: The index into `AXIS_CODES` of the body axis that is nearest to the slice axis.
        tilt_degrees: The angle between those axes.
        pixel_size: The in-plane spacing in millimeters, coarsened until a slice is at most `MAX_SLICE_WIDTH` wide.
    """

    direction: int
    tilt_degrees: float
    pixel_size: float


def train_bundle(
    cases: Sequence[LabeledCase],
    labels: dict[str, int],
    output_directory: Path,
    *,
    config: TrainingConfig,
    device: DeviceConfig,
    encoder_path: Path | None = None,
) -> None:
    """Train a 2D network on the acquired planes of `cases`.

    Args:
        cases: The training cases.
        labels: The mask value of each class.
        output_directory: Receives the bundle.
        config: Hyperparameters.
        device: Where to train.
        encoder_path: ResNet-18 weights in safetensors format, from which DeepLabv3's encoder starts.
    """
    geometries = [_measure_geometry(read_scan(case.image_path)) for case in cases]
    if config.spacing is None:
        median_pixel_size = np.median([geometry.pixel_size for geometry in geometries])
        config = config.model_copy(update={"spacing": float(f"{median_pixel_size:.2g}")})
    orientation_step = _build_orientation_step(geometries)
    bundle_config = build_bundle_config(config, class_count=len(labels) + 1, orientation_step=orientation_step)
    parser = ConfigParser(bundle_config)

    with _seed_global_generators(config.seed, device.torch_device):
        module = parser.get_parsed_content("network_def")
        if encoder_path:
            _load_encoder(module, encoder_path)
        preprocessor = BundlePreprocessor(parser.get_parsed_content("preprocessing"), device.torch_device)
        dataset = SliceDataset.read(cases, preprocessor, labels)
        network = NetworkRunner(module.to(device.torch_device, memory_format=torch.channels_last), device)
        train_network(network, dataset, config, track_progress(range(config.step_count), "Training"))

    description = f"A 2D {config.network} trained by adaptlabel on {len(cases)} cases for {config.step_count} steps"
    weights = module.to("cpu", memory_format=torch.contiguous_format).state_dict()
    write_bundle(output_directory, bundle_config, build_metadata(labels, description=description), weights)


def train_network(network: NetworkRunner, dataset: SliceDataset, config: TrainingConfig, steps: Iterable[int]) -> None:
    """Train all weights of `network` on `dataset` with `config`, taking one step for each item of `steps`."""
    generator = torch.Generator().manual_seed(config.seed)
    parameters = network.unfreeze_all().values()
    optimizer = torch.optim.AdamW(parameters, config.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, config.learning_rate, config.step_count + EXTRA_SCHEDULE_STEPS, pct_start=WARM_UP_FRACTION
    )
    for _ in steps:
        slices, class_indices = dataset.sample_batch(
            config.batch_size,
            generator,
            crop_size=config.crop_size,
            noise_std=config.noise_std,
            randomizes_contrast=config.randomizes_contrast,
        )
        optimizer.zero_grad()
        compute_dice_cross_entropy(network(slices), class_indices).backward()
        optimizer.step()
        scheduler.step()


def _measure_geometry(scan: Scan) -> SliceGeometry:
    slice_axis = find_slice_axis(scan.affine)
    direction = find_slice_direction(scan.affine)
    cosine = abs(scan.affine[direction, slice_axis]) / scan.spacing[slice_axis]
    in_plane_spacing = np.delete(scan.spacing, slice_axis)
    in_plane_extent = np.delete(scan.spacing * scan.shape, slice_axis)
    pixel_size = max(in_plane_spacing.min(), in_plane_extent.max() / MAX_SLICE_WIDTH)
    return SliceGeometry(direction, math.degrees(math.acos(min(cosine, 1))), pixel_size)


def _build_orientation_step(geometries: Sequence[SliceGeometry]) -> Config:
    """Prefer MONAI's own transform, so that the bundle runs without this package."""
    directions = {geometry.direction for geometry in geometries}
    if len(directions) == 1 and max(geometry.tilt_degrees for geometry in geometries) <= MAX_TILT_DEGREES:
        return {"_target_": "Orientationd", "axcodes": AXIS_CODES[directions.pop()], "labels": None}
    return {"_target_": f"{AcquiredPlaneOrientationd.__module__}.{AcquiredPlaneOrientationd.__name__}"}


@contextmanager
def _seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Initialization and dropout take no generator. Seed the global ones inside the block, and restore them after."""
    gpu_indices = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpu_indices):
        torch.default_generator.manual_seed(seed)
        for index in gpu_indices:
            torch.cuda.default_generators[index].manual_seed(seed)
        yield


def _load_encoder(module: nn.Module, path: Path) -> None:
    if not hasattr(module, "encoder"):
        raise InputError(f"The encoder {path} needs the network 'deeplabv3'.")
    try:
        weights = {name: tensor for name, tensor in load_file(path).items() if not name.startswith("fc.")}
        module.get_submodule("encoder").load_state_dict(weights)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise InputError(f"{path} is not a ResNet-18 in safetensors format: {error}") from error
