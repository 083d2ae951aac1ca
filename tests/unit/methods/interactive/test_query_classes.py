import torch

from adaptlabel.methods.interactive.acquisition import select_query_classes
from adaptlabel.methods.interactive.config import AcquisitionConfig
from adaptlabel.ops.class_maps import prepend_background
from adaptlabel.ops.compact_maps import ClassMaps


def select_classes(confidences, peaks=(1, 1, 1), is_queryable=(True,) * 3, is_confirmed=(False,) * 3, count=2):
    # Each foreground class has its peak in a pixel of its own.
    probabilities = prepend_background(torch.diag(torch.tensor(peaks).float()).view(1, 3, 1, 3))
    return select_query_classes(
        torch.tensor(confidences),
        ClassMaps(probabilities.log()),
        AcquisitionConfig(max_class_count=count),
        is_queryable=torch.tensor(is_queryable),
        is_confirmed=torch.tensor(is_confirmed),
    ).tolist()


def test_least_confident_class_comes_first():
    assert select_classes([0.9, 0.7, 0.3]) == [2, 1]


def test_class_outside_scan_is_skipped():
    assert select_classes([0.0, 0.7, 0.9], peaks=(0.01, 1, 1)) == [1, 2]


def test_unqueryable_class_is_skipped():
    assert select_classes([0.1, 0.7, 0.9], is_queryable=(False, True, True)) == [1, 2]


def test_confirmed_class_yields_to_others():
    assert select_classes([0.6, 0.7, 0.75], is_confirmed=(True, False, False)) == [1, 2]


def test_few_classes_are_all_selected():
    assert select_classes([0.9, 0.7, 0.3], count=3) == [0, 1, 2]
