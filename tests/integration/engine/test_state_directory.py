"""Opening a state directory: foreign directories, damage and changed models."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from adaptlabel.engine.factory import create_engine
from adaptlabel.models.source_model import SourceModel
from adaptlabel.storage.errors import DamagedStoreError
from adaptlabel.storage.reader import StateReader
from adaptlabel.utils.errors import InputError
from support.helpers import TINY_MODEL
from support.workspace import (
    ANSWER,
    CPU,
    SECOND_ANSWER,
    list_training_set,
    load_ground_truth,
    read_voxels,
    write_model_variant,
)

LABEL = load_ground_truth("a")
# The tiny model's liver and spleen, under other values.
CHANGED_VALUES = np.array([0, 2, 7], np.uint8)


def check_store(workspace):
    with StateReader(workspace.state_directory) as reader:
        return reader.check()


def damage_blob(workspace, table, column):
    for row_id, blob in workspace.execute_sql(f"SELECT rowid, {column} FROM {table}"):
        workspace.execute_sql(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", blob[:-3] + b"\xff\xff\xff", row_id)


@pytest.fixture
def used_workspace(workspace, engine):
    """Case a has a label, and case b two answers."""
    engine.approve_case("a", mask=LABEL)
    engine.annotate_case("b", ANSWER | SECOND_ANSWER)
    workspace.close()
    return workspace


def test_project_directory_is_refused_untouched(workspace):
    (workspace.state_directory / "cache").mkdir(parents=True)

    with pytest.raises(InputError, match=r"holds no store but other files \(cache\)"):
        workspace.open_engine()

    assert [path.name for path in workspace.state_directory.iterdir()] == ["cache"]


def test_directory_in_use_is_refused(workspace, engine):
    with pytest.raises(InputError, match="in use"):
        create_engine(engine.method, str(workspace.studies), workspace.state_directory)


@pytest.mark.parametrize(
    ("query", "message"),
    [("UPDATE model SET fingerprint = 'other'", "other weights"), ("PRAGMA user_version = 99", "Upgrade")],
)
def test_foreign_store_is_refused_untouched(used_workspace, query, message):
    used_workspace.execute_sql(query)
    expected = used_workspace.database_path.read_bytes()

    with pytest.raises(InputError, match=message):
        used_workspace.open_engine()

    assert used_workspace.database_path.read_bytes() == expected


@pytest.mark.parametrize(("content", "message"), [(b"", "empty"), (b"something else" * 100, "not a database")], ids=len)
def test_damaged_file_is_refused_untouched(used_workspace, content, message):
    used_workspace.database_path.write_bytes(content)

    with pytest.raises(DamagedStoreError, match=message):
        used_workspace.open_engine()

    assert used_workspace.database_path.read_bytes() == content


def test_intact_store_passes_check(used_workspace):
    assert check_store(used_workspace) == []


@pytest.mark.parametrize(
    ("table", "column", "case_id", "subject"),
    [
        ("states", "tensors", "c", "the weights of version 1"),
        ("label_revisions", "mask", "a", "label revision 1"),
        ("answers", "points", "b", "annotation 1"),
        ("lessons", "mask", "b", "the mask of version 1"),
    ],
)
def test_damaged_blob_is_named(used_workspace, table, column, case_id, subject):
    damage_blob(used_workspace, table, column)

    with pytest.raises(DamagedStoreError, match=subject):
        used_workspace.open_engine().segment_case(case_id)

    assert subject in check_store(used_workspace)[0]


def test_damaged_page_fails_check(used_workspace):
    [(page_number,)] = used_workspace.execute_sql("SELECT rootpage FROM sqlite_master WHERE name = 'answers'")
    [(page_size,)] = used_workspace.execute_sql("PRAGMA page_size")
    with used_workspace.database_path.open("r+b") as file:
        file.seek((page_number - 1) * page_size)
        file.write(b"\xff" * 4096)

    assert "damaged" in check_store(used_workspace)[0]


def test_damaged_store_is_not_backed_up(used_workspace, tmp_path):
    damage_blob(used_workspace, "states", "tensors")

    with StateReader(used_workspace.state_directory) as reader, pytest.raises(DamagedStoreError, match="No backup"):
        reader.back_up(tmp_path / "backup")

    assert not (tmp_path / "backup").exists()


def test_backup_refuses_used_directory(used_workspace):
    with StateReader(used_workspace.state_directory) as reader, pytest.raises(InputError, match="already exists"):
        reader.back_up(used_workspace.studies)


def test_rebuild_repairs_damaged_weights(used_workspace):
    damage_blob(used_workspace, "states", "tensors")

    used_workspace.open_engine().rebuild()

    assert check_store(used_workspace) == []


def test_copied_model_keeps_its_versions(used_workspace, tmp_path):
    model = SourceModel(shutil.copytree(TINY_MODEL, tmp_path / "copy"), CPU)

    status = used_workspace.open_engine(model).get_status()

    assert (status["version"], status["notice"]) == (1, "")


@pytest.fixture
def changed_engine(used_workspace, tmp_path):
    return used_workspace.open_engine(write_model_variant(tmp_path / "changed", {2: "liver", 7: "spleen"}))


def test_changed_model_keeps_label_by_name(changed_engine):
    assert_array_equal(changed_engine.segment_case("a").mask, CHANGED_VALUES[LABEL])


def test_changed_model_rewrites_generated_file(changed_engine):
    assert_array_equal(read_voxels(changed_engine.labels.get_file("a")), CHANGED_VALUES[LABEL])


def test_changed_model_keeps_annotations_by_name(changed_engine):
    mask = changed_engine.segment_case("b").mask

    assert [mask[1, 1, 2], mask[3, 3, 2]] == [2, 7]


def test_changed_model_says_what_it_must_relearn(changed_engine):
    assert "must be learned again" in changed_engine.get_status()["notice"]


def test_changed_model_relearns_annotations(changed_engine):
    assert changed_engine.version_id == 0

    changed_engine.segment_case("c")

    assert list_training_set(changed_engine) == {"b": 2}


def test_original_model_regains_its_versions(used_workspace, changed_engine):
    changed_engine.segment_case("c")

    assert used_workspace.open_engine().version_id == 1


def test_renamed_class_is_not_learned_as_background(used_workspace, tmp_path):
    engine = used_workspace.open_engine(write_model_variant(tmp_path / "renamed", {1: "liver", 2: "lien"}))

    assert engine.list_annotations("b")[0].point_counts == {"liver": 1}
    assert "no class spleen" in engine.get_status()["notice"]


def test_unserved_class_stays_in_label(used_workspace):
    engine = used_workspace.open_engine(SourceModel(TINY_MODEL, CPU, classes=["liver"]))

    engine.approve_case("a", mask=np.zeros_like(LABEL))

    assert_array_equal(read_voxels(used_workspace.get_label_path("a")), np.where(LABEL == 2, 2, 0))
