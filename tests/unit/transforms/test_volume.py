import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from torch.nn import functional

from adaptlabel.transforms.volume import PreprocessedVolume

SCAN_SHAPE = (11, 47, 41)


def create_volume(slice_scale=0.7, orders=(1, 1, 1)):
    to_slices = np.diag([slice_scale, 0.831, 0.713, 1])
    to_slices[0, 3] = 0 if slice_scale > 0 else 7
    return PreprocessedVolume(torch.zeros(8, 1, 40, 30), to_slices, SCAN_SHAPE, np.ones(3), interpolation_orders=orders)


def create_scores(background_margin=0):
    scores = torch.randn(8, 5, 40, 30, generator=torch.Generator().manual_seed(0))
    scores = functional.avg_pool2d(scores, 5, 1, 2)
    scores[:, 0] += background_margin
    return scores


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("background_margin", [0, 0.6], ids=["many borders", "few borders"])
def test_mask_is_argmax_of_interpolated_scores(order, background_margin):
    volume = create_volume(0.671, (order,) * 3)
    scores = create_scores(background_margin)
    coordinates = np.indices(SCAN_SHAPE) * np.diag(volume.to_slices)[:3, None, None, None]
    interpolated = [ndimage.map_coordinates(s, coordinates, order=order, mode="nearest") for s in scores.unbind(1)]

    assert np.mean(volume.compute_mask(scores) != np.argmax(interpolated, axis=0)) < 1e-4


@given(st.integers(1, 8), st.sampled_from([0.7, -0.7, 0.25]), st.sampled_from([0, 1, 3]))
def test_mask_does_not_depend_on_slab_size(slab_size, slice_scale, order):
    volume = create_volume(slice_scale, (order, 1, 1))
    scores = create_scores()

    assert np.array_equal(volume.compute_mask(iter(scores.split(slab_size))), volume.compute_mask(scores))
