"""How a network takes a volume: by slices or in 3D, at once or in overlapping windows.

*Slices* have the shape (D, channels, H, W). *Images* have the network's own layout, (batch, channels, *spatial).

MONAI's `sliding_window_inference` is not used, for two reasons. nnU-Net places its windows differently, and masks
must equal those of the model's own tool. And it holds all outputs of the whole volume, where this holds one layer of
windows, which is what lets a model with a hundred classes run on a whole-body scan.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.ops.file_backed_tensor import FileBackedTensor
from adaptlabel.ops.slabs import list_slab_ranges
from adaptlabel.transforms.spatial import compute_symmetric_padding
from adaptlabel.utils.runtime import release_free_memory

Forward = Callable[[Tensor], Tensor]
Box = tuple[slice, ...]

# Bounds the copies that a consumer makes of one slab, and the memory that its last reference keeps alive.
MAX_SLAB_SLICES = 8
# From this many outputs on, summing them in the network's own memory layout is much faster than transposing them.
MIN_OWN_LAYOUT_COUNT = 16
# A larger layer of windows, 1 GB of float32, is summed in float16, which nnU-Net always does.
MAX_FLOAT32_SUM_ELEMENTS = 1 << 28
MIN_FLOAT16_DIFFERENCE = -60_000


@dataclass(frozen=True)
class WindowBlending:
    """How windows are placed and averaged.

    Attributes:
        overlaps: The smallest overlap of neighboring windows on each spatial axis, as a fraction of the window.
        is_evenly_spaced: Whether windows are spread evenly, as by nnU-Net. If not, they have a fixed stride and only
            the last one is moved, as by MONAI.
        compute_weights: Returns each pixel's weight, given the window's spatial shape.
        padding_mode: How an image is padded to the window's size, as in `functional.pad`.
        padding_value: The value of constant padding.
    """

    overlaps: tuple[float, ...]
    is_evenly_spaced: bool
    compute_weights: Callable[[tuple[int, ...]], Tensor]
    padding_mode: str = "constant"
    padding_value: float = 0

    def compute_starts(self, axis: int, size: int, window_size: int) -> list[int]:
        """Return the first index of each window of `window_size` on the spatial `axis` of length `size`."""
        if self.is_evenly_spaced:
            return compute_even_starts(size, window_size, self.overlaps[axis])
        stride = max(1, int(window_size * (1 - self.overlaps[axis])))
        return [*range(0, size - window_size, stride), size - window_size]


@dataclass(frozen=True)
class SlidingWindowConfig:
    """The spatial interface of a network.

    Attributes:
        dimensions: 2 or 3.
        slice_axis: The spatial axis on which a 3D network expects the slices.
        window: The window's size on each spatial axis, or -1 for the whole axis. Empty if there are no windows.
        blending: How windows are combined, if there are any.
        mirror_axes: The spatial axes over whose flips the model's own tool averages.
        size_divisors: What the input's size on each spatial axis must be a multiple of. Empty if any size will do.
    """

    dimensions: int = 2
    slice_axis: int = 0
    window: tuple[int, ...] = ()
    blending: WindowBlending | None = None
    mirror_axes: tuple[int, ...] = ()
    size_divisors: tuple[int, ...] = ()

    @property
    def memory_format(self) -> torch.memory_format:
        """The channels-last format for this number of dimensions."""
        return torch.channels_last if self.dimensions == 2 else torch.channels_last_3d

    def to_images(self, slices: Tensor) -> Tensor:
        """Return `slices` in the network's layout."""
        return slices if self.dimensions == 2 else slices.movedim(0, 1 + self.slice_axis)[None]

    def to_slices(self, images: Tensor) -> Tensor:
        """Return `images` as slices."""
        return images if self.dimensions == 2 else images[0].movedim(1 + self.slice_axis, 0)

    def get_window_shape(self, slices: Tensor) -> tuple[int, ...]:
        """Return how many slices, rows and columns of `slices` one window contains."""
        window = self._to_slice_order(self.window or [-1] * self.dimensions, depth_2d=1)
        sizes = (len(slices), *slices.shape[2:])
        return tuple(min(length, size) if length > 0 else size for length, size in zip(window, sizes, strict=True))

    def list_flips(self) -> list[tuple[int, ...]]:
        """Return each subset of `mirror_axes` as dimensions of an image, the empty one first."""
        dims = [axis + 2 for axis in self.mirror_axes]
        return [subset for count in range(len(dims) + 1) for subset in itertools.combinations(dims, count)]

    def count_windows(self, slices: Tensor) -> int:
        """Return how many windows one pass over an image of `slices` runs."""
        if self.blending is None:
            return 1
        images = self.to_images(slices)
        start_lists = [
            self.blending.compute_starts(axis, max(images.shape[2 + axis], length), length)
            for axis, length in enumerate(self._resolve_window(images))
        ]
        return math.prod(map(len, start_lists))

    def split_windows(self, slices: Tensor) -> list[Tensor]:
        """Return single images of the window's size that cover `slices` with the least overlap."""
        images, _ = pad_images(self.to_images(slices), self.window)
        if not self.window:
            return list(images.split(1))
        axis_ranges = [
            [slice(start, start + length) for start in compute_even_starts(size, length, overlap=0)]
            for size, length in zip(images.shape[2:], self._resolve_window(images), strict=True)
        ]
        boxes = itertools.product([slice(None)], [slice(None)], *axis_ranges)
        return [image for box in boxes for image in images[box].split(1)]

    def iterate_outputs(self, slices: Tensor, forward: Forward) -> Iterator[Tensor]:
        """Run `forward` on `slices`, and yield its blended outputs as consecutive slabs of shape (n, K, H, W).

        Without blending, they have the network's type, which may be bfloat16.
        """
        if self.blending is None:
            yield self.to_slices(forward(self.to_images(slices)))
            return
        images, unpadded_box = pad_images(
            self.to_images(slices), self.window, self.blending.padding_mode, self.blending.padding_value
        )
        slice_range, row_range, column_range = self._to_slice_order(unpadded_box[1:], depth_2d=slice(0, len(slices)))
        for slab in self._blend_windows(images, forward, self.blending, slice_range):
            yield slab[:, :, row_range, column_range]

    def _blend_windows(
        self, images: Tensor, forward: Forward, blending: WindowBlending, slice_range: slice
    ) -> Iterator[Tensor]:
        """Yield the outputs of each run of slices in `slice_range`, once its last window is done."""
        window = self._resolve_window(images)
        starts = [blending.compute_starts(axis, images.shape[2 + axis], length) for axis, length in enumerate(window)]
        slice_starts, row_starts, column_starts = self._to_slice_order(starts, depth_2d=[0])
        depth, height, width = self._to_slice_order(window, depth_2d=len(images))
        slices = self.to_slices(images)
        weights = self.to_slices(blending.compute_weights(window).to(images)[None, None]).expand(depth, -1, -1, -1)
        regions = [
            (..., slice(top, top + height), slice(left, left + width))
            for top, left in itertools.product(row_starts, column_starts)
        ]
        layer_weights = weights.new_zeros(depth, 1, *slices.shape[2:])
        for region in regions:
            layer_weights[region] += weights

        def sum_weights(first: int, stop: int) -> Tensor:
            covering_starts = [start for start in slice_starts if start <= first < start + depth]
            return torch.stack([layer_weights[first - start : stop - start] for start in covering_starts]).sum(0)

        # No window starts or ends inside a segment.
        window_edges = {*slice_starts, *(start + depth for start in slice_starts)}
        boundaries = sorted(
            {edge for edge in window_edges if slice_range.start < edge < slice_range.stop}
            | {*range(slice_range.start, slice_range.stop, MAX_SLAB_SLICES), slice_range.stop}
        )
        output_sums: dict[int, _OutputSum] = {}
        for start, next_start in itertools.pairwise([*slice_starts, len(slices)]):
            segments = [segment for segment in itertools.pairwise(boundaries) if start <= segment[0] < start + depth]
            weight_sums = {first: sum_weights(first, stop) for first, stop in segments}
            for region in regions:
                outputs = self.to_slices(forward(self.to_images(slices[start : start + depth][region])))
                for first, stop in segments:
                    if first not in output_sums:
                        output_sums[first] = _OutputSum(outputs, stop - first, slices.shape[2:])
                    window_range = slice(first - start, stop - start)
                    # Normalizing first keeps a Gaussian's tiny weights from underflowing in float16.
                    fractions = weights[window_range] / weight_sums[first][region]
                    output_sums[first].add(region, outputs[window_range], fractions)
                is_large = _is_large_layer(outputs, slices.shape[2:])
                del outputs
                if is_large:
                    # The next window's outputs are the peak, to which the heap's free memory must not add.
                    release_free_memory()
            for first, stop in segments:
                if stop <= next_start:
                    yield from output_sums.pop(first).iterate_slabs()

    def _resolve_window(self, images: Tensor) -> tuple[int, ...]:
        return tuple(length if length > 0 else size for length, size in zip(self.window, images.shape[2:], strict=True))

    def _to_slice_order(self, per_axis: Sequence, *, depth_2d: object) -> list:
        """Reorder one item for each spatial axis to (slice, row, column). A 2D network's first is `depth_2d`."""
        items = list(per_axis)
        items.insert(0, items.pop(self.slice_axis) if self.dimensions == 3 else depth_2d)
        return items


def compute_even_starts(size: int, window_size: int, overlap: float) -> list[int]:
    """Return the starts of the fewest evenly spaced windows of `window_size` that cover `size` with `overlap`."""
    window_count = math.ceil((size - window_size) / (window_size * (1 - overlap))) + 1
    return np.linspace(0, size - window_size, window_count).round().astype(int).tolist()


def pad_images(images: Tensor, min_size: Sequence[int], mode: str = "constant", value: float = 0) -> tuple[Tensor, Box]:
    """Pad `images` symmetrically to the spatial `min_size`, which may be empty, with `mode` and `value`.

    Returns:
        The padded images, and the index of the original ones in them.
    """
    size = images.shape[2:]
    padding = compute_symmetric_padding(size, min_size or size)
    offsets = padding[-2::-2]
    box: tuple = (..., *(slice(offset, offset + length) for offset, length in zip(offsets, size, strict=True)))
    if any(padding):
        images = functional.pad(images, padding, mode, value if mode == "constant" else None)
    return images, box


def _is_large_layer(outputs: Tensor, size: Sequence[int]) -> bool:
    window_depth, output_count = outputs.shape[:2]
    return window_depth * output_count * math.prod(size) > MAX_FLOAT32_SUM_ELEMENTS


class _OutputSum:
    """The weighted sum of windows like `outputs`, shape (n, K, h, w), over `slice_count` whole slices of `size`.

    A large layer of windows sums each voxel's maximum in float32, and only the differences from it in float16. The
    best classes so keep their precision, however large the outputs are. On a CPU, the differences are in a temporary
    file, so that the process holds only the part that a window touches.
    """

    def __init__(self, outputs: Tensor, slice_count: int, size: Sequence[int]) -> None:
        output_count = outputs.shape[1]
        self._dim_order = [0, 1, 2, 3]
        if output_count >= MIN_OWN_LAYOUT_COUNT:
            self._dim_order.sort(key=outputs.stride, reverse=True)
        self._device = outputs.device
        uses_float16 = _is_large_layer(outputs, size) and not outputs.requires_grad
        self._max_sum = self._create_zeros((slice_count, 1, *size)) if uses_float16 else None
        dtype = torch.float16 if uses_float16 else torch.float32
        shape = (slice_count, output_count, *size)
        if uses_float16 and outputs.is_cpu:
            self._open_sum = FileBackedTensor(shape, self._dim_order).open
        else:
            total = self._create_zeros(shape, dtype)
            self._open_sum = lambda: total

    def add(self, region: tuple, outputs: Tensor, fractions: Tensor) -> None:
        """Add `outputs` times `fractions`, shape (n, 1, h, w), at `region`. A voxel's fractions total 1."""
        fractions = self._create_zeros(fractions.shape).copy_(fractions)
        if self._max_sum is None:
            self._open_sum()[region].addcmul_(outputs.float(), fractions)
            return
        differences = outputs.to(torch.float32, copy=True)
        max_outputs = torch.amax(differences, 1, keepdim=True, out=torch.empty_like(fractions))
        self._max_sum[region].addcmul_(max_outputs, fractions)
        differences.sub_(max_outputs).clamp_min_(MIN_FLOAT16_DIFFERENCE)
        self._open_sum()[region].add_(differences.mul_(fractions).half())

    def iterate_slabs(self) -> Iterator[Tensor]:
        """Yield the sum in float32 slabs."""
        total = self._open_sum()
        for slice_range in list_slab_ranges(total.shape):
            slab = total[slice_range]
            if self._max_sum is not None:
                slab = slab.float().add_(self._max_sum[slice_range])
            yield slab

    def _create_zeros(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty_permuted(shape, self._dim_order, dtype=dtype, device=self._device).zero_()
