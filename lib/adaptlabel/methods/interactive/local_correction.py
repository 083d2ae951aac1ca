"""Local corrections: a click or stroke relabels the region that it touches, without a network pass.

Distances are in pixels, which here means multiples of the scan's finest spacing.
"""

import numpy as np
from pydantic import Field
from scipy import ndimage, sparse, spatial

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.scan import Mask, Scan
from adaptlabel.utils.config import BaseConfig

HISTOGRAM_BIN_COUNT = 48
HISTOGRAM_SIGMA = 1.5
# Added to each bin's frequency. It bounds the odds at rare intensities.
MIN_BIN_FREQUENCY = 0.002


class CorrectionConfig(BaseConfig):
    """The extent of a correction."""

    radius: float = Field(default=18, gt=0, description="Geodesic radius parallel to the mask's border, in pixels.")
    max_radius: float = Field(default=40, gt=0, description="Geodesic radius in any direction, in pixels.")
    thickness_factor: float = Field(
        default=1.8, gt=0, description="The radius is at most this multiple of the thinner structure's half-width."
    )
    default_half_width: float = Field(
        default=5, gt=0, description="That of a structure which the mask lacks, in pixels."
    )
    border_exponent: float = Field(
        default=1.5, ge=0, description="Exponent with which the radius grows toward the new label, and falls beyond."
    )
    max_border_factor: float = Field(default=4, ge=1, description="The greatest factor by which it grows.")
    intensity_tolerance: float = Field(
        default=1, gt=0, description="The difference that doubles a path's length, in local standard deviations."
    )
    likelihood_exponent: float = Field(
        default=0.35, ge=0, description="Exponent with which the radius follows an intensity's odds of the new label."
    )
    unseen_slice_factor: float = Field(
        default=0.75, gt=0, le=1, description="Scales the radius in the slices that the click or stroke does not touch."
    )
    statistics_radius: int = Field(default=14, ge=1, description="Radius of that local region, in pixels.")
    smoothing_sigma: float = Field(default=0.7, ge=0, description="In-plane smoothing of the image, in voxels.")
    max_point_count: int = Field(default=2000, ge=1, description="More changed points than this are taken as exact.")
    max_stroke_count: int = Field(default=64, ge=1, description="So are more separate clicks or strokes than this.")
    max_stroke_size: int | None = Field(default=None, ge=1, description="So are more adjacent points than this.")


# A request may hold dozens of answers. On a fair mask, this shorter reach gains as much Dice in a third of the time.
# An answer that is larger than a question's box is an outline, whose border the annotator has chosen.
ANSWER_CONFIG = CorrectionConfig(radius=12, max_radius=24, max_stroke_size=121)


def apply_correction(
    mask: Mask,
    correction: Annotations,
    scan: Scan,
    *,
    protected: Annotations | None = None,
    config: CorrectionConfig | None = None,
) -> Mask:
    """Return a copy of `mask` in which the similar tissue around each point of `correction` has that point's label.

    Only voxels that had the same label as the point change.

    Args:
        mask: Label values, shape (I, J, K).
        correction: The points. One that already has its label changes nothing. An absent label is removed.
        scan: The image, on the same grid.
        protected: Earlier annotations, whose voxels only a point of `correction` itself may change.
        config: Hyperparameters.
    """
    config = config or CorrectionConfig()
    correction = correction.keep_latest()
    fixed_points = Annotations.concatenate([protected or Annotations(), correction]).points
    spacing = scan.spacing / scan.spacing.min()
    result = mask.copy(order="K")
    for stroke in _split_strokes(mask, correction, config):
        box, origin = _get_box(stroke.points, config.max_radius / spacing)
        new_label = int(stroke.labels[0])
        is_candidate = mask[box] == mask[*stroke.points[0]]
        local_points = fixed_points - origin
        is_inside = ((local_points >= 0) & (local_points < is_candidate.shape)).all(axis=1)
        is_candidate[*local_points[is_inside].T] = False

        seeds = stroke.points - origin
        is_candidate[*seeds.T] = True
        image = _smooth_in_plane(scan.voxels[box], spacing, config.smoothing_sigma)
        local_box, _ = _get_box(seeds, config.statistics_radius / spacing)
        odds = _compute_label_odds(image, mask[box], local_box, int(mask[*stroke.points[0]]), new_label)
        radii = _compute_radii(mask[box], odds, seeds, new_label, spacing, config)
        costs = _compute_costs(image, local_box, seeds, config)
        distances = _compute_geodesic_distances(costs, is_candidate, seeds, spacing, float(radii.max()))
        is_seed = distances == 0
        result[box][ndimage.binary_propagation(is_seed, mask=distances < radii)] = new_label
    return correction.apply_to_mask(result)


def _split_strokes(mask: Mask, correction: Annotations, config: CorrectionConfig) -> list[Annotations]:
    """Group the points that change `mask` into adjacent ones with the same old and new label."""
    is_changed = mask[*correction.points.T] != correction.labels
    if np.count_nonzero(is_changed) > config.max_point_count:
        return []
    if config.max_stroke_size is not None and is_changed.any():
        _, group_indices = _group_adjacent_points(correction.points)
        is_changed &= np.bincount(group_indices)[group_indices] <= config.max_stroke_size
    changes = correction[is_changed]
    if len(changes) == 0:
        return []
    # With the doubled labels as two more coordinates, points that differ in either are never adjacent.
    labels = np.column_stack([mask[*changes.points.T], changes.labels]).astype(int)
    stroke_count, stroke_indices = _group_adjacent_points(np.column_stack([changes.points, 2 * labels]))
    if stroke_count > config.max_stroke_count:
        return []
    return [changes[stroke_indices == stroke_index] for stroke_index in range(stroke_count)]


def _group_adjacent_points(coordinates: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of connected groups among the integer `coordinates`, and each point's group index."""
    pairs = spatial.KDTree(coordinates).query_pairs(1, p=np.inf, output_type="ndarray")
    adjacency = sparse.coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(len(coordinates), len(coordinates)))
    return sparse.csgraph.connected_components(adjacency, directed=False)


def _get_box(points: np.ndarray, margins: np.ndarray) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return the index and the origin of the bounding box of `points`, extended by `margins` voxels."""
    origin = (points.min(axis=0) - margins.astype(int)).clip(0)
    return tuple(map(slice, origin, points.max(axis=0) + margins.astype(int) + 1)), origin


def _get_slice_axis(spacing: np.ndarray) -> int:
    """Return the axis with the greatest spacing, or the last of several."""
    return 2 - int(spacing.round(2)[::-1].argmax())


def _compute_radii(
    mask: Mask, odds: np.ndarray, seeds: np.ndarray, new_label: int, spacing: np.ndarray, config: CorrectionConfig
) -> np.ndarray:
    """Return the geodesic distance under which each voxel changes.

    An error is mostly a layer along the border of the right label, and the annotator clicks inside it. So the voxels
    between the click and that border are probably wrong too, and those beyond the click probably are not. The radius
    also grows with the `odds` of the new label. Errors differ from slice to slice, so it shrinks in the other slices.
    """
    label_values = {int(mask[*seeds[0]]), new_label} - {0}
    regions = [region for value in label_values if (region := mask == value).any()]
    half_widths = [_compute_half_width(region, _get_slice_axis(spacing)) for region in regions]
    radius = min(config.radius, config.thickness_factor * min(half_widths, default=config.default_half_width))
    factors = np.ones(mask.shape)
    if (mask == new_label).any():
        border_distances = ndimage.distance_transform_edt(mask != new_label, spacing) + 1
        factors = (border_distances[*seeds.T].max() / border_distances) ** config.border_exponent
    slice_axis = _get_slice_axis(spacing)
    is_seen = np.isin(np.indices(mask.shape, sparse=True)[slice_axis], seeds[:, slice_axis])
    slice_factors = np.where(is_seen, 1, config.unseen_slice_factor)
    radii = radius * np.minimum(factors, config.max_border_factor) * odds**config.likelihood_exponent * slice_factors
    return np.minimum(radii, config.max_radius)


def _compute_label_odds(
    image: np.ndarray, mask: Mask, local_box: tuple[slice, ...], old_label: int, new_label: int
) -> np.ndarray:
    """Return how much more frequent each voxel's intensity is in `new_label` than in `old_label` in `local_box`."""
    local_image = image[local_box]
    local_mask = mask[local_box]
    if not (local_mask == new_label).any():
        return np.ones(image.shape)
    bin_edges = np.linspace(local_image.min(), local_image.max(), HISTOGRAM_BIN_COUNT + 1)
    bin_indices = np.digitize(image, bin_edges[1:-1])

    def compute_frequencies(label_value: int) -> np.ndarray:
        counts = np.bincount(bin_indices[local_box][local_mask == label_value], minlength=HISTOGRAM_BIN_COUNT)
        return ndimage.gaussian_filter1d(counts / counts.sum(), HISTOGRAM_SIGMA) + MIN_BIN_FREQUENCY

    return (compute_frequencies(new_label) / compute_frequencies(old_label))[bin_indices]


def _compute_half_width(region: np.ndarray, slice_axis: int) -> float:
    """Return the radius in voxels of the largest disk inside the largest cross-section of `region`."""
    sections = np.moveaxis(region, slice_axis, 0)
    largest_section = sections[sections.sum(axis=(1, 2)).argmax()]
    return float(ndimage.distance_transform_edt(np.pad(largest_section, 1)).max())


def _smooth_in_plane(image: np.ndarray, spacing: np.ndarray, sigma: float) -> np.ndarray:
    sigmas = np.full(3, sigma)
    sigmas[_get_slice_axis(spacing)] = 0
    return ndimage.gaussian_filter(image.astype(np.float32), sigmas)


def _compute_costs(
    image: np.ndarray, local_box: tuple[slice, ...], seeds: np.ndarray, config: CorrectionConfig
) -> np.ndarray:
    """Return each voxel's cost per unit of path length, which is 1 at the intensity of `seeds`."""
    tolerance = config.intensity_tolerance * max(float(image[local_box].std()), 1e-12)
    return 1 + ((image - np.median(image[*seeds.T])).astype(float) / tolerance) ** 2


def _compute_geodesic_distances(
    costs: np.ndarray, is_candidate: np.ndarray, seeds: np.ndarray, spacing: np.ndarray, limit: float
) -> np.ndarray:
    """Return the length of the cheapest 6-connected path of candidates from `seeds`, or infinity beyond `limit`."""
    # No cost is under 1, so a voxel whose Manhattan distance exceeds the limit need not be in the graph.
    axis_distances = [
        np.abs(indices - indices.clip(low, high)) * step
        for indices, low, high, step in zip(
            np.indices(costs.shape, sparse=True), seeds.min(axis=0), seeds.max(axis=0), spacing, strict=True
        )
    ]
    is_node = is_candidate & (sum(axis_distances) <= limit)
    node_indices = np.arange(costs.size).reshape(costs.shape)
    starts, ends, lengths = [], [], []
    for axis in range(3):
        lower = (slice(None),) * axis + (slice(None, -1),)
        upper = (slice(None),) * axis + (slice(1, None),)
        is_edge = is_node[lower] & is_node[upper]
        starts.append(node_indices[lower][is_edge])
        ends.append(node_indices[upper][is_edge])
        lengths.append(spacing[axis] * (costs[lower][is_edge] + costs[upper][is_edge]) / 2)
    edges = (np.concatenate(starts), np.concatenate(ends))
    graph = sparse.csr_array((np.concatenate(lengths), edges), shape=(costs.size, costs.size))
    seed_nodes = node_indices[*seeds.T]
    distances = sparse.csgraph.dijkstra(graph, directed=False, indices=seed_nodes, limit=limit, min_only=True)
    return distances.reshape(costs.shape)
