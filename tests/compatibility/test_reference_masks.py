"""With ADAPTLABEL_EXACT_REFERENCES=1 the masks must be identical, which holds on the CPU that recorded them."""

import os

import numpy as np
import pytest

from compatibility.reference_masks import RUNS, compute_masks, get_reference_path

# Another CPU rounds differently. Recovery from a severe shift amplifies that.
MAX_DIFFERING_FRACTION = 0.001
MAX_DIFFERING_FRACTION_BY_RUN = {"odes-reordered": 0.02}


@pytest.mark.parametrize("run_name", RUNS)
def test_masks_match_reference(run_name):
    expected = np.load(get_reference_path(run_name))["masks"]
    tolerance = MAX_DIFFERING_FRACTION_BY_RUN.get(run_name, MAX_DIFFERING_FRACTION)
    if os.environ.get("ADAPTLABEL_EXACT_REFERENCES"):
        tolerance = 0

    actual = compute_masks(run_name)

    assert np.mean(actual != expected) <= tolerance
