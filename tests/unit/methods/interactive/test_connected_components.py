import pytest
import torch
from torch.nn import functional

from adaptlabel.methods.interactive.config import ComponentConfig
from adaptlabel.methods.interactive.connected_components import (
    count_small_component_verdicts,
    filter_small_components,
    find_components,
)
from adaptlabel.ops.compact_maps import ClassMaps
from support.annotated_points import create_points

CONFIG = ComponentConfig()
NO_POINTS = create_points([], [])
SMALL_COMPONENT = (1, 22, 2)


@pytest.fixture
def label_map():
    """Classes 1 and 2, each with a large and a small component."""
    label_map = torch.zeros(3, 30, 30, dtype=torch.uint8)
    label_map[:, 2:12, 2:12] = 1
    label_map[1, 22:24, 2:4] = 1
    label_map[:, 2:12, 15:25] = 2
    label_map[1, 22:24, 15:17] = 2
    return label_map


def apply_filter(label_map, verdict_counts, points=NO_POINTS, logit=10):
    logits = logit * functional.one_hot(label_map.long()).permute(0, 3, 1, 2).float()
    return filter_small_components(ClassMaps(logits), points, torch.tensor(verdict_counts), CONFIG).argmax()


@pytest.mark.parametrize(
    ("is_confident", "slice_indices", "expected"),
    [
        (False, [4], False),
        (False, [4, 5], False),
        (False, [3, 5], True),
        (True, [3, 5], False),
        (True, [2, 4, 6], True),
    ],
)
def test_rejection_needs_several_locations(is_confident, slice_indices, expected):
    label_map = torch.zeros(9, 60, 60, dtype=torch.uint8)
    label_map[1:8, 10:50, 10:50] = 1
    points = create_points([[index, 30, 30] for index in slice_indices], [0] * len(slice_indices))

    [components] = find_components(label_map, points, CONFIG)

    assert components.find_rejected(is_confident=is_confident)[1] == expected


def test_each_small_component_follows_its_point():
    label_map = torch.zeros(9, 40, 40, dtype=torch.uint8)
    label_map[::2, 1::3, 2::3] = 1
    coordinates = label_map.nonzero()
    class_indices = torch.randint(2, (len(coordinates),), generator=torch.Generator().manual_seed(0))

    [components] = find_components(label_map, create_points(coordinates, class_indices), CONFIG)

    assert components.find_rejected(is_confident=False)[1:].tolist() == (class_indices == 0).tolist()


def test_verdicts_are_counted_per_class(label_map):
    points = create_points([SMALL_COMPONENT, (1, 22, 15), (1, 5, 5)], [1, 0, 1])

    assert count_small_component_verdicts(label_map, points, 2, CONFIG).tolist() == [[1, 0], [0, 1]]


def test_filter_keeps_everything_without_evidence(label_map):
    assert (apply_filter(label_map, [[0, 0], [0, 0]]) == label_map).all()


def test_filter_affects_only_rejected_class(label_map):
    expected = label_map.clone()
    expected[1, 22:24, 2:4] = 0

    assert (apply_filter(label_map, [[0, 5], [0, 0]]) == expected).all()


def test_filter_keeps_confirmed_component(label_map):
    assert apply_filter(label_map, [[0, 5], [0, 0]], create_points([SMALL_COMPONENT], [1]))[SMALL_COMPONENT] == 1


@pytest.mark.parametrize(("logit", "expected"), [(10, 1), (2, 0)])
def test_multi_component_class_keeps_probable_components(label_map, logit, expected):
    assert apply_filter(label_map, [[1, 50], [0, 0]], logit=logit)[SMALL_COMPONENT] == expected
