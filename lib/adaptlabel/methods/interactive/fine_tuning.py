"""Fine-tuning on one scan's annotations, with its earlier prediction as pseudo-labels everywhere else."""

import itertools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.methods.interactive.adapted_network import AdaptedNetwork
from adaptlabel.methods.interactive.config import FineTuningConfig
from adaptlabel.methods.interactive.heatmaps import GaussianKernels, iterate_smoothed_across_slices
from adaptlabel.methods.interactive.points import AnnotatedPoints, compute_label_errors
from adaptlabel.models.network import NetworkRunner
from adaptlabel.ops.compact_maps import ClassMaps, ClassMapsBuilder
from adaptlabel.ops.device import to_device_of
from adaptlabel.ops.filters import downsample_2x, to_half_resolution
from adaptlabel.ops.interpolation import sample_bilinear
from adaptlabel.ops.slabs import sum_over_slabs
from adaptlabel.training.loops import run_optimizer_steps
from adaptlabel.training.patch_sampling import sample_patches
from adaptlabel.transforms.intensity import jitter_intensity
from adaptlabel.transforms.volume import PreprocessedVolume

PIXELS_PER_HALF_RESOLUTION_PIXEL = 4
# Measured on a default-size 3D nnU-Net: the time of a training step over that of a forward pass of its window.
FORWARD_PASSES_PER_STEP = 4


def build_pseudo_labels(
    logits: ClassMaps,
    half_probabilities: ClassMaps,
    volume: PreprocessedVolume,
    points: AnnotatedPoints,
    config: FineTuningConfig,
) -> ClassMaps:
    """Scale `half_probabilities` to zero near each point that contradicts `logits`.

    Args:
        logits: The prediction so far, shape (D, C, H, W).
        half_probabilities: Its probabilities at half resolution.
        volume: The scan.
        points: Its annotations.
        config: Hyperparameters.

    Returns:
        Half-resolution soft labels, shape (D, C, h, w). Their sum over the classes is the pixel's loss weight.
    """
    errors = compute_label_errors(logits, points.coordinates, points.class_indices, lambda slab: slab.softmax(1))
    amplitudes = points.weights * (errors > config.contradiction_error)
    kernels = GaussianKernels.from_sigma(volume, config.pseudo_label_mask_sigma)
    contradiction = config.pseudo_label_mask_amplitude * kernels.compute_heatmap(points.coordinates, amplitudes)
    return half_probabilities.map(torch.mul, (1 - contradiction.clamp_max(1))[:, None])


def blend_with_pseudo_labels(
    logit_slabs: Iterable[Tensor], pseudo_labels: ClassMaps, volume: PreprocessedVolume, config: FineTuningConfig
) -> ClassMaps:
    """Average consecutive `logit_slabs` with `pseudo_labels` and with the adjacent slices: a short fit is noisy.

    Returns:
        Logits of `volume`, with the weights of `config`, shape (D, C, H, W).
    """
    builder = ClassMapsBuilder(len(pseudo_labels))
    for logits in logit_slabs:
        labels = pseudo_labels[builder.appended_count : builder.appended_count + len(logits)]
        upsampled_labels = functional.interpolate(labels.contiguous(), logits.shape[2:], mode="bilinear")
        blend = logits.contiguous().softmax(1).add_(upsampled_labels, alpha=config.pseudo_label_blend)
        builder.append(blend.div_(blend.sum(1, keepdim=True)))
    smoothed_slabs = iterate_smoothed_across_slices(builder.build(), volume, 1, config.neighbor_weight)
    return ClassMaps.from_slabs((slab.clamp_min_(1e-7).log_() for slab in smoothed_slabs), len(pseudo_labels))


def compute_step_count(runner: NetworkRunner, slices: Tensor, confidence: float, config: FineTuningConfig) -> int:
    """Return the steps of a round on `slices` under `config`: fewer at high `confidence`, or if `runner` is large."""
    fraction = min(max((1 - confidence) / config.full_step_uncertainty, config.min_step_fraction), 1)
    step_count = math.ceil(config.step_count * fraction)
    weight_count = sum(parameter.numel() for parameter in runner.module.parameters())
    if not runner.is_3d or weight_count < config.large_weight_count:
        return step_count
    passes_per_step = FORWARD_PASSES_PER_STEP / runner.sliding_window.count_windows(slices)
    affordable_count = int(config.max_pass_count / passes_per_step)
    return min(step_count, max(affordable_count, config.min_step_count))


def fine_tune(
    network: AdaptedNetwork,
    slices: Tensor,
    pseudo_labels: ClassMaps,
    points: AnnotatedPoints,
    generator: torch.Generator,
    config: FineTuningConfig,
    *,
    confidence: float,
    train_adapter: bool,
    progress_callback: Callable[[int, int], None],
) -> None:
    """Train all weights of `network` in place.

    Args:
        network: A working copy.
        slices: The volume, shape (D, I, H, W).
        pseudo_labels: From `build_pseudo_labels`.
        points: At least one annotation.
        generator: Source of randomness.
        config: Hyperparameters.
        confidence: Of the prediction so far, from 0 to 1. A higher value lowers the steps and learning rates.
        train_adapter: Whether the input adapter, if there is one, is trained too.
        progress_callback: Called between steps with the completed and total step counts.
    """
    runner = network.runner
    transform_input = network.build_input_transform(slices)
    points = points[torch.randperm(len(points), generator=generator)[: config.max_point_count]]
    errors = compute_label_errors(pseudo_labels, to_half_resolution(points.coordinates), points.class_indices)
    # Each step selects its points on the CPU, so that it never waits for a GPU.
    coordinates = points.coordinates.cpu()
    class_indices = points.class_indices.cpu()
    weights = points.weights.cpu()
    point_slices = coordinates[:, 0].round().long()
    point_priorities = weights * (errors.cpu() + config.base_point_priority)
    slice_priorities = torch.zeros(len(slices)).index_add_(0, point_slices, point_priorities)
    sampling_weights = (slice_priorities + config.base_slice_priority * slice_priorities.mean() + 1e-6).sqrt()

    def sample_patch_centers() -> Tensor:
        slice_indices = torch.multinomial(sampling_weights, min(config.batch_size, len(slices)), generator=generator)
        is_in_slice = point_slices == slice_indices[:, None]
        point_indices = (is_in_slice + torch.rand(len(point_slices), generator=generator)).argmax(1)
        return torch.cat([slice_indices[:, None], coordinates[point_indices, 1:]], dim=1)

    step_count = compute_step_count(runner, slices, confidence, config)
    step_indices = itertools.count()

    def compute_loss() -> Tensor:
        progress_callback(next(step_indices), step_count)
        centers = sample_patch_centers()
        slice_indices, warp = sample_patches(runner, slices, centers, generator, magnitude=config.warp_magnitude)
        point_indices, batch_indices = (point_slices[:, None] == slice_indices).nonzero(as_tuple=True)
        batch_coordinates = torch.cat([batch_indices[:, None], coordinates[point_indices, 1:]], dim=1)
        warped = warp.transform_coordinates(batch_coordinates)
        clamped = warped.clamp_min(0).minimum(torch.tensor([len(slice_indices), *warp.size]) - 1)
        is_in_patch = (clamped - warped).abs().amax(1) < config.max_border_distance
        point_weights = weights[point_indices] * is_in_patch
        targets = class_indices[point_indices]
        slice_indices = to_device_of(slice_indices, slices)

        images = warp(slices[slice_indices])
        images = jitter_intensity(images, generator, magnitude=config.jitter_magnitude, same_across_batch=runner.is_3d)
        logits = runner(transform_input(images))
        half_warp = warp.to_half_resolution()

        def compute_slab_loss(slab_logits: Tensor, slab: slice) -> Tensor:
            slab_points = ((clamped[:, 0] >= slab.start) & (clamped[:, 0] < slab.stop)).nonzero()[:, 0]
            slab_coordinates = clamped[slab_points] - torch.tensor([slab.start, 0, 0])
            point_logits = sample_bilinear(slab_logits, to_device_of(slab_coordinates, slices))
            point_losses = functional.cross_entropy(
                point_logits, to_device_of(targets[slab_points], slices), reduction="none"
            )
            annotation_loss = point_losses @ to_device_of(point_weights[slab_points], slices)
            slab_warp = replace(half_warp, linear=half_warp.linear[slab], centers=half_warp.centers[slab])
            soft_targets = slab_warp(pseudo_labels[slice_indices[slab]])
            log_likelihood = (soft_targets * downsample_2x(slab_logits).log_softmax(1)).sum()
            pseudo_label_loss = -PIXELS_PER_HALF_RESOLUTION_PIXEL * log_likelihood
            return pseudo_label_loss + config.annotation_weight * annotation_loss

        return sum_over_slabs(compute_slab_loss, logits) / logits[:, 0].numel()

    adapter_parameters = network.unfreeze_adapter() if train_adapter else []
    optimizer = _create_optimizer(list(runner.unfreeze_all().values()), adapter_parameters, confidence, config)
    run_optimizer_steps(runner, optimizer, compute_loss, step_count)
    progress_callback(step_count, step_count)


def _create_optimizer(
    parameters: list[Tensor], adapter_parameters: list[Tensor], confidence: float, config: FineTuningConfig
) -> torch.optim.Optimizer:
    scale = min(max((1 - confidence) / config.full_rate_uncertainty, config.min_learning_rate_scale), 1)
    vectors = [parameter for parameter in parameters if parameter.ndim == 1]
    kernels = [parameter for parameter in parameters if parameter.ndim > 1]
    parameter_groups = [
        {"params": vectors, "lr": scale * config.norm_learning_rate},
        {"params": kernels[: config.early_layer_count], "lr": scale * config.early_learning_rate},
        {"params": kernels[config.early_layer_count :], "lr": scale * config.learning_rate},
        {"params": adapter_parameters, "lr": scale * config.adapter_learning_rate},
    ]
    return torch.optim.Adam(parameter_groups, betas=config.betas, fused=True)
