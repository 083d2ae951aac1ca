"""The hand-written operations equal the library calls that they replace for speed."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from adaptlabel.ops.class_maps import argmax_classes, compute_soft_dice
from adaptlabel.ops.filters import compute_window_mean, downsample_2x, to_half_resolution_indices
from adaptlabel.ops.interpolation import interpolate_axis, sample_bilinear
from adaptlabel.ops.losses import compute_dice_cross_entropy
from adaptlabel.ops.sampling import sample_stratified, subsample_strided


@st.composite
def class_maps(draw):
    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    return torch.randn(2, 3, draw(st.integers(2, 12)), draw(st.integers(2, 12)), generator=generator)


@given(class_maps())
def test_argmax_classes_equals_argmax(maps):
    assert torch.equal(argmax_classes(maps).long(), maps.argmax(1))


@given(class_maps(), st.sampled_from([1, 3, 5, 7]))
def test_window_mean_equals_average_pooling(maps, window_size):
    expected = functional.avg_pool2d(maps, window_size, 1, window_size // 2, count_include_pad=False)

    torch.testing.assert_close(compute_window_mean(maps, window_size), expected)


@given(class_maps())
def test_downsampling_equals_average_pooling(maps):
    torch.testing.assert_close(downsample_2x(maps), functional.avg_pool2d(maps, 2, ceil_mode=True))


@given(class_maps())
def test_bilinear_sampling_equals_grid_sample(maps):
    fractions = torch.rand(10, 2, generator=torch.Generator().manual_seed(0))
    positions = fractions * (torch.tensor(maps.shape[2:]) - 1)
    grid = (2 * fractions - 1).flip(1)[None, None]
    expected = functional.grid_sample(maps[1:], grid, align_corners=True)[0, :, 0].T

    torch.testing.assert_close(sample_bilinear(maps, functional.pad(positions, (1, 0), value=1)), expected)


def test_interpolate_axis_blends_neighbors():
    values = torch.tensor([[0.0, 10, 30]])

    assert interpolate_axis(values, 1, torch.tensor([0.5, 1.25, 2])).tolist() == [[5, 15, 30]]


def test_half_resolution_indices_keep_slice():
    indices = to_half_resolution_indices(torch.tensor([[3.0, 5.4, 7.6]]))

    assert [int(index) for index in indices] == [3, 2, 4]


@given(class_maps())
def test_dice_cross_entropy_equals_monai(logits):
    from monai.losses import DiceCELoss

    class_indices = logits.flip(0).argmax(1)
    loss = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1)

    torch.testing.assert_close(compute_dice_cross_entropy(logits, class_indices), loss(logits, class_indices[:, None]))


def test_soft_dice_skips_background():
    first = torch.tensor([[0.0, 0], [1, 1]]).view(1, 2, 1, 2)
    second = torch.tensor([[0.5, 1], [0.5, 0]]).view(1, 2, 1, 2)

    assert compute_soft_dice(first, second).tolist() == pytest.approx([2 * 0.5 / 2.5])


@given(st.integers(0, 1000))
def test_stratified_sampling_draws_from_each_stratum(seed):
    indices = sample_stratified(torch.ones(12), 4, torch.Generator().manual_seed(seed))

    assert (indices // 3).tolist() == [0, 1, 2, 3]


@given(st.integers(1, 500), st.integers(1, 50))
def test_strided_subsample_respects_max_count(size, max_count):
    assert 0 < len(subsample_strided(torch.zeros(size, 2), max_count)) <= max_count
