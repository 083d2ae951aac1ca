"""Interrupting a network between its layers. One training step of a large network takes tens of seconds on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch.nn import functional
from torch.overrides import TorchFunctionMode

LAYER_FUNCTIONS = frozenset(
    {functional.conv2d, functional.conv3d, functional.conv_transpose2d, functional.conv_transpose3d, functional.linear}
)


def call_at_layers(callback: Callable[[], None], *, is_enabled: bool) -> AbstractContextManager:
    """Return a context that affects only the thread that enters it.

    Args:
        callback: Called at each convolution and linear layer, in the forward and in the backward pass. It may block,
            or raise to cancel the pass.
        is_enabled: With False, the context does nothing. It costs microseconds for each tensor operation, which
            matters for a small network.
    """
    return _LayerCallbackMode(callback) if is_enabled else nullcontext()


class _LayerCallbackMode(TorchFunctionMode):
    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = function(*args, **(kwargs or {}))
        if function in LAYER_FUNCTIONS:
            self._callback()
            if output.requires_grad:
                output.register_hook(lambda gradient: self._callback())
        return output
