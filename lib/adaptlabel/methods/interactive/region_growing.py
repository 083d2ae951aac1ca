"""A first shape for a class that the network does not detect: the similar tissue around each of its points."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from adaptlabel.methods.interactive.config import RegionGrowingConfig
from adaptlabel.methods.interactive.points import AnnotatedPoints
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.filters import downsample_2x
from adaptlabel.transforms.volume import PreprocessedVolume

IN_PLANE_CROSS = ndimage.generate_binary_structure(2, 1)[None]


def grow_regions(
    volume: PreprocessedVolume, points: AnnotatedPoints, is_seed: Tensor, config: RegionGrowingConfig
) -> Tensor:
    """Grow one region from the seeds of each cell and class.

    Args:
        volume: The scan.
        points: All annotations. Those of other classes limit a region.
        is_seed: Whether to grow from each point, shape (N,).
        config: Hyperparameters.

    Returns:
        Class indices in the regions and 0 elsewhere, shape (D, H, W).
    """
    image = volume.slices[:, 0].cpu().numpy()
    pixel_indices = points.pixel_indices.cpu().numpy()
    point_classes = points.class_indices.cpu().numpy()
    tolerance = config.intensity_tolerance * image[image >= image.mean()].std()
    spacing = volume.spacing / volume.spacing[1]

    point_groups = np.where(is_seed.cpu(), points.cell_keys.cpu().numpy() << 8 | point_classes, -1)
    groups = np.unique(point_groups[point_groups >= 0])
    label_map = np.zeros(image.shape, np.uint8)
    for group in groups[:: 1 + len(groups) // config.max_seed_count]:
        class_index = group & 255
        seeds = pixel_indices[point_groups == group]
        other_points = pixel_indices[point_classes != class_index]
        box, region = _grow_region(image, seeds, other_points, spacing, tolerance, config)
        label_map[box][region] = class_index
    return torch.from_numpy(label_map).to(points.coordinates.device)


def add_regions(pseudo_labels: ClassMaps, regions: Tensor, weight: float) -> ClassMaps:
    """Return `pseudo_labels`, shape (D, C, h, w), replaced by the classes of `regions`, (D, H, W), at `weight`."""

    def add_to_slab(labels: Tensor, region_slab: Tensor) -> Tensor:
        fractions = torch.zeros_like(labels)
        for class_index in region_slab[region_slab > 0].unique().tolist():
            fractions[:, class_index] = downsample_2x((region_slab == class_index).float())
        return labels * (1 - fractions.sum(1, keepdim=True)) + weight * fractions

    return pseudo_labels.map(add_to_slab, regions)


def _grow_region(
    image: np.ndarray,
    seeds: np.ndarray,
    other_points: np.ndarray,
    spacing: np.ndarray,
    tolerance: float,
    config: RegionGrowingConfig,
) -> tuple[tuple[slice, ...], np.ndarray]:
    """Return what is connected to `seeds`, has their intensity, and is not nearer to similar `other_points`."""
    center = seeds[len(seeds) // 2]
    radii = (config.radius / spacing).astype(int)
    low = (center - radii).clip(0)
    high = np.minimum(center + radii + 1, image.shape)
    box = tuple(map(slice, low, high))
    is_similar = np.abs(image[box] - np.median(image[*seeds.T])) < tolerance

    seed_distances = _compute_distances(is_similar.shape, seeds - low, spacing)
    is_near = seed_distances < config.radius
    competitors = other_points[((other_points >= low) & (other_points < high)).all(axis=1)] - low
    competitors = competitors[is_similar[*competitors.T]]
    if len(competitors):
        is_near &= seed_distances < _compute_distances(is_similar.shape, competitors, spacing)

    # Erosion cuts the thin bridges through which a region would leak into adjacent structures.
    core = ndimage.binary_erosion(is_similar & is_near, IN_PLANE_CROSS)
    core[*(center - low)] = True
    component_map, _ = ndimage.label(core)
    component = component_map == component_map[*(center - low)]
    return box, ndimage.binary_dilation(component, IN_PLANE_CROSS, config.dilation_count) & is_near


def _compute_distances(shape: tuple[int, ...], points: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    is_unmarked = np.ones(shape, bool)
    is_unmarked[*points.T] = False
    return ndimage.distance_transform_edt(is_unmarked, spacing)
