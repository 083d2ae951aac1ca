"""A working copy of a model's network."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from adaptlabel.models.normalization import NORMALIZATION_LAYER_TYPES, AdaptiveBatchNorm, AffineInstanceNorm
from adaptlabel.models.sliding_window import Forward, SlidingWindowConfig, pad_images
from adaptlabel.ops.activation_packing import pack_large_activations
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.ops.slabs import concatenate_slabs, split_slabs

Weights = Mapping[str, Tensor]
CodeScope = Callable[[], AbstractContextManager]

# A volume's statistics come from one pass over at most this many pixels: 64 slices of 256 x 256.
MAX_STATISTICS_PIXELS = 1 << 22
# A 2D network's windows are blended over at most this many pixels at a time, unless a batch has more.
MAX_BLENDED_PIXELS = 1 << 22
# Outputs are flipped in groups of channels, since a copy of a hundred takes a gigabyte.
FLIPPED_CHANNEL_COUNT = 16
WHOLE_SLICES = SlidingWindowConfig()


class NetworkRunner:
    """Maps slices of shape (D, I, H, W) to float32 class logits of shape (D, C, H, W).

    A 3D network takes the slices as one volume, so they must be consecutive.

    Args:
        module: The network. Its training mode is left alone, and that of a source model is off.
        device: Where and in which precision it runs.
        sliding_window: How it takes a volume.
        head: Converts its outputs to class logits.
        code_scope: Returns the context in which its code can import the modules that come with the model.
    """

    def __init__(
        self,
        module: nn.Module,
        device: DeviceConfig,
        sliding_window: SlidingWindowConfig = WHOLE_SLICES,
        head: Forward = lambda outputs: outputs,
        code_scope: CodeScope = nullcontext,
    ) -> None:
        self.module = module
        self.device = device
        self.sliding_window = sliding_window
        self._head = head
        self._code_scope = code_scope
        self.is_3d = sliding_window.dimensions == 3
        self.norms = [layer for layer in module.modules() if isinstance(layer, AdaptiveBatchNorm)]
        self.batch_pixels = device.compute_batch_pixels()

    def __call__(self, slices: Tensor) -> Tensor:
        """Return differentiable logits of `slices`: from one pass if they fit a window, else from sliding windows."""
        config = self.sliding_window
        depth, *size = config.get_window_shape(slices)
        if tuple(size) != slices.shape[2:] or (self.is_3d and depth < len(slices)):
            slabs = self._convert_outputs(config.iterate_outputs(slices, self._forward_checkpointed))
            return concatenate_slabs(slabs, len(slices))
        images, unpadded_box = pad_images(config.to_images(slices), config.window)
        with pack_large_activations():
            outputs = self._forward(images)
        return self._head(config.to_slices(outputs[unpadded_box]).float())

    def split_batches(self, slices: Tensor, view_count: int = 1) -> tuple[Tensor, ...]:
        """Split `slices` into batches that fit one pass when each slice occurs in `view_count` augmented views."""
        if self.is_3d:
            return (slices,)
        return slices.split(max(1, self.batch_pixels // (view_count * slices[0, 0].numel())))

    @torch.no_grad()
    def predict(self, slices: Tensor, *, mirrored: bool = False) -> Tensor:
        """Return the logits of `slices` under the stored statistics. Batches shrink until they fit a GPU's memory.

        Args:
            slices: Shape (D, I, H, W).
            mirrored: Whether to average over the flips that the model's own tool uses.
        """
        return concatenate_slabs(self.iterate_logits(slices, mirrored=mirrored), len(slices))

    @torch.no_grad()
    def iterate_logits(self, slices: Tensor, *, mirrored: bool = False) -> Iterator[Tensor]:
        """Yield the result of `predict(slices, mirrored=mirrored)` in consecutive slabs, without holding all of it."""
        has_flips = mirrored and self.sliding_window.mirror_axes
        yield from self._iterate_logits(slices, self._forward_mirrored if has_flips else self._forward)

    def forward_with_volume_statistics(self, slices: Tensor) -> Tensor:
        """Return differentiable logits of `slices` under their own statistics, which overwrite the stored ones.

        A large volume's statistics come from evenly spaced slices or windows. That sample depends on the volume alone,
        so neither logits nor gradients depend on the batch size.
        """
        return concatenate_slabs(self.iterate_with_volume_statistics(slices), len(slices))

    def iterate_with_volume_statistics(self, slices: Tensor) -> Iterator[Tensor]:
        """Yield the result of `forward_with_volume_statistics(slices)` in consecutive slabs."""
        if self.norms and self._fits_statistics_pass(slices):
            with self.use_batch_statistics():
                outputs = self._forward(self.sliding_window.to_images(slices))
            yield from self._convert_outputs([self.sliding_window.to_slices(outputs)])
        else:
            self.store_volume_statistics(slices)
            yield from self._iterate_logits(slices, self._forward_checkpointed)

    @torch.no_grad()
    def store_volume_statistics(self, slices: Tensor) -> None:
        """Overwrite the stored statistics, if there are any, as `forward_with_volume_statistics(slices)` does."""
        if self.norms:
            with self.use_batch_statistics():
                self._forward(self._sample_for_statistics(slices))

    @contextmanager
    def use_batch_statistics(self, *, group_size: int = 0) -> Iterator[None]:
        """Normalize with each batch's statistics inside the block. See `AdaptiveBatchNorm` for `group_size`."""
        for norm in self.norms:
            norm.uses_batch_statistics = True
            norm.group_size = group_size
        try:
            yield
        finally:
            for norm in self.norms:
                norm.uses_batch_statistics = False
                norm.group_size = 0

    def unfreeze_norms(self) -> dict[str, Tensor]:
        """Make the normalization layers' scales and shifts trainable, and return the trainable parameters."""
        for layer in self.module.modules():
            if isinstance(layer, NORMALIZATION_LAYER_TYPES):
                layer.requires_grad_()
        return self._get_trainable_parameters()

    def unfreeze_all(self) -> dict[str, Tensor]:
        """Make the parameters of the original network trainable, so that the result fits it, and return them."""
        self.module.requires_grad_()
        for layer in self.module.modules():
            if isinstance(layer, AffineInstanceNorm) and not layer.is_source_affine:
                layer.requires_grad_(False)
        return self._get_trainable_parameters()

    def get_weights(self) -> Weights:
        """Return the parameters and statistics. They alias this copy's, so take them after its training."""
        return {name: tensor.detach() for name, tensor in get_named_tensors(self.module).items()}

    @torch.no_grad()
    def load_weights(self, weights: Weights) -> None:
        """Overwrite the tensors that `weights` names."""
        tensors = get_named_tensors(self.module)
        for name, value in weights.items():
            tensors[name].copy_(value)

    def _get_trainable_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    def _forward(self, images: Tensor) -> Tensor:
        divisors = self.sliding_window.size_divisors
        min_size = [math.ceil(images.shape[2 + axis] / divisor) * divisor for axis, divisor in enumerate(divisors)]
        padded, unpadded_box = pad_images(images, min_size)
        with self.device.autocast(), self._code_scope():
            outputs = self.module(padded.contiguous(memory_format=self.sliding_window.memory_format))
        outputs = get_main_output(outputs)
        return outputs if padded is images else outputs[unpadded_box]

    def _forward_checkpointed(self, images: Tensor) -> Tensor:
        """Recompute the activations in the backward pass, so that only those of one pass are ever held."""
        if torch.is_grad_enabled() and (images.requires_grad or self._get_trainable_parameters()):
            return checkpoint(self._forward, images, use_reentrant=False)
        return self._forward(images)

    def _forward_mirrored(self, images: Tensor) -> Tensor:
        flips = self.sliding_window.list_flips()
        total = self._forward(images).float()
        for dims in flips[1:]:
            _add_flipped(total, self._forward(images.flip(dims)), dims)
        return total.div_(len(flips))

    def _iterate_logits(self, slices: Tensor, forward: Forward) -> Iterator[Tensor]:
        while len(slices):
            batch = slices[: self._compute_batch_size(slices)]
            outputs = self.sliding_window.iterate_outputs(batch, forward)
            try:
                if not self.is_3d:
                    outputs = iter(list(outputs))
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                self.batch_pixels //= 2
                continue
            yield from self._convert_outputs(outputs)
            slices = slices[len(batch) :]

    def _convert_outputs(self, outputs: Iterable[Tensor]) -> Iterator[Tensor]:
        for slab in itertools.chain.from_iterable(map(split_slabs, outputs)):
            yield self._head(slab.float())

    def _compute_batch_size(self, slices: Tensor) -> int:
        if self.is_3d:
            return len(slices)
        window_count = self.batch_pixels // math.prod(self.sliding_window.get_window_shape(slices))
        blended_count = max(self.batch_pixels, MAX_BLENDED_PIXELS) // slices[0, 0].numel()
        return max(1, min(window_count, blended_count))

    def _fits_statistics_pass(self, slices: Tensor) -> bool:
        return not self.sliding_window.window and (self.is_3d or slices[:, 0].numel() <= MAX_STATISTICS_PIXELS)

    def _sample_for_statistics(self, slices: Tensor) -> Tensor:
        images = self.sliding_window.split_windows(slices)
        stride = math.ceil(len(images) * images[0][0, 0].numel() / MAX_STATISTICS_PIXELS)
        return torch.cat(images[::stride])


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `module` by name."""
    return dict(module.named_parameters()) | dict(module.named_buffers())


def get_main_output(outputs: Tensor | list[Tensor] | tuple[Tensor, ...]) -> Tensor:
    """Return the prediction in a network's `outputs`. With deep supervision, the first is the finest."""
    return outputs[0] if isinstance(outputs, list | tuple) else outputs


def _add_flipped(total: Tensor, outputs: Tensor, dims: tuple[int, ...]) -> None:
    for start in range(0, total.shape[1], FLIPPED_CHANNEL_COUNT):
        channels = slice(start, start + FLIPPED_CHANNEL_COUNT)
        total[:, channels] += outputs[:, channels].flip(dims)
