"""Calibration of an ensemble's probabilities. It keeps each voxel's best class."""

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.ops.compact_maps import ClassMaps

# The temperature T becomes T^(1 + this) on the border of a region, and T^(1 - this) inside.
TEMPERATURE_EXPONENT_RANGE = 0.3
BORDER_WIDTH_PIXELS = 2


def calibrate_logits(logits: ClassMaps, temperature: float) -> ClassMaps:
    """Sharpen `logits`, which were averaged under `temperature`, inside regions, and soften them on borders.

    Most errors lie on a border, in plane or between slices. One temperature for all voxels is too high for the
    interior and too low for the border.
    """
    interior_fractions = compute_interior_fractions(logits.argmax())
    interior_factor = temperature**TEMPERATURE_EXPONENT_RANGE
    border_factor = 1 / interior_factor
    factors = interior_fractions.mul_(interior_factor - border_factor).add_(border_factor)
    return logits.map_values(lambda values: values * factors[:, None].to(values.dtype))


def compute_interior_fractions(label_map: Tensor) -> Tensor:
    """Return 0, 0.5 or 1 for each voxel of the uint8 `label_map`, shape (D, H, W).

    One half is for having the class of both neighboring slices. The other is for having that of the four pixels at a
    distance of `BORDER_WIDTH_PIXELS`.
    """
    width = BORDER_WIDTH_PIXELS
    padded = functional.pad(label_map[None], (width, width, width, width, 1, 1), mode="replicate")[0]
    across_slices = padded[:, width:-width, width:-width]
    across_rows = padded[1:-1, :, width:-width]
    across_columns = padded[1:-1, width:-width]
    matches_slices = (across_slices[:-2] == label_map) & (across_slices[2:] == label_map)
    matches_rows = (across_rows[:, : -2 * width] == label_map) & (across_rows[:, 2 * width :] == label_map)
    matches_columns = (across_columns[..., : -2 * width] == label_map) & (across_columns[..., 2 * width :] == label_map)
    return torch.add(matches_slices.float(), matches_rows & matches_columns).div_(2)
