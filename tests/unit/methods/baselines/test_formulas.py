"""Terms of the baselines' losses on inputs that are small enough to compute by hand."""

import math

import numpy as np
import pytest
import torch

from adaptlabel.methods.baselines import ftta, ripu, sattca, ttas
from adaptlabel.methods.registry import create_method
from adaptlabel.utils.errors import InputError
from support.method_references import load_tiny_case, load_tiny_model


def test_contour_loss():
    foreground = torch.tensor([[0.1, 0.9, 0.5, 0.5], [0.3, 0.3, 0.5, 0.5]])
    probabilities = torch.stack([1 - foreground, foreground])[None]

    assert float(ftta.compute_contour_loss(probabilities, 2)) == pytest.approx((math.hypot(0.8, 0.8) + 0) / 2)


def test_centroid_penalty_ignores_absent_slices():
    probabilities = torch.zeros(3, 1, 8, 8)
    probabilities[[0, 1, 2], 0, [1, 3, 7], [1, 5, 7]] = 1

    penalty = ttas.compute_centroid_penalty(probabilities, torch.tensor([[True], [True], [False]]))

    assert float(penalty) == pytest.approx(1**2 + 2**2, rel=1e-4)


def test_size_divergence():
    divergence = ttas.compute_size_divergence(torch.tensor([[0.5, 0.5]]), torch.tensor([[0.75, 0.25]]))

    assert float(divergence) == pytest.approx(0.5 * math.log(2 / 3) + 0.5 * math.log(2), rel=1e-4)


def test_ttas_areas_are_square_millimeters():
    case = load_tiny_case("a")
    logits = torch.tensor([0.7, 0.2, 0.1]).log().view(1, 3, 1, 1).expand(6, 3, 64, 64)
    slice_area = 64 * 64 * case.volume.spacing[1] * case.volume.spacing[2]
    with_areas = create_method("ttas", load_tiny_model(), {"areas": f"{0.2 * slice_area},{0.1 * slice_area}"})
    with_medians = create_method("ttas", load_tiny_model(), {})

    loss = with_areas.compute_loss(logits, case)

    assert float(loss) == pytest.approx(float(with_medians.compute_loss(logits, case)), rel=1e-4)


def test_ttas_needs_one_area_per_label():
    method = create_method("ttas", load_tiny_model(), {"areas": "100"})

    with pytest.raises(InputError, match="'areas' needs 2 values"):
        method.compute_loss(torch.zeros(6, 3, 64, 64), load_tiny_case("a"))


@pytest.mark.parametrize(("shortest_extent", "expected"), [(0, 1), (20, 8), (100, 80)])
def test_ball_diameter(shortest_extent, expected):
    assert sattca.compute_ball_diameter(shortest_extent) == expected


def test_shortest_extent_uses_largest_component():
    class_mask = np.zeros((4, 10, 10), bool)
    class_mask[0, 0, 0] = True
    class_mask[2:4, 3:8, 2:9] = True

    assert sattca.compute_shortest_extent(class_mask, np.array([5, 1.5, 1.5])) == 7.5


def test_ball_loss():
    loss = sattca.compute_ball_loss(torch.tensor([0.5, 0.25]), 0.5)

    assert float(loss) == pytest.approx(1 - 1.5 / 2.75 - 0.5 * math.log(0.5 * 0.25) / 2)


def test_negative_learning_loss():
    logits = torch.tensor([0.01, 0.04, 0.06, 0.89]).log().view(1, 4, 1, 1)

    loss = ripu.compute_negative_learning_loss(logits, 0.05)

    assert float(loss) == pytest.approx(-(math.log(0.99) + math.log(0.96)) / 2)


def test_ripu_rounds_follow_published_schedule():
    round_ends = [ripu.compute_round_end(start, 30_000) for start in range(0, 10_000, 2000)]

    assert round_ends == [2000, 4000, 6000, 8000, 30_000]
