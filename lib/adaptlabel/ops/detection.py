"""Lesion-wise counts, which Dice hides when structures are small."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from adaptlabel.data.scan import Mask

FULL_CONNECTIVITY = np.ones((3, 3, 3), bool)


@dataclass(frozen=True)
class DetectionCounts:
    """Counts of 26-connected components, over all classes.

    Attributes:
        true_count: Components of the ground truth.
        detected_count: Those that the mask overlaps with the right label.
        false_positive_count: Components of the mask that overlap none of the same label.
    """

    true_count: int
    detected_count: int
    false_positive_count: int


def count_detections(mask: Mask, ground_truth: Mask, label_values: Iterable[int]) -> DetectionCounts:
    """Compare the components of each of `label_values` in `mask` and `ground_truth`, both of shape (I, J, K)."""
    true_count = detected_count = false_positive_count = 0
    for label_value in label_values:
        is_predicted = mask == label_value
        is_true = ground_truth == label_value
        for box in ndimage.find_objects((is_predicted | is_true).view(np.uint8)):
            true_components, true_component_count = ndimage.label(is_true[box], FULL_CONNECTIVITY)
            predicted_components, predicted_component_count = ndimage.label(is_predicted[box], FULL_CONNECTIVITY)
            overlap = is_predicted[box] & is_true[box]
            true_count += true_component_count
            detected_count += len(np.unique(true_components[overlap]))
            false_positive_count += predicted_component_count - len(np.unique(predicted_components[overlap]))
    return DetectionCounts(true_count, detected_count, false_positive_count)
