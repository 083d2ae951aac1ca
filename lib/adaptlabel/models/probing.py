"""Facts about a network that no config states, found by running it on small random images."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from adaptlabel.models.network import get_main_output
from adaptlabel.models.output_head import Activation
from adaptlabel.utils.errors import InputError

Convolution = nn.Conv2d | nn.Conv3d | nn.ConvTranspose2d | nn.ConvTranspose3d

PROBE_SIZES = (32, 64)
# What a network raises for an input size that it cannot take.
SIZE_ERRORS = (RuntimeError, ValueError, AssertionError, IndexError)


@dataclass(frozen=True)
class NetworkProperties:
    """What `probe_network` finds.

    Attributes:
        output_count: The number of output channels.
        final_activation: The activation in which the network ends, if it returns probabilities.
        size_divisors: What the input's size on each spatial axis must be a multiple of. Empty with windows.
    """

    output_count: int
    final_activation: Activation | None = None
    size_divisors: tuple[int, ...] = ()


@dataclass(frozen=True)
class NetworkTrace:
    """A network's `outputs` for a random image, shape (1, K, ...), and the convolution that it ran last."""

    outputs: Tensor
    last_convolution: Convolution


def find_first_convolution(module: nn.Module) -> nn.Conv2d | nn.Conv3d:
    """Return the first 2D or 3D convolution of `module`, or raise `InputError`."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d | nn.Conv3d):
            return layer
    raise InputError("The network has no 2D or 3D convolution, so its number of dimensions is unknown.")


@torch.no_grad()
def probe_network(module: nn.Module, channel_count: int, window: Sequence[int]) -> NetworkProperties | None:
    """Run `module`, which must be in evaluation mode, on the smallest input that it takes.

    Args:
        module: The network.
        channel_count: The number of its input channels.
        window: The spatial size of its sliding window, with -1 for a whole axis. Empty if it has none.

    Returns:
        None if it takes none of the sizes that were tried.
    """
    for size in _list_probe_sizes(module, window):
        with _ActivationRecorder() as recorder:
            outputs = _try_forward(module, channel_count, size)
        if outputs is not None:
            size_divisors = () if window else _find_size_divisors(module, channel_count, size)
            return NetworkProperties(outputs.shape[1], recorder.find_final_activation(outputs), size_divisors)
    return None


@torch.no_grad()
def trace_network(module: nn.Module, channel_count: int, window: Sequence[int]) -> NetworkTrace | None:
    """Run `module` on a fixed random image. The parameters and the result None are those of `probe_network`."""
    convolutions: list[Any] = []
    with ExitStack() as hooks:
        for layer in module.modules():
            if isinstance(layer, Convolution):
                hooks.enter_context(layer.register_forward_pre_hook(lambda layer, _: convolutions.append(layer)))
        for size in _list_probe_sizes(module, window):
            outputs = _try_forward(module, channel_count, size)
            if outputs is not None:
                return NetworkTrace(outputs, convolutions[-1])
    return None


def _list_probe_sizes(module: nn.Module, window: Sequence[int]) -> list[list[int]]:
    dimensions = len(find_first_convolution(module).kernel_size)
    sizes = [[size] * dimensions for size in PROBE_SIZES]
    if window:
        sizes.append([length if length > 0 else PROBE_SIZES[-1] for length in window])
    return sizes


class _ActivationRecorder(TorchFunctionMode):
    """Records the last sigmoid or softmax, whether a layer or a function computes it."""

    def __init__(self) -> None:
        super().__init__()
        self._activation: Activation | None = None
        self._channel_count = 0

    def __torch_function__(self, function: Callable, types: Any, args: Sequence = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        name = getattr(function, "__name__", "").rstrip("_")
        if name in ("sigmoid", "softmax") and result.ndim > 1:
            self._activation = "sigmoid" if name == "sigmoid" else "softmax"
            self._channel_count = result.shape[1]
        elif name.startswith(("conv", "linear")):
            # The activation belonged to an attention layer.
            self._activation = None
        return result

    def find_final_activation(self, outputs: Tensor) -> Activation | None:
        """Return the recorded activation if `outputs` are its probabilities."""
        is_in_range = bool(outputs.min() >= 0 and outputs.max() <= 1)
        return self._activation if is_in_range and outputs.shape[1] == self._channel_count else None


def _try_forward(module: nn.Module, channel_count: int, size: Sequence[int]) -> Tensor | None:
    """Return the outputs for an image of spatial `size`, or None unless they have that size too."""
    image = torch.randn(1, channel_count, *size, generator=torch.Generator().manual_seed(0))
    try:
        outputs = get_main_output(module(image.to(find_first_convolution(module).weight.device)))
    except SIZE_ERRORS:
        return None
    return outputs if isinstance(outputs, Tensor) and outputs.shape[2:] == image.shape[2:] else None


def _find_size_divisors(module: nn.Module, channel_count: int, valid_size: list[int]) -> tuple[int, ...]:
    """Return for each axis the smallest power of two by which `valid_size` can grow."""
    divisors = []
    for axis, length in enumerate(valid_size):
        divisor = 1
        while divisor < length:
            size = [*valid_size[:axis], length + divisor, *valid_size[axis + 1 :]]
            if _try_forward(module, channel_count, size) is not None:
                break
            divisor *= 2
        divisors.append(divisor)
    return tuple(divisors)
