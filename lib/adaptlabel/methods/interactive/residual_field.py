"""The residual field: smooth offsets to the logits, which move the borders near annotations to agree with them.

It is the posterior mode of a Gaussian process. Errors are correlated along a border and across slices, and a short
fine-tuning cannot fit such local errors without disturbing the rest of the mask.
"""

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.methods.interactive.config import ResidualFieldConfig
from adaptlabel.methods.interactive.heatmaps import GaussianKernels
from adaptlabel.methods.interactive.points import AnnotatedPoints, sample_class_maps
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.sampling import sample_stratified
from adaptlabel.transforms.volume import PreprocessedVolume

# The greatest slope of a softmax probability in its own logit. It bounds the stable step size.
MAX_SOFTMAX_SLOPE = 0.25


def add_residual_field(
    logits: ClassMaps, volume: PreprocessedVolume, points: AnnotatedPoints, config: ResidualFieldConfig
) -> ClassMaps:
    """Return `logits` plus the smooth field that best explains `points`.

    Args:
        logits: Shape (D, C, H, W).
        volume: The scan.
        points: Its annotations.
        config: Hyperparameters.
    """
    if not len(points):
        return logits
    point_indices, weights = _subsample_points(points.weights, config.max_point_count)
    points = points[point_indices]
    coordinates = points.coordinates
    short_kernels = GaussianKernels.from_sigma(volume, config.short_sigma)
    long_kernels = GaussianKernels.from_sigma(volume, config.long_sigma)
    covariance = short_kernels.compute_covariance(coordinates)
    covariance += config.long_variance * long_kernels.compute_covariance(coordinates)

    point_logits = sample_class_maps(logits, coordinates)
    targets = functional.one_hot(points.class_indices, logits.shape[1])
    weights = _limit_one_sided_weights(weights, points.class_indices > 0, covariance, config)
    coefficients = _fit_coefficients(point_logits, targets, config.annotation_weight * weights, covariance, config)

    class_indices = coefficients.abs().sum(0).argsort(descending=True)[: config.max_class_count]
    half_fields = [
        short_kernels.compute_heatmap(coordinates, amplitudes)
        + long_kernels.compute_heatmap(coordinates, config.long_variance * amplitudes)
        for amplitudes in coefficients.T[class_indices]
    ]

    def add_field(slab: Tensor, half_field: Tensor) -> Tensor:
        field = functional.interpolate(half_field, slab.shape[2:], mode="bilinear")
        return slab.index_add(1, class_indices, field)

    return logits.map(add_field, torch.stack(half_fields, dim=1))


def _subsample_points(weights: Tensor, max_count: int) -> tuple[Tensor, Tensor]:
    """Return the indices of at most `max_count` points, drawn by their `weights`, and weights with the same sum."""
    if len(weights) <= max_count:
        return torch.arange(len(weights), device=weights.device), weights
    draws = sample_stratified(weights.cpu(), max_count, torch.Generator().manual_seed(0))
    point_indices, draw_counts = draws.to(weights.device).unique(return_counts=True)
    return point_indices, draw_counts * weights.sum() / max_count


def _limit_one_sided_weights(
    weights: Tensor, is_foreground: Tensor, covariance: Tensor, config: ResidualFieldConfig
) -> Tensor:
    """Lower `weights` where many points are foreground and few background, or the reverse.

    An organ that was painted without its surroundings would otherwise inflate its class.
    """
    is_same_side = is_foreground[:, None] == is_foreground
    excess_densities = (covariance * torch.where(is_same_side, 1, -config.max_density_ratio)) @ weights
    return weights / (excess_densities / config.max_one_sided_density).clamp_min(1) ** 2


def _fit_coefficients(
    point_logits: Tensor, targets: Tensor, weights: Tensor, covariance: Tensor, config: ResidualFieldConfig
) -> Tensor:
    """Solve a = `weights` · (`targets` − softmax(`point_logits` + `covariance` a)) for a, shape (N, C)."""
    step_sizes = 1 / (1 + MAX_SOFTMAX_SLOPE * weights * covariance.sum(1))
    coefficients = torch.zeros_like(point_logits)
    for _ in range(config.iteration_count):
        probabilities = torch.addmm(point_logits, covariance, coefficients).softmax(1)
        residuals = weights[:, None] * (targets - probabilities)
        coefficients.lerp_(residuals, step_sizes[:, None])
    return coefficients
