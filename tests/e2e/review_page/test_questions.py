"""Answering questions, and learning in the background."""

import numpy as np
import pytest
import requests
from playwright.sync_api import expect

from e2e.review_page.support import LIVER, SPLEEN, list_annotations, prepare_update, read_canvas


def test_first_screen_explains_the_steps(question_page):
    expect(question_page.page.locator("#prompt")).to_contain_text("Question 1: which outline of")
    expect(question_page.page.locator("#steps li")).to_contain_text(["Answer", "Correct", "Approve"])
    expect(question_page.page.get_by_role("button", name="Brush")).to_be_visible()


def test_space_stores_box_as_drawn(question_page, server, case_id):
    region = question_page.get_question().region
    displayed = question_page.read_mask()[region]

    question_page.press("Space")

    assert sum(list_annotations(server, case_id)[0]["point_counts"].values()) >= displayed.size
    assert np.array_equal(server.segment_case(case_id).mask[region], displayed)


def test_digit_labels_whole_box(question_page, server, case_id):
    region = question_page.get_question().region

    question_page.press("2")

    assert (server.segment_case(case_id).mask[region] == SPLEEN).all()


def test_skip_stores_nothing(question_page, server, case_id):
    question_page.press("s")

    expect(question_page.page.locator("#prompt")).to_contain_text("Question 2")
    assert list_annotations(server, case_id) == []


def test_held_key_answers_once(question_page, server, case_id):
    for _ in range(4):
        question_page.page.keyboard.down("Space")
    question_page.wait_until_ready()

    assert len(list_annotations(server, case_id)) == 1


def test_selecting_class_does_not_answer(question_page, server, case_id):
    question_page.click("#class-list .row-button:has-text('spleen')")

    expect(question_page.page.locator("#prompt")).to_contain_text("Question 1")
    assert list_annotations(server, case_id) == []


def test_drag_in_box_paints_selected_class(question_page):
    center = question_page.get_question().center
    expected = question_page.read_mask()
    expected[center] = SPLEEN if expected[center] != SPLEEN else LIVER

    question_page.page.locator("#class-list .row-button").nth(int(expected[center])).click()
    question_page.drag(center)

    assert np.array_equal(question_page.read_mask(), expected)


def test_digit_after_click_in_box_labels_whole_box(question_page):
    question = question_page.get_question()

    question_page.drag(question.center)
    question_page.press("2")

    assert (question_page.read_mask()[question.region] == SPLEEN).all()


@pytest.mark.parametrize(("key", "expected_change"), [("+", 1), ("-", -1)])
def test_border_moves_between_two_classes(question_page, key, expected_change):
    question = question_page.get_question()
    i, j, k = question.center
    question_page.press("b", "+", "+", "+", "+", "1")
    question_page.drag(question.center)
    question_page.press(*["-"] * 6, "2")
    for column in (i, i + 1, i + 2, i + 3):
        question_page.drag((column, j - 4, k), (column, j + 4, k))
    question_page.press("q")
    spleen_count = np.sum(question_page.read_mask()[question.region] == SPLEEN)

    question_page.press(key)

    box = question_page.read_mask()[question.region]
    assert np.sum(box == SPLEEN) == spleen_count + expected_change * box.shape[1]
    assert box.all()


@pytest.mark.parametrize(
    "hiding_keys", [["m"], ["p"], ["PageUp", "PageUp", "PageDown"]], ids=["mask", "plane", "slice"]
)
def test_hidden_box_is_not_answered(question_page, server, case_id, hiding_keys):
    question_page.press(*hiding_keys, "Space")

    expect(question_page.page.locator("#message")).to_contain_text("Nothing was answered")
    assert list_annotations(server, case_id) == []


def test_undo_returns_to_question(question_page, server, case_id):
    question = question_page.get_question()
    initial_mask = question_page.read_mask()

    question_page.press("2", "u")

    assert question_page.get_question() == question
    assert np.array_equal(question_page.read_mask(), initial_mask)
    assert list_annotations(server, case_id) == []


def test_questions_continue_past_one_round(question_page):
    centers = set()
    for _ in range(20):
        question_page.wait_for("app.questions.current")
        centers.add(question_page.get_question().center)
        question_page.press("Space")

    assert len(centers) == 20


def test_full_round_is_learned_unasked(question_page, server, case_id):
    question_page.press(*["2"] * 16)

    question_page.wait_for("app.caseState.learned_annotation_id > 0")
    assert server.segment_case(case_id).diagnostics.mask_change is not None


def test_update_waits_for_the_user(question_page):
    expected = question_page.read_mask()
    for _ in range(3):
        expected[question_page.get_question().region] = SPLEEN
        question_page.press("2")

    question_page.press("v")

    expect(question_page.page.locator("#learn")).to_contain_text("Show the updated mask")
    assert np.array_equal(question_page.read_mask(), expected)


def test_update_is_shown_with_next_question(question_page):
    prepare_update(question_page)

    question_page.press("q", "s")

    expect(question_page.page.locator("#message")).to_contain_text("Mask updated")


def test_update_equals_server_mask(question_page, server, case_id):
    prepare_update(question_page)

    question_page.press("l")

    assert np.array_equal(question_page.read_mask(), server.segment_case(case_id).mask)


def test_update_keeps_later_strokes(question_page):
    prepare_update(question_page)
    question_page.press("g", "b", "1")
    question_page.drag((3, 3, 2))

    question_page.press("l")

    assert (question_page.read_mask()[2:5, 2:5, 2] == LIVER).all()


def test_update_waits_for_end_of_stroke(question_page):
    question_page.press("g", "b", "2")
    question_page.drag((20, 20, 2), (40, 40, 2))
    held_routes = []
    question_page.page.route("**/review/api/learn?*", lambda route: held_routes.append(route))
    with question_page.page.expect_request("**/review/api/learn?*"):
        question_page.page.keyboard.press("l")
    question_page.page.mouse.move(*question_page.locate_voxels([(3, 3, 0)])[0])
    question_page.page.mouse.down()
    mask_in_stroke = question_page.read_mask()

    with question_page.page.expect_response("**/review/api/snapshot?*") as snapshot:
        held_routes[0].continue_()
    snapshot.value.finished()

    assert np.array_equal(question_page.read_mask(), mask_in_stroke)
    question_page.page.mouse.up()
    expect(question_page.page.locator("#message")).to_contain_text("Mask updated")


def test_learning_keeps_the_view(question_page):
    question_page.press("g", "b", "2", "z", "z")
    question_page.drag((30, 30, 4))
    position = question_page.locate_voxels([(30, 30, 4)])

    question_page.press("l")

    assert question_page.locate_voxels([(30, 30, 4)]) == position
    assert question_page.get_crosshair()[2] == 4


def test_changes_distinguish_added_from_removed(phantom_page, server, phantom_id):
    phantom_page.press("g", "e")
    phantom_page.drag((20, 20, 2))
    phantom_page.press("b", "2")
    phantom_page.drag((50, 20, 2))
    # With both strokes in one update, the mask on screen gains liver and loses spleen.
    for annotation in list_annotations(server, phantom_id):
        requests.post(f"{server.url}/undo", params={"image": phantom_id, "answer": annotation["id"]}).raise_for_status()

    phantom_page.run_script("await app.updater.reload()")
    phantom_page.press("v", "h")

    bounds = phantom_page.page.locator("#main-view").bounding_box()
    positions = np.round(phantom_page.locate_voxels([(20, 20, 2), (50, 20, 2)])) - [bounds["x"], bounds["y"]]
    columns, rows = positions.astype(int).T
    (added_red, _, added_blue), (removed_red, _, removed_blue) = read_canvas(phantom_page)[rows, columns]
    assert added_blue > added_red + 50
    assert removed_red > removed_blue + 50
    legend_texts = ["0.42 mL added", "0.42 mL removed", "0 mL relabeled"]
    expect(phantom_page.page.locator("#legend > span")).to_have_text(legend_texts)
