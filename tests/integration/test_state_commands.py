"""`adaptlabel state` and `adaptlabel label`, on a store with two annotated cases, of which `a` is approved twice."""

import re
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import adaptlabel
from support.batches import SHORT_SCHEDULE, copy_tiny_studies, read_tiny_label, read_voxels
from support.helpers import TINY_MODEL, annotate_queries


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    studies = copy_tiny_studies(directory / "studies")
    with adaptlabel.open_engine(TINY_MODEL, studies, directory / "state", settings=SHORT_SCHEDULE) as engine:
        for case_id, annotator_id in (("a", "first"), ("b", "second")):
            annotations = annotate_queries(engine.segment_case(case_id), read_tiny_label(case_id))
            engine.annotate_case(case_id, annotations, annotator_id=annotator_id)
        engine.approve_case("a", annotator_id="first", mask=read_tiny_label("a"))
        engine.approve_case("a", annotator_id="second", mask=read_tiny_label("a") == 1)
    return directory


@pytest.fixture
def directory(template_directory, tmp_path):
    copied_directory = shutil.copytree(template_directory, tmp_path / "site")
    adaptlabel.reopen_engine(copied_directory / "state", studies=copied_directory / "studies").close()
    return copied_directory


@pytest.fixture
def run_on_store(run_cli, directory):
    return lambda *arguments: run_cli(*arguments, "--state", directory / "state")


def get_column(output, column_index):
    table = output.split("\n\n")[0]
    return [line.split()[column_index] for line in table.splitlines()[1:]]


def test_history_names_experts(run_on_store):
    assert "Expert 'second': 1 request with answers, on 1 case" in run_on_store("state", "history").stdout


def test_cases_have_status(run_on_store):
    assert get_column(run_on_store("state", "cases").stdout, 1) == ["approved", "needs_approval", "new"]


def test_cases_are_filtered_by_status(run_on_store):
    assert get_column(run_on_store("state", "cases", "--status", "new").stdout, 0) == ["c"]


def test_intact_store_passes_check(run_on_store):
    assert "is intact" in run_on_store("state", "check").stdout


def test_damaged_weights_fail_check(run_on_store, directory):
    with closing(sqlite3.connect(directory / "state/site.sqlite")) as connection, connection:
        [(row_id,)] = connection.execute("SELECT max(rowid) FROM states")
        with connection.blobopen("states", "tensors", row_id) as blob:
            blob[-64:] = b"\xff" * 64

    assert "has 1 problem" in run_on_store("state", "check").error_message


def test_backup_has_same_history(run_on_store, run_cli, tmp_path):
    run_on_store("state", "backup", "--out", tmp_path / "copy")

    assert run_cli("state", "history", "--state", tmp_path / "copy") == run_on_store("state", "history")


def test_reset_names_source_version(run_on_store):
    assert "has the weights of version 0" in run_on_store("state", "reset").stdout


def test_trace_names_case(run_on_store, directory, tmp_path):
    with adaptlabel.reopen_engine(directory / "state") as engine:
        result = engine.segment_case("c")
        engine.record_served_mask("c", result, method_name="odes")
    mask_path = adaptlabel.write_mask(tmp_path / "mask.nii.gz", result.mask, directory / "studies/c.nii.gz")

    assert f"Case c: odes, version {result.diagnostics.version}," in run_on_store("state", "trace", mask_path).stdout


@pytest.mark.parametrize("command", [["rebuild"], ["forget", "--case", "a", "--yes"]])
class TestMissingScans:
    @pytest.fixture(autouse=True)
    def _remove_scans(self, directory):
        for case_id in "ab":
            (directory / f"studies/{case_id}.nii.gz").unlink()

    def test_message_says_nothing_changed(self, run_on_store, command):
        assert "nothing was changed" in run_on_store("state", *command).error_message

    def test_skip_missing_names_skipped_cases(self, run_on_store, command):
        assert re.search(r"Skipped, as gone: (a, )?b\.", run_on_store("state", *command, "--skip-missing").stdout)

    def test_nothing_changes(self, run_on_store, command):
        expected = run_on_store("state", "history")

        run_on_store("state", *command)

        assert run_on_store("state", "history") == expected


def test_forget_erases_expert(run_on_store):
    run_on_store("state", "forget", "--expert", "second", "--yes")

    assert "second" not in run_on_store("state", "history").stdout


def test_label_list_names_authors(run_on_store):
    assert get_column(run_on_store("label", "list", "a").stdout, 3) == ["first", "second"]


def test_withdraw_removes_label_file(run_on_store, directory):
    run_on_store("label", "withdraw", "a")

    assert not (directory / "studies/labels/final/a.nii.gz").exists()


def test_restore_rewrites_label_file(run_on_store, directory):
    run_on_store("label", "restore", "a", 1)

    assert np.array_equal(read_voxels(directory / "studies/labels/final/a.nii.gz"), read_tiny_label("a"))


@pytest.mark.parametrize("command", [["withdraw", "a"], ["restore", "a", 1]])
def test_label_file_edited_meanwhile_causes_no_conflict(run_on_store, directory, command):
    edited_label = read_tiny_label("a") // 2 * 2
    adaptlabel.write_mask(directory / "studies/labels/final/a.nii.gz", edited_label, directory / "studies/a.nii.gz")

    assert run_on_store("label", *command).error_message == ""


def test_save_recovers_label_of_replaced_scan(run_on_store, directory, tmp_path):
    shutil.copy(directory / "studies/c.nii.gz", directory / "studies/a.nii.gz")

    run_on_store("label", "save", 1, "--out", tmp_path / "label.nii.gz")

    assert np.array_equal(read_voxels(tmp_path / "label.nii.gz"), read_tiny_label("a"))


def test_save_never_replaces_file(run_on_store, directory):
    assert "already exists" in run_on_store("label", "save", 1, "--out", directory / "studies/a.nii.gz").error_message


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["label", "list", "z"], "'z'"),
        (["label", "withdraw", "c"], "'c'"),
        (["label", "restore", "a", 99], "99"),
        (["label", "restore", "b", 1], "'b'"),
        (["state", "rollback", 99], "99"),
        (["state", "cases", "--status", "done"], "Unknown --status 'done'"),
        (["state", "forget", "--yes"], "either --case or --expert"),
    ],
)
def test_invalid_argument_is_named(run_on_store, arguments, message):
    assert message in run_on_store(*arguments).error_message
