import numpy as np
import pytest

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.engine.results import SegmentationResult
from adaptlabel.evaluation.annotators import AnnotatorInput, SimulatedAnnotator
from adaptlabel.utils.errors import NotFoundError

GROUND_TRUTH = np.zeros((20, 20, 3), np.uint8)
GROUND_TRUTH[2:9, 2:9, 1] = 1
GROUND_TRUTH[12:14, 12:14, 2] = 2


def create_input(mask=None, query_rows=range(2, 18)):
    patches = [
        QueryPatch.from_center((row, 5, 1), patch_size=5, slice_axis=2, shape=GROUND_TRUTH.shape) for row in query_rows
    ]
    result = SegmentationResult(0 * GROUND_TRUTH if mask is None else mask, patches, PredictionDiagnostics())
    return AnnotatorInput(result, GROUND_TRUTH, 2, 1)


def annotate(strategy_name, **options):
    return SimulatedAnnotator(strategy_name, range(3)).annotate(create_input(**options))


@pytest.fixture(scope="module")
def careless_annotations():
    annotator = SimulatedAnnotator("clicks", range(3), skip_fraction=0.25, error_fraction=0.1)
    return Annotations.concatenate(click for _ in range(200) for click in annotator.annotate(create_input()))


@pytest.mark.parametrize(
    ("strategy_name", "expected"),
    [
        ("patches", [25] * 16),
        ("keys", [25] * 16),
        ("clicks", [1] * 16),
        ("errors", [1]),
        ("slices", [400]),
        ("centres", [1, 1]),
        ("tags", [1, 1]),
        ("volumes", [400] * 3),
    ],
)
def test_interaction_sizes(strategy_name, expected):
    assert [len(interaction) for interaction in annotate(strategy_name)] == expected


def test_error_click_is_deepest_point():
    assert annotate("errors")[0].points.tolist() == [[5, 5, 1]]


def test_worst_slice_is_corrected():
    assert set(annotate("slices")[0].points[:, 2]) == {1}


def test_key_accepts_nearly_correct_patch():
    mask = GROUND_TRUTH.copy()
    mask[8, 5, 1] = 0

    [interaction] = annotate("keys", mask=mask, query_rows=[8])

    assert interaction.labels.tolist() == mask[tuple(interaction.points.T)].tolist()


def test_key_fills_wrong_patch_with_majority_class():
    [interaction] = annotate("keys", query_rows=[8])

    assert interaction.labels.tolist() == [1] * 25


def test_skip_fraction(careless_annotations):
    assert len(careless_annotations) / 3200 == pytest.approx(0.75, abs=0.03)


def test_error_fraction(careless_annotations):
    is_wrong = careless_annotations.labels != GROUND_TRUTH[tuple(careless_annotations.points.T)]

    assert is_wrong.mean() == pytest.approx(0.1, abs=0.02)


def test_unknown_strategy_is_rejected():
    with pytest.raises(NotFoundError, match="guesses"):
        SimulatedAnnotator("guesses", range(3))


def test_wrong_key_is_another_key():
    annotator = SimulatedAnnotator("keys", range(3), error_fraction=1)

    [interaction] = annotator.annotate(create_input(GROUND_TRUTH, query_rows=[8]))

    assert len(set(interaction.labels)) == 1


def test_skipped_keys_are_not_pressed():
    assert SimulatedAnnotator("keys", range(3), skip_fraction=1).annotate(create_input()) == []
