import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.utils.errors import InputError

LABELS = {"liver": 1, "spleen": 4}
VOXEL = (1, 1, 1)
clicks = st.lists(st.tuples(st.tuples(*[st.integers(0, 2)] * 3), st.integers(0, 3)), max_size=25)


def build_annotations(pairs, absent=()):
    points = np.array([point for point, _ in pairs], np.int64).reshape(-1, 3)
    return Annotations(points, np.array([label for _, label in pairs], np.uint8), frozenset(absent))


def list_pairs(annotations):
    return list(zip(map(tuple, annotations.points.tolist()), annotations.labels.tolist(), strict=True))


@given(clicks)
def test_latest_label_of_voxel_wins(pairs):
    assert sorted(list_pairs(build_annotations(pairs).keep_latest())) == sorted(dict(pairs).items())


@given(clicks, clicks)
def test_repeated_request_is_excluded(earlier_pairs, request_pairs):
    earlier = build_annotations(earlier_pairs)
    request = build_annotations(request_pairs)
    history = Annotations.concatenate([earlier, request.exclude_stored(earlier, earlier)])

    assert not request.exclude_stored(history, history)


@pytest.mark.parametrize("resent_pairs", [[(VOXEL, 0), (VOXEL, 2)], [(VOXEL, 2), (VOXEL, 0)]])
def test_correction_wins_in_any_order(resent_pairs):
    history = build_annotations([(VOXEL, 2)])

    assert list_pairs(build_annotations(resent_pairs).exclude_stored(history, history)) == [(VOXEL, 0)]


def test_voxel_can_regain_first_label():
    history = build_annotations([(VOXEL, 2), (VOXEL, 0)])

    assert list_pairs(build_annotations([(VOXEL, 2)]).exclude_stored(history, history)) == [(VOXEL, 2)]


def test_request_of_other_annotator_is_no_repeat():
    request = build_annotations([(VOXEL, 2)], absent=[1])

    actual = request.exclude_stored(request, Annotations())

    assert (list_pairs(actual), actual.absent) == ([(VOXEL, 2)], {1})


def test_point_resent_with_its_absence_is_repeat():
    request = build_annotations([(VOXEL, 2)], absent=[2])

    assert not request.exclude_stored(request, request)


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor, lambda points: np.array(points, float)])
def test_mapping_is_parsed_by_name(convert):
    mapping = {"spleen": convert([[1, 2, 3]]), "background": convert([[0, 0, 0]]), "liver": [], "absent": ["liver"]}

    actual = Annotations.from_mapping(mapping, LABELS)

    assert (list_pairs(actual), actual.absent) == ([((1, 2, 3), 4), ((0, 0, 0), 0)], {1})


@pytest.mark.parametrize(
    "points", [[1, 2, 3], [[1, 2]], [[1, 2, 3], [1]], [[1.5, 2, 3]], [[np.nan, 2, 3]], "123", None]
)
def test_malformed_points_are_named(points):
    with pytest.raises(InputError, match=r"annotations\['liver'\] must be a list of \[i, j, k\]"):
        Annotations.from_mapping({"liver": points}, LABELS)


@pytest.mark.parametrize(
    "annotations",
    [
        Annotations(np.array([VOXEL]), np.array([257])),
        build_annotations([(VOXEL, 3)]),
        build_annotations([], absent=[0]),
    ],
)
def test_unknown_value_is_refused(annotations):
    with pytest.raises(InputError, match="no label value"):
        annotations.validate((4, 5, 6), (0, 1, 4))


@pytest.mark.parametrize("point", [(-1, 0, 0), (0, 5, 0), (0, 0, 6)])
def test_point_outside_image_is_named(point):
    with pytest.raises(InputError, match=rf"\[{point[0]}, {point[1]}, {point[2]}\] is outside"):
        build_annotations([(point, 1)]).check_inside((4, 5, 6))


def test_patch_is_clipped_to_image():
    patch = QueryPatch.from_center((1, 9, 3), patch_size=5, slice_axis=2, shape=(10, 10, 4))

    assert (patch.box, len(patch.points)) == (((0, 7, 3), (3, 9, 3)), 12)
