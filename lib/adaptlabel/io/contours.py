"""Polygons that enclose exactly the pixels of a 2D mask."""

import numpy as np
from contourpy import FillType, contour_generator
from scipy import ndimage


def trace_polygons(mask: np.ndarray) -> list[np.ndarray]:
    """Outline the regions of a boolean `mask`, shape (rows, columns).

    Polygons run along the pixels' edges, so they contain exactly the mask's pixel centers and have its area. Each hole
    is joined to its outline by a channel of zero width, which is DICOM's keyhole technique.

    Returns:
        (column, row) vertices of shape (N, 2) for each polygon. Pixel centers have integer coordinates.
    """
    if not mask.any():
        return []
    [(rows, columns)] = ndimage.find_objects(mask.astype(np.uint8))
    # At twice the resolution, every vertex of marching squares is nearest to one pixel corner.
    upsampled = np.pad(mask[rows, columns].repeat(2, axis=0).repeat(2, axis=1), 1)
    generator = contour_generator(z=upsampled, name="serial", fill_type=FillType.OuterOffset)
    polygons = []
    for vertices, ring_offsets in zip(*generator.filled(0.5, 1.5), strict=True):
        corners = np.rint((np.asarray(vertices) - 0.5) / 2).astype(int)
        outline, *holes = (_remove_repetitions(ring) for ring in np.split(corners, ring_offsets[1:-1]))
        for hole in sorted(holes, key=lambda ring: ring[:, 1].min()):
            outline = _join_hole(outline, hole)
        polygon = _remove_collinear(_remove_repetitions(outline))
        polygons.append(polygon + np.array([columns.start, rows.start]) - 0.5)
    return polygons


def _join_hole(outline: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Connect the top of `hole` to the nearest vertex of `outline` above it. Higher holes must be joined already."""
    hole = np.roll(hole, -hole[:, 1].argmin(), axis=0)
    column, row = hole[0]
    candidate_indices = np.flatnonzero((outline[:, 0] == column) & (outline[:, 1] <= row))
    join_index = candidate_indices[outline[candidate_indices, 1].argmax()]
    return np.concatenate([outline[: join_index + 1], hole, hole[:1], outline[join_index:]])


def _remove_repetitions(ring: np.ndarray) -> np.ndarray:
    return ring[(ring != np.roll(ring, 1, axis=0)).any(axis=1)]


def _remove_collinear(ring: np.ndarray) -> np.ndarray:
    incoming_directions = np.sign(ring - np.roll(ring, 1, axis=0))
    outgoing_directions = np.roll(incoming_directions, -1, axis=0)
    return ring[(incoming_directions != outgoing_directions).any(axis=1)]
