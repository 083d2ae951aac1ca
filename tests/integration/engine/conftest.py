from contextlib import closing

import pytest

from support.workspace import Workspace


@pytest.fixture
def workspace(tmp_path):
    with closing(Workspace(tmp_path)) as workspace:
        yield workspace


@pytest.fixture
def engine(workspace):
    return workspace.open_engine()
