"""Detection of annotations that contradict a confident prediction so much that they may be a mistake."""

import numpy as np
from torch import Tensor

from adaptlabel.methods.interactive.config import InteractiveConfig
from adaptlabel.methods.interactive.connected_components import ConnectedComponents, find_components
from adaptlabel.methods.interactive.points import AnnotatedPoints


def has_label_conflict(
    label_map: Tensor, class_confidences: Tensor, points: AnnotatedPoints, config: InteractiveConfig
) -> bool:
    """Return whether `points` give a confidently predicted structure the label of another, as with swapped kidneys.

    That is so if no point confirms a class's largest component, and another class's points either cover much of it,
    or lie in it at several locations outside that other class's own bounding box. Inside, they only move a border.

    Args:
        label_map: The prediction before any annotation, shape (D, H, W).
        class_confidences: Its confidence in each foreground class, shape (C - 1,).
        points: The annotations.
        config: Hyperparameters.
    """
    is_confident = (class_confidences >= config.validation.min_class_confidence).tolist()
    boxes = {}
    contradicted_components = []
    for components in find_components(label_map, points, config.components):
        if is_confident[components.class_index - 1]:
            boxes[components.class_index] = components.get_largest_box()
            if components.is_contradicted[components.sizes.argmax()]:
                contradicted_components.append(components)
    location_count = 0
    for components in contradicted_components:
        largest_id = components.sizes.argmax()
        is_in_largest = components.component_map[*components.point_indices.T] == largest_id
        is_relabeled = is_in_largest & (components.point_classes > 0)
        if is_relabeled.sum() >= config.components.min_covered_fraction * components.sizes[largest_id]:
            return True
        displaced_points = components.point_indices[is_relabeled & _find_displaced_points(components, boxes)]
        location_count += components.count_locations(displaced_points, components.component_map.shape)
    return location_count >= config.validation.min_conflict_location_count


def _find_displaced_points(components: ConnectedComponents, boxes: dict[int, tuple[slice, ...]]) -> np.ndarray:
    """Return whether each point of `components` has a class in `boxes`, and lies outside that class's box."""
    pixel_indices = components.point_indices + [axis_slice.start for axis_slice in components.box]
    is_displaced = np.zeros(len(pixel_indices), bool)
    for class_index, box in boxes.items():
        starts = [axis_slice.start for axis_slice in box]
        stops = [axis_slice.stop for axis_slice in box]
        is_outside = ((pixel_indices < starts) | (pixel_indices >= stops)).any(axis=1)
        is_displaced |= is_outside & (components.point_classes == class_index)
    return is_displaced
