import numpy as np

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.candidate_outlines import CandidateOutlines
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.evaluation.keystrokes import list_key_answers, select_best_answer

SHAPE = (20, 20, 1)
PATCH = QueryPatch.from_center((10, 10, 0), patch_size=5, slice_axis=2, shape=SHAPE)
WINDOW = QueryPatch.from_center((10, 10, 0), patch_size=15, slice_axis=2, shape=SHAPE)


def draw_rows(row_count):
    mask = np.zeros(SHAPE, np.uint8)
    mask[:row_count] = 2
    return mask


MASK = draw_rows(10)
OUTLINES = CandidateOutlines(
    2,
    WINDOW,
    Annotations.from_mask(MASK, WINDOW.points),
    tuple(Annotations.from_mask(draw_rows(row_count), WINDOW.points) for row_count in (6, 14)),
)


def list_answers(earlier_answers=None, class_count=3):
    return list_key_answers(PATCH, OUTLINES, MASK, earlier_answers or Annotations(), range(class_count))


def choose_answer(ground_truth):
    answers = list_answers()
    return answers[select_best_answer(answers, MASK, ground_truth)]


def test_closest_outline_is_chosen():
    answer = choose_answer(draw_rows(15))

    assert np.array_equal(answer.apply_to_mask(MASK)[WINDOW.region], draw_rows(14)[WINDOW.region])


def test_tie_confirms_mask():
    answer = choose_answer(MASK)

    assert len(answer) == len(WINDOW.points)
    assert np.array_equal(answer.apply_to_mask(MASK), MASK)


def test_class_key_is_chosen_when_no_outline_fits():
    assert choose_answer(np.ones(SHAPE, np.uint8)).labels.tolist() == [1] * 25


def test_outline_keeps_earlier_answer():
    earlier_answers = Annotations(np.array([[13, 4, 0]]), np.zeros(1, np.uint8))

    assert list_answers(earlier_answers)[-1].apply_to_mask(MASK)[13, 4, 0] == 0


def test_classes_without_key_are_not_offered():
    fills = list_answers(class_count=20)[1:-2]

    assert [fill.labels[0] for fill in fills] == [0, 2]
