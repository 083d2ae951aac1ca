import shutil
from contextlib import ExitStack

import pytest

from support.helpers import create_test_engine


@pytest.fixture(scope="module")
def create_engine(tmp_path_factory):
    """Create engines on a copy of a studies directory without its labels, and close them after the module."""
    with ExitStack() as engines:

        def create(model, studies, **settings):
            directory = tmp_path_factory.mktemp("engine") / "studies"
            shutil.copytree(studies, directory, ignore=shutil.ignore_patterns("labels"))
            return engines.enter_context(create_test_engine(model, directory, **settings))

        yield create
