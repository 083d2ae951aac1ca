import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.draw import polygon2mask

from adaptlabel.io.contours import trace_polygons


@st.composite
def masks(draw):
    generator = np.random.default_rng(draw(st.integers(0, 10_000)))
    return generator.random((11, 14)) < draw(st.sampled_from([0.2, 0.5, 0.7, 0.9]))


@given(masks())
def test_polygons_cover_each_pixel_once(mask):
    coverage = sum(polygon2mask(mask.shape, polygon[:, ::-1]).astype(int) for polygon in trace_polygons(mask))

    assert np.array_equal(coverage, mask)


@given(masks())
def test_polygons_have_mask_area(mask):
    areas = [abs(np.cross(polygon, np.roll(polygon, 1, axis=0)).sum()) / 2 for polygon in trace_polygons(mask)]

    assert sum(areas) == pytest.approx(mask.sum())


def test_rectangle_has_four_corners():
    mask = np.zeros((5, 6), bool)
    mask[1:3, 2:6] = True

    [polygon] = trace_polygons(mask)

    assert sorted(polygon.tolist()) == [[1.5, 0.5], [1.5, 2.5], [5.5, 0.5], [5.5, 2.5]]


def test_empty_mask_has_no_polygon():
    assert trace_polygons(np.zeros((3, 3), bool)) == []
