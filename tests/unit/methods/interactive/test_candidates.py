from itertools import combinations

import numpy as np
import pytest
import torch

from adaptlabel.data.annotations import Annotations
from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.candidates import build_candidate_outlines
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.transforms.volume import PreprocessedVolume

SHAPE = (3, 96, 96)
CENTER = (1, 40, 40)
ORGAN = 7
NEIGHBOR = 9
_, ROWS, COLUMNS = np.indices(SHAPE)
DISTANCES = np.hypot(ROWS - 40, COLUMNS - 40)
# The image shows a disk of radius 14, of which the network finds the inner 8 pixels.
IMAGE_DISK = DISTANCES < 14
ORGAN_LOGITS = 0.7 * (8 - DISTANCES)
ABSENT_LOGITS = np.full(SHAPE, -20.0)


def build_outlines(
    organ_logits=ORGAN_LOGITS, neighbor_logits=ABSENT_LOGITS, annotations=None, center=CENTER, zoom=1, margin=0
):
    """Return the outlines and the mask. The scan has `zoom` voxels a pixel, and `margin` rows outside the field."""
    annotations = annotations or Annotations()
    to_slices = np.diag([1, 1 / zoom, 1 / zoom, 1])
    to_slices[1, 3] = -margin / zoom
    shape = (3, 96 * zoom + margin, 96 * zoom)
    slices = torch.tensor(IMAGE_DISK[:, None]).float()
    volume = PreprocessedVolume(slices, to_slices, shape, np.array([5.0, 1, 1]), values=(0, ORGAN, NEIGHBOR))
    logits = torch.tensor(np.stack([np.zeros(SHAPE), organ_logits, neighbor_logits], axis=1)).float()
    mask = annotations.apply_to_mask(volume.compute_mask(logits))
    patch = QueryPatch.from_center(center, patch_size=5, slice_axis=0, shape=shape)
    return build_candidate_outlines(CaseInput("scan", volume, annotations), ClassMaps(logits), mask, patch), mask


def list_regions(outlines, mask):
    return [answer.apply_to_mask(mask)[1] == outlines.label_value for answer in outlines.alternatives]


def test_most_probable_class_is_asked():
    outlines, _ = build_outlines(ABSENT_LOGITS, ORGAN_LOGITS)

    assert outlines.label_value == NEIGHBOR


def test_absent_class_is_not_asked():
    outlines, _ = build_outlines(annotations=Annotations(absent=frozenset({ORGAN})))

    assert outlines.label_value == NEIGHBOR


def test_as_drawn_changes_nothing():
    outlines, mask = build_outlines()

    assert np.array_equal(outlines.as_drawn.apply_to_mask(mask), mask)


def test_first_alternative_removes_class():
    assert not list_regions(*build_outlines())[0].any()


def test_alternative_follows_image_edge():
    error_counts = [np.sum(region != IMAGE_DISK[1]) for region in list_regions(*build_outlines())]

    assert min(error_counts) < 0.1 * IMAGE_DISK[1].sum()


def test_alternative_fills_slice_from_neighbors():
    organ_logits = 3 * ORGAN_LOGITS
    organ_logits[1] = -5
    expected = ORGAN_LOGITS[0] > 0

    error_counts = [np.sum(region != expected) for region in list_regions(*build_outlines(organ_logits))]

    assert min(error_counts) < 0.1 * expected.sum()


def test_alternative_removes_only_queried_component():
    island_logits = 4 - np.hypot(ROWS - 60, COLUMNS - 60)

    regions = list_regions(*build_outlines(np.maximum(ORGAN_LOGITS, island_logits), center=(1, 60, 60)))

    assert any(np.array_equal(region, ORGAN_LOGITS[1] > 0) for region in regions)


def test_removed_voxels_get_next_class():
    outlines, mask = build_outlines(neighbor_logits=ORGAN_LOGITS - 1)

    assert outlines.alternatives[0].apply_to_mask(mask)[CENTER] == NEIGHBOR


def test_alternatives_ascend_by_area():
    areas = [region.sum() for region in list_regions(*build_outlines())]

    assert len(areas) == 5
    assert areas == sorted(areas)


def test_outlines_differ_visibly():
    outlines, mask = build_outlines()
    regions = [mask[1] == ORGAN, *list_regions(outlines, mask)]

    assert min(np.sum(first != second) for first, second in combinations(regions, 2)) > 20


def test_only_disputed_voxels_are_labeled():
    outlines, mask = build_outlines()
    regions = [mask[1] == ORGAN, *list_regions(outlines, mask)]

    is_labeled = outlines.alternatives[-1].build_annotated_mask(mask.shape)

    assert is_labeled.sum() == is_labeled[1].sum()
    assert np.array_equal(is_labeled[1], np.any(regions, axis=0) & ~np.all(regions, axis=0))


def test_annotated_voxels_are_left_out():
    annotations = Annotations(np.array([[1, 40, 45], [1, 40, 50]]), np.array([ORGAN, 0], np.uint8))

    outlines, _ = build_outlines(annotations=annotations)

    assert not Annotations.concatenate(outlines.alternatives).find_annotated(annotations.points).any()


def test_outlines_scale_with_scan_resolution():
    coarse_areas = [region.sum() for region in list_regions(*build_outlines())]

    fine_areas = [region.sum() for region in list_regions(*build_outlines(center=(1, 80, 80), zoom=2))]

    assert max(fine_areas) == pytest.approx(4 * max(coarse_areas), rel=0.1)


def test_voxels_outside_field_of_view_are_left_out():
    outlines, _ = build_outlines(np.roll(ORGAN_LOGITS, -38, axis=1), center=(1, 22, 40), margin=20)

    assert Annotations.concatenate(outlines.alternatives).points[:, 1].min() == 20


def test_query_outside_field_of_view_has_no_outlines():
    outlines, _ = build_outlines(center=(1, 10, 40), margin=20)

    assert outlines is None


@pytest.mark.parametrize("center", [(0, 0, 0), (2, 95, 95)])
def test_window_is_clipped_to_scan(center):
    outlines, _ = build_outlines(center=center)

    assert center in outlines.window.box


def test_window_shrinks_to_small_outlines():
    outlines, _ = build_outlines(4 * (3 - np.hypot(ROWS - 70, COLUMNS - 70)), center=(1, 70, 70))

    assert outlines.window.contains(outlines.as_drawn.points).all()
    assert len(outlines.window.points) < 30**2
