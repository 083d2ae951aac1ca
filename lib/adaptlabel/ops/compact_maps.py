"""A whole volume's logits or probabilities, in memory that does not grow with the number of classes."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from adaptlabel.ops.class_maps import SPATIAL_DIMS, argmax_classes
from adaptlabel.ops.filters import downsample_2x
from adaptlabel.ops.slabs import concatenate_slabs, list_slab_ranges, split_slabs

# Larger maps, 256 MB of float32, are stored in compact form.
MAX_DENSE_ELEMENTS = 1 << 26
TOP_CLASS_COUNT = 3
CLASS_INDEX_BITS = 0xFF


@dataclass(frozen=True, eq=False)
class ClassMaps:
    """Immutable maps of shape (D, C, H, W). Callers see only dense slabs, however the maps are stored.

    *Dense* maps wrap a tensor. *Compact* ones keep each voxel's `TOP_CLASS_COUNT` highest values and the mean of the
    others, in 11 bytes. That preserves the best classes of logits, and also the sum of probabilities.

    Attributes:
        values: If dense, the maps. If compact, the highest values in descending order and then that mean, shape
            (D, `TOP_CLASS_COUNT` + 1, H, W).
        top_classes: If compact, the uint8 class indices of the highest values, shape (D, `TOP_CLASS_COUNT`, H, W).
        compact_class_count: If compact, C.
    """

    values: Tensor
    top_classes: Tensor | None = None
    compact_class_count: int = 0

    @staticmethod
    def from_slabs(slabs: Iterable[Tensor], slice_count: int) -> "ClassMaps":
        """Store consecutive `slabs`, each of shape (n, C, H, W), that have `slice_count` slices in all."""
        builder = ClassMapsBuilder(slice_count)
        for slab in slabs:
            builder.append(slab)
        return builder.build()

    @property
    def shape(self) -> tuple[int, ...]:
        """(D, C, H, W)."""
        return (len(self), self.compact_class_count or self.values.shape[1], *self.values.shape[2:])

    @property
    def nbytes(self) -> int:
        """The size of the stored tensors."""
        return self.values.nbytes + (0 if self.top_classes is None else self.top_classes.nbytes)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, slice_indices: slice | Tensor) -> Tensor:
        """Return the slices `slice_indices` as a tensor of shape (n, C, H, W), which must not be modified."""
        values = _select_slices(self.values, slice_indices)
        if self.top_classes is None:
            return values
        top_values, other_mean = values.float().split(TOP_CLASS_COUNT, dim=1)
        top_classes = _select_slices(self.top_classes, slice_indices).long()
        return other_mean.repeat(1, self.compact_class_count, 1, 1).scatter_(1, top_classes, top_values)

    def list_slab_ranges(self) -> list[slice]:
        """Return the slice range of each slab."""
        return list_slab_ranges(self.shape)

    def iterate_slabs(self) -> Iterator[Tensor]:
        """Yield consecutive slabs of shape (n, C, H, W), which must not be modified."""
        return (self[slice_range] for slice_range in self.list_slab_ranges())

    def map(self, function: Callable[..., Tensor], *others: "ClassMaps | Tensor") -> "ClassMaps":
        """Return the maps that `function` computes from each slab and from the same slices of `others`.

        `function` must not modify its arguments, and returns shape (n, M, h, w).
        """
        return ClassMaps.from_slabs(self._apply_to_slabs(function, others), len(self))

    def map_values(self, function: Callable[[Tensor], Tensor]) -> "ClassMaps":
        """Apply the elementwise, non-decreasing `function` to the stored values, which is faster than `map`."""
        return replace(self, values=function(self.values))

    def reduce_classes(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """Concatenate what `function` makes of each slab: shape (n, H, W), or (n, M, H, W) for a small M."""
        return concatenate_slabs(self._apply_to_slabs(function, ()), len(self))

    def argmax(self) -> Tensor:
        """Return the uint8 index of each voxel's best class, shape (D, H, W)."""
        if self.top_classes is None:
            return self.reduce_classes(argmax_classes)
        return self.top_classes[:, 0].contiguous()

    def compute_class_sums(self) -> Tensor:
        """Return each class's sum over all voxels, shape (C,)."""
        return torch.stack([slab.sum(SPATIAL_DIMS) for slab in self.iterate_slabs()]).sum(0)

    def compute_class_peaks(self) -> Tensor:
        """Return each class's maximum over all voxels, shape (C,)."""
        return torch.stack([slab.amax(SPATIAL_DIMS) for slab in self.iterate_slabs()]).amax(0)

    @cached_property
    def half_resolution(self) -> "ClassMaps":
        """The maps after `downsample_2x`."""
        return self.map(downsample_2x)

    def _apply_to_slabs(
        self, function: Callable[..., Tensor], others: Iterable["ClassMaps | Tensor"]
    ) -> Iterator[Tensor]:
        for slice_range in self.list_slab_ranges():
            yield function(self[slice_range], *(other[slice_range] for other in others))


class ClassMapsBuilder:
    """Collects `ClassMaps` of `slice_count` slices from consecutive slabs. Their total size decides their form.

    Attributes:
        appended_count: The number of slices so far.
    """

    def __init__(self, slice_count: int) -> None:
        self.appended_count = 0
        self._slice_count = slice_count
        self._dense_slabs: list[Tensor] = []
        self._compact_maps: ClassMaps | None = None

    def append(self, slab: Tensor) -> Tensor:
        """Store `slab`, shape (n, C, H, W), and return it for a further consumer, which must not modify it."""
        is_small = self._slice_count * math.prod(slab.shape[1:]) <= MAX_DENSE_ELEMENTS
        if is_small or slab.shape[1] <= TOP_CLASS_COUNT:
            self._dense_slabs.append(slab)
            self.appended_count += len(slab)
        else:
            for bounded_slab in split_slabs(slab):
                self._append_compact(bounded_slab)
        return slab

    def build(self) -> ClassMaps:
        """Return the maps, once all slices are appended."""
        assert self.appended_count == self._slice_count
        if self._compact_maps is not None:
            return self._compact_maps
        return ClassMaps(concatenate_slabs(iter(self._dense_slabs), self._slice_count))

    def _append_compact(self, slab: Tensor) -> None:
        if self._compact_maps is None:
            _, class_count, height, width = slab.shape
            values = slab.new_empty(self._slice_count, TOP_CLASS_COUNT + 1, height, width, dtype=torch.bfloat16)
            top_classes = slab.new_empty(self._slice_count, TOP_CLASS_COUNT, height, width, dtype=torch.uint8)
            self._compact_maps = ClassMaps(values, top_classes, class_count)
        maps = self._compact_maps
        assert maps.top_classes is not None
        slice_range = slice(self.appended_count, self.appended_count + len(slab))
        maps.values[slice_range], maps.top_classes[slice_range] = _find_top_classes(slab)
        self.appended_count = slice_range.stop


def _find_top_classes(slab: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `values` and `top_classes` of the finite float32 `slab`, shape (n, C, H, W).

    Each value's lowest bits are replaced by its class index, so that `amax` finds both. On a CPU, that is three times
    as fast as `topk`, which is not vectorized.
    """
    class_count = slab.shape[1]
    class_indices = torch.arange(class_count, dtype=torch.int32, device=slab.device)[:, None, None]
    tagged_values = (slab.view(torch.int32) & ~CLASS_INDEX_BITS).bitwise_or_(class_indices).view(torch.float32)
    best_classes = []
    for _ in range(TOP_CLASS_COUNT):
        tags = tagged_values.amax(1, keepdim=True).view(torch.int32) & CLASS_INDEX_BITS
        # The maximum of a voxel with NaN has no valid tag.
        best_classes.append(tags.clamp_max(class_count - 1).long())
        tagged_values.scatter_(1, best_classes[-1], -torch.inf)
    top_classes = torch.cat(best_classes, dim=1)
    other_mean = tagged_values.scatter_(1, top_classes, 0).sum(1, keepdim=True) / (class_count - TOP_CLASS_COUNT)
    return torch.cat([slab.gather(1, top_classes), other_mean], dim=1), top_classes


def _select_slices(maps: Tensor, slice_indices: slice | Tensor) -> Tensor:
    return maps[slice_indices] if isinstance(slice_indices, slice) else maps.index_select(0, slice_indices)
