"""A store of format 2, which served only the liver. `make_format_2_store.py` describes its cases."""

import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

import adaptlabel
from adaptlabel.storage import migration
from adaptlabel.storage.reader import StateReader
from compatibility.stored_sites import FORMAT_2_DIRECTORY, KILLED_MIGRATION, unpack_site
from support.bundles import compute_agreement
from support.workspace import get_status, load_ground_truth

SERVED_MASKS = np.load(FORMAT_2_DIRECTORY / "served-masks.npz")


@pytest.fixture
def paths(tmp_path):
    return unpack_site(FORMAT_2_DIRECTORY, tmp_path)


def open_engine(paths, classes=("liver",)):
    model = adaptlabel.load_model(paths.model, device="cpu", precision="float32", classes=classes)
    return adaptlabel.open_engine(model, paths.studies, paths.state_directory)


def dump_database(state_directory):
    with closing(sqlite3.connect(state_directory / "site.sqlite")) as connection:
        return connection.execute("PRAGMA user_version").fetchall() + list(connection.iterdump())


@pytest.mark.parametrize("case_id", "ab")
def test_annotated_case_keeps_its_mask(paths, case_id):
    with open_engine(paths) as engine:
        assert compute_agreement(engine.segment_case(case_id).mask, SERVED_MASKS[case_id]) > 0.99


def test_statuses_are_kept(paths):
    with open_engine(paths) as engine:
        assert [get_status(engine, case_id) for case_id in "abc"] == ["approved", "needs_approval", "new"]


def test_versions_stay_restorable(paths):
    with open_engine(paths) as engine:
        assert [version.is_restorable for version in engine.list_versions()] == [True] * 3


def test_stored_selection_is_reopened(paths):
    with adaptlabel.reopen_engine(paths.state_directory, model=paths.model, studies=paths.studies) as engine:
        assert engine.model.labels == {"liver": 1}


def test_background_spares_class_that_was_not_served(paths):
    spleen_points = np.argwhere(load_ground_truth("b") == 2)[::5]

    with open_engine(paths, classes=None) as engine:
        assert np.mean(engine.segment_case("b").mask[tuple(spleen_points.T)] == 2) > 0.5


def test_label_covers_only_served_class(paths):
    with open_engine(paths, classes=None) as engine:
        assert "spleen" in engine.segment_case("a").diagnostics.warning


def test_migrated_store_passes_check(paths):
    open_engine(paths).close()

    with StateReader(paths.state_directory) as reader:
        assert reader.check() == []


def test_reader_leaves_format_2(paths):
    expected = dump_database(paths.state_directory)

    with StateReader(paths.state_directory) as reader:
        reader.list_versions()

    assert dump_database(paths.state_directory) == expected


def test_killed_migration_leaves_format_2(paths):
    expected = dump_database(paths.state_directory)
    arguments = [migration.__file__, "migrate_format_2", paths.state_directory / "site.sqlite", "COMMIT"]

    process = subprocess.run([sys.executable, "-c", KILLED_MIGRATION, *arguments], check=False)

    assert (process.returncode, dump_database(paths.state_directory)) == (-signal.SIGKILL, expected)
