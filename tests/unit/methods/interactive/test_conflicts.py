import pytest
import torch

from adaptlabel.methods.interactive.config import InteractiveConfig
from adaptlabel.methods.interactive.conflicts import has_label_conflict
from support.annotated_points import create_points

SWAPPED = ([[2, 20, 15], [2, 20, 45]], [2, 1])


def detect_conflict(coordinates, class_indices, confidence=0.9):
    label_map = torch.zeros(5, 40, 60, dtype=torch.uint8)
    label_map[:, 10:30, 5:25] = 1
    label_map[:, 10:30, 35:55] = 2
    points = create_points(coordinates, class_indices)
    return has_label_conflict(label_map, torch.full((2,), confidence), points, InteractiveConfig())


def test_swapped_labels_conflict():
    assert detect_conflict(*SWAPPED)


def test_relabeled_component_conflicts():
    coordinates = torch.cartesian_prod(torch.arange(5), torch.arange(10, 30), torch.arange(5, 25))

    assert detect_conflict(coordinates, [2] * len(coordinates))


def test_uncertain_prediction_has_no_conflict():
    assert not detect_conflict(*SWAPPED, confidence=0.5)


@pytest.mark.parametrize(
    ("coordinates", "class_indices"),
    [
        pytest.param([[2, 20, 15], [2, 20, 45]], [1, 2], id="agreement"),
        pytest.param([[2, 20, 15], [2, 20, 45]], [0, 0], id="background"),
        pytest.param([[2, 20, 15]], [2], id="one click"),
        pytest.param([[0, 20, 15], [4, 20, 15], [2, 12, 7]], [2, 2, 1], id="confirmed elsewhere"),
    ],
)
def test_ordinary_annotations_have_no_conflict(coordinates, class_indices):
    assert not detect_conflict(coordinates, class_indices)
