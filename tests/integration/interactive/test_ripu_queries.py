from types import SimpleNamespace

import pytest

from harness.rounds import annotate_queries
from support.helpers import TINY_STUDIES
from support.workspace import load_ground_truth, load_tiny_model

SETTINGS = {"acquisition.strategy": "ripu", "acquisition.ripu_slice_percent": 1, "fine_tuning.step_count": 1}


@pytest.fixture(scope="module")
def ripu_run(create_engine):
    engine = create_engine(load_tiny_model(), TINY_STUDIES, **SETTINGS)
    initial_result = engine.segment_case("a")
    annotations = annotate_queries(initial_result, load_ground_truth("a"))
    result = engine.annotate_case("a", annotations)
    return SimpleNamespace(
        patches=[initial_result.query_patches, result.query_patches],
        is_annotated=annotations.build_annotated_mask(result.mask.shape),
    )


def test_each_round_is_full(ripu_run):
    assert [len(patches) for patches in ripu_run.patches] == [16, 16]


def test_queries_stay_on_ranked_slice(ripu_run):
    assert len({patch.center[2] for patches in ripu_run.patches for patch in patches}) == 1


def test_queries_avoid_annotations(ripu_run):
    assert not any(ripu_run.is_annotated[patch.region].any() for patch in ripu_run.patches[1])
