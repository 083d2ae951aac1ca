import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy import ndimage

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Scan
from adaptlabel.methods.interactive.local_correction import ANSWER_CONFIG, CorrectionConfig, apply_correction

SHAPE = (64, 64, 3)
AFFINE = np.diag([1.0, 1, 5, 1])
ORGAN = np.s_[10:40, 10:40]
MISSED_LAYER = np.s_[34:40, 10:40]


def create_annotations(points, label_value):
    return Annotations(np.array(points), np.full(len(points), label_value, np.uint8))


def create_box_mask(box):
    mask = np.zeros(SHAPE, np.uint8)
    mask[box] = 1
    return mask


GROUND_TRUTH = create_box_mask(ORGAN)
MASK = GROUND_TRUTH - create_box_mask(MISSED_LAYER)
SCAN = Scan(100.0 * GROUND_TRUTH, AFFINE)
CLICK = create_annotations([[37, 25, 1]], 1)


def test_click_fills_missed_layer():
    assert apply_correction(MASK, CLICK, SCAN)[34:38, 18:32, 1].all()


def test_click_stops_at_image_edge():
    assert not apply_correction(MASK, CLICK, SCAN)[41:].any()


def test_click_removes_false_component():
    mask = GROUND_TRUTH + create_box_mask(np.s_[50:56, 50:56, 1])

    assert_array_equal(apply_correction(mask, create_annotations([[53, 53, 1]], 0), SCAN), GROUND_TRUTH)


def test_click_in_cyst_makes_small_hole():
    scan = Scan(SCAN.voxels - 80 * create_box_mask(np.s_[23:28, 23:28, 1]), AFFINE)

    corrected = apply_correction(GROUND_TRUTH, create_annotations([[25, 25, 1]], 0), scan)

    assert 9 <= np.sum(corrected != GROUND_TRUTH) <= 49


def test_agreeing_click_changes_nothing():
    assert_array_equal(apply_correction(MASK, create_annotations([[33, 25, 1]], 1), SCAN), MASK)


def test_protected_voxel_keeps_label():
    assert apply_correction(MASK, CLICK, SCAN, protected=create_annotations([[35, 25, 1]], 0))[35, 25, 1] == 0


def test_click_overrides_protected_voxel():
    assert apply_correction(MASK, CLICK, SCAN, protected=create_annotations([[37, 25, 1]], 0))[37, 25, 1] == 1


def test_distant_clicks_are_independent():
    other_click = create_annotations([[58, 58, 1]], 1)
    expected = apply_correction(MASK, CLICK, SCAN) | apply_correction(MASK, other_click, SCAN)

    assert_array_equal(apply_correction(MASK, Annotations.concatenate([CLICK, other_click]), SCAN), expected)


def test_stroke_extends_along_its_length():
    stroke = create_annotations([[37, column, 1] for column in range(12, 38)], 1)

    assert apply_correction(MASK, stroke, SCAN)[34:38, 11:39, 1].all()


def test_many_points_are_exact():
    stroke = create_annotations([[37, 24, 1], [37, 25, 1]], 1)

    corrected = apply_correction(MASK, stroke, SCAN, config=CorrectionConfig(max_point_count=1))

    assert_array_equal(corrected, stroke.apply_to_mask(MASK))


def test_answered_outline_is_exact():
    outline = create_annotations(np.argwhere(create_box_mask(np.s_[20:36, 10:40, 1])), 1)

    assert_array_equal(apply_correction(MASK, outline, SCAN, config=ANSWER_CONFIG), outline.apply_to_mask(MASK))


def test_absent_label_is_removed():
    assert not apply_correction(MASK, Annotations(absent=frozenset({1})), SCAN).any()


@pytest.mark.parametrize("axes", [(2, 0, 1), (0, 2, 1)])
def test_result_is_independent_of_slice_axis(axes):
    scan = Scan(SCAN.voxels.transpose(axes), AFFINE[:, [*axes, 3]])

    corrected = apply_correction(MASK.transpose(axes), Annotations(CLICK.points[:, axes], CLICK.labels), scan)

    assert_array_equal(corrected, apply_correction(MASK, CLICK, SCAN).transpose(axes))


@given(seed=st.integers(0, 1000), point=st.tuples(*(st.integers(0, size - 1) for size in SHAPE)))
def test_change_is_one_component_of_clicked_label(seed, point):
    generator = np.random.default_rng(seed)
    mask = np.digitize(ndimage.gaussian_filter(generator.normal(size=SHAPE), 2), [0, 0.05]).astype(np.uint8)
    scan = Scan(generator.normal(size=SHAPE), AFFINE)

    is_changed = apply_correction(mask, create_annotations([point], (mask[point] + 1) % 3), scan) != mask

    component_map, _ = ndimage.label(is_changed & (mask == mask[point]))
    assert_array_equal(is_changed, component_map == component_map[point])
