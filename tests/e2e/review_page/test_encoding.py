"""The encodings of masks, edits and intensities."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.server.routes.review.encoding import (
    decode_edit,
    decode_mask,
    encode_mask,
    encode_region,
    encode_window_edit,
)
from adaptlabel.server.routes.review.images import MAX_CODE, compute_intensity_coding
from adaptlabel.utils.errors import InputError

LABEL_VALUES = [1, 7]
SHAPE = (2, 3, 4)
masks = arrays(np.uint8, array_shapes(min_dims=3, max_dims=3), elements=st.sampled_from([0, *LABEL_VALUES]))


@given(masks)
def test_mask_round_trip(mask):
    assert np.array_equal(decode_mask(encode_mask(mask), mask.shape, LABEL_VALUES), mask)


@given(masks)
def test_region_round_trip(mask):
    edit = decode_edit(encode_region(mask == 7, 7), mask.shape, LABEL_VALUES)

    assert np.array_equal(edit.apply_to_mask(np.zeros_like(mask)), np.where(mask == 7, mask, 0))


@given(masks)
def test_window_edit_round_trip(mask):
    annotations = Annotations.from_mask(mask, np.argwhere(mask != 1))
    origin = (5, 6, 7)
    window = QueryPatch(origin, (origin, tuple(np.add(origin, mask.shape) - 1)))

    runs = encode_window_edit(Annotations(annotations.points + origin, annotations.labels), window)

    assert np.array_equal(decode_edit(runs, mask.shape, LABEL_VALUES).apply_to_mask(np.ones_like(mask)), mask)


@pytest.mark.parametrize("content", [b"", b"abc", encode_mask(np.zeros((2, 3, 5), np.uint8))])
def test_mask_of_other_size_is_refused(content):
    with pytest.raises(InputError, match="but the scan is"):
        decode_mask(content, SHAPE, LABEL_VALUES)


def test_unknown_value_is_refused():
    with pytest.raises(InputError, match="no label value 3"):
        decode_mask(encode_mask(np.full(SHAPE, 3, np.uint8)), SHAPE, LABEL_VALUES)


@pytest.mark.parametrize("runs", [[(20, 5, 1)], [(4, 3, 1), (6, 1, 1)], [(4, 1, 1), (0, 1, 1)]])
def test_invalid_runs_are_refused(runs):
    with pytest.raises(InputError, match="must ascend"):
        decode_edit(runs, SHAPE, LABEL_VALUES)


def test_hounsfield_units_are_coded_exactly():
    coding = compute_intensity_coding(np.arange(-1024, 3072, dtype=np.int16).reshape(16, 16, 16))

    assert (coding["offset"], coding["scale"]) == (-1024, 1)


def test_outlier_does_not_coarsen_coding():
    voxels = np.random.default_rng(0).random((16, 16, 16))
    voxels[0, 0, 0] = 1e12

    assert compute_intensity_coding(voxels)["scale"] < 10 / MAX_CODE
