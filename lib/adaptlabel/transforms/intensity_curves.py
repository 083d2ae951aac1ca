"""Intensity curves, which present a scan to a network in another contrast.

Another MR sequence mostly reorders the tissues' intensities, which no change of normalization statistics can undo.
One of a few non-monotonic curves often restores the order well enough for the network to detect its classes.
"""

import torch
from torch import Tensor

from adaptlabel.ops.sampling import subsample_strided
from adaptlabel.transforms.intensity import apply_lookup_table

# Output intensity at evenly spaced input intensities. All keep air dark. Indices are stored, so only append.
INTENSITY_CURVES = (
    (0, 0.8, 1, 1),
    (0, 0.2, 1),
    (0, 1, 0),
    (0, 1, 0.5, 0),
    (0, 0.5, 1, 0),
    (0, 0.3, 1, 0.3, 0),
    (0, 1, 0.3, 0.6),
    (0, 1, 0.8, 0.6, 0.4),
)
CURVE_QUANTILES = (0.02, 0.98)
MAX_QUANTILE_SAMPLES = 30_011


def apply_control_points(slices: Tensor, control_points: Tensor, reference: Tensor | None = None) -> Tensor:
    """Map the first channel through a piecewise linear curve, keeping the volume's mean and standard deviation.

    Args:
        slices: Shape (D, I, H, W).
        control_points: The outputs at evenly spaced inputs between the volume's `CURVE_QUANTILES`, shape (K,).
        reference: Samples of the volume's first channel, shape (N,). By default `slices` is the whole volume.
    """
    channel = slices[:, :1]
    inputs = channel if reference is None else reference[None]
    low, high = subsample_strided(inputs, MAX_QUANTILE_SAMPLES).quantile(slices.new_tensor(CURVE_QUANTILES))

    def map_intensities(intensities: Tensor) -> Tensor:
        unit_intensities = (intensities - low) / (high - low).clamp_min(1e-6)
        return apply_lookup_table(unit_intensities, control_points.expand(len(intensities), -1))

    transformed = map_intensities(channel)
    outputs = transformed if reference is None else map_intensities(inputs)
    standardized = (transformed - outputs.mean()) / outputs.std().clamp_min(1e-6)
    return torch.cat([standardized * inputs.std() + inputs.mean(), slices[:, 1:]], dim=1)
