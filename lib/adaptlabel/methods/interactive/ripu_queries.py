"""Queries as ODES selects them: by region impurity and prediction uncertainty (RIPU), on slices ranked by BN-KL."""

import math

import torch

from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.domain_shift import compute_slice_shifts
from adaptlabel.methods.interactive.config import AcquisitionConfig
from adaptlabel.methods.odes.acquisition import compute_patch_scores, select_top_patches
from adaptlabel.methods.odes.budget import compute_slice_budget
from adaptlabel.models.network import NetworkRunner
from adaptlabel.ops.compact_maps import ClassMaps


def select_ripu_queries(
    network: NetworkRunner,
    case: CaseInput,
    logits: ClassMaps,
    generator: torch.Generator,
    config: AcquisitionConfig,
    query_count: int,
) -> list[QueryPatch]:
    """Return the best patches of the most shifted slices, without those that contain an annotation.

    Args:
        network: A copy of the source network, against whose statistics the slices are ranked.
        case: The scan and its annotations.
        logits: Its prediction, shape (D, C, H, W).
        generator: Source of the ranking's augmentation.
        config: Hyperparameters.
        query_count: The greatest number of queries.
    """
    volume = case.volume
    shifts = compute_slice_shifts(network, volume.slices, generator, view_count=config.ripu_view_count)
    slice_count = compute_slice_budget(config.ripu_slice_percent, len(shifts))
    slice_indices = shifts.argsort(descending=True, stable=True)[:slice_count]
    annotated_mask = case.annotations.build_annotated_mask(volume.shape)
    # Each annotated patch can overlap four others.
    candidate_count = query_count + min(4 * math.ceil(len(case.annotations) / config.patch_size**2), 16 * query_count)

    scored_patches: list[tuple[float, QueryPatch]] = []
    for slice_index in slice_indices.split(1):
        probabilities = volume.resample_slices_to_field(logits[slice_index]).softmax(1)
        scores = compute_patch_scores(probabilities, config.patch_size)
        coordinates = select_top_patches(scores, candidate_count, config.patch_size)
        patch_scores = scores[*coordinates.T].tolist()
        coordinates[:, 0] = slice_index
        patches = volume.build_query_patches(volume.find_field_voxels(coordinates), patch_size=config.patch_size)
        scored_patches += zip(patch_scores, patches, strict=True)
    scored_patches.sort(key=lambda scored_patch: -scored_patch[0])
    return [patch for _, patch in scored_patches if not annotated_mask[patch.region].any()][:query_count]
