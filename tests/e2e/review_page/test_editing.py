"""The tools, undo and redo, and the lists of classes, edits and lesions."""

import numpy as np
import pytest
from playwright.sync_api import expect

from adaptlabel.data.annotations import Annotations
from adaptlabel.io.images import read_scan
from adaptlabel.methods.interactive.local_correction import apply_correction
from e2e.review_page.support import (
    LIVER_BLOCK,
    LIVER_ISLAND,
    PHANTOM_SHAPE,
    SPLEEN,
    SPLEEN_BLOCK,
    UNLABELED_BLOCK,
    create_phantom_label,
    list_annotations,
    read_label_file,
    set_name,
)


@pytest.fixture
def expected():
    return create_phantom_label()


def test_brush_changes_exactly_what_is_painted(phantom_page, server, phantom_id, expected):
    expected[43:56, 19:22, 3] = SPLEEN

    phantom_page.press("b", "2", "-")
    phantom_page.drag((44, 20, 3), (54, 20, 3))

    assert np.array_equal(phantom_page.read_mask(), expected)
    assert np.array_equal(server.segment_case(phantom_id).mask, expected)


def test_brush_is_round_in_millimeters(phantom_page):
    phantom_page.press("b", "2", "+", "+", "+", "p", "g")

    phantom_page.drag((50, 5, 3))

    columns, _, slices = np.nonzero(phantom_page.read_mask()[:, 5:6] == SPLEEN)
    assert np.ptp(columns) + 1 == 11
    assert np.ptp(slices) + 1 == 5


def test_sphere_brush_reaches_neighboring_slices(phantom_page):
    phantom_page.press("b", "2", "+")
    phantom_page.click("#brush-sphere")

    phantom_page.drag((50, 20, 3))

    assert np.flatnonzero(phantom_page.read_mask()[50, 20]).tolist() == [2, 3, 4]


def test_eraser_removes_labels(phantom_page, expected):
    expected[28:31, 19:22, 2] = 0

    phantom_page.press("e", "-")
    phantom_page.drag((29, 20, 2))

    assert np.array_equal(phantom_page.read_mask(), expected)


def test_outline_is_filled(phantom_page, expected):
    expected[43:51, 13:21, 2] = SPLEEN

    phantom_page.press("o", "2")
    phantom_page.drag((42.5, 12.5, 2), (50.5, 12.5, 2), (50.5, 20.5, 2), (42.5, 20.5, 2))

    assert np.array_equal(phantom_page.read_mask(), expected)


@pytest.mark.parametrize("label_value", [0, SPLEEN])
def test_relabel_changes_one_component(phantom_page, expected, label_value):
    expected[LIVER_ISLAND] = label_value

    phantom_page.press("r", str(label_value))
    phantom_page.drag((51, 51, 2))

    assert np.array_equal(phantom_page.read_mask(), expected)


def test_click_fixes_region(phantom_page, server, phantom_id, expected):
    click = Annotations(np.array([[20, 46, 2]]), np.array([SPLEEN], np.uint8))
    expected = apply_correction(expected, click, read_scan(server.studies / f"{phantom_id}.nii.gz"))

    phantom_page.press("f", "2")
    phantom_page.drag((20, 46, 2))

    mask = phantom_page.read_mask()
    assert np.sum(mask[UNLABELED_BLOCK] == SPLEEN) > 50
    assert np.array_equal(mask, expected)
    assert np.array_equal(server.segment_case(phantom_id).mask, mask)


def test_case_is_finished_by_keyboard_alone(phantom_page, server, phantom_id, expected):
    i, j, k = phantom_page.get_crosshair()
    expected[i + 7 : i + 10, j : j + 3, k + 1] = SPLEEN

    phantom_page.press("/", "s", "p", "Enter", "b", "-", "Shift+ArrowRight", "ArrowDown", "PageUp", "Space")
    phantom_page.approve()

    assert np.array_equal(read_label_file(server, phantom_id), expected)


def test_outline_by_keyboard(phantom_page):
    i, j, k = phantom_page.get_crosshair()

    phantom_page.press("o", "2", "Space", "Shift+ArrowRight", "Space", "Shift+ArrowDown", "Space", "Enter")

    assert phantom_page.read_mask()[i + 6, j + 2, k] == SPLEEN


def test_undo_needs_no_server(phantom_page, expected):
    phantom_page.press("b", "2")
    phantom_page.drag((20, 20, 2))
    phantom_page.page.context.set_offline(True)

    phantom_page.page.keyboard.press("Control+z")

    assert np.array_equal(phantom_page.read_mask(), expected)


def test_redo_stores_stroke_again(phantom_page, server, phantom_id):
    phantom_page.press("b", "2")
    phantom_page.drag((20, 20, 2))
    painted_mask = phantom_page.read_mask()

    phantom_page.press("u", "y")

    assert np.array_equal(phantom_page.read_mask(), painted_mask)
    assert np.array_equal(server.segment_case(phantom_id).mask, painted_mask)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_older_edit_can_be_removed(phantom_page, server, phantom_id, expected, is_reloaded):
    expected[20:23, 19:22, 2] = 0
    phantom_page.press("b", "2", "-")
    phantom_page.drag((20, 20, 2))
    phantom_page.press("e")
    phantom_page.drag((21, 20, 2))
    if is_reloaded:
        phantom_page.open(phantom_id)

    phantom_page.click("[data-tab=edits]")
    phantom_page.click("#annotation-list li:has-text('spleen') button:text('Remove')")

    assert np.array_equal(phantom_page.read_mask(), expected)
    assert len(list_annotations(server, phantom_id)) == 1


def test_edit_list_goes_to_edit(phantom_page):
    phantom_page.press("b", "2", "-", "-")
    phantom_page.drag((45, 20, 5))

    phantom_page.click("[data-tab=edits]")
    phantom_page.click("#annotation-list .row-button")

    assert phantom_page.get_crosshair() == (45, 20, 5)


def test_undo_after_name_change(question_page, server, case_id):
    question_page.press("2")
    set_name(question_page, "second name")

    question_page.press("u")

    expect(question_page.page.locator("#message")).to_have_text("Undid the answer.")
    assert list_annotations(server, case_id) == []


def test_undo_after_reload(question_page, server, case_id):
    question_page.press("2")
    question_page.open(case_id)

    question_page.press("u")

    assert list_annotations(server, case_id) == []


def test_nothing_to_undo_is_reported(question_page):
    question_page.press("u")

    expect(question_page.page.locator("#message")).to_contain_text("nothing to undo")


def test_absent_removes_class(phantom_page, server, phantom_id, expected):
    expected[SPLEEN_BLOCK] = 0

    phantom_page.click("#class-list li:has-text('spleen') button:text('Absent')")

    assert np.array_equal(phantom_page.read_mask(), expected)
    assert np.array_equal(server.segment_case(phantom_id).mask, expected)


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_absent_can_be_taken_back(phantom_page, phantom_id, expected, is_reloaded):
    phantom_page.click("#class-list li:has-text('spleen') button:text('Absent')")
    if is_reloaded:
        phantom_page.open(phantom_id)

    phantom_page.click("#class-list li:has-text('spleen') button:text('Restore')")

    assert np.array_equal(phantom_page.read_mask(), expected)


@pytest.mark.parametrize("protection", ["Lock", "Hide"])
def test_protected_class_is_not_edited(phantom_page, expected, protection):
    expected[30, 19:22, 2] = 0
    phantom_page.click(f"[aria-label='{protection} liver']")

    phantom_page.press("e", "-")
    phantom_page.drag((29, 20, 2))

    assert np.array_equal(phantom_page.read_mask(), expected)


def test_lesions_are_listed_with_size(phantom_page):
    phantom_page.click("[data-tab=lesions]")

    expect(phantom_page.page.locator("#lesion-list b")).to_have_text(["1. 32.0 mL", "2. 0.18 mL"])
    expect(phantom_page.page.locator("#lesion-list small")).to_have_text(["40 × 40 × 20 mm", "6 × 6 × 5 mm"])


def test_keys_step_through_lesions(phantom_page):
    is_in_block = np.zeros(PHANTOM_SHAPE, bool)
    is_in_block[LIVER_BLOCK] = True

    phantom_page.press("j", "j")
    assert phantom_page.get_crosshair() == (51, 51, 2)
    phantom_page.press("k")
    assert is_in_block[phantom_page.get_crosshair()]
