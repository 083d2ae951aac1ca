"""Choosing among a question's candidate outlines."""

import numpy as np
import pytest
from playwright.sync_api import expect

from e2e.review_page.support import LIVER, list_annotations, read_canvas

BOX_VOXEL_COUNT = 25


def count_stored_voxels(server, case_id):
    return sum(sum(annotation["point_counts"].values()) for annotation in list_annotations(server, case_id))


def get_class_name(review_page):
    return review_page.run_script("return app.classes.get(app.questions.outlines.labelValue).name")


def read_tiles(review_page):
    tile_count = len(review_page.read_alternatives()) + 1
    return [read_canvas(review_page, f"#candidates canvas >> nth={index}") for index in range(tile_count)]


def test_each_outline_has_its_own_picture(question_page):
    tiles = read_tiles(question_page)

    expect(question_page.page.locator("#candidates button:visible")).to_have_count(len(tiles))
    assert len({tile.tobytes() for tile in tiles}) == len(tiles) > 2


def test_key_shows_pictured_outline(question_page):
    key, picture = question_page.read_alternatives().popitem()
    expected = picture.apply_to_mask(question_page.read_mask())

    question_page.press(key)

    assert np.array_equal(question_page.read_mask(), expected)


def test_click_stores_pictured_outline(question_page, server, case_id):
    initial_mask = question_page.read_mask()
    expected = question_page.read_alternatives()["6"].apply_to_mask(initial_mask)
    is_changed = expected != initial_mask

    question_page.click("#candidates button >> nth=2")

    assert is_changed.any()
    assert np.array_equal(server.segment_case(case_id).mask[is_changed], expected[is_changed])


def test_space_confirms_disputed_voxels(question_page, server, case_id):
    mask = question_page.read_mask()
    pictures = question_page.read_alternatives().values()
    is_confirmed = np.any([picture.apply_to_mask(mask) != mask for picture in pictures], axis=0)
    is_confirmed[question_page.get_question().region] = True

    question_page.press("Space")

    assert count_stored_voxels(server, case_id) == is_confirmed.sum()


def test_space_confirms_only_edited_box(question_page, server, case_id):
    center = question_page.get_question().center
    question_page.page.locator("#class-list .row-button").nth(int(question_page.read_mask()[center] == 0)).click()
    question_page.drag(center)
    expect(question_page.page.locator("#prompt")).to_contain_text("inside the yellow box")

    question_page.press("Space")

    assert count_stored_voxels(server, case_id) == BOX_VOXEL_COUNT


def test_undo_removes_outline(question_page, server, case_id):
    initial_mask = question_page.read_mask()

    question_page.press("6", "u")

    assert np.array_equal(question_page.read_mask(), initial_mask)
    assert list_annotations(server, case_id) == []


def test_outline_keeps_later_stroke(question_page):
    initial_mask = question_page.read_mask()
    key, picture = question_page.read_alternatives().popitem()
    added_voxel = tuple(np.argwhere(picture.apply_to_mask(initial_mask) > initial_mask)[0])
    other_value = 1 + (picture.apply_to_mask(initial_mask)[added_voxel] == LIVER)
    question_page.press("b", "g", str(other_value))
    question_page.drag(added_voxel)

    question_page.press("q", key)

    assert question_page.read_mask()[added_voxel] == other_value


@pytest.mark.parametrize(("action", "expected"), [("Lock", "is locked"), ("Hide", "Nothing was answered")])
def test_protected_class_is_not_changed(question_page, server, case_id, action, expected):
    question_page.click(f"#class-list button[aria-label='{action} {get_class_name(question_page)}']")

    question_page.press("6")

    expect(question_page.page.locator("#message")).to_contain_text(expected)
    assert list_annotations(server, case_id) == []


def test_other_tools_hide_outlines(question_page):
    question_page.press("b")

    expect(question_page.page.locator("#candidates")).to_be_hidden()
