"""The volume of each class in a mask."""

from collections.abc import Mapping

import numpy as np

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.engine.partial_background import resolve_background
from adaptlabel.storage.annotation_store import merge_voxels
from adaptlabel.storage.stores import Stores

CUBIC_MILLIMETERS_PER_MILLILITER = 1000


def compute_volumes_ml(mask: Mask, scan: Scan, labels: Mapping[str, int]) -> list[float]:
    """Return the volume in mL, to 0.01, of each of `labels` in `mask`, which lies on the grid of `scan`."""
    voxel_volume_ml = abs(np.linalg.det(scan.affine[:3, :3])) / CUBIC_MILLIMETERS_PER_MILLILITER
    return [round(float(np.count_nonzero(mask == value) * voxel_volume_ml), 2) for value in labels.values()]


def compute_stored_volumes_ml(stores: Stores, scan_id: int, labels: Mapping[str, int]) -> dict[str, float] | None:
    """Return the volumes of `labels` for `scan_id` from `stores` alone, without the scan or the network.

    They are those of its label, or else of its last trained mask with its annotations. It is None if it has neither.
    A class that the label does not cover is left out.
    """
    with stores.lock:
        grid = stores.scans.load_grid(scan_id)
        mask = None if grid is None else _load_stored_mask(stores, scan_id, grid)
        label = stores.labels.find_label(scan_id)
        unreviewed_names = stores.labels.list_unreviewed_names(label.id) if label else []
    if grid is None or mask is None:
        return None
    reviewed_labels = {name: value for name, value in labels.items() if name not in unreviewed_names}
    return dict(zip(reviewed_labels, compute_volumes_ml(mask, grid, reviewed_labels), strict=True))


def _load_stored_mask(stores: Stores, scan_id: int, grid: Scan) -> Mask | None:
    if label := stores.labels.find_label(scan_id):
        return stores.labels.load_mask(label.id, grid.shape)
    training_round = stores.versions.find_round(scan_id)
    predicted_mask = stores.versions.load_round_mask(training_round, grid.shape) if training_round else None
    if predicted_mask is None:
        return None
    records = resolve_background(stores.annotations.list_records(scan_id), predicted_mask, grid)
    return merge_voxels(records).apply_to_mask(predicted_mask)
