"""Training batches that suit the network: slices for a 2D one, a slab for a 3D one, no larger than its window."""

import torch
from torch import Tensor

from adaptlabel.models.network import NetworkRunner
from adaptlabel.ops.sampling import sample_uniform
from adaptlabel.transforms.spatial import AffineTransform2D, compute_center


def sample_patches(
    network: NetworkRunner, slices: Tensor, crop_centers: Tensor, generator: torch.Generator, *, magnitude: float
) -> tuple[Tensor, AffineTransform2D]:
    """Choose a random patch near each of `crop_centers`, which it misses by at most a third of its size.

    A 3D network gets one slab, around the first center, in which all slices have the same transform.

    Args:
        network: Determines the patch size.
        slices: The volume, shape (D, I, H, W).
        crop_centers: (slice, row, column) positions on the CPU, shape (N, 3).
        generator: Source of randomness.
        magnitude: As in `AffineTransform2D.random`.

    Returns:
        The indices of the slices to take, and the transform to apply to those, both on the CPU.
    """
    depth, *size = network.sliding_window.get_window_shape(slices)
    if network.is_3d:
        crop_centers = crop_centers[:1]
    slice_indices = crop_centers[:, 0].round().long()
    slice_center = compute_center(slices.shape[2:])
    max_offset = slice_center - compute_center(size)
    centers = crop_centers[:, 1:] + sample_uniform(generator, len(crop_centers), 2) * torch.tensor(size) / 3
    centers = centers.clamp(slice_center - max_offset, slice_center + max_offset)
    transform = AffineTransform2D.random(centers, tuple(size), generator, magnitude=magnitude)
    if not network.is_3d:
        return slice_indices, transform

    index_in_slab = round(depth * (0.5 + float(sample_uniform(generator, 1)) / 3))
    start = (slice_indices - index_in_slab).clamp(0, len(slices) - depth)
    linear = transform.linear.expand(depth, 2, 2)
    return start + torch.arange(depth), AffineTransform2D(linear, transform.centers.expand(depth, 2), transform.size)
