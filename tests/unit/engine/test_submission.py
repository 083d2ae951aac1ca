import numpy as np
import pytest
from numpy.testing import assert_array_equal

from adaptlabel.data.query_patch import QueryPatch, draw_frames
from adaptlabel.engine.submission import interpret_submission
from adaptlabel.io.viewer_segmentation import ViewerSegmentation
from adaptlabel.storage.served_mask_store import ServedMask

SHAPE = (20, 20, 3)
PATCH = QueryPatch.from_center((10, 10, 1), patch_size=5, slice_axis=2, shape=SHAPE)
FRAMES = draw_frames([PATCH], SHAPE, 2)


@pytest.fixture
def mask():
    mask = np.zeros(SHAPE, np.uint8)
    mask[4:16, 4:16] = 1
    return mask


def submit_with_frames(edited_mask, served_masks):
    segmentation = ViewerSegmentation(edited_mask * ~FRAMES, FRAMES, FRAMES, FRAMES, np.zeros(SHAPE, bool))
    return interpret_submission(segmentation, served_masks, 2, fully_annotated=False)


def test_frames_leave_no_holes(mask):
    assert_array_equal(submit_with_frames(mask, [ServedMask(mask, [PATCH])]).mask, mask)


def test_untouched_mask_holds_no_annotations(mask):
    assert not submit_with_frames(mask, [ServedMask(mask, [PATCH])]).annotations


def test_edit_inside_patch_confirms_whole_patch(mask):
    edited_mask = mask.copy()
    edited_mask[PATCH.center] = 0

    assert_array_equal(submit_with_frames(edited_mask, [ServedMask(mask, [PATCH])]).annotations.points, PATCH.points)


def test_edit_continues_under_frame(mask):
    edited_mask = mask.copy()
    edited_mask[:, :, 1] = 0

    assert_array_equal(submit_with_frames(edited_mask, [ServedMask(mask, [PATCH])]).mask, edited_mask)


def test_most_similar_served_mask_is_base(mask):
    served_masks = [ServedMask(mask * 2, version_id=2), ServedMask(mask, [PATCH], version_id=1)]

    assert submit_with_frames(mask, served_masks).version_id == 1
