from types import SimpleNamespace

import numpy as np
import pytest
import torch

from adaptlabel.methods.interactive.config import ResidualFieldConfig
from adaptlabel.methods.interactive.residual_field import add_residual_field
from adaptlabel.ops.compact_maps import ClassMaps
from support.annotated_points import create_points

SHAPE = (3, 240, 64)
VOLUME = SimpleNamespace(slices=torch.zeros(SHAPE[0], 1, *SHAPE[1:]), spacing=np.array([3.0, 1, 1]))
PREDICTED_BORDER = 30


def fit_label_map(true_border, rows, **settings):
    """Class 1 lies left of the border. Slice 1 is annotated in `rows`, around the predicted border."""
    logits = torch.zeros(SHAPE[0], 2, *SHAPE[1:])
    logits[:, 1] = PREDICTED_BORDER - 0.5 - torch.arange(SHAPE[2])
    coordinates = [[1, row, column] for row in rows for column in range(25, 35)]
    points = create_points(coordinates, [int(column < true_border) for _, _, column in coordinates])
    return add_residual_field(ClassMaps(logits), VOLUME, points, ResidualFieldConfig(**settings)).argmax()


@pytest.mark.parametrize("true_border", [27, 30, 33])
def test_border_moves_to_annotations(true_border):
    assert int(fit_label_map(true_border, range(18, 23))[1, 20].sum()) == pytest.approx(true_border, abs=1)


def test_border_moves_in_adjacent_slice():
    assert fit_label_map(33, range(18, 23))[0, 20].sum() > PREDICTED_BORDER


def test_distant_border_stays():
    assert fit_label_map(33, range(18, 23))[1, 220].sum() == PREDICTED_BORDER


def test_subsampled_points_give_similar_border():
    widths = fit_label_map(33, range(100))[1, :100].sum(1).float()

    subsampled_widths = fit_label_map(33, range(100), max_point_count=200)[1, :100].sum(1).float()

    assert (subsampled_widths - widths).abs().max() <= 1


def test_painted_foreground_does_not_inflate():
    logits = torch.zeros(SHAPE[0], 2, *SHAPE[1:])
    logits[:, 1] = (PREDICTED_BORDER - 0.5 - torch.arange(SHAPE[2])) / 2
    coordinates = np.argwhere(np.ones((*SHAPE[:2], PREDICTED_BORDER))).tolist()
    points = create_points(coordinates, [1] * len(coordinates))

    label_map = add_residual_field(ClassMaps(logits), VOLUME, points, ResidualFieldConfig()).argmax()

    assert label_map.sum(2).max() <= PREDICTED_BORDER + 1
