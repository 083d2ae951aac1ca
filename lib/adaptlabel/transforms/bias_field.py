"""Correction of the smooth gain with which a surface coil shades a scan."""

import torch
from scipy import ndimage
from torch import Tensor

from adaptlabel.ops.sampling import subsample_strided
from adaptlabel.transforms.intensity_curves import MAX_QUANTILE_SAMPLES

# Stored SaGTTA policies depend on these, so they are not options.
SIGMA_FRACTION = 0.1
AIR_QUANTILE = 0.005
# Both are fractions of the mean intensity above that quantile.
MIN_BODY_INTENSITY = 0.15
MIN_GAIN = 0.1
GAIN_QUANTILES = (0.05, 0.95)


def correct_bias_field(slices: Tensor) -> Tensor:
    """Divide the first channel by its smooth in-plane gain, keeping its mean and standard deviation.

    The gain is the body's mean intensity over all slices, blurred with a sigma of `SIGMA_FRACTION` of the height.

    Args:
        slices: The whole volume, shape (D, I, H, W).
    """
    channel = slices[:, :1]
    intensities = _subtract_air(channel)
    gain, _ = _estimate_gain(intensities)
    corrected = intensities / gain
    standardized = (corrected - corrected.mean()) / corrected.std().clamp_min(1e-6)
    return torch.cat([standardized * channel.std() + channel.mean(), slices[:, 1:]], dim=1)


def compute_gain_ratio(slices: Tensor) -> float:
    """Return the factor by which the gain varies over the body in `slices`, shape (D, I, H, W), or 1 without a body."""
    gain, body_fractions = _estimate_gain(_subtract_air(slices[:, :1]))
    body_gains = gain[body_fractions > 0.5]
    if not len(body_gains):
        return 1
    low, high = body_gains.quantile(gain.new_tensor(GAIN_QUANTILES))
    return float(high / low)


def _subtract_air(channel: Tensor) -> Tensor:
    air_intensity = subsample_strided(channel, MAX_QUANTILE_SAMPLES).quantile(AIR_QUANTILE)
    return (channel - air_intensity).clamp_min(0)


def _estimate_gain(intensities: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gain, and the fraction of the slices in which each pixel is in the body, both of shape (H, W)."""
    mean_intensity = intensities.mean().clamp_min(1e-6)
    is_body = (intensities > MIN_BODY_INTENSITY * mean_intensity).float()
    projections = torch.cat([(intensities * is_body).mean(0), is_body.mean(0)])
    blurred = ndimage.gaussian_filter(projections.cpu().numpy(), SIGMA_FRACTION * intensities.shape[2], axes=(1, 2))
    intensity_sums, weight_sums = torch.from_numpy(blurred).to(intensities.device)
    gain = (intensity_sums / weight_sums.clamp_min(1e-3)).maximum(MIN_GAIN * mean_intensity)
    return gain, projections[1]
