import zlib

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_array_equal

from adaptlabel.storage.errors import DamagedStoreError
from adaptlabel.storage.serialization import (
    compute_mask_digest,
    pack_mask,
    pack_points,
    unpack_mask,
    unpack_points,
    unpack_verified_state,
)

masks = arrays(np.uint8, array_shapes(min_dims=3, max_dims=3))


@given(masks)
def test_mask_round_trip(mask):
    assert_array_equal(unpack_mask(pack_mask(mask), mask.shape, "mask"), mask)


@given(masks)
def test_digest_ignores_memory_order(mask):
    assert compute_mask_digest(np.ascontiguousarray(mask)) == compute_mask_digest(np.asfortranarray(mask))


@given(arrays(np.int64, st.tuples(st.integers(0, 20), st.just(3)), elements=st.integers(0, 16383)))
def test_points_round_trip(points):
    assert_array_equal(unpack_points(pack_points(points), "points"), points)


@pytest.mark.parametrize("blob", [b"\xff" * 64, safetensors.torch.save({"weight": torch.tensor([torch.nan])})], ids=len)
def test_damage_under_matching_checksum_is_detected(blob):
    with pytest.raises(DamagedStoreError, match="the weights"):
        unpack_verified_state(blob, zlib.crc32(blob), "the weights", torch.device("cpu"))
