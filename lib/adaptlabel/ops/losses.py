"""Losses that several methods use."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.ops.class_maps import SPATIAL_DIMS, encode_one_hot
from adaptlabel.ops.slabs import sum_over_slabs

POOLING_SIZE = 4
# The published weights of the nuclear norm were chosen for slices of 256 x 256 pixels.
REFERENCE_CELL_COUNT = (256 // POOLING_SIZE) ** 2


def compute_dice_cross_entropy(
    logits: Tensor, class_indices: Tensor, transform_logits: Callable[[Tensor], Tensor] = lambda logits: logits
) -> Tensor:
    """Return the cross-entropy plus one minus the batch's soft Dice, averaged over the foreground classes.

    It equals MONAI's `DiceCELoss`, which computes the softmax twice.

    Args:
        logits: Shape (D, C, H, W).
        class_indices: The target, shape (D, H, W).
        transform_logits: Applied first, to one slab of `logits` at a time.
    """

    def compute_sums(slab: Tensor, slice_range: slice) -> Tensor:
        log_probabilities = transform_logits(slab).contiguous().log_softmax(1)
        target = encode_one_hot(class_indices[slice_range], log_probabilities)
        probabilities = log_probabilities.exp()
        terms = (probabilities * target, probabilities + target, log_probabilities * target)
        return torch.stack([term.sum(SPATIAL_DIMS) for term in terms])

    intersection, total, log_likelihood = sum_over_slabs(compute_sums, logits)
    cross_entropy = -log_likelihood.sum() / class_indices.numel()
    dice = (2 * intersection + 1) / (total + 1)
    return cross_entropy + 1 - dice[1:].mean()


def compute_nuclear_norm(probabilities: Tensor) -> Tensor:
    """Return each slice's sum of singular values of its cells x classes matrix, after max pooling.

    The norm grows as the square root of the cell count, so it is scaled to `REFERENCE_CELL_COUNT`.

    Args:
        probabilities: Shape (D, C, H, W).

    Returns:
        Shape (D,).
    """
    cells = functional.max_pool2d(probabilities, POOLING_SIZE).flatten(2)
    scale = (REFERENCE_CELL_COUNT / cells.shape[2]) ** 0.5
    return torch.linalg.svdvals(cells.mT).sum(dim=1) * scale
