"""Annotations on the network's grid."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from adaptlabel.methods.interactive.config import PointWeightingConfig
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.interpolation import sample_bilinear

# Bounds the memory of all classes' values at the points of a densely annotated scan.
MAX_SAMPLED_POINTS = 200_000


@dataclass(frozen=True)
class AnnotatedPoints:
    """Labeled positions, each with a weight that falls with the number of points around it.

    Attributes:
        coordinates: (slice, row, column) positions, shape (N, 3).
        class_indices: The annotated class of each, shape (N,).
        config: How points are grouped into cells.
    """

    coordinates: Tensor
    class_indices: Tensor
    config: PointWeightingConfig = field(default_factory=PointWeightingConfig)

    def __len__(self) -> int:
        return len(self.class_indices)

    def __getitem__(self, point_indices: Tensor) -> Self:
        return replace(
            self, coordinates=self.coordinates[point_indices], class_indices=self.class_indices[point_indices]
        )

    @cached_property
    def pixel_indices(self) -> Tensor:
        """The nearest pixel of each point, shape (N, 3)."""
        return self.coordinates.round().long()

    @cached_property
    def cell_keys(self) -> Tensor:
        """An integer that identifies each point's cell, shape (N,)."""
        cell_shape = self.coordinates.new_tensor([1, self.config.cell_size, self.config.cell_size])
        cells = (self.coordinates.round() / cell_shape).long()
        return cells[:, 0] << 32 | cells[:, 1] << 16 | cells[:, 2]

    @cached_property
    def cell_point_counts(self) -> Tensor:
        """The number of points in each point's cell, shape (N,)."""
        _, cell_indices, point_counts = self.cell_keys.unique(return_inverse=True, return_counts=True)
        return point_counts[cell_indices].float()

    @cached_property
    def weights(self) -> Tensor:
        """The weight of each point, shape (N,). An isolated click has 1."""
        return self.cell_point_counts**-self.config.exponent

    def compute_dice(self, label_map: Tensor, background_weight: float) -> Tensor:
        """Return the weighted Dice of `label_map`, shape (D, H, W), on the points, pooled over all classes.

        A true negative counts with `background_weight`, and a true positive with 2.
        """
        predicted_classes = label_map[*self.pixel_indices.T]
        foreground_counts = (predicted_classes > 0).float() + (self.class_indices > 0).float()
        weights = self.weights * foreground_counts.clamp_min(background_weight)
        return (weights * (predicted_classes == self.class_indices)).sum() / weights.sum().clamp_min(1e-6)

    def compute_recall(self, label_map: Tensor) -> Tensor:
        """Return the weighted fraction of the foreground points that `label_map` predicts.

        One missed click is added, so that a few points give no high recall.
        """
        weights = self.weights * (self.class_indices > 0)
        return (weights * (label_map[*self.pixel_indices.T] == self.class_indices)).sum() / (weights.sum() + 1)


def sample_class_maps(
    maps: ClassMaps, coordinates: Tensor, convert: Callable[[Tensor], Tensor] = lambda slab: slab
) -> Tensor:
    """Return the values of `maps` at `coordinates`, shape (N, C).

    Args:
        maps: Shape (D, C, H, W).
        coordinates: Positions on the grid of `maps`, shape (N, 3).
        convert: Applied to the slices of `maps` before they are interpolated.
    """
    slice_indices = coordinates[:, 0].round().long()
    values = coordinates.new_zeros(len(coordinates), maps.shape[1])
    for slice_range in maps.list_slab_ranges():
        is_in_slab = (slice_indices >= slice_range.start) & (slice_indices < slice_range.stop)
        if not is_in_slab.any():
            continue
        annotated_slices, local_indices = slice_indices[is_in_slab].unique(return_inverse=True)
        local_coordinates = torch.cat([local_indices[:, None], coordinates[is_in_slab, 1:]], dim=1)
        values[is_in_slab] = sample_bilinear(convert(maps[annotated_slices]), local_coordinates)
    return values


def compute_label_errors(
    maps: ClassMaps,
    coordinates: Tensor,
    class_indices: Tensor,
    to_probabilities: Callable[[Tensor], Tensor] = lambda probabilities: probabilities,
) -> Tensor:
    """Return 1 minus the probability of each point's class, shape (N,).

    Args:
        maps: Shape (D, C, H, W).
        coordinates: Positions on the grid of `maps`, shape (N, 3).
        class_indices: Shape (N,).
        to_probabilities: Converts slices of `maps`, if they are not probabilities already.
    """
    errors = []
    for chunk_coordinates, chunk_classes in zip(
        coordinates.split(MAX_SAMPLED_POINTS), class_indices.split(MAX_SAMPLED_POINTS), strict=True
    ):
        probabilities = sample_class_maps(maps, chunk_coordinates, to_probabilities)
        errors.append(1 - probabilities.gather(1, chunk_classes[:, None])[:, 0])
    return torch.cat(errors).clamp_min(0)
