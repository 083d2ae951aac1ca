from dataclasses import replace

import numpy as np
import pytest

from adaptlabel.data.annotations import Annotations
from adaptlabel.methods.registry import create_method
from adaptlabel.utils.errors import InputError
from support.method_references import load_ground_truth, load_tiny_case, load_tiny_model

# The settings, and the slices, queries per slice and pixels per query that they give for 6 slices of 64 x 64.
BUDGETS = [
    ({}, 1, 2, 25),
    ({"k": 50, "patch": 3, "b": 2}, 3, 9, 9),
    ({"k": 100, "mode": "pixel"}, 6, 41, 1),
    ({"k": 50, "mode": "pixel", "ranking": "random", "acquisition": "random"}, 3, 41, 1),
    ({"acquisition": "entropy"}, 1, 2, 25),
    ({"acquisition": "confidence"}, 1, 2, 25),
]


def select_queries(settings, case, shared_state=None):
    method = create_method("odes-paper", load_tiny_model(), settings)
    prediction = method.predict(case, shared_state or {})
    return method.select_queries(case, prediction, shared_state or {}, 16), prediction


def concatenate_points(query_patches):
    return np.concatenate([patch.points for patch in query_patches])


@pytest.mark.parametrize(("settings", "slice_count", "query_count", "pixel_count"), BUDGETS)
def test_queries_follow_budget(settings, slice_count, query_count, pixel_count):
    query_patches, _ = select_queries(settings, load_tiny_case("a", annotated=False))

    distinct_points = np.unique(concatenate_points(query_patches), axis=0)
    _, points_per_slice = np.unique(distinct_points[:, 2], return_counts=True)
    assert points_per_slice.tolist() == [query_count * pixel_count] * slice_count


def test_queries_lie_on_predicted_borders():
    case = load_tiny_case("a", annotated=False)

    query_patches, prediction = select_queries({"k": 100}, case)

    mask = case.volume.compute_mask(prediction.logits)
    assert all(len(np.unique(mask[patch.region])) > 1 for patch in query_patches)


def test_answered_queries_are_not_repeated():
    case = load_tiny_case("a", annotated=False)
    query_patches, prediction = select_queries({"k": 100}, case)
    annotations = Annotations.from_mask(load_ground_truth("a"), concatenate_points(query_patches[:4]))

    remaining, _ = select_queries({"k": 100}, replace(case, annotations=annotations, case_state=prediction.case_state))

    assert remaining == query_patches[4:]


def test_slice_budget_decays_to_zero():
    settings = {"k": 100, "decay": 3}
    method = create_method("odes-paper", load_tiny_model(), settings)
    shared_state = {}
    query_counts = []
    for case_id in "abc":
        query_patches, prediction = select_queries(settings, load_tiny_case(case_id, annotated=False), shared_state)
        query_counts.append(len(query_patches))
        shared_state = method.adapt(load_tiny_case(case_id), prediction, shared_state).shared_state

    assert query_counts == [6 * 2, 2, 0]


def test_even_patch_size_is_refused():
    with pytest.raises(InputError, match="'patch' cannot be 4"):
        create_method("odes-paper", load_tiny_model(), {"patch": 4})
