import numpy as np

from adaptlabel.ops.detection import DetectionCounts, count_detections


def create_mask(label_values):
    return np.array(label_values, np.uint8)[:, None, None]


def test_components_match_by_overlap_within_label():
    ground_truth = create_mask([1, 1, 1, 0, 1, 0, 2, 0, 0])
    mask = create_mask([1, 0, 1, 0, 0, 0, 1, 0, 2])

    assert count_detections(mask, ground_truth, [1, 2]) == DetectionCounts(3, 1, 2)


def test_empty_masks_have_no_components():
    assert count_detections(create_mask([0, 0]), create_mask([0, 0]), [1]) == DetectionCounts(0, 0, 0)
