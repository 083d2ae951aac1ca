"""Each formula against a value computed by hand, by another library, or by a plain loop."""

import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from adaptlabel.methods.odes import acquisition
from adaptlabel.methods.odes.budget import compute_query_budget, compute_slice_budget, decay_slice_percent
from adaptlabel.methods.odes.losses import compute_continuity_loss, compute_supervised_loss
from support.method_references import create_generator

seeds = st.integers(0, 10_000)


@pytest.mark.parametrize(("slice_percent", "expected"), [(100, 35), (50, 17), (10, 3), (1, 1), (0, 0)])
def test_slice_budget(slice_percent, expected):
    assert compute_slice_budget(slice_percent, 35) == expected


@pytest.mark.parametrize(("patch_size", "expected"), [(1, 655), (5, 26)])
def test_query_budget(patch_size, expected):
    assert compute_query_budget(1, 256 * 256, patch_size) == expected


@pytest.mark.parametrize(("case_index", "expected"), [(0, 100), (6, 10), (12, 0), (19, 0)])
def test_slice_percent_decay(case_index, expected):
    assert decay_slice_percent(100, case_index, 20) == pytest.approx(expected)


@given(seeds, st.sampled_from([3, 5]), st.booleans())
def test_scores_match_loop_over_pixels(seed, window_size, uses_patches):
    probabilities = (2 * torch.randn(1, 3, 6, 7, generator=create_generator(seed))).softmax(1)
    entropy = stats.entropy(probabilities[0].numpy(), axis=0)
    predicted = probabilities[0].argmax(0).numpy()
    expected = np.zeros((6, 7))
    radius = window_size // 2
    for pixel in np.ndindex(6, 7):
        window = tuple(slice(max(0, index - radius), index + radius + 1) for index in pixel)
        fractions = np.array(list(Counter(predicted[window].ravel()).values())) / predicted[window].size
        impurity = -(fractions * np.log(fractions)).sum()
        expected[pixel] = (entropy[window].mean() if uses_patches else entropy[pixel]) * impurity
    compute_scores = acquisition.compute_patch_scores if uses_patches else acquisition.compute_pixel_scores

    scores = compute_scores(probabilities, window_size)[0]

    assert scores.clamp_min(0).numpy() == pytest.approx(expected, abs=1e-5)


def test_background_slice_is_ordered_by_entropy_then_index():
    foreground = torch.full((1, 1, 6, 6), 0.01)
    foreground[0, 0, 4, 2] = 0.3

    scores = acquisition.compute_pixel_scores(torch.cat([1 - foreground, foreground], dim=1))

    assert acquisition.select_top_pixels(scores, 3).tolist() == [[0, 4, 2], [0, 0, 0], [0, 0, 1]]


@given(seeds, st.sampled_from([3, 5, 7]), st.integers(1, 40))
def test_patches_match_greedy_loop(seed, patch_size, count):
    scores = torch.rand(2, 16, 19, generator=create_generator(seed))
    expected = []
    for slice_index, slice_scores in enumerate(scores.numpy()):
        centers = []
        for row, column in sorted(itertools.product(range(16), range(19)), key=lambda pixel: -slice_scores[pixel]):
            distances = (max(abs(row - center[1]), abs(column - center[2])) for center in centers)
            if len(centers) < count and all(distance >= patch_size for distance in distances):
                centers.append([slice_index, row, column])
        expected += centers

    assert acquisition.select_top_patches(scores, count, patch_size).tolist() == expected


def test_least_confidence():
    assert acquisition.compute_least_confidence(torch.tensor([[0.2, 0.7, 0.1]])) == pytest.approx(0.3)


def test_supervised_loss_averages_over_annotated_pixels():
    logits = torch.tensor([[0.5, 0.2], [0.5, 0.8]]).log().view(1, 2, 1, 2)

    loss = compute_supervised_loss(logits, torch.tensor([[0.0, 0, 0], [0, 0, 1]]), torch.tensor([0, 1]))

    assert loss == pytest.approx(-(math.log(0.5) + math.log(0.8)) / 2)


@pytest.fixture
def slice_logits():
    return torch.tensor([[0.9, 0.1], [0.3, 0.7], [0.6, 0.4]]).log().view(3, 2, 1, 1).requires_grad_()


def test_continuity_loss_targets_next_slice(slice_logits):
    assert compute_continuity_loss(slice_logits).item() == pytest.approx(-(math.log(0.1) + math.log(0.3)) / 2)


def test_continuity_target_has_no_gradient(slice_logits):
    [gradient] = torch.autograd.grad(compute_continuity_loss(slice_logits), slice_logits)

    assert not gradient[2].any()


def test_continuity_loss_of_one_slice_is_zero(slice_logits):
    assert compute_continuity_loss(slice_logits[:1]) == 0
