"""Approval, revisions, conflicts, and that the screen, the files and the CSV agree."""

import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from adaptlabel.io.images import read_scan
from e2e.review_page.support import (
    LIVER,
    SPLEEN,
    accept_confirmation,
    create_phantom_label,
    download_mask,
    get_case_status,
    get_json,
    list_annotations,
    prepare_update,
    read_csv_rows,
    read_label_file,
)
from support.helpers import TINY_STUDIES


def paint_spleen(review_page, voxel=(45, 20, 2)):
    review_page.press("b", "2")
    review_page.drag(voxel)
    return review_page.read_mask()


def test_existing_label_opens(phantom_page):
    assert np.array_equal(phantom_page.read_mask(), create_phantom_label())
    expect(phantom_page.page.locator("#notices")).to_contain_text("imported from the label file")


def test_replaced_label_can_be_restored(phantom_page, server, phantom_id):
    paint_spleen(phantom_page)
    phantom_page.approve()

    phantom_page.click("[data-tab=label]")
    phantom_page.click("#revision-list li:has-text('imported') button")
    accept_confirmation(phantom_page)

    assert np.array_equal(read_label_file(server, phantom_id), create_phantom_label())
    assert np.array_equal(phantom_page.read_mask(), create_phantom_label())


def test_all_outputs_equal_screen(question_page, server, case_id, tmp_path):
    prepare_update(question_page)
    displayed = question_page.read_mask()
    voxel_volume_ml = read_scan(server.studies / f"{case_id}.nii.gz").spacing.prod() / 1000

    downloaded = download_mask(question_page, tmp_path)
    question_page.approve()

    assert not np.array_equal(displayed, np.zeros_like(displayed))
    assert np.array_equal(downloaded, displayed)
    assert np.array_equal(read_label_file(server, case_id), displayed)
    assert np.array_equal(question_page.read_mask(), displayed)
    csv_volume = float(read_csv_rows(server)[case_id]["liver (mL)"])
    assert csv_volume == pytest.approx(np.sum(displayed == LIVER) * voxel_volume_ml, abs=0.01)


@pytest.mark.parametrize("key", ["a", "l", "n", "s", "b"])
def test_stroke_in_box_is_stored(question_page, server, case_id, key):
    center = question_page.get_question().center
    question_page.click("#class-list .row-button:has-text('spleen')")
    question_page.wait_for("app.session.hasBeenSeen")

    question_page.start_drag(center)
    question_page.press(key)

    assert list_annotations(server, case_id)[0]["point_counts"] == {"spleen": 1}
    assert server.segment_case(case_id).mask[center] == SPLEEN


def test_second_approve_key_spares_next_case(question_page, server, add_case):
    next_case_id = add_case("b")
    question_page.wait_for("app.session.hasBeenSeen")

    question_page.press("a", "a")

    expect(question_page.page.locator("#case-name")).to_have_text(next_case_id)
    expect(question_page.page.locator("#message")).to_contain_text("Not approved")
    assert get_case_status(server, next_case_id) != "approved"


def test_hidden_mask_is_not_approved(question_page, server, case_id):
    question_page.press("m")

    question_page.approve()

    assert get_case_status(server, case_id) != "approved"


def test_approval_can_be_withdrawn(question_page, server, case_id):
    question_page.press("Space")
    question_page.approve()

    question_page.click("[data-tab=label]")
    question_page.click("#revision-list button:text('Withdraw')")
    accept_confirmation(question_page)

    expect(question_page.page.locator("#case-status")).not_to_have_text("Approved")
    assert not (server.studies / f"labels/final/{case_id}.nii.gz").exists()


def test_canceled_withdrawal_changes_nothing(phantom_page, server, phantom_id):
    phantom_page.click("[data-tab=label]")
    phantom_page.click("#revision-list button:text('Withdraw')")

    phantom_page.click("#confirm-cancel")

    assert len(get_json(server, "/revisions", image=phantom_id)) == 1


def test_approved_case_asks_no_question(question_page, case_id):
    question_page.approve()

    question_page.open(case_id)

    expect(question_page.page.locator("#case-status")).to_have_text("Approved")
    expect(question_page.page.locator("#prompt")).not_to_contain_text("Question")


def test_label_stands_until_next_approval(phantom_page, server, phantom_id):
    approved_row = read_csv_rows(server)[phantom_id]

    paint_spleen(phantom_page)

    expect(phantom_page.page.locator("#notices")).to_contain_text("Until you approve them, the label stays revision")
    assert np.array_equal(read_label_file(server, phantom_id), create_phantom_label())
    assert read_csv_rows(server)[phantom_id] == approved_row


@pytest.fixture
def conflict(open_page, phantom_id):
    """The page of an annotator whose approval came second, and the two annotators' masks."""
    late_page = open_page(phantom_id, name="late annotator")
    late_mask = paint_spleen(late_page, (45, 20, 2))
    early_page = open_page(phantom_id, name="early annotator")
    early_page.click("#notices button:text('Take over')")
    accept_confirmation(early_page)
    early_mask = paint_spleen(early_page, (45, 30, 2))
    early_page.approve()
    early_page.page.request.delete(f"{early_page.url}/lease?client_id=early annotator")
    late_page.wait_for("app.caseState.label.client_id === 'early annotator' && !app.foreignLease")
    late_page.page.keyboard.press("a")
    return late_page, early_mask, late_mask


def test_stale_approval_is_refused(conflict, server, phantom_id):
    late_page, early_mask, _ = conflict

    expect(late_page.page.locator("#confirm-text")).to_contain_text("early annotator")
    assert np.array_equal(read_label_file(server, phantom_id), early_mask)


def test_refused_mask_can_be_restored(conflict, server, phantom_id):
    late_page, _, late_mask = conflict
    accept_confirmation(late_page)

    late_page.click("[data-tab=label]")
    late_page.click("#revision-list li:has-text('lost a conflict') button")
    accept_confirmation(late_page)

    assert np.array_equal(read_label_file(server, phantom_id), late_mask)


def test_replaced_scan_is_not_approved(question_page, server, case_id):
    shutil.copy(TINY_STUDIES / "b.nii.gz", server.studies / f"{case_id}.nii.gz")

    question_page.approve()

    expect(question_page.page.locator("#message")).to_contain_text("was replaced")
    assert not (server.studies / f"labels/final/{case_id}.nii.gz").exists()
