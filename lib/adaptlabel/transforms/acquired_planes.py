"""Orienting a scan so that its slices are the planes in which it was acquired."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from monai.transforms import InvertibleTransform, MapTransform, Orientationd
from monai.utils import TraceKeys
from nibabel.orientations import io_orientation

# For slices normal to the left-right, anterior-posterior and inferior-superior axis, codes that end in that axis.
AXIS_CODES = ("PSL", "LSP", "LPS")
AXIAL = 2
# A scan has thick slices if its largest spacing is at least this multiple of the next.
MIN_THICKNESS_RATIO = 1.5


def find_slice_axis(affine: np.ndarray) -> int:
    """Return the voxel axis along which the scan with `affine` has thick slices, or else its most axial one."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if spacing.max() >= MIN_THICKNESS_RATIO * np.median(spacing):
        return int(spacing.argmax())
    return int(np.argmax(io_orientation(affine)[:, 0] == AXIAL))


def find_slice_direction(affine: np.ndarray) -> int:
    """Return the index into `AXIS_CODES` of the body axis that is nearest to `find_slice_axis(affine)`."""
    return int(io_orientation(affine)[find_slice_axis(affine), 0])


class AcquiredPlaneOrientationd(MapTransform, InvertibleTransform):
    """An `Orientationd` that puts each scan's slice axis last. Trained bundles name this class.

    Args:
        keys: The key of the image.
    """

    def __init__(self, keys: str) -> None:
        super().__init__(keys)
        self._orientations = [Orientationd(keys, axcodes=codes, labels=None) for codes in AXIS_CODES]

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Reorient the image in `data`."""
        affine = data[self.keys[0]].affine.cpu().numpy()
        return self._orientations[find_slice_direction(affine)](data)

    def inverse(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Restore the original orientation of the image in `data`."""
        transform_id = data[self.keys[0]].applied_operations[-1][TraceKeys.ID]
        orientations_by_id = {id(orientation.ornt_transform): orientation for orientation in self._orientations}
        # After a copy to another process, MONAI no longer checks the identity, and any of them will do.
        return orientations_by_id.get(transform_id, self._orientations[AXIAL]).inverse(data)
