"""Decisions on whole connected components of a mask, which a 2D network cannot make."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from adaptlabel.methods.interactive.config import ComponentConfig
from adaptlabel.methods.interactive.points import AnnotatedPoints
from adaptlabel.ops.compact_maps import ClassMaps


@dataclass(frozen=True)
class ConnectedComponents:
    """The K components of one class. Each per-component array has shape (K + 1,), and entry 0 is unused.

    Attributes:
        class_index: The class.
        box: Its bounding box in the label map.
        component_map: Component ids from 1, or 0, inside `box`.
        sizes: The voxel count of each component.
        point_indices: The annotated points inside `box`, relative to it, shape (N, 3).
        point_classes: Their annotated classes, shape (N,).
        config: Hyperparameters.
    """

    class_index: int
    box: tuple[slice, ...]
    component_map: np.ndarray
    sizes: np.ndarray
    point_indices: np.ndarray
    point_classes: np.ndarray
    config: ComponentConfig

    @property
    def point_agrees(self) -> np.ndarray:
        """Whether each point is annotated with this class."""
        return self.point_classes == self.class_index

    @property
    def is_confirmed(self) -> np.ndarray:
        """Whether each component contains a point of its class."""
        return self._contains_any(self.point_indices[self.point_agrees])

    @property
    def is_contradicted(self) -> np.ndarray:
        """Whether each component contains a point of another class, and none of its own."""
        return self._contains_any(self.point_indices[~self.point_agrees]) & ~self.is_confirmed

    @property
    def is_small(self) -> np.ndarray:
        """Whether each component is much smaller than the largest."""
        return (self.sizes > 0) & (self.sizes < self.config.small_size_fraction * self.sizes.max())

    def find_rejected(self, *, is_confident: bool) -> np.ndarray:
        """Return whether each component is contradicted in its core. A point at the rim only moves the border.

        Points at one location, as for a cyst, only make a hole in a large component. To reject it, they must cover
        much of it or lie at several locations, and at more of them if the prediction `is_confident`.
        """
        config = self.config
        is_rejected = self.is_contradicted
        if not is_rejected.any():
            return is_rejected
        is_small = self.is_small
        min_location_count = config.confident_min_location_count if is_confident else config.min_location_count
        # A noisy mask has thousands of components, so each is processed with only its box and its points.
        boxes = ndimage.find_objects(self.component_map)
        contradicting_points = self.point_indices[~self.point_agrees]
        rows_by_component = ndimage.value_indices(self.component_map[*contradicting_points.T])
        for component_id in np.flatnonzero(is_rejected):
            box = boxes[component_id - 1]
            component = self.component_map[box] == component_id
            points = contradicting_points[rows_by_component[component_id]] - _get_origin(box)
            depths = ndimage.uniform_filter(component.astype(np.float32), config.core_window, mode="constant")
            reaches_core = (depths[*points.T] >= config.core_depth_fraction * depths.max()).any()
            is_covered = len(points) >= config.min_covered_fraction * self.sizes[component_id]
            is_widespread = self.count_locations(points, component.shape) >= min_location_count
            is_rejected[component_id] = reaches_core and (is_small[component_id] or is_covered or is_widespread)
        return is_rejected

    def mark(self, label_map: np.ndarray, is_selected: np.ndarray) -> None:
        """Write this class into `label_map`, shape (D, H, W), in each component that `is_selected`."""
        if is_selected.any():
            label_map[self.box][is_selected[self.component_map]] = self.class_index

    def compute_peak_probabilities(self, max_probabilities: np.ndarray) -> np.ndarray:
        """Return each component's highest value in `max_probabilities`, shape (D, H, W)."""
        probabilities = max_probabilities[self.box]
        is_foreground = self.component_map > 0
        peaks = np.zeros(len(self.sizes), probabilities.dtype)
        np.maximum.at(peaks, self.component_map[is_foreground], probabilities[is_foreground])
        return peaks

    def get_largest_box(self) -> tuple[slice, ...]:
        """Return the bounding box of the largest component in the label map."""
        local_box = ndimage.find_objects(self.component_map)[self.sizes.argmax() - 1]
        return tuple(
            slice(start + axis_slice.start, start + axis_slice.stop)
            for start, axis_slice in zip(_get_origin(self.box), local_box, strict=True)
        )

    def count_locations(self, points: np.ndarray, extent: tuple[int, ...]) -> int:
        """Count the clusters of `points`, shape (N, 3), that are far apart for a structure of size `extent`."""
        separation = np.maximum(self.config.min_separation, self.config.min_separation_fraction * np.array(extent))
        location_count = 0
        while len(points):
            points = points[(np.abs(points - points[0]) >= separation).any(axis=1)]
            location_count += 1
        return location_count

    def _contains_any(self, point_indices: np.ndarray) -> np.ndarray:
        point_counts = np.bincount(self.component_map[*point_indices.T], minlength=len(self.sizes))
        return (point_counts > 0) & (self.sizes > 0)


def find_components(
    label_map: Tensor, points: AnnotatedPoints, config: ComponentConfig
) -> Iterator[ConnectedComponents]:
    """Yield the components of each class in `label_map`, shape (D, H, W), with their `points` and `config`."""
    class_indices = label_map.cpu().numpy()
    pixel_indices = points.pixel_indices.cpu().numpy()
    point_classes = points.class_indices.cpu().numpy()
    for class_index, box in enumerate(ndimage.find_objects(class_indices), start=1):
        if box is None:
            continue
        component_map, _ = ndimage.label(class_indices[box] == class_index)
        sizes = np.bincount(component_map.ravel())
        sizes[0] = 0
        local_indices = pixel_indices - _get_origin(box)
        is_inside = ((local_indices >= 0) & (local_indices < component_map.shape)).all(axis=1)
        yield ConnectedComponents(
            class_index, box, component_map, sizes, local_indices[is_inside], point_classes[is_inside], config
        )


def count_small_component_verdicts(
    label_map: Tensor, points: AnnotatedPoints, foreground_class_count: int, config: ComponentConfig
) -> Tensor:
    """Count the small components of `label_map` that `points` confirm and contradict under `config`.

    Returns:
        Confirmations and rejections, shape (`foreground_class_count`, 2).
    """
    counts = torch.zeros(foreground_class_count, 2)
    for components in find_components(label_map, points, config):
        counts[components.class_index - 1, 0] = int((components.is_small & components.is_confirmed).sum())
        counts[components.class_index - 1, 1] = int((components.is_small & components.is_contradicted).sum())
    return counts


def filter_small_components(
    logits: ClassMaps, points: AnnotatedPoints, verdict_counts: Tensor, config: ComponentConfig
) -> ClassMaps:
    """Return `logits` without the unconfirmed small components of each class whose earlier ones were mostly rejected.

    A class that is known to come in several components keeps those of high probability.

    Args:
        logits: Shape (D, C, H, W).
        points: The case's annotations.
        verdict_counts: The sum of `count_small_component_verdicts` over earlier cases.
        config: Hyperparameters.
    """
    confirmation_counts, rejection_counts = verdict_counts.cpu().T
    is_filtered = rejection_counts > config.rejections_per_confirmation * confirmation_counts + config.rejection_margin
    if not is_filtered.any():
        return logits
    label_map = logits.argmax()
    removed_classes = np.zeros(label_map.shape, np.uint8)
    max_probabilities = None
    for components in find_components(label_map, points, config):
        if not is_filtered[components.class_index - 1]:
            continue
        is_removed = components.is_small & ~components.is_confirmed
        if confirmation_counts[components.class_index - 1] and is_removed.any():
            if max_probabilities is None:
                max_probabilities = logits.reduce_classes(lambda slab: slab.softmax(1).amax(1)).cpu().numpy()
            is_removed &= components.compute_peak_probabilities(max_probabilities) < config.retained_probability
        components.mark(removed_classes, is_removed)
    return suppress_voxels(logits, removed_classes, config.filter_logit_margin)


def suppress_voxels(logits: ClassMaps, removed_classes: np.ndarray, margin: float) -> ClassMaps:
    """Return `logits` with each voxel's class in `removed_classes`, unless 0, set `margin` below the background."""
    if not removed_classes.any():
        return logits

    def suppress_slab(slab: Tensor, slab_classes: Tensor) -> Tensor:
        class_indices = slab_classes[:, None].to(slab.device).long()
        return slab.scatter(1, class_indices, slab[:, :1] - margin * (class_indices > 0))

    return logits.map(suppress_slab, torch.from_numpy(removed_classes))


def _get_origin(box: tuple[slice, ...]) -> list[int]:
    return [axis_slice.start for axis_slice in box]
