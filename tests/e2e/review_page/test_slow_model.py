"""The page with a slow model. Its rounds are held halfway, so a wait would be a timeout."""

import pytest
from playwright.sync_api import expect

from e2e.review_page.support import get_case_status
from support.gated_training import HELD_FRACTION, create_slow_server, hold_rounds
from support.tiny_server import add_case


@pytest.fixture(scope="module")
def slow_server(tmp_path_factory):
    with create_slow_server(tmp_path_factory.mktemp("slow_page")) as running_server:
        yield running_server


@pytest.fixture
def slow_page(open_page, slow_server):
    return open_page(add_case(slow_server), url=slow_server.url)


def paint_voxel(review_page):
    review_page.press("b", "2")
    review_page.drag(review_page.get_crosshair())


def test_bar_shows_progress(slow_page, slow_server):
    with hold_rounds(slow_server):
        paint_voxel(slow_page)
        slow_page.press("l")

        expect(slow_page.page.locator("#learning-text")).to_contain_text(f"{HELD_FRACTION:.0%}")


def test_learned_mask_is_offered(slow_page, slow_server):
    with hold_rounds(slow_server):
        paint_voxel(slow_page)
        slow_page.press("l")

    expect(slow_page.page.locator("#learn-text")).to_have_text("Show the updated mask")
    expect(slow_page.page.locator("#learning-progress")).to_be_hidden()


def test_case_can_be_approved_during_round(slow_page, slow_server):
    case_id = slow_page.run_script("return app.session.caseId")

    with hold_rounds(slow_server):
        paint_voxel(slow_page)
        slow_page.press("l")
        slow_page.approve()

        assert get_case_status(slow_server, case_id) == "approved"
