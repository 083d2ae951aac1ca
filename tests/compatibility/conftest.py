import pytest

from compatibility.stored_sites import FORMAT_1_DIRECTORY, unpack_site
from support.helpers import run_server


@pytest.fixture(scope="module")
def format_1_server(tmp_path_factory):
    """A server on a copy of the released store, with the options that wrote it."""
    paths = unpack_site(FORMAT_1_DIRECTORY, tmp_path_factory.mktemp("format-1"))
    options = {"model": paths.model, "precision": "float32", "sagtta.steps": 42}
    with run_server(paths.studies, paths.state_directory, **options) as client:
        client.paths = paths
        yield client
