"""The worklist, leases, case status and the model's history."""

import shutil

import pytest
from playwright.sync_api import expect

from e2e.review_page.support import accept_confirmation, get_case_status, get_json, list_annotations, set_name
from support.helpers import TINY_STUDIES


def get_worklist_row(review_page, case_id):
    if not review_page.page.is_visible("#worklist-dialog"):
        review_page.press("w")
    return review_page.page.locator("#worklist-rows tr", has=review_page.page.get_by_text(case_id, exact=True))


def test_unnamed_browsers_get_different_cases(open_page, add_case):
    case_ids = {add_case("a"), add_case("b")}

    opened_ids = {open_page().page.text_content("#case-name") for _ in case_ids}

    assert opened_ids == case_ids


def test_chosen_case_is_not_served_to_colleague(open_page, case_id):
    open_page(case_id)

    colleague_page = open_page()

    expect(colleague_page.page.locator("#message")).to_have_text("No case is waiting for review.")
    expect(colleague_page.page.locator("#no-case")).to_be_visible()


def test_worklist_shows_holder(question_page, open_page, case_id):
    set_name(question_page, "first annotator")

    colleague_page = open_page()

    expect(get_worklist_row(colleague_page, case_id)).to_contain_text("first annotatoruntil")


def test_leased_case_is_read_only(open_page, server, case_id):
    open_page(case_id, name="lease holder")
    colleague_page = open_page(case_id)

    colleague_page.press("2")

    expect(colleague_page.page.locator("#notices")).to_contain_text("lease holder has this case until")
    assert list_annotations(server, case_id) == []


def test_takeover_is_shown_to_previous_holder(question_page, open_page, case_id):
    colleague_page = open_page(case_id, name="new holder")

    colleague_page.click("#notices button:text('Take over')")
    accept_confirmation(colleague_page)

    expect(question_page.page.locator("#notices")).to_contain_text("new holder has this case")


def test_answered_case_needs_approval_after_next(question_page, case_id, add_case):
    add_case("b")

    question_page.press("Space", "n")

    expect(get_worklist_row(question_page, case_id).locator(".badge")).to_have_text("Needs approval")


def test_case_is_new_after_undoing_all(question_page, case_id, add_case):
    add_case("b")

    question_page.press("Space", "u", "n")

    expect(get_worklist_row(question_page, case_id).locator(".badge")).to_have_text("New")


def test_deleted_label_file_ends_approval(question_page, server, case_id):
    question_page.press("Space")
    question_page.approve()

    (server.studies / f"labels/final/{case_id}.nii.gz").unlink()
    question_page.open(case_id)

    expect(question_page.page.locator("#case-status")).not_to_have_text("Approved")


def test_next_leaves_unanswered_case(question_page, add_case):
    other_case_id = add_case("b")

    question_page.press("n")

    expect(question_page.page.locator("#case-name")).to_have_text(other_case_id)


def test_next_reports_last_case(question_page, server, case_id):
    question_page.press("n")

    expect(question_page.page.locator("#message")).to_have_text("No other case is waiting for review.")
    assert get_json(server, "/case", image=case_id)["lease"] is not None


def test_stepping_through_needs_approval(open_page, server, add_case):
    review_page = open_page()
    answered_ids = [add_case("a"), add_case("b")]
    for case_id in answered_ids:
        review_page.open(case_id)
        review_page.press("Space")
    new_case_id = add_case("c")
    review_page.open(new_case_id)

    review_page.press("w")
    review_page.click("#step-needs-approval")
    review_page.approve()
    review_page.approve()

    assert [get_case_status(server, case_id) for case_id in answered_ids] == ["approved", "approved"]
    assert get_case_status(server, new_case_id) == "new"
    expect(review_page.page.locator("#message")).to_contain_text("No other case needs approval.")


def test_worklist_is_searched(open_page, add_case):
    case_id = add_case("a", prefix="Kidney")
    review_page = open_page(add_case("b"))

    review_page.press("w", *"kidn")

    expect(review_page.page.locator("#worklist-rows button")).to_have_text([case_id])


def test_worklist_is_filtered(phantom_id, question_page):
    question_page.press("w")

    question_page.click("#worklist-filters button:has-text('Approved')")

    expect(question_page.page.locator("#worklist-rows button")).to_have_text([phantom_id])


def test_worklist_is_paged(open_page, server, add_case):
    for number in range(52):
        (server.studies / f"empty_{number}.nii.gz").touch()
    review_page = open_page(add_case())

    review_page.press("w")
    expect(review_page.page.locator("#worklist-rows tr")).to_have_count(50)
    review_page.click("#worklist-next")

    expect(review_page.page.locator("#worklist-range")).to_have_text("51 to 53 of 53")


def test_failed_case_shows_its_cause(open_page, server):
    (server.studies / "broken.nii.gz").write_text("not an image")

    review_page = open_page()

    expect(get_worklist_row(review_page, "broken")).to_contain_text("FailedCannot read broken.nii.gz")


def test_names_stay_text(open_page, server):
    name = "<img src=x onerror=alert(1)> & é#"
    shutil.copy(TINY_STUDIES / "a.nii.gz", server.studies / f"{name}.nii.gz")

    review_page = open_page(name=name)
    review_page.press("Space")
    review_page.click("[data-tab=edits]")

    expect(review_page.page.locator("#case-name")).to_have_text(name)
    expect(review_page.page.locator("#annotation-list")).to_contain_text(name)
    expect(get_worklist_row(review_page, name)).to_be_visible()
    assert review_page.page.locator("img").count() == 0


@pytest.fixture
def history_page(open_page, server, case_id):
    """The model dialog, after one round on a case."""
    review_page = open_page(case_id, name="history annotator")
    review_page.press("1", "2", "l")
    server.wait_until_idle()
    review_page.click("[data-command=openModel]")
    return review_page


def test_history_names_person_time_current_version(history_page, case_id):
    rows = history_page.page.locator("#version-rows tr")

    expect(rows.filter(has_text=f"answers{case_id}")).to_contain_text("history annotator")
    expect(rows.first.locator("td").nth(1)).to_contain_text(":")
    expect(rows.first).to_contain_text("Served now")


def test_chart_shows_running_score(history_page, server):
    score = get_json(server, "/info/")["site"]["running_score"]

    expect(history_page.page.locator("#score-chart text.served")).to_have_text(f"Adapted {int(score['served'] + 0.5)}%")


def test_rollback_asks_first(history_page, server):
    version = get_json(server, "/info/")["site"]["version"]

    history_page.click("#version-rows tr:has-text('source model') button")
    history_page.click("#confirm-cancel")

    assert get_json(server, "/info/")["site"]["version"] == version


def test_mask_names_its_version_after_rollback(history_page, server):
    mask_version = history_page.run_script("return app.session.info.version")

    history_page.click("#version-rows tr:has-text('source model') button")
    accept_confirmation(history_page)

    assert get_json(server, "/info/")["site"]["version"] > mask_version
    expect(history_page.page.locator("#mask-origin")).to_contain_text(f"Mask by model version {mask_version}.")
