"""Upgrading a store that the release wrote. `tests/compatibility` checks the masks that it then serves."""

import copy
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from adaptlabel.engine.factory import create_engine
from adaptlabel.methods.registry import create_method
from adaptlabel.storage import migration
from adaptlabel.storage.reader import StateReader
from compatibility.stored_sites import FORMAT_1_DIRECTORY, KILLED_MIGRATION, unpack_site
from support.workspace import get_status, list_training_set, load_tiny_model, read_voxels


@pytest.fixture
def paths(tmp_path):
    return unpack_site(FORMAT_1_DIRECTORY, tmp_path)


def open_engine(paths):
    return create_engine(create_method("odes", load_tiny_model(), {}), str(paths.studies), paths.state_directory)


def dump_database(state_directory):
    with closing(sqlite3.connect(state_directory / "site.sqlite")) as connection:
        return connection.execute("PRAGMA user_version").fetchall() + list(connection.iterdump())


def test_finished_cases_get_true_status(paths):
    with open_engine(paths) as engine:
        statuses = {case.case_id: case.status for case in engine.worklist.list_cases()}

    assert statuses == {"a": "approved", "b": "needs_approval", "c": "approved", "d": "needs_approval", "e": "new"}


def test_final_masks_become_single_revisions(paths):
    with open_engine(paths) as engine:
        masks = [engine.labels.read_revision(revision.id) for revision in engine.labels.list_revisions("c")]

    assert_array_equal(masks, [read_voxels(paths.studies / "labels/final/c.nii.gz")])


def test_case_with_deleted_label_needs_approval(paths):
    (paths.studies / "labels/final/a.nii.gz").unlink()

    with open_engine(paths) as engine:
        assert get_status(engine, "a") == "needs_approval"


def test_scan_replaced_before_upgrade_is_new(paths):
    shutil.copyfile(paths.studies / "e.nii.gz", paths.studies / "a.nii.gz")

    with open_engine(paths) as engine:
        assert get_status(engine, "a") == "new"


@pytest.mark.parametrize(("version_id", "case_ids"), [(13, "abc"), (12, "abcd"), (8, "ab")])
def test_versions_get_their_training_sets(paths, version_id, case_ids):
    with open_engine(paths) as engine:
        engine.roll_back(version_id)

        assert set(list_training_set(engine)) == set(case_ids)


def test_classes_follow_values_that_postprocessing_assigns(paths):
    model = copy.copy(load_tiny_model())
    model.labels = {"liver": 1, "spleen": 4}
    model.spec = replace(model.spec, labels=model.labels)
    released_label = read_voxels(paths.studies / "labels/final/c.nii.gz")
    method = create_method("odes", model, {})

    with create_engine(method, str(paths.studies), paths.state_directory, manage_label_files=False) as engine:
        [revision] = engine.labels.list_revisions("c")

        assert_array_equal(engine.labels.read_revision(revision.id), np.take([0, 1, 4], released_label))


def test_migrated_store_passes_check(paths):
    open_engine(paths).close()

    with StateReader(paths.state_directory) as reader:
        assert reader.check() == []


def test_reader_leaves_format_1(paths, tmp_path):
    expected = dump_database(paths.state_directory)

    with StateReader(paths.state_directory) as reader:
        assert len(reader.list_versions()) == 13
        reader.back_up(tmp_path / "backup")

    assert [dump_database(paths.state_directory), dump_database(tmp_path / "backup")] == [expected, expected]


@pytest.mark.parametrize("statement", ["ALTER TABLE states", "INSERT INTO served", "DROP TABLE old_policies", "COMMIT"])
def test_killed_migration_leaves_format_1(paths, statement):
    expected = dump_database(paths.state_directory)
    command = [
        sys.executable,
        "-c",
        KILLED_MIGRATION,
        migration.__file__,
        "migrate_format_1",
        paths.state_directory / "site.sqlite",
    ]

    assert subprocess.run([*command, statement], check=False).returncode == -signal.SIGKILL

    assert dump_database(paths.state_directory) == expected
    with open_engine(paths) as engine:
        assert engine.version_id == 13
