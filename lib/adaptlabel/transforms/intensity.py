"""Intensity augmentation of slices of shape (D, I, H, W)."""

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.ops.device import to_device_of
from adaptlabel.ops.sampling import sample_uniform

# The upper bound of each control point of a random intensity curve. The first keeps air dark.
CONTROL_POINT_BOUNDS = (0.2, 1, 1, 1, 1, 1)
# A random curve spans from a slice's minimum to this many standard deviations above its mean.
CURVE_RANGE_STDS = 2.5


def jitter_intensity(
    slices: Tensor, generator: torch.Generator, *, magnitude: float = 0.1, same_across_batch: bool = False
) -> Tensor:
    """Apply a random gain and offset.

    Args:
        slices: Shape (D, I, H, W).
        generator: Source of randomness.
        magnitude: The largest offset, and the largest deviation of the gain from 1.
        same_across_batch: Whether all slices share one draw.
    """
    draw_count = 1 if same_across_batch else len(slices)
    samples = magnitude * sample_uniform(generator, 2, draw_count, 1, 1, 1)
    gain, offset = to_device_of(samples, slices)
    return slices * (1 + gain) + offset


def apply_lookup_table(slices: Tensor, curves: Tensor) -> Tensor:
    """Map each slice through its own piecewise linear curve.

    Args:
        slices: Shape (D, I, H, W). Values are clipped to [0, 1].
        curves: The outputs at K evenly spaced inputs from 0 to 1, shape (D, K).
    """
    point_count = curves.shape[1]
    positions = slices.clamp(0, 1).flatten(1) * (point_count - 1)
    lower_indices = positions.long().clamp_max(point_count - 2)
    lower_values = curves.gather(1, lower_indices)
    upper_values = curves.gather(1, lower_indices + 1)
    return torch.lerp(lower_values, upper_values, positions - lower_indices).view_as(slices)


def randomize_contrast(slices: Tensor, generator: torch.Generator) -> Tensor:
    """Blend about two thirds of `slices`, shape (D, I, H, W), with a random intensity curve from `generator`.

    The curve need not be monotonic, so it may reorder the tissues. Its output keeps the slice's mean and variance.
    """
    std, mean = torch.std_mean(slices, (1, 2, 3), keepdim=True)
    minimum = slices.amin((1, 2, 3), keepdim=True)
    curves = torch.rand(len(slices), len(CONTROL_POINT_BOUNDS), generator=generator)
    curves = curves * torch.tensor(CONTROL_POINT_BOUNDS)
    normalized = (slices - minimum) / (mean + CURVE_RANGE_STDS * std - minimum + 1e-6)
    transformed = apply_lookup_table(normalized, to_device_of(curves, slices))
    transformed = functional.instance_norm(transformed) * std + mean
    blend_weights = (2 * torch.rand(len(slices), 1, 1, 1, generator=generator) - 0.6).clamp(0, 1)
    return slices.lerp(transformed, to_device_of(blend_weights, slices))
