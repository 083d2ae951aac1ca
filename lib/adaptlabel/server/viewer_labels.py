"""Label values in the form that the stock viewers require."""

from collections.abc import Mapping

import numpy as np

from adaptlabel.data.labels import BACKGROUND, CHECKED, OVERLAY_LABELS
from adaptlabel.data.scan import Mask

# OHIF puts a background click into the wrong segment unless "background" is a label with an unused, non-zero value.
OHIF_BACKGROUND_VALUE = 250
BAND_THRESHOLDS = (0.25, 0.5, 0.75)


def list_segment_names(labels: Mapping[str, int]) -> list[str]:
    """Return the segments that Slicer creates for a model with `labels`, in order.

    In Slicer's export, a later segment overwrites an earlier one, so overlays come first. The export omits
    "background", which shifts the later values unless it is last. Slicer also runs the first model that has the first
    segment on each new case, which is therefore `odes_review`.
    """
    return [*OVERLAY_LABELS, *labels, CHECKED, BACKGROUND]


def fill_label_gaps(labels: Mapping[str, int]) -> dict[str, int]:
    """Return `labels` with a placeholder name for each unused value, since Slicer maps value n to the n-th name."""
    names_by_value = {value: name for name, value in labels.items() if value != OHIF_BACKGROUND_VALUE}
    label_values = range(1, max(names_by_value) + 1)
    return {names_by_value.get(value, f"unused {value}"): value for value in label_values}


def quantize_heatmap(heatmap: np.ndarray) -> Mask:
    """Return the band index, from 0 to 3, of each value of `heatmap`, which ranges from 0 to 1."""
    return np.sum([heatmap >= threshold for threshold in BAND_THRESHOLDS], axis=0, dtype=np.uint8)
