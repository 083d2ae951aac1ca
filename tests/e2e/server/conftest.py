import pytest

from server_trials.http_annotator import HttpAnnotator
from support.tiny_server import add_case, create_tiny_server


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    """One server for all tests that need no particular worklist or version. They change only their own cases."""
    conf = {"sagtta.steps": 21, "sagtta-paper.steps": 21}
    with create_tiny_server(tmp_path_factory.mktemp("shared"), **conf) as running_server:
        yield running_server


@pytest.fixture
def fresh_server(tmp_path):
    with create_tiny_server(tmp_path) as running_server:
        yield running_server


@pytest.fixture
def case_id(server):
    return add_case(server)


@pytest.fixture
def first(server):
    return HttpAnnotator(server.url, "first")


@pytest.fixture
def second(server):
    return HttpAnnotator(server.url, "second")
