"""Outages of the server and of the archive."""

import numpy as np
import pytest
from playwright.sync_api import expect

from adaptlabel.io.images import read_scan
from e2e.review_page.support import SPLEEN, create_phantom_label, list_annotations, read_csv_rows, write_phantom
from support.helpers import TINY_MODEL, TINY_STUDIES, run_server
from support.viewers import run_orthanc, write_dicom_series


def test_idle_page_shows_outage(question_page):
    question_page.page.context.set_offline(True)

    expect(question_page.page.locator("#connection")).to_have_text("No connection")


def test_unsent_answer_is_not_called_stored(question_page):
    question_page.wait_for("app.session.image.isComplete")
    question_page.page.context.set_offline(True)

    question_page.page.keyboard.press("2")

    expect(question_page.page.locator("#connection")).to_have_text("No connection: 1 change not stored")


def test_errors_clear_after_outage(question_page):
    question_page.page.context.set_offline(True)
    question_page.press("n")
    expect(question_page.page.locator("#message")).to_have_text("The server cannot be reached.")

    question_page.page.context.set_offline(False)

    expect(question_page.page.locator("#connection")).to_have_text("All stored")
    expect(question_page.page.locator("#message")).to_be_empty()
    expect(question_page.page.locator("#notices")).to_be_empty()


def test_undo_of_unsent_stroke_reaches_server(phantom_page, server, phantom_id):
    phantom_page.press("b", "2")
    phantom_page.page.context.set_offline(True)
    phantom_page.page.keyboard.type(" u")

    phantom_page.page.context.set_offline(False)
    phantom_page.wait_until_ready()

    expect(phantom_page.page.locator("#message")).to_contain_text("Undid the stroke.")
    assert list_annotations(server, phantom_id) == []


def test_unsent_stroke_survives_closed_tab(open_page, tmp_path):
    studies = tmp_path / "studies"
    write_phantom(studies, "phantom")
    with run_server(studies, tmp_path / "state", model=TINY_MODEL) as server:
        review_page = open_page("phantom", url=server.url)
        review_page.press("b", "2")
        server.server.kill()
        review_page.page.keyboard.press("Space")
        painted_mask = review_page.read_mask()
        review_page.page.goto("about:blank")

        server.server.start()
        review_page.open("phantom")

        assert np.sum(painted_mask == SPLEEN) > np.sum(create_phantom_label() == SPLEEN)
        assert np.array_equal(review_page.read_mask(), painted_mask)
        assert np.array_equal(server.segment_case("phantom").mask, painted_mask)


@pytest.fixture(scope="module")
def archive_server(tmp_path_factory):
    """A server on an archive, the archive, and the id of its one series."""
    directory = tmp_path_factory.mktemp("archive")
    paths, _, series_uid = write_dicom_series(read_scan(TINY_STUDIES / "a.nii.gz"), directory / "series")
    with (
        run_orthanc(directory / "orthanc", paths) as archive,
        run_server(archive.url, directory / "state", model=TINY_MODEL) as server,
    ):
        yield server, archive, series_uid


def test_worklist_shows_series_details(open_page, archive_server):
    server, _, series_uid = archive_server
    review_page = open_page(series_uid, url=server.url, name="archive annotator")

    review_page.press("w")

    expect(review_page.page.locator("#worklist-rows td")).to_contain_text(["synthetic20000101", "MR Synthetic", "OHIF"])


@pytest.fixture
def queued_page(open_page, archive_server):
    """The page after an approval while the archive is down."""
    server, archive, series_uid = archive_server
    review_page = open_page(series_uid, url=server.url, name="archive annotator")
    review_page.press("b", "2", "Space")
    archive.kill()
    review_page.approve()
    yield review_page
    archive.kill()
    archive.start()


def test_csv_needs_no_archive(queued_page, archive_server):
    server, _, series_uid = archive_server

    row = read_csv_rows(server)[series_uid]

    assert row["state"] == "final"
    assert row["patient ID"] == "synthetic"


def test_queued_label_is_shown_until_sent(queued_page, archive_server):
    _, archive, series_uid = archive_server
    expect(queued_page.page.locator("#message")).to_contain_text("Approved")
    queued_page.click("#notices .notice:has-text('not yet in the archive') button")
    expect(queued_page.page.locator("#upload-rows")).to_contain_text(series_uid)

    archive.start()
    queued_page.click("#retry-uploads")

    expect(queued_page.page.locator("#uploads")).to_be_hidden()
    expect(queued_page.page.locator("#notices")).not_to_contain_text("archive.")
