"""`adaptlabel serve`, with the options that select classes and series."""

import pytest
import requests

from support.batches import run_serve_command, write_tiny_series
from support.helpers import TINY_MODEL


@pytest.fixture(scope="module")
def server_info(tmp_path_factory):
    directory = tmp_path_factory.mktemp("serve")
    write_tiny_series("a", directory / "studies/selected", SeriesDescription="t1")
    write_tiny_series("b", directory / "studies/other-sequence", SeriesDescription="t2")
    write_tiny_series("c", directory / "studies/other-modality", SeriesDescription="t1", Modality="CT")
    paths = ["--studies", directory / "studies", "--model", TINY_MODEL, "--state", directory / "state"]
    selection = ["--classes", "spleen", "--modality", "MR", "--series-description", "t1"]
    selection += ["--add-class", "cyst", "--add-class", "bile duct"]
    with run_serve_command(*paths, *selection) as url:
        return requests.get(f"{url}/info/", timeout=60).json()


def test_filters_select_one_series(server_info):
    assert server_info["datastore"]["total"] == 1


def test_class_options_determine_labels(server_info):
    assert server_info["models"]["odes"]["labels"] == {"spleen": 2, "cyst": 3, "bile duct": 4}
