"""Figures of slices with a mask, the ground truth and the queries drawn in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from adaptlabel.data.colors import get_label_color
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.data.scan import Mask, Scan

MASK_OPACITY = 0.5
QUERY_COLOR = "#F0E442"
WHITE_PERCENTILE = 99.7
MIN_ZOOM_MARGIN = 12


class SliceLocation(NamedTuple):
    """One slice of a scan: the array axis normal to it, and its index on that axis."""

    axis: int
    slice_index: int

    @property
    def in_plane_axes(self) -> tuple[int, int]:
        """The array axes that are shown horizontally and vertically."""
        horizontal_axis, vertical_axis = (axis for axis in range(3) if axis != self.axis)
        return horizontal_axis, vertical_axis

    def extract(self, voxels: np.ndarray) -> np.ndarray:
        """Return this slice of `voxels`, shape (I, J, K), as image rows and columns."""
        return voxels.take(self.slice_index, self.axis).T


@dataclass(frozen=True)
class Overlay:
    """The content of one panel. `location` is an axis and a slice index."""

    title: str
    scan: Scan
    ground_truth: Mask | None
    mask: Mask
    location: tuple[int, int]
    query_patches: Sequence[QueryPatch] = ()


def escape_math(text: str) -> str:
    """Return `text` such that Matplotlib draws it literally. Names of cases and labels may contain dollar signs."""
    return text.replace("$", r"\$")


def get_plot_color(label_index: int) -> tuple[float, float, float]:
    """Return `get_label_color(label_index)` in Matplotlib's range, from 0 to 1."""
    red, green, blue = get_label_color(label_index)
    return red / 255, green / 255, blue / 255


def plot_overlays(rows: Sequence[Sequence[Overlay]], labels: Mapping[str, int]) -> Figure:
    """Draw a grid of panels, given as `rows` of equal length, with a legend of `labels`."""
    column_count = len(rows[0])
    width = max(3.6 * column_count, 6.5)
    height = 2.9 * len(rows) + (2.6 if column_count == 1 else 0.6)
    figure = Figure(figsize=(width, height), layout="constrained")
    panels = figure.subplots(len(rows), column_count, squeeze=False)
    for row_panels, row in zip(panels, rows, strict=True):
        for panel, overlay in zip(row_panels, row, strict=True):
            _draw_overlay(panel, overlay, labels)
    handles: list[Artist] = [
        Patch(color=get_plot_color(label_index), label=escape_math(name)) for label_index, name in enumerate(labels)
    ]
    if rows[0][0].ground_truth is not None:
        handles.append(Line2D([], [], color="white", label="ground truth"))
        handles.append(Patch(edgecolor=QUERY_COLOR, fill=False, label="question"))
    figure.legend(handles=handles, loc="outside lower center", ncols=6, facecolor="0.2", labelcolor="white", fontsize=9)
    return figure


def plot_saliency_change(
    scan: Scan, source_saliency: np.ndarray, augmented_saliency: np.ndarray, location: SliceLocation
) -> Figure:
    """Draw `source_saliency`, `augmented_saliency` and their difference over `scan` at `location`."""
    figure = Figure(figsize=(12, 3.4), layout="constrained")
    contents = [
        ("Saliency of the unaugmented scan", source_saliency, "inferno", 0),
        ("Under the best policy", augmented_saliency, "inferno", 0),
        ("Difference", augmented_saliency - source_saliency, "coolwarm", -1),
    ]
    body = scan.voxels > scan.voxels.mean()
    for panel, (title, heatmap, colormap, minimum) in zip(figure.subplots(1, 3), contents, strict=True):
        aspect = _draw_image(panel, scan, location, title)
        values = location.extract(heatmap)
        layer = panel.imshow(values, alpha=np.abs(values) ** 0.4, cmap=colormap, vmin=minimum, vmax=1, aspect=aspect)
        figure.colorbar(layer, shrink=0.8)
        _zoom_to_region(panel, scan, body, location)
    return figure


def select_display_slice(ground_truth: Mask, query_patches: Sequence[QueryPatch], axis: int) -> int:
    """Return the index on `axis` of the slice that shows the most of `ground_truth` and of `query_patches`."""
    areas = np.count_nonzero(np.moveaxis(ground_truth, axis, 0), axis=(1, 2))
    query_counts = np.bincount([patch.center[axis] for patch in query_patches], minlength=len(areas))
    return int(np.argmax((areas + 1) * (query_counts + 0.1)))


def _draw_image(panel: Axes, scan: Scan, location: SliceLocation, title: str) -> float:
    """Draw the gray-value slice, and return its pixel aspect ratio."""
    horizontal_axis, vertical_axis = location.in_plane_axes
    aspect = scan.spacing[vertical_axis] / scan.spacing[horizontal_axis]
    image = location.extract(scan.voxels)
    panel.imshow(image, cmap="gray", vmax=float(np.percentile(image, WHITE_PERCENTILE)), aspect=aspect)
    panel.set_title(escape_math(title), fontsize=10)
    panel.set_axis_off()
    return aspect


def _draw_overlay(panel: Axes, overlay: Overlay, labels: Mapping[str, int]) -> None:
    location = SliceLocation(*overlay.location)
    aspect = _draw_image(panel, overlay.scan, location, overlay.title)
    mask = location.extract(overlay.mask)
    colors = np.zeros((*mask.shape, 4))
    for label_index, label_value in enumerate(labels.values()):
        colors[mask == label_value] = (*get_plot_color(label_index), MASK_OPACITY)
    panel.imshow(colors, aspect=aspect, interpolation="nearest")
    ground_truth = np.zeros_like(overlay.mask) if overlay.ground_truth is None else overlay.ground_truth
    _draw_contours(panel, location.extract(ground_truth))
    for patch in overlay.query_patches:
        if patch.center[location.axis] == location.slice_index:
            _draw_query(panel, patch, location)
    _zoom_to_region(panel, overlay.scan, ground_truth, location)


def _draw_contours(panel: Axes, label_image: np.ndarray) -> None:
    if min(label_image.shape) < 2:
        return
    for label_value in np.unique(label_image[label_image > 0]):
        panel.contour(label_image == label_value, [0.5], colors="white", linewidths=0.7)


def _draw_query(panel: Axes, patch: QueryPatch, location: SliceLocation) -> None:
    low, high = np.array(patch.box)[:, location.in_plane_axes]
    width, height = high - low + 1
    panel.add_patch(Rectangle(tuple(low - 0.5), width, height, edgecolor=QUERY_COLOR, fill=False, linewidth=1.2))


def _zoom_to_region(panel: Axes, scan: Scan, region: np.ndarray, location: SliceLocation) -> None:
    """Also applies the radiological convention: the patient's right on the left, anterior at the top."""
    points = np.argwhere(region) if region.any() else np.array([[0, 0, 0], region.shape])
    horizontal_axis, vertical_axis = location.in_plane_axes
    for axis, set_limits in ((horizontal_axis, panel.set_xlim), (vertical_axis, panel.set_ylim)):
        low = points[:, axis].min()
        high = points[:, axis].max()
        margin = max(MIN_ZOOM_MARGIN, (high - low) // 6)
        limits = max(low - margin, 0) - 0.5, min(high + margin, region.shape[axis] - 1) + 0.5
        points_toward_ras = max(scan.affine[:3, axis], key=abs) > 0
        is_reversed = points_toward_ras == (axis == horizontal_axis)
        set_limits(limits[::-1] if is_reversed else limits)
