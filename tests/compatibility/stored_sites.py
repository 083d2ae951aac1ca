"""Stores of earlier formats. `make_format_1_store.py` and `make_format_2_store.py` describe their cases."""

import lzma
import shutil
from dataclasses import dataclass
from pathlib import Path

DATA_DIRECTORY = Path(__file__).with_name("data")
FORMAT_1_DIRECTORY = DATA_DIRECTORY / "format-1"
FORMAT_2_DIRECTORY = DATA_DIRECTORY / "format-2"

# It runs one migration alone, and kills itself at the first statement that starts with its last argument.
KILLED_MIGRATION = """
import os, runpy, signal, sqlite3, sys
migrate = runpy.run_path(sys.argv[1])[sys.argv[2]]
connection = sqlite3.connect(sys.argv[3], isolation_level=None)
connection.execute("PRAGMA cache_size = 1")
connection.set_trace_callback(lambda sql: sql.strip().startswith(sys.argv[4]) and os.kill(os.getpid(), signal.SIGKILL))
migrate(connection)
"""


@dataclass(frozen=True)
class SitePaths:
    model: Path
    studies: Path
    state_directory: Path


def unpack_site(format_directory, directory):
    """Lay out the model, the scans with their final labels, and the store of `format_directory` under `directory`."""
    paths = SitePaths(directory / "model", directory / "studies", directory / "state")
    shutil.copytree(DATA_DIRECTORY / "model", paths.model)
    shutil.copytree(DATA_DIRECTORY / "studies", paths.studies, ignore=shutil.ignore_patterns("labels"))
    shutil.copytree(format_directory / "labels", paths.studies / "labels")
    paths.state_directory.mkdir()
    database = lzma.decompress((format_directory / "site.sqlite.xz").read_bytes())
    (paths.state_directory / "site.sqlite").write_bytes(database)
    return paths
