"""A scan on the network's grid, and the mapping back to the scan's grid.

Three grids occur. The *scan's* has shape (I, J, K). The *network's* has shape (D, H, W): slices, rows and columns.
The *field* is the part of the scan that the network sees, at the scan's resolution but with the network's axis order.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.ops.class_maps import argmax_classes
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.interpolation import interpolate_axis, sample_bilinear, select_indices
from adaptlabel.transforms.splines import resample_spline
from adaptlabel.utils.errors import InputError

# Bounds on the part of the field that is resampled at once: in voxels, and in voxels times channels.
MAX_CHUNK_VOXELS = 1 << 22
MAX_CHUNK_ELEMENTS = 1 << 25
# Above this fraction of pixels on a class border, interpolating all pixels is faster than selecting those.
MAX_BORDER_FRACTION = 0.15

MaskDecoder = Callable[["PreprocessedVolume", Iterable[Tensor]], Mask]


@dataclass(frozen=True, eq=False)
class PreprocessedVolume:
    """The network's input for one scan, with its geometry.

    Attributes:
        slices: The network's input, shape (D, I, H, W), for I input channels.
        to_slices: The affine from the scan's (i, j, k) to (slice, row, column), shape (4, 4). Preprocessing only
            permutes, flips, scales and crops, so each axis maps independently.
        shape: The scan's shape.
        spacing: The network's (slice, row, column) spacing in millimeters.
        values: The mask value of each class index.
        interpolation_orders: The spline order with which predictions return to the scan's grid, for each of (slice,
            row, column): 0 for nearest, 1 for linear.
        tie_directions: For each of (slice, row, column), 1 or -1 for each of the scan's indices: whether nearest
            interpolation rounds up or down if the index lies halfway between two. The default is up.
        postprocessor: The model's way from logits to a mask, if that is not the argmax of the interpolated logits.
    """

    slices: Tensor
    to_slices: np.ndarray
    shape: tuple[int, ...]
    spacing: np.ndarray
    values: tuple[int, ...] = tuple(range(256))
    interpolation_orders: tuple[int, ...] = (1, 1, 1)
    tie_directions: tuple[np.ndarray, ...] = ()
    postprocessor: MaskDecoder | None = None

    @classmethod
    def from_scan(
        cls, scan: Scan, slices: Tensor, affine: np.ndarray, *, interpolation_orders: tuple[int, ...] = (1, 1, 1)
    ) -> Self:
        """Relate preprocessed `slices` to `scan`.

        Args:
            scan: The original scan.
            slices: Shape (D, I, H, W).
            affine: Maps (slice, row, column) to RAS millimeters, shape (4, 4).
            interpolation_orders: See the attribute.

        Raises:
            InputError: If the preprocessing has rotated the scan by other than right angles.
        """
        to_slices = np.linalg.inv(affine) @ scan.affine
        extents = np.abs(to_slices[:3, :3] * scan.shape)
        second_largest_extents = np.sort(extents, axis=1)[:, 1]
        if second_largest_extents.max() > 1:
            raise InputError(
                "The model's preprocessing rotates this oblique scan. Remove `diagonal` from its Spacingd."
            )
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        return cls(slices, to_slices, scan.shape, spacing, interpolation_orders=interpolation_orders)

    @cached_property
    def axes(self) -> tuple[int, ...]:
        """The scan's axes that correspond to (slice, row, column)."""
        return tuple(np.abs(self.to_slices[:3, :3]).argmax(axis=1).tolist())

    @cached_property
    def field_of_view(self) -> tuple[slice, ...]:
        """The field's index into the scan transposed by `axes`. The rest of the scan is background."""
        ranges = []
        for axis, positions in enumerate(self._scan_positions):
            indices = np.flatnonzero(self._is_inside(axis, positions))
            ranges.append(slice(int(indices[0]), int(indices[-1]) + 1))
        return tuple(ranges)

    @property
    def slice_voxels(self) -> int:
        """The number of voxels in one of the scan's slices."""
        return self.shape[self.axes[1]] * self.shape[self.axes[2]]

    def compute_mask(self, logits: Tensor | ClassMaps | Iterable[Tensor]) -> Mask:
        """Return the mask on the scan's grid, after the model's postprocessing.

        Args:
            logits: Shape (D, C, H, W), or consecutive slabs of that, of which only one is held at a time.
        """
        if isinstance(logits, Tensor):
            logits = ClassMaps(logits)
        slabs = logits.iterate_slabs() if isinstance(logits, ClassMaps) else logits
        if self.postprocessor is not None:
            return self.postprocessor(self, slabs)
        return self.resample_argmax(slabs)

    def resample_argmax(self, slabs: Iterable[Tensor]) -> Mask:
        """Return the mask of the highest interpolated score, given consecutive `slabs` of shape (D, C, H, W)."""
        if max(self.interpolation_orders[1:]) > 1:
            return self.resample_and_classify(slabs, argmax_classes)
        return self._build_mask(slabs, self._classify_borders)

    def resample_and_classify(self, slabs: Iterable[Tensor], classify: Callable[[Tensor], Tensor]) -> Mask:
        """Interpolate maps onto the scan's grid in chunks, and convert them to a mask.

        Args:
            slabs: Consecutive slabs of maps of shape (D, M, H, W).
            classify: Converts interpolated maps (n, M, rows, columns) to uint8 class indices (n, rows, columns).
        """

        def classify_chunk(maps: Tensor) -> Tensor:
            for axis in (2, 1):
                maps = resample_spline(maps, axis + 1, self._prediction_positions[axis], self._get_order(axis))
            return classify(maps)

        return self._build_mask(slabs, classify_chunk)

    def resample_slices_to_field(self, maps: Tensor) -> Tensor:
        """Interpolate `maps`, shape (n, C, H, W), bilinearly onto the field's pixels."""
        _, rows, columns = self._to_tensors(self._field_positions)
        return _interpolate_in_plane(maps.contiguous(), rows, columns)

    def resample_to_scan(self, heatmap: Tensor) -> np.ndarray:
        """Interpolate `heatmap`, shape (D, H, W), onto the scan's grid."""
        _, rows, columns = self._to_tensors(self._field_positions)
        chunks = [
            _interpolate_in_plane(chunk, rows, columns)[:, 0] for _, chunk in self._iterate_chunks([heatmap[:, None]])
        ]
        return self.embed_field(torch.cat(chunks).cpu().numpy())

    def embed_field(self, field: np.ndarray) -> np.ndarray:
        """Return an array on the scan's grid that equals `field` inside the field of view, and 0 outside."""
        array = np.zeros(self.shape, field.dtype, order="F")
        array.transpose(self.axes)[self.field_of_view] = field
        return array

    def resample_mask_to_network(self, mask: Mask) -> Tensor:
        """Return the class index of the nearest voxel of `mask`, shape (D, H, W). It is 0 where there is padding."""
        resampled = np.pad(mask.transpose(self.axes), 1)
        for axis, size in enumerate(self._network_shape):
            scale = self.to_slices[axis, self.axes[axis]]
            offset = self.to_slices[axis, 3]
            indices = np.rint((np.arange(size) - offset) / scale).astype(int)
            resampled = resampled.take(indices + 1, axis, mode="clip")
        return self.to_class_indices(resampled)

    def to_class_indices(self, label_values: Mask) -> Tensor:
        """Convert `label_values` to uint8 class indices on the network's device. Unknown values become 0."""
        lookup_table = np.zeros(256, np.uint8)
        lookup_table[list(self.values)] = range(len(self.values))
        return torch.from_numpy(lookup_table[label_values]).to(self.slices.device)

    def to_label_values(self, class_indices: Tensor) -> Mask:
        """Convert uint8 `class_indices` to mask values."""
        indices = class_indices.cpu().numpy()
        if self.values == tuple(range(len(self.values))):
            return indices
        return np.array(self.values, np.uint8)[indices]

    def locate_voxels(self, points: np.ndarray) -> tuple[Tensor, np.ndarray]:
        """Map the scan's voxels `points`, shape (N, 3), to the network's grid.

        Returns:
            The (slice, row, column) of the points inside the field of view, and which those are, shape (N,).
        """
        positions = [self._scan_positions[axis][points[:, self.axes[axis]]] for axis in range(3)]
        in_field_of_view = np.all([self._is_inside(axis, positions[axis]) for axis in range(3)], axis=0)
        coordinates = np.stack(positions, axis=1)[in_field_of_view].clip(0, np.array(self._network_shape) - 1)
        return torch.as_tensor(coordinates, dtype=torch.float32, device=self.slices.device), in_field_of_view

    def find_nearest_voxels(self, coordinates: Tensor) -> np.ndarray:
        """Return the scan's voxels nearest to `coordinates`, which are (slice, row, column) rows of shape (N, 3)."""
        to_scan = np.linalg.inv(self.to_slices)
        voxels = np.rint(coordinates.cpu().numpy() @ to_scan[:3, :3].T + to_scan[:3, 3])
        return voxels.clip(0, np.array(self.shape) - 1).astype(np.int64)

    def to_scan_slice_indices(self, slice_indices: Tensor) -> np.ndarray:
        """Return the scan's slices nearest to the network's `slice_indices`, shape (N,)."""
        return self.find_nearest_voxels(slice_indices[:, None].expand(-1, 3))[:, self.axes[0]]

    def find_field_voxels(self, coordinates: Tensor) -> np.ndarray:
        """Return the scan's voxels at `coordinates`: (network's slice, field's row, field's column), shape (N, 3)."""
        voxels = self.find_nearest_voxels(coordinates)
        field_origin = np.array([axis_range.start for axis_range in self.field_of_view[1:]])
        voxels[:, self.axes[1:]] = coordinates[:, 1:].cpu().numpy() + field_origin
        return voxels

    def build_query_patches(self, voxels: np.ndarray, *, patch_size: int) -> list[QueryPatch]:
        """Return an in-plane patch of side `patch_size` around each of the scan's `voxels`, shape (N, 3)."""
        return [
            QueryPatch.from_center((i, j, k), patch_size=patch_size, slice_axis=self.axes[0], shape=self.shape)
            for i, j, k in voxels.tolist()
        ]

    def _build_mask(self, slabs: Iterable[Tensor], classify_chunk: Callable[[Tensor], Tensor]) -> Mask:
        mask = np.zeros(self.shape, np.uint8, order="F")
        field = mask.transpose(self.axes)[self.field_of_view]
        for field_indices, chunk in self._iterate_chunks(slabs):
            field[field_indices] = self.to_label_values(classify_chunk(chunk))
        return mask

    def _iterate_chunks(self, slabs: Iterable[Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """Yield ranges of the field's slices, each with the maps at those slices, shape (n, M, H, W)."""
        positions = self._prediction_positions[0]
        order = self._get_order(0)
        if order > 1:
            # A higher-order spline depends on all slices, so this alone holds the whole volume's maps.
            slabs = [torch.cat(list(slabs))]
        upper_indices = np.ceil(positions).clip(0, len(self.slices) - 1)
        slab_start = 0
        previous_slice = None
        for slab in slabs:
            slab_stop = slab_start + len(slab)
            field_indices = np.flatnonzero((upper_indices >= slab_start) & (upper_indices < slab_stop))
            maps = slab if previous_slice is None else torch.cat([previous_slice, slab])
            first_index = slab_stop - len(maps)
            chunk_size = self._compute_chunk_size(maps)
            for offset in range(0, len(field_indices), chunk_size):
                indices = field_indices[offset : offset + chunk_size]
                chunk = _resample_slices(maps, positions[indices], first_index, order)
                yield slice(indices[0], indices[-1] + 1), chunk
            previous_slice = slab[-1:].clone()
            slab_start = slab_stop

    def _compute_chunk_size(self, maps: Tensor) -> int:
        slice_elements = max(self.slice_voxels * maps.shape[1], maps[0].numel())
        return max(1, min(MAX_CHUNK_VOXELS // self.slice_voxels, MAX_CHUNK_ELEMENTS // slice_elements))

    def _classify_borders(self, scores: Tensor) -> Tensor:
        """Return the argmax of `scores`, shape (n, C, H, W), interpolated onto the field's pixels.

        Where the four pixels around a voxel agree, so does every blend of them. Only borders need interpolation.
        """
        _, rows, columns = self._to_tensors(self._prediction_positions)
        classes = argmax_classes(scores)
        padded = functional.pad(classes, (0, 1, 0, 1), mode="replicate")
        is_border = (padded[:, 1:, :-1] != classes) | (padded[:, :-1, 1:] != classes) | (padded[:, 1:, 1:] != classes)
        if is_border.count_nonzero() > MAX_BORDER_FRACTION * is_border.numel():
            interpolated = (_interpolate_in_plane(plane.contiguous(), rows, columns) for plane in scores.split(1))
            return torch.cat([argmax_classes(plane) for plane in interpolated])
        field = select_indices(classes, 2, columns.long()).index_select(1, rows.long())
        is_field_border = select_indices(is_border, 2, columns.long()).index_select(1, rows.long())
        slice_indices, row_indices, column_indices = is_field_border.nonzero(as_tuple=True)
        coordinates = torch.stack([slice_indices, rows[row_indices], columns[column_indices]], dim=1)
        field[slice_indices, row_indices, column_indices] = argmax_classes(sample_bilinear(scores, coordinates))
        return field

    def _get_order(self, axis: int) -> int:
        """Nearest interpolation is linear interpolation at the rounded `_prediction_positions`."""
        return max(1, self.interpolation_orders[axis])

    def _is_inside(self, axis: int, positions: np.ndarray) -> np.ndarray:
        # Resampling to a whole number of pixels may leave the last voxel up to half a pixel past the last pixel.
        return (positions >= -0.5) & (positions <= self._network_shape[axis] - 0.5)

    def _to_tensors(self, positions: list[np.ndarray]) -> list[Tensor]:
        return [self.slices.new_tensor(axis_positions) for axis_positions in positions]

    @property
    def _network_shape(self) -> tuple[int, ...]:
        return (len(self.slices), *self.slices.shape[2:])

    @cached_property
    def _scan_positions(self) -> list[np.ndarray]:
        """For each of (slice, row, column), the network coordinate of each of the scan's indices."""
        positions = []
        for axis, scan_axis in enumerate(self.axes):
            exact = np.arange(self.shape[scan_axis]) * self.to_slices[axis, scan_axis] + self.to_slices[axis, 3]
            # Rounding removes the affine's floating-point error.
            positions.append(exact.round(3))
        return positions

    @cached_property
    def _field_positions(self) -> list[np.ndarray]:
        """`_scan_positions` inside the field of view, clipped to the network's grid."""
        return [
            self._scan_positions[axis][self.field_of_view[axis]].clip(0, size - 1)
            for axis, size in enumerate(self._network_shape)
        ]

    @cached_property
    def _prediction_positions(self) -> list[np.ndarray]:
        """Where predictions are sampled: `_field_positions`, rounded on the axes with nearest interpolation."""
        positions = list(self._field_positions)
        for axis, order in enumerate(self.interpolation_orders):
            if order == 0:
                directions = self.tie_directions[axis][self.field_of_view[axis]] if self.tie_directions else 1
                positions[axis] = np.where(
                    directions < 0, np.ceil(positions[axis] - 0.5), np.floor(positions[axis] + 0.5)
                )
            elif order > 1:
                # A higher-order spline continues past the outermost pixels.
                positions[axis] = self._scan_positions[axis][self.field_of_view[axis]]
        return positions


def _resample_slices(maps: Tensor, positions: np.ndarray, first_index: int, order: int) -> Tensor:
    """Sample `maps`, whose first slice has the index `first_index`, at the slice coordinates `positions`."""
    if order > 1:
        return resample_spline(maps, 0, positions, order)
    local_positions = maps.new_tensor(positions) - first_index
    if (positions % 1).any():
        return interpolate_axis(maps, 0, local_positions)
    return maps.index_select(0, local_positions.long())


def _interpolate_in_plane(maps: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return interpolate_axis(interpolate_axis(maps, 3, columns), 2, rows)
