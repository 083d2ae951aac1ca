import pytest
import torch

from adaptlabel.methods.interactive.config import RegionGrowingConfig
from adaptlabel.methods.interactive.region_growing import grow_regions
from support.annotated_points import create_points, create_volume


def grow(coordinates, class_indices):
    """Grow in two squares that a bridge of one pixel joins."""
    slices = torch.zeros(3, 1, 40, 60)
    slices[..., :3, :] = 3
    slices[..., 10:24, 8:22] = 1
    slices[..., 16, 22:26] = 1
    slices[..., 10:24, 26:40] = 1
    points = create_points(coordinates, class_indices)
    return grow_regions(create_volume(slices), points, points.class_indices > 0, RegionGrowingConfig())


@pytest.fixture(scope="module")
def region():
    return grow([[1, 16, 17]], [2])


@pytest.fixture(scope="module")
def contested_region():
    return grow([[1, 16, 17], [1, 16, 9]], [2, 0])


def test_region_fills_similar_tissue(region):
    assert (region[:, 11:23, 9:21] == 2).all()


def test_region_stops_at_edge(region):
    assert not region[:, :8].any()


def test_region_stops_at_thin_bridge(region):
    assert not region[..., 25:].any()


def test_contested_region_keeps_nearer_side(contested_region):
    assert (contested_region[:, 11:23, 14:21] == 2).all()


def test_contested_region_cedes_farther_side(contested_region):
    assert not contested_region[..., :14].any()
