"""Work on maps of shape (D, C, H, W) in slabs: runs of consecutive slices that have a bounded number of elements."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from adaptlabel.utils.runtime import release_free_memory

# Maps up to this size, 64 MB of float32, are one slab. A small model's whole volume fits.
MAX_SLAB_ELEMENTS = 1 << 24
# Larger maps have slabs of this fraction of it, since a loss makes about ten copies of one.
SPLIT_SLAB_FRACTION = 0.25

SlabFunction = Callable[[Tensor, slice], Tensor]


def list_slab_ranges(shape: Sequence[int]) -> list[slice]:
    """Return the slice range of each slab of a map of `shape`, (D, C, H, W). A slab has at least one slice."""
    slice_count = shape[0]
    if math.prod(shape) <= MAX_SLAB_ELEMENTS:
        return [slice(0, slice_count)]
    slab_size = max(1, int(SPLIT_SLAB_FRACTION * MAX_SLAB_ELEMENTS / math.prod(shape[1:])))
    return [slice(start, min(start + slab_size, slice_count)) for start in range(0, slice_count, slab_size)]


def split_slabs(maps: Tensor) -> tuple[Tensor, ...]:
    """Return views of the slabs of `maps`, shape (D, C, H, W)."""
    first_range, *other_ranges = list_slab_ranges(maps.shape)
    return maps.split(first_range.stop) if other_ranges else (maps,)


def concatenate_slabs(slabs: Iterator[Tensor], slice_count: int) -> Tensor:
    """Concatenate `slabs` to `slice_count` slices. Without gradients, that takes no second copy of the whole."""
    slab = next(slabs)
    if slab.requires_grad:
        return torch.cat([slab, *slabs])
    is_channels_last = slab.ndim == 4 and slab.stride(1) == 1 and not slab.is_contiguous()
    memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
    if len(slab) == slice_count:
        return slab.contiguous(memory_format=memory_format)
    maps = torch.empty(slice_count, *slab.shape[1:], dtype=slab.dtype, device=slab.device, memory_format=memory_format)
    maps[: len(slab)] = slab
    start = len(slab)
    for slab in slabs:
        maps[start : start + len(slab)] = slab
        start += len(slab)
    return maps


def sum_over_slabs(compute_terms: SlabFunction, logits: Tensor) -> Tensor:
    """Return a differentiable sum that holds `logits` and their gradient, but intermediate results of one slab only.

    Args:
        compute_terms: Takes a slab and its slice range, and returns a tensor whose shape depends on neither. It runs
            again in the backward pass, so it must be deterministic. Gradients reach only the slab.
        logits: Shape (D, C, H, W).
    """
    first_range, *other_ranges = list_slab_ranges(logits.shape)
    if not other_ranges:
        return compute_terms(logits, first_range)
    return _SlabSum.apply(logits, compute_terms)


class _SlabSum(torch.autograd.Function):
    """Unlike `checkpoint` on split logits, it writes the slabs' gradients into one tensor, which saves a third copy."""

    @staticmethod
    def forward(context: Any, logits: Tensor, compute_terms: SlabFunction) -> Tensor:
        release_free_memory()
        context.save_for_backward(logits)
        context.compute_terms = compute_terms
        terms = [compute_terms(logits[slice_range], slice_range) for slice_range in list_slab_ranges(logits.shape)]
        return torch.stack(terms).sum(0)

    @staticmethod
    def backward(context: Any, *sum_gradients: Tensor) -> tuple[Tensor, None]:
        (logits,) = context.saved_tensors
        gradient = torch.empty_like(logits)
        for slice_range in list_slab_ranges(logits.shape):
            slab = logits[slice_range].detach().requires_grad_()
            with torch.enable_grad():
                terms = context.compute_terms(slab, slice_range)
            (gradient[slice_range],) = torch.autograd.grad(terms, slab, sum_gradients)
        release_free_memory()
        return gradient, None
