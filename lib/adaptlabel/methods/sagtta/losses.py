"""The terms of the objective that need no saliency. Probabilities have shape (N, C, H, W)."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.methods.domain_shift import Gaussian, compute_gaussian_kl, get_stored_statistics
from adaptlabel.models.normalization import AdaptiveBatchNorm
from adaptlabel.ops.class_maps import SPATIAL_DIMS
from adaptlabel.ops.filters import downsample_2x
from adaptlabel.ops.uncertainty import compute_entropy

# A class on a smaller fraction of the pixels gets a low confidence, however high its probabilities are.
MIN_CLASS_FRACTION = 1e-4
# On wider feature maps, every second row and column gives nearly the same statistics.
MAX_UNSAMPLED_WIDTH = 16


class LayerStatistics(NamedTuple):
    """The `stored` statistics of a batch-norm layer, and those `measured` at its input."""

    stored: Gaussian
    measured: Gaussian


def compute_entropy_loss(probabilities: Tensor) -> Tensor:
    """Return L_ent, the mean pixel entropy of `probabilities`."""
    return compute_entropy(probabilities).mean()


def compute_class_confidences(probabilities: Tensor) -> Tensor:
    """Return Σp² / Σp for each foreground class of p = `probabilities`, shape (C - 1,)."""
    return _divide_moments(_compute_moments(probabilities))


class ConfidenceAccumulator:
    """Computes class confidences slab by slab, after average pooling over 2 x 2 and over 8 x 8 pixels.

    Pooling lowers the confidence of scattered predictions, and not that of compact ones.
    """

    def __init__(self) -> None:
        self._moment_sums = torch.zeros(())
        self._slice_count = 0

    def add(self, probabilities: Tensor) -> None:
        """Add a slab of `probabilities`, shape (n, C, H, W)."""
        half_resolution = downsample_2x(probabilities)
        pooled = downsample_2x(downsample_2x(half_resolution))
        moments = torch.stack([_compute_moments(half_resolution), _compute_moments(pooled)], dim=1)
        self._moment_sums = self._moment_sums + moments * len(probabilities)
        self._slice_count += len(probabilities)

    def compute_confidences(self) -> Tensor:
        """Return the confidences at half resolution and the pooled ones, shape (2, C - 1)."""
        return _divide_moments(self._moment_sums / self._slice_count)


def compute_foreground_confidence(probabilities: Tensor) -> Tensor:
    """Return S, the mean of the class confidences of `probabilities`.

    Unlike entropy, it gains nothing from erasing a class, and lies in [0, 1] for any model.
    """
    return compute_class_confidences(probabilities).mean()


def compute_class_marginal_loss(probabilities: Tensor) -> Tensor:
    """Return L_cm = Σ_c q_c ln q_c, where q is a slice's mean of `probabilities`, averaged over slices."""
    return -compute_entropy(probabilities.mean((2, 3), keepdim=True)).mean()


def compute_statistics_loss(layers: Sequence[LayerStatistics]) -> Tensor:
    """Return L_bn, the sum over `layers` of MSE(stored means, measured means) + MSE of the variances."""
    errors = []
    for stored, measured in layers:
        errors.append(functional.mse_loss(stored.mean, measured.mean))
        errors.append(functional.mse_loss(stored.variance, measured.variance))
    return torch.stack(errors).sum()


def compute_divergence_loss(layers: Sequence[LayerStatistics]) -> Tensor:
    """Return L_kl, the logarithm of the sum over `layers` of the channel mean of KL(stored‖measured).

    Unlike L_bn, one weight of it suits any network.
    """
    divergences = [compute_gaussian_kl(stored, measured).mean() for stored, measured in layers]
    return torch.stack(divergences).sum().clamp_min(1e-6).log()


@contextmanager
def record_layer_statistics(norms: Sequence[AdaptiveBatchNorm]) -> Iterator[list[LayerStatistics]]:
    """Yield a list that gains an entry whenever one of `norms` runs inside the block."""
    layers: list[LayerStatistics] = []

    def record_input(norm: AdaptiveBatchNorm, inputs: tuple[Tensor]) -> None:
        [features] = inputs
        if features.shape[-1] > MAX_UNSAMPLED_WIDTH:
            features = features[..., ::2, ::2]
        features = features.float()
        reduced_dims = [0, *range(2, features.ndim)]
        mean = features.mean(reduced_dims)
        variance = (features.square().mean(reduced_dims) - mean**2).clamp_min(0)
        layers.append(LayerStatistics(get_stored_statistics(norm), Gaussian(mean, variance + norm.eps)))

    hooks = [norm.register_forward_pre_hook(record_input) for norm in norms]
    try:
        yield layers
    finally:
        for hook in hooks:
            hook.remove()


def _compute_moments(probabilities: Tensor) -> Tensor:
    """Return each foreground class's mean of p² and of p, shape (2, C - 1)."""
    foreground_probabilities = probabilities[:, 1:]
    mean_squares = foreground_probabilities.square().mean(SPATIAL_DIMS)
    return torch.stack([mean_squares, foreground_probabilities.mean(SPATIAL_DIMS)])


def _divide_moments(moments: Tensor) -> Tensor:
    mean_squares, class_fractions = moments
    return mean_squares / (class_fractions + MIN_CLASS_FRACTION)
