"""These tests share a browser and a server with a tiny network. Each has its own cases and browser profiles."""

import itertools
import json
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from e2e.review_page.support import write_phantom
from harness.page_driver import ReviewPage
from support.helpers import TINY_MODEL, TINY_STUDIES, require_program, run_server
from support.tiny_server import SHORT_SCHEDULE

TIMEOUT_MS = 60_000
_case_numbers = itertools.count()

expect.set_options(timeout=TIMEOUT_MS)


@pytest.fixture(scope="package")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=require_program("chromium"))


@pytest.fixture(scope="package")
def page_server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("review_page")
    (directory / "studies").mkdir()
    shutil.copy(TINY_STUDIES / "a.nii.gz", directory / "studies")
    with run_server(directory / "studies", directory / "state", model=TINY_MODEL, **SHORT_SCHEDULE) as server:
        yield server


@pytest.fixture
def server(page_server):
    """The shared server, with no cases."""
    for path in list(page_server.studies.rglob("*.nii.gz")):
        path.unlink()
    return page_server


@pytest.fixture
def add_case(server):
    """Copy a tiny scan into the studies under a new id, and return that id."""

    def add(scan_name="a", prefix="case"):
        case_id = f"{prefix}_{next(_case_numbers)}"
        shutil.copy(TINY_STUDIES / f"{scan_name}.nii.gz", server.studies / f"{case_id}.nii.gz")
        return case_id

    return add


@pytest.fixture
def case_id(add_case):
    return add_case()


@pytest.fixture
def phantom_id(server):
    case_id = f"phantom_{next(_case_numbers)}"
    write_phantom(server.studies, case_id)
    return case_id


@pytest.fixture
def open_page(browser, server):
    """Open the page in a new browser profile. No page may throw an error or send a request to another origin."""
    contexts = []
    errors = []
    foreign_requests = []

    def open_in_new_profile(case_id=None, *, name=None, url=server.url, width=1280, height=720):
        context = browser.new_context(viewport={"width": width, "height": height})
        contexts.append(context)
        context.set_default_timeout(TIMEOUT_MS)
        if name:
            context.add_init_script(f"localStorage.expert ??= {json.dumps(name)}")
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("request", lambda request: url in request.url or foreign_requests.append(request.url))
        review_page = ReviewPage(page, url)
        review_page.open(case_id)
        return review_page

    yield open_in_new_profile
    for context in contexts:
        context.close()
    assert errors == []
    assert foreign_requests == []


@pytest.fixture
def question_page(open_page, case_id):
    """The page at the first question of a new case."""
    return open_page(case_id)


@pytest.fixture
def phantom_page(open_page, phantom_id):
    """The page with the phantom's label."""
    return open_page(phantom_id)
