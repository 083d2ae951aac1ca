"""The domain shift of each slice, measured by batch-norm statistics."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from adaptlabel.models.network import NetworkRunner
from adaptlabel.models.normalization import AdaptiveBatchNorm
from adaptlabel.ops.sampling import sample_uniform
from adaptlabel.ops.uncertainty import compute_entropy
from adaptlabel.transforms.spatial import AffineTransform2D, build_rotation_matrices, compute_slice_centers

MAX_ROTATION_DEGREES = 30
# Views cycle through these (row sign, column sign, is rotated): the identity, both flips, then each with a rotation.
VIEW_TYPES = torch.tensor([(1, 1, 0), (-1, 1, 0), (1, -1, 0), (1, 1, 1), (1, -1, 1), (-1, 1, 1)])


class Gaussian(NamedTuple):
    """The mean and variance of each channel, shape (..., channels)."""

    mean: Tensor
    variance: Tensor


DistanceName = Literal["kl", "reverse-kl", "l1", "l2"]
DistanceFunction = Callable[[Gaussian, Gaussian], Tensor]


def compute_gaussian_kl(first: Gaussian, second: Gaussian) -> Tensor:
    """Return KL(a‖b) = ln(σ_b/σ_a) + (σ_a² + (μ_a − μ_b)²) / 2σ_b² − ½ per channel, for a = `first`, b = `second`."""
    log_variance_ratio = (second.variance / first.variance).log()
    squared_deviation = first.variance + (first.mean - second.mean) ** 2
    return (log_variance_ratio + squared_deviation / second.variance - 1) / 2


DISTANCE_FUNCTIONS: dict[DistanceName, DistanceFunction] = {
    "kl": compute_gaussian_kl,
    "reverse-kl": lambda source, target: compute_gaussian_kl(target, source),
    "l1": lambda source, target: (source.mean - target.mean).abs(),
    "l2": lambda source, target: (source.mean - target.mean) ** 2,
}


def get_stored_statistics(norm: AdaptiveBatchNorm) -> Gaussian:
    """Return the statistics in `norm`. Its epsilon is added to the variance, which is 0 for a blank slice."""
    return Gaussian(norm.running_mean, norm.running_var + norm.eps)


@torch.no_grad()
def compute_slice_shifts(
    network: NetworkRunner,
    slices: Tensor,
    generator: torch.Generator,
    *,
    view_count: int = 1,
    distance: DistanceName = "kl",
    layer_count: int = 0,
) -> Tensor:
    """Measure the distance of each slice's statistics from those that the network stores.

    A network without batch norm stores none, and is scored by `compute_relative_entropy` instead.

    Args:
        network: A working copy. A 3D network's stored statistics are overwritten.
        slices: The network's input, shape (D, I, H, W).
        generator: Source of the views' rotations.
        view_count: A slice's statistics are those of this many augmented views. A 3D network ignores it.
        distance: The distance between two channels' Gaussians. It is summed over channels and layers.
        layer_count: Only this many final batch-norm layers count. 0 selects all.

    Returns:
        Shape (D,). A higher value is a larger shift.
    """
    if not network.norms:
        return compute_relative_entropy(network.predict(slices).softmax(1))
    norms = network.norms[-layer_count:]
    distance_function = DISTANCE_FUNCTIONS[distance]
    if network.is_3d:
        return _compute_slab_shifts(network, slices, norms, distance_function)

    _, window_height, window_width = network.sliding_window.get_window_shape(slices)
    slices = _crop_center(slices, window_height, window_width)
    view_matrices = sample_view_matrices(len(slices), view_count, generator)
    batches = network.split_batches(slices, view_count)
    batch_shifts = []
    for batch, matrices in zip(batches, view_matrices.split(len(batches[0])), strict=True):
        with network.use_batch_statistics(group_size=view_count):
            network(_build_views(batch, matrices))
        shifts = batch.new_zeros(len(batch))
        for norm in norms:
            mean, variance = norm.run_statistics
            slice_statistics = Gaussian(mean, variance + norm.eps)
            shifts += distance_function(get_stored_statistics(norm), slice_statistics).sum(dim=1)
        batch_shifts.append(shifts)
    return torch.cat(batch_shifts)


def compute_relative_entropy(probabilities: Tensor) -> Tensor:
    """Return each slice's summed entropy, divided by the mean foreground area of a slice.

    The ratio does not favor large images.

    Args:
        probabilities: Shape (D, C, H, W).

    Returns:
        Shape (D,).
    """
    slice_entropies = compute_entropy(probabilities).sum((1, 2))
    foreground_areas = (1 - probabilities[:, 0]).sum((1, 2))
    return slice_entropies / (foreground_areas.mean() + 1)


def sample_view_matrices(slice_count: int, view_count: int, generator: torch.Generator) -> Tensor:
    """Draw the flip and rotation of each view with `generator`, as shape (`slice_count`, `view_count`, 2, 2)."""
    view_types = VIEW_TYPES[torch.arange(view_count) % len(VIEW_TYPES)]
    flip_signs = view_types[:, None, :2]
    is_rotated = view_types[:, 2]
    degrees = MAX_ROTATION_DEGREES * sample_uniform(generator, slice_count, view_count) * is_rotated
    rotations = build_rotation_matrices(degrees.flatten()).view(slice_count, view_count, 2, 2)
    return rotations * flip_signs


def _build_views(slices: Tensor, view_matrices: Tensor) -> Tensor:
    view_count = view_matrices.shape[1]
    if view_count == 1:  # The first view is the identity.
        return slices
    copies = slices.repeat_interleave(view_count, dim=0)
    transform = AffineTransform2D(view_matrices.flatten(0, 1), compute_slice_centers(copies), copies.shape[2:])
    return transform(copies)


def _compute_slab_shifts(
    network: NetworkRunner, slices: Tensor, norms: list[AdaptiveBatchNorm], distance_function: DistanceFunction
) -> Tensor:
    """A 3D network has no statistics for one slice, so each gets the mean shift of the slabs that contain it."""
    slab_depth = network.sliding_window.get_window_shape(slices)[0]
    last_start = len(slices) - slab_depth
    source_statistics = [get_stored_statistics(norm) for norm in norms]
    shift_sums = slices.new_zeros(len(slices))
    slab_counts = slices.new_zeros(len(slices))
    for start in [*range(0, last_start, max(1, slab_depth // 2)), last_start]:
        slab = slice(start, start + slab_depth)
        network.forward_with_volume_statistics(slices[slab])
        layer_shifts = [
            distance_function(source, get_stored_statistics(norm)).sum()
            for source, norm in zip(source_statistics, norms, strict=True)
        ]
        shift_sums[slab] += sum(layer_shifts)
        slab_counts[slab] += 1
    return shift_sums / slab_counts


def _crop_center(slices: Tensor, height: int, width: int) -> Tensor:
    top = (slices.shape[2] - height) // 2
    left = (slices.shape[3] - width) // 2
    return slices[:, :, top : top + height, left : left + width]
