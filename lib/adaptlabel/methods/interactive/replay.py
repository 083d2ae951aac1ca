"""Replay: training the shared weights on earlier cases' corrected masks."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.data.scan import Mask
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.adapted_network import AdaptedNetwork
from adaptlabel.methods.interactive.config import ReplayConfig
from adaptlabel.ops.class_maps import SPATIAL_DIMS, argmax_classes, compute_label_map_dice, count_class_voxels
from adaptlabel.ops.device import to_device_of
from adaptlabel.ops.losses import compute_dice_cross_entropy
from adaptlabel.ops.sampling import sample_stratified, sample_uniform
from adaptlabel.ops.slabs import concatenate_slabs
from adaptlabel.training.loops import run_optimizer_steps
from adaptlabel.training.patch_sampling import sample_patches
from adaptlabel.transforms.intensity import jitter_intensity

MAX_CLASS_COUNT = 256
MASKED_LOGIT = -1e4


@dataclass(frozen=True)
class ReplayCase:
    """A training example.

    Attributes:
        slices: The network's input, shape (D, I, H, W).
        label_map: Class indices, shape (D, H, W).
        undetected_classes: Classes that `label_map` lacks, though they were not declared absent.
        slice_weights: The number of classes in each slice, on the CPU, shape (D,).
        patch_centers: Candidate positions, dense in the foreground and sparse elsewhere, on the CPU, shape (N, 3).
    """

    slices: Tensor
    label_map: Tensor
    undetected_classes: list[int]
    slice_weights: Tensor
    patch_centers: Tensor

    @classmethod
    def from_mask(cls, case: CaseInput, mask: Mask, config: ReplayConfig) -> Self:
        """Build the example from `case` and its corrected `mask` on the scan's grid, with the strides of `config`."""
        label_map = case.volume.resample_mask_to_network(mask)
        flat_labels = label_map.flatten(1).long()
        is_in_slice = flat_labels.new_zeros(len(flat_labels), MAX_CLASS_COUNT).scatter_(1, flat_labels, 1).cpu()
        undetected_classes = [
            class_index
            for class_index, label_value in enumerate(case.volume.values)
            if class_index and not is_in_slice[:, class_index].any() and label_value not in case.annotations.absent
        ]
        foreground_centers = _find_grid_points(label_map, config.foreground_stride)
        background_centers = _find_grid_points(torch.ones_like(label_map), config.background_stride)
        patch_centers = torch.cat([foreground_centers, background_centers]).float().cpu()
        return cls(case.volume.slices, label_map, undetected_classes, is_in_slice.sum(dim=1).float(), patch_centers)


def select_replay_indices(case_count: int, generator: torch.Generator, config: ReplayConfig) -> list[int]:
    """Select a few old cases by `generator` and the newest of `case_count`, so that `config` bounds the cost."""
    older_count = max(0, case_count - config.recent_case_count)
    older_indices = torch.randperm(older_count, generator=generator)[: config.older_case_count]
    return [*older_indices.tolist(), *range(older_count, case_count)]


def load_replay_cases(
    case_indices: Sequence[int], load_case: Callable[[int], ReplayCase | None], config: ReplayConfig
) -> list[ReplayCase]:
    """Return what `load_case` gives for `case_indices`, oldest first, within about `config.max_voxel_count`.

    Large cases are taken at even intervals, starting from the newest.
    """
    cases: list[ReplayCase] = []
    remaining_indices = list(case_indices)
    remaining_voxel_count = config.max_voxel_count
    while remaining_indices:
        case = load_case(remaining_indices.pop())
        if case is None:
            continue
        cases.append(case)
        remaining_voxel_count -= case.label_map.numel()
        affordable_count = max(0, remaining_voxel_count // case.label_map.numel())
        if affordable_count < len(remaining_indices):
            stride = len(remaining_indices) / max(1, affordable_count)
            remaining_indices = [remaining_indices[int(position * stride)] for position in range(affordable_count)]
    return cases[::-1]


def train_on_cases(
    network: AdaptedNetwork,
    cases: Sequence[ReplayCase],
    generator: torch.Generator,
    config: ReplayConfig,
    yield_to_requests: Callable[[], None],
    *,
    error: float,
    train_adapter: bool,
) -> None:
    """Train all weights of `network` in place.

    Args:
        network: A working copy.
        cases: The examples, ending with the newest.
        generator: Source of randomness.
        config: Hyperparameters.
        yield_to_requests: Called before each step.
        error: 1 minus the network's Dice on the newest case. A higher one gives more steps at a higher learning rate.
        train_adapter: Whether the input adapter, if there is one, is trained too.
    """
    compute_batch_loss = _build_loss_function(network, cases, generator, config)

    def compute_loss() -> Tensor:
        yield_to_requests()
        return compute_batch_loss(1)

    step_fraction = min(max(error / config.full_step_error, config.min_step_fraction), 1)
    learning_rate = min(max(error * config.learning_rate_per_error, config.min_learning_rate), config.max_learning_rate)
    adapter_parameters = network.unfreeze_adapter() if train_adapter else []
    parameters = [*network.runner.unfreeze_all().values(), *adapter_parameters]
    optimizer = torch.optim.AdamW(parameters, learning_rate, config.betas, fused=True)
    run_optimizer_steps(network.runner, optimizer, compute_loss, max(1, round(config.step_count * step_fraction)))


def train_without_adapter(
    network: AdaptedNetwork, cases: Sequence[ReplayCase], generator: torch.Generator, config: ReplayConfig
) -> None:
    """Train `network.runner` on `cases` while the input adapter fades out, so that it then runs on its own.

    `generator` and `config` are as for `train_on_cases`.
    """
    compute_batch_loss = _build_loss_function(network, cases, generator, config)
    fade_step_count = config.export_fade_fraction * config.export_step_count
    adapter_weights = (max(0, 1 - step_number / fade_step_count) for step_number in itertools.count(1))
    parameters = network.runner.unfreeze_all().values()
    optimizer = torch.optim.AdamW(parameters, config.export_learning_rate, config.betas, fused=True)
    run_optimizer_steps(
        network.runner, optimizer, lambda: compute_batch_loss(next(adapter_weights)), config.export_step_count
    )


def _build_loss_function(
    network: AdaptedNetwork, cases: Sequence[ReplayCase], generator: torch.Generator, config: ReplayConfig
) -> Callable[[float], Tensor]:
    """Return a function from the adapter's weight in the input, 0 to 1, to the loss of a new batch.

    A batch comes from one scan, as the normalization statistics do in inference.
    """
    runner = network.runner
    input_transforms = [network.build_input_transform(case.slices) for case in cases]
    case_weights = torch.full((len(cases),), (1 - config.newest_case_weight) / len(cases))
    case_weights[-1] += config.newest_case_weight

    def compute_batch_loss(adapter_weight: float) -> Tensor:
        case_index = int(torch.multinomial(case_weights, 1, generator=generator))
        case = cases[case_index]
        centers = case.patch_centers[torch.randint(len(case.patch_centers), (config.batch_size,), generator=generator)]
        # Stratified slices keep a batch's normalization statistics near the volume's.
        centers[:, 0] = sample_stratified(case.slice_weights, config.batch_size, generator)
        centers = centers[torch.randperm(config.batch_size, generator=generator)]
        slice_indices, warp = sample_patches(runner, case.slices, centers, generator, magnitude=config.warp_magnitude)
        slice_indices = to_device_of(slice_indices, case.slices)
        targets = warp(case.label_map[slice_indices, None].float(), mode="nearest", padding="zeros")[:, 0]
        images = warp(case.slices[slice_indices])
        images = apply_gamma_and_bias_field(images, generator, config, same_across_batch=runner.is_3d)
        images = images.lerp(input_transforms[case_index](images), adapter_weight)
        merge_undetected = partial(_merge_into_background, class_indices=case.undetected_classes)
        return compute_dice_cross_entropy(runner(images), targets, merge_undetected)

    return compute_batch_loss


def compute_case_dice(network: AdaptedNetwork, case: ReplayCase) -> float:
    """Return the mean Dice of `network` over the classes that `case` contains, or 1 if it contains none."""
    predicted = concatenate_slabs(map(argmax_classes, network.iterate_logits(case.slices)), len(case.slices))
    class_dice = compute_label_map_dice(predicted, case.label_map, MAX_CLASS_COUNT)
    is_present = count_class_voxels(case.label_map, MAX_CLASS_COUNT) > 0
    return float(class_dice[is_present].mean().nan_to_num(1))


def apply_gamma_and_bias_field(
    images: Tensor, generator: torch.Generator, config: ReplayConfig, *, same_across_batch: bool
) -> Tensor:
    """Vary gamma, coil sensitivity, contrast and brightness, in which scans from one scanner differ.

    Args:
        images: Shape (B, I, H, W).
        generator: Source of randomness.
        config: Hyperparameters.
        same_across_batch: Whether all images get the same transform, as the slices of a 3D window must.
    """
    sample_count = 1 if same_across_batch else len(images)
    minimum = images.amin(SPATIAL_DIMS if same_across_batch else (2, 3), keepdim=True)
    intensity_range = (images.mean() + 2 * images.std() - minimum + 1e-3).abs()
    log_gamma = config.shading_magnitude * sample_uniform(generator, sample_count, 1, 1, 1)
    control_points = sample_uniform(generator, sample_count, 1, config.bias_field_size, config.bias_field_size)
    bias_field = functional.interpolate(to_device_of(control_points, images), images.shape[2:], mode="bilinear")
    intensities = ((images - minimum) / intensity_range) ** to_device_of(log_gamma.exp(), images) * intensity_range
    shaded_images = intensities * (1 + config.shading_magnitude * bias_field) + minimum
    return jitter_intensity(shaded_images, generator, same_across_batch=same_across_batch)


def _merge_into_background(logits: Tensor, class_indices: list[int]) -> Tensor:
    """An undetected class lies somewhere in the background, so predicting it there must not count as an error."""
    if not class_indices:
        return logits
    merged_indices = to_device_of(torch.tensor([0, *class_indices]), logits)
    merged_logits = logits.index_fill(1, merged_indices, MASKED_LOGIT)
    merged_logits[:, 0] = logits[:, merged_indices].logsumexp(1)
    return merged_logits


def _find_grid_points(label_map: Tensor, stride: int) -> Tensor:
    grid_indices = label_map[:, ::stride, ::stride].nonzero()
    return grid_indices * grid_indices.new_tensor([1, stride, stride])
