"""How MONAI's nearest-neighbor inversion of `Spacingd` decides ties.

With common spacings, such as 0.75 mm against a model's 1.5 mm, up to half of a scan's planes lie exactly between two of
the network's. MONAI's choice there follows its floating-point error, so no rule predicts it. Inverting a whole volume
with MONAI takes gigabytes for its sampling grid, but each axis is independent, so one line for each axis is inverted.
"""

from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Spacingd
from monai.transforms.utils import convert_applied_interp_mode

from adaptlabel.transforms.volume import PreprocessedVolume


@dataclass(frozen=True)
class AxisSamples:
    """The voxels along one axis of an image, and where the inversion samples each.

    Attributes:
        positions: The voxels' homogeneous coordinates in millimeters, shape (4, N).
        nearest_positions: Those of the resampled image's voxels that they take their values from.
    """

    positions: np.ndarray
    nearest_positions: np.ndarray


def trace_nearest_inversion(transform: Spacingd, key: Hashable, image: MetaTensor) -> list[AxisSamples]:
    """Return, for each axis of the 3D `image` under `key`, what the nearest-neighbor inverse of `transform` samples."""
    samples = []
    for axis, size in enumerate(image.shape[1:]):
        line_shape = [size if index == axis else 1 for index in range(3)]
        line = transform({key: MetaTensor(torch.zeros(1, *line_shape), affine=image.affine)})[key]
        assert isinstance(line, MetaTensor)
        resampled_affine = line.affine.cpu().numpy()
        line.as_tensor().copy_(torch.arange(line.numel()).view(line.shape))
        line.applied_operations = convert_applied_interp_mode(line.applied_operations, "nearest", None)
        nearest_indices = np.asarray(transform.inverse({key: line})[key]).ravel()
        positions = _to_millimeters(image.affine.cpu().numpy(), axis, np.arange(size))
        samples.append(AxisSamples(positions, _to_millimeters(resampled_affine, axis, nearest_indices)))
    return samples


def add_tie_directions(
    volume: PreprocessedVolume, scan_affine: np.ndarray, samples: list[AxisSamples]
) -> PreprocessedVolume:
    """Return `volume`, of the scan with `scan_affine`, with the `tie_directions` that `samples` show."""
    to_scan_indices = np.linalg.inv(scan_affine)
    tie_directions = [np.zeros(volume.shape[scan_axis]) for scan_axis in volume.axes]
    for axis_samples in samples:
        scan_indices = to_scan_indices @ axis_samples.positions
        scan_axis = int(np.ptp(scan_indices[:3], axis=1).argmax())
        axis = volume.axes.index(scan_axis)
        offsets = volume.to_slices @ to_scan_indices @ (axis_samples.nearest_positions - axis_samples.positions)
        indices = np.rint(scan_indices[scan_axis]).astype(int).clip(0, volume.shape[scan_axis] - 1)
        tie_directions[axis][indices] = np.sign(offsets[axis])
    return replace(volume, tie_directions=tuple(tie_directions))


def _to_millimeters(affine: np.ndarray, axis: int, indices: np.ndarray) -> np.ndarray:
    return affine[:, [axis]] * indices + affine[:, [3]]
