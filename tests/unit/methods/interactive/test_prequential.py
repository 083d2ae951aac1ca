import pytest
import torch

from adaptlabel.methods.interactive.config import PrequentialConfig
from adaptlabel.methods.interactive.ensemble import NOT_EVALUATED, MemberKind
from adaptlabel.methods.interactive.prequential import PrequentialScores
from support.annotated_points import create_points

CONFIG = PrequentialConfig()
# The adapted member predicts class 2 everywhere, and the others class 1.
LABEL_MAPS = torch.tensor([1, 1, 2, NOT_EVALUATED, 1]).view(5, 1, 1, 1).expand(5, 10, 1, 1)


def score_cases(case_classes):
    scores = PrequentialScores()
    for class_index in case_classes:
        points = create_points([[index, 0, 0] for index in range(10)], [class_index] * 10)
        scores = scores.add_case(LABEL_MAPS, points, CONFIG)
    return scores


@pytest.mark.parametrize(("case_classes", "sign"), [([2], 1), ([2, 2], 1), ([2, 2, 1], -1)])
def test_score_bias_follows_recent_cases(case_classes, sign):
    assert sign * score_cases(case_classes).compute_evidence(CONFIG).score_biases[MemberKind.ADAPTED] > 0


def test_recall_margin_is_shrunk():
    recall_margin = score_cases([2]).compute_evidence(CONFIG).recall_margins[MemberKind.ADAPTED]

    assert recall_margin == pytest.approx(10 / 11 / 1.25)


def test_mean_scores_omit_unevaluated_member():
    assert score_cases([2]).compute_mean_scores() == {"source": 0, "bn": 0, "site": 100, "served": 0}


@pytest.mark.parametrize(("case_classes", "expected"), [([2, 2], False), ([2, 2, 2], True), ([2, 2, 1, 2], False)])
def test_proof_needs_three_wins_in_row(case_classes, expected):
    assert score_cases(case_classes).compute_evidence(CONFIG).is_adapted_proven == expected


@pytest.mark.parametrize(("class_index", "expected"), [(2, True), (1, False)])
def test_lone_network_keeps_proof_only_while_right(class_index, expected):
    label_maps = torch.tensor([NOT_EVALUATED, NOT_EVALUATED, 2, NOT_EVALUATED, 2]).view(5, 1, 1, 1).expand(5, 10, 1, 1)
    points = create_points([[index, 0, 0] for index in range(10)], [class_index] * 10)

    scores = score_cases([2, 2, 2]).add_case(label_maps, points, CONFIG)

    assert scores.compute_evidence(CONFIG).is_adapted_proven == expected
