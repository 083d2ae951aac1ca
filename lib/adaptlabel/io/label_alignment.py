"""Moving a label to its scan's grid. Voxels are reordered, never interpolated."""

import math
from collections.abc import Iterator
from dataclasses import replace

import nibabel
import numpy as np
from scipy import ndimage

from adaptlabel.data.scan import LPS_RAS, Scan
from adaptlabel.io.images import is_same_grid
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_shape

AXIS_TOLERANCE = 1e-3
OFFSET_TOLERANCE_VOXELS = 0.05
# Splitting voxels moves a border by a fraction of one, which changes the labeled volume.
SPLIT_VOLUME_TOLERANCE = 0.05
# How much better than the alternative a label must fit the image to confirm its header's reversed axes.
MIN_FIT_RATIO = 1.25


def align_label(label: Scan, scan: Scan, subject: str, *, may_be_cropped: bool) -> np.ndarray:
    """Return the voxels of `label` that lie at the world positions of the voxels of `scan`.

    The label may have permuted or reversed axes, another extent, or split voxels. It may follow the position that ITK
    reads from the scan's file, or the original slices of a resampled series.

    Args:
        label: A 3D image of integers.
        scan: The image that `label` belongs to.
        subject: Names the label in error messages.
        may_be_cropped: Whether the label comes from a tool that crops. Otherwise another size with the same first
            voxel is refused, since that is how another scan's label looks when all origins are 0.

    Returns:
        An array of the shape of `scan` and the data type of `label`.

    Raises:
        InputError: If the voxels of `label` are not those of `scan`.
    """
    grids = list(_list_grids(label, scan))
    for grid in grids:
        if is_same_grid(label, grid):
            return _move_to_scan(label.voxels, grid, scan)
    # A grid with the label's whole extent is certain, whereas a cropped label may fit several.
    for grid in sorted(grids, key=lambda grid: not _has_same_center(label, grid)):
        shares_first_voxel = np.allclose(label.affine, grid.affine, atol=AXIS_TOLERANCE)
        if may_be_cropped or not shares_first_voxel:
            voxels = _reorder_voxels(label, grid)
            if voxels is not None:
                return _move_to_scan(voxels, grid, scan)
    voxels = _reverse_axes_in_place(label, scan)
    if voxels is not None:
        return voxels
    raise InputError(
        f"{subject} is on another grid than its image: its voxels ({_describe_grid(label)}) do not coincide with the "
        f"image's ({_describe_grid(scan)}). Export it with the image as reference volume, or resample it."
    )


def _list_grids(label: Scan, scan: Scan) -> Iterator[Scan]:
    """Yield each grid on which a tool may have shown `scan`, the likeliest for `label` first."""
    header = label.header
    is_from_itk = not isinstance(header, nibabel.Nifti1Header) or header["qform_code"] == header["sform_code"] == 1
    itk_grids = [] if scan.itk_affine is None else [replace(scan, affine=scan.itk_affine)]
    yield from [*itk_grids, scan] if is_from_itk else [scan, *itk_grids]
    geometry = scan.slice_geometry
    if geometry and geometry.is_resampled:
        placeholder = np.broadcast_to(0, geometry.original_shape)
        sheared_affine = geometry.original_affine
        # ITK cannot hold a shear. It stacks the slices along their normal, a perpendicular or a slanted gap apart.
        stacked_affine = geometry.get_slice_affine(0)
        slanted_affine = stacked_affine.copy()
        slanted_affine[:3, 2] = geometry.normal * np.linalg.norm(sheared_affine[:3, 2])
        for affine in (sheared_affine, stacked_affine, slanted_affine):
            yield Scan(placeholder, LPS_RAS @ affine)


def _move_to_scan(voxels: np.ndarray, grid: Scan, scan: Scan) -> np.ndarray:
    is_on_original_slices = grid.slice_geometry is None
    return scan.slice_geometry.resample_mask(voxels) if scan.slice_geometry and is_on_original_slices else voxels


def _has_same_center(label: Scan, grid: Scan) -> bool:
    label_center, grid_center = (image.affine @ [*(np.array(image.shape) - 1) / 2, 1] for image in (label, grid))
    return np.allclose(label_center, grid_center, atol=OFFSET_TOLERANCE_VOXELS * grid.spacing.min())


def _reorder_voxels(label: Scan, grid: Scan) -> np.ndarray | None:
    """Return the voxels of `label` on `grid`, or None if they do not coincide or some would be lost."""
    grid_to_label = np.linalg.inv(label.affine) @ grid.affine
    steps = grid_to_label[:3, :3].round()
    if np.abs(grid_to_label[:3, :3] - steps).max() > AXIS_TOLERANCE or np.count_nonzero(steps) != 3:
        return None
    split_counts = np.abs(steps).sum(axis=1)
    corner = grid_to_label[:3, 3] - (split_counts - 1) / 2
    if np.abs(corner - corner.round()).max() > OFFSET_TOLERANCE_VOXELS:
        return None
    voxels = ndimage.affine_transform(label.voxels, steps, corner.round(), grid.shape, order=0, mode="grid-constant")
    tolerance = SPLIT_VOLUME_TOLERANCE if split_counts.prod() > 1 else 0
    labeled_count = np.count_nonzero(voxels) * split_counts.prod()
    return voxels if math.isclose(labeled_count, np.count_nonzero(label.voxels), rel_tol=tolerance) else None


def _reverse_axes_in_place(label: Scan, scan: Scan) -> np.ndarray | None:
    """Return the voxels of a label whose header reverses axes but keeps the scan's origin, if the image confirms that.

    Such a label lies beside its scan. nibabel's `slicer[:, ::-1]` writes one with reversed voxels, and editing only
    the header writes one with unchanged voxels. The header is believed if the reversed voxels fit clearly better.
    """
    signs = np.sign(np.sum(label.affine[:3, :3] * scan.affine[:3, :3], axis=0))
    if not is_same_grid(replace(label, affine=label.affine * [*signs, 1]), scan):
        return None
    reversed_voxels = np.flip(label.voxels, tuple(np.flatnonzero(signs < 0)))
    reversed_contrast, reversed_spread = _measure_fit(reversed_voxels, scan.voxels)
    unchanged_contrast, unchanged_spread = _measure_fit(label.voxels, scan.voxels)
    if reversed_contrast > MIN_FIT_RATIO * unchanged_contrast and unchanged_spread > MIN_FIT_RATIO * reversed_spread:
        return reversed_voxels
    return None


def _measure_fit(label_map: np.ndarray, intensities: np.ndarray) -> tuple[float, float]:
    """Return the mean intensity step across the borders in `label_map`, and the mean spread within its classes."""
    steps = []
    for axis in range(3):
        is_border = np.diff(label_map, axis=axis) != 0
        steps.append(np.abs(np.diff(intensities.astype(np.float32), axis=axis)[is_border]))
    all_steps = np.concatenate(steps)
    if not all_steps.size:
        return 0.0, 0.0
    spreads = [intensities[label_map == value].std() for value in np.unique(label_map[label_map != 0])]
    return float(all_steps.mean()), float(np.mean(spreads))


def _describe_grid(image: Scan) -> str:
    spacing = " x ".join(f"{size:.4g}" for size in image.spacing)
    axis_codes = "".join(code or "?" for code in nibabel.aff2axcodes(image.affine))
    origin = ", ".join(f"{coordinate:.1f}" for coordinate in image.affine[:3, 3])
    return f"{format_shape(image.shape)} of {spacing} mm, axes {axis_codes}, origin {origin}"
