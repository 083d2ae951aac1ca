"""The input adapter: a fixed intensity curve, which a trainable residual curve and filter refine."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from adaptlabel.ops.sampling import sample_uniform, subsample_strided
from adaptlabel.transforms.intensity import apply_lookup_table
from adaptlabel.transforms.intensity_curves import CURVE_QUANTILES, INTENSITY_CURVES, MAX_QUANTILE_SAMPLES

NO_CURVE = -1

# These define the meaning of stored weights, so they are not options.
KNOT_COUNT = 16
MIN_KNOT_Z_SCORE = -1
MAX_KNOT_Z_SCORE = 3
RESIDUAL_CURVE_GAIN = 3
FILTER_CHANNEL_COUNT = 8
FILTER_SIZE = 5

ImageTransform = Callable[[Tensor], Tensor]


class InputAdapter(nn.Module):
    """Maps the first channel x, with z-score z, to curve(x) + std·(residual_curve(z) + filter(z)).

    Both trainable terms start at zero.

    Args:
        curve_index: An index into `INTENSITY_CURVES`.
    """

    def __init__(self, curve_index: int) -> None:
        super().__init__()
        self.curve_index = curve_index
        generator = torch.Generator().manual_seed(0)
        hidden_kernel = sample_uniform(generator, FILTER_CHANNEL_COUNT, 1, FILTER_SIZE, FILTER_SIZE) / FILTER_SIZE
        self.residual_curve = nn.Parameter(torch.zeros(KNOT_COUNT))
        self.hidden_kernel = nn.Parameter(hidden_kernel)
        self.hidden_bias = nn.Parameter(torch.zeros(FILTER_CHANNEL_COUNT))
        self.output_kernel = nn.Parameter(torch.zeros(1, FILTER_CHANNEL_COUNT, 1, 1))
        self.requires_grad_(False)

    def build_transform(self, slices: Tensor) -> ImageTransform:
        """Return the adapter as a function of images (B, I, H, W) from the volume `slices`, shape (D, I, H, W).

        The fixed curve spans the volume's `CURVE_QUANTILES`, and keeps its mean and standard deviation. Unlike
        `apply_control_points`, it takes those statistics once, not in every training step.
        """
        std, mean = torch.std_mean(slices[:, :1])
        std = std.clamp_min(1e-6)
        low, high = subsample_strided(slices[:, :1], MAX_QUANTILE_SAMPLES).quantile(slices.new_tensor(CURVE_QUANTILES))
        curve = slices.new_tensor(INTENSITY_CURVES[self.curve_index])

        def apply_curve(channel: Tensor) -> Tensor:
            return apply_lookup_table((channel - low) / (high - low).clamp_min(1e-6), curve.expand(len(channel), -1))

        curve_std, curve_mean = torch.std_mean(apply_curve(slices[:, :1]))

        def transform(images: Tensor) -> Tensor:
            channel = images[:, :1]
            z_scores = (apply_curve(channel) - curve_mean) / curve_std.clamp_min(1e-6)
            z_scores = z_scores + self._compute_residual((channel - mean) / std)
            return torch.cat([z_scores * std + mean, images[:, 1:]], dim=1)

        return transform

    def _compute_residual(self, z_scores: Tensor) -> Tensor:
        if not self.output_kernel.requires_grad and not (self.output_kernel.any() or self.residual_curve.any()):
            return z_scores.new_zeros(())
        knot_positions = (z_scores - MIN_KNOT_Z_SCORE) / (MAX_KNOT_Z_SCORE - MIN_KNOT_Z_SCORE)
        curve_term = apply_lookup_table(knot_positions, self.residual_curve.expand(len(z_scores), -1))
        hidden = functional.conv2d(z_scores, self.hidden_kernel, self.hidden_bias, padding=FILTER_SIZE // 2)
        return RESIDUAL_CURVE_GAIN * curve_term + functional.conv2d(functional.leaky_relu(hidden), self.output_kernel)
