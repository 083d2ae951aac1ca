"""The annotation budget: K percent of the slices, and b percent of the pixels of each."""

import math

# The paper states only that K decays exponentially, and that annotation ends after this fraction of the stream.
ANNOTATED_STREAM_FRACTION = 0.6
FINAL_DECAY_FACTOR = 0.01


def compute_slice_budget(slice_percent: float, slice_count: int) -> int:
    """Return max(1, ⌊K·B/100⌋) for K = `slice_percent` and B = `slice_count`, or 0 once K has decayed to 0."""
    if not slice_percent:
        return 0
    return max(1, math.floor(slice_percent * slice_count / 100))


def compute_query_budget(pixel_percent: float, pixel_count: int, patch_size: int) -> int:
    """Return how many squares of side `patch_size` cover `pixel_percent` of `pixel_count` pixels, at least 1."""
    return max(1, round(pixel_percent * pixel_count / (100 * patch_size**2)))


def decay_slice_percent(slice_percent: float, case_index: int, stream_length: int) -> float:
    """Return K_t = K·0.01^(t / 0.6T) for t < 0.6T, and 0 afterwards.

    Args:
        slice_percent: The initial K.
        case_index: t, counted from 0.
        stream_length: T, the expected number of cases.
    """
    end_index = ANNOTATED_STREAM_FRACTION * stream_length
    if case_index >= end_index:
        return 0.0
    return slice_percent * FINAL_DECAY_FACTOR ** (case_index / end_index)
