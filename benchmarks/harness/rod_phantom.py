"""A phantom with one rod for each of many classes, and a model that tells them apart by their intensity."""

import itertools
import math
from pathlib import Path

import nibabel
import numpy as np
import torch

from adaptlabel.models.formats.bundle_writer import build_inference_config, build_metadata, write_bundle

MODEL_SPACING_MM = 1.5
WINDOW_OVERLAP = 0.25
# A rod's radius, as a fraction of its cell of the grid.
RADIUS_FRACTION = 0.4
# The logit by which a class exceeds those of the next intensities.
LOGIT_MARGIN = 5


def create_phantom(path: Path, shape: tuple[int, ...], spacing: tuple[float, ...], class_count: int) -> np.ndarray:
    """Write a scan of `shape` and `spacing` with `class_count` rods to `path`, and return its ground truth.

    Each voxel's intensity is its class.
    """
    cell_count = math.ceil(class_count ** (1 / 3))
    cell_shape = np.array(shape) // cell_count
    offsets = np.meshgrid(*(np.linspace(-0.5, 0.5, size) for size in cell_shape[:2]), indexing="ij")
    is_in_rod = np.linalg.norm(offsets, axis=0) < RADIUS_FRACTION
    ground_truth = np.zeros(shape, np.uint8, order="F")
    cells = itertools.product(range(cell_count), repeat=3)
    for class_index, cell in zip(range(1, class_count + 1), cells, strict=False):
        start = cell_shape * cell
        ground_truth[*map(slice, start, start + cell_shape)][is_in_rod] = class_index
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(ground_truth.astype(np.int16), np.diag([*spacing, 1])), path)
    return ground_truth


def write_phantom_model(directory: Path, class_count: int, window: tuple[int, ...]) -> None:
    """Write a bundle for `class_count` classes to `directory`. Its `window` has two sizes, or three for a 3D network.

    The network is linear. Its logit for class c at intensity x is −margin·(x − c)², up to a term in x.
    """
    dimensions = len(window)
    output_count = class_count + 1
    convolution = f"torch.nn.Conv{dimensions}d"
    network = f"$torch.nn.Sequential({convolution}(1, 2, 3, padding=1), {convolution}(2, {output_count}, 1))"
    classes = torch.arange(float(output_count))
    output_kernel = (LOGIT_MARGIN * classes).view(output_count, 1, *[1] * dimensions)
    weights = {
        "0.weight": torch.nn.init.dirac_(torch.empty(2, 1, *[3] * dimensions), groups=2),
        "0.bias": torch.zeros(2),
        "1.weight": torch.cat([output_kernel, output_kernel], dim=1),
        "1.bias": -LOGIT_MARGIN * classes**2,
    }
    inferer = {"_target_": "SlidingWindowInferer", "roi_size": window, "overlap": WINDOW_OVERLAP, "mode": "gaussian"}
    if dimensions == 2:
        inferer |= {"_target_": "SliceInferer", "spatial_dim": 2}
    resampling = {"_target_": "Spacingd", "pixdim": [MODEL_SPACING_MM] * 3, "mode": "nearest"}
    config = build_inference_config({"network_def": network}, [resampling], inferer)
    metadata = build_metadata({f"class {value}": value for value in range(1, output_count)}, description="Phantom")
    write_bundle(directory, config, metadata, weights)
