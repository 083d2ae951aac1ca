"""Halving the memory of the large activations that a float32 forward pass saves for its backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# 64 MB of float32. A small network has no such tensor, and so keeps its exact gradients.
MIN_PACKED_ELEMENTS = 1 << 24

# The saved tensor, and its original type.
PackedTensor = tuple[Tensor, torch.dtype]


@contextmanager
def pack_large_activations() -> Iterator[None]:
    """Save large float32 activations as bfloat16 inside the block. Outputs do not change, and gradients hardly do.

    It must not run inside `torch.utils.checkpoint`, whose own hooks it would replace.
    """
    # An in-place activation function and the next layer save the same tensor, which must not be copied twice.
    latest_copies: list[tuple[Tensor, int, Tensor]] = []

    def pack_tensor(tensor: Tensor) -> PackedTensor:
        if tensor.dtype != torch.float32 or tensor.numel() < MIN_PACKED_ELEMENTS:
            return tensor.detach(), tensor.dtype
        for original, version, copy in latest_copies:
            if original.is_set_to(tensor) and version == tensor._version:
                return copy, tensor.dtype
        copy = tensor.detach().bfloat16()
        latest_copies[:] = [(tensor.detach(), tensor._version, copy)]
        return copy, tensor.dtype

    def unpack_tensor(packed: PackedTensor) -> Tensor:
        tensor, dtype = packed
        return tensor.to(dtype)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack_tensor, unpack_tensor):
            yield
    finally:
        latest_copies.clear()
