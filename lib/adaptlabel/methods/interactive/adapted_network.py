"""A working copy of the source network, with its input adapter and its kind of normalization statistics."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from adaptlabel.methods.interactive.input_adapter import NO_CURVE, ImageTransform, InputAdapter
from adaptlabel.models.network import NetworkRunner, Weights
from adaptlabel.models.source_model import SourceModel


@dataclass(frozen=True)
class NetworkState:
    """What distinguishes an adapted network from the source.

    Attributes:
        weights: The network's. Empty means the source's.
        curve_index: The fixed curve of the input adapter. With `NO_CURVE`, there is no adapter.
        adapter_weights: The adapter's. Empty means untrained.
        uses_source_statistics: Whether batch normalization keeps the source's statistics, in training too, instead of
            using each scan's. Those of a scan harm a model that was trained on crops.
    """

    weights: Weights = field(default_factory=dict)
    curve_index: int = NO_CURVE
    adapter_weights: Weights = field(default_factory=dict)
    uses_source_statistics: bool = False

    def interpolate(self, target: "NetworkState", fraction: float) -> "NetworkState":
        """Move all weights by `fraction` toward `target`, which was trained from this state."""
        return replace(
            self,
            weights=_interpolate_weights(self.weights, target.weights, fraction),
            adapter_weights=_interpolate_weights(self.adapter_weights, target.adapter_weights, fraction),
        )


class AdaptedNetwork:
    """A private copy of `model`'s network in `state`.

    Attributes:
        runner: The network without the adapter. Pass one that already has the weights of `state` to save a copy.
    """

    def __init__(self, model: SourceModel, state: NetworkState, runner: NetworkRunner | None = None) -> None:
        self._state = state
        self.runner = runner or model.create_network(state.weights)
        if state.uses_source_statistics:
            # The runner switches only the layers in this list to batch statistics.
            self.runner.norms = []
        self._adapter = None
        if state.curve_index != NO_CURVE:
            self._adapter = InputAdapter(state.curve_index).to(model.device.torch_device)
            self._adapter.load_state_dict(state.adapter_weights, strict=False)

    def build_input_transform(self, slices: Tensor) -> ImageTransform:
        """Return the function that makes the network's input from images of the volume `slices`."""
        return self._adapter.build_transform(slices) if self._adapter else lambda images: images

    @torch.no_grad()
    def iterate_logits(self, slices: Tensor) -> Iterator[Tensor]:
        """Yield the logits of the volume `slices`, shape (D, I, H, W), in consecutive slabs of shape (n, C, H, W)."""
        yield from self.runner.iterate_with_volume_statistics(self.build_input_transform(slices)(slices))

    def unfreeze_adapter(self) -> list[Tensor]:
        """Make the adapter's parameters trainable, and return them."""
        return list(self._adapter.requires_grad_().parameters()) if self._adapter else []

    def get_state(self) -> NetworkState:
        """Return the complete state. Its tensors alias this copy's, so take it after training."""
        adapter_weights = self._adapter.state_dict() if self._adapter else {}
        return replace(self._state, weights=self.runner.get_weights(), adapter_weights=adapter_weights)


def _interpolate_weights(start: Weights, end: Weights, fraction: float) -> Weights:
    return {name: start[name].lerp(weight, fraction) for name, weight in end.items()}
