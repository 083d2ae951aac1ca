"""The terms of L = L_sup + λ·L_cont."""

from torch import Tensor
from torch.nn import functional

from adaptlabel.ops.class_maps import argmax_classes
from adaptlabel.ops.interpolation import sample_bilinear


def compute_supervised_loss(logits: Tensor, coordinates: Tensor, class_indices: Tensor) -> Tensor:
    """Return L_sup, the cross-entropy averaged over all annotated pixels of the volume.

    Args:
        logits: Shape (D, C, H, W).
        coordinates: (slice, row, column) positions of the annotated pixels, shape (N, 3).
        class_indices: Their classes, shape (N,).
    """
    return functional.cross_entropy(sample_bilinear(logits, coordinates), class_indices)


def compute_continuity_loss(logits: Tensor) -> Tensor:
    """Return L_cont, the cross-entropy of slice j against the argmax of slice j + 1, averaged over pixels and pairs.

    Args:
        logits: Shape (D, C, H, W). The loss of a single slice is 0.
    """
    if len(logits) == 1:
        return logits.new_zeros(())
    next_slice_classes = argmax_classes(logits[1:]).long()
    return functional.cross_entropy(logits[:-1], next_slice_classes)
