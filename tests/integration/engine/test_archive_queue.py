"""The queue of labels for an archive, against a scan source whose outages the test controls."""

import pytest
from numpy.testing import assert_array_equal

from adaptlabel.engine import archive_uploader
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.scan_sources import DirectorySource
from adaptlabel.utils.errors import InputError, ServiceUnavailableError
from support.helpers import wait_until
from support.workspace import ShiftingMethod, load_ground_truth, load_tiny_model, read_voxels

LABEL = load_ground_truth("a")
OUTAGE = ServiceUnavailableError("The archive does not answer.")


class RecordingArchive(DirectorySource):
    store_error = None
    refresh_error = None
    incomplete_case_id = None

    def __init__(self, directory):
        super().__init__(directory)
        self.stored_revisions = []

    def refresh(self):
        if self.refresh_error:
            raise self.refresh_error
        super().refresh()

    def get_file_signature(self, case_id):
        return "1"

    def locate(self, case_id):
        if case_id == self.incomplete_case_id:
            raise OUTAGE
        return super().locate(case_id)

    def store_label(self, case_id, mask, scan, labels, provenance):
        if self.store_error:
            raise self.store_error
        self.stored_revisions.append((case_id, provenance.revision))


@pytest.fixture
def archive(workspace):
    return RecordingArchive(workspace.studies)


def open_engine(workspace, archive):
    method = ShiftingMethod(load_tiny_model())
    label_directory = workspace.state_directory / "labels"
    return AdaptationEngine(
        method, archive, workspace.state_directory, label_directory=label_directory, archive=archive
    )


@pytest.fixture
def engine(workspace, archive):
    with open_engine(workspace, archive) as engine:
        yield engine


def test_each_approval_is_sent_with_its_number(engine, archive):
    for _ in range(2):
        engine.approve_case("a")

    assert archive.stored_revisions == [("a", 1), ("a", 2)]


@pytest.mark.parametrize("error", [OUTAGE, InputError("No SEG can be made."), KeyError("tag")], ids=repr)
def test_failed_upload_keeps_local_label(engine, archive, error):
    archive.store_error = error

    engine.approve_case("a", mask=LABEL)

    assert_array_equal(read_voxels(engine.labels.get_file("a")), LABEL)
    assert str(error) in engine.labels.list_uploads()[0].error_message


def test_upload_is_retried_after_restart(workspace, engine, archive, monkeypatch):
    monkeypatch.setattr(archive_uploader, "FIRST_RETRY_DELAY_SECONDS", 0.05)
    archive.store_error = OUTAGE
    engine.approve_case("a")
    engine.close()

    with open_engine(workspace, archive) as engine:
        engine.start_background_work()
        wait_until(lambda: engine.labels.list_uploads()[0].attempt_count > 1)
        archive.store_error = None
        wait_until(lambda: not engine.labels.list_uploads())

    assert archive.stored_revisions == [("a", 1)]


def test_permanent_error_waits_for_request(engine, archive):
    archive.store_error = InputError("No SEG can be made.")
    engine.approve_case("a")
    assert engine.labels.list_uploads()[0].due_at is None
    archive.store_error = None

    engine.labels.retry_uploads()

    assert archive.stored_revisions == [("a", 1)]


def test_withdrawal_cancels_upload(engine, archive):
    archive.store_error = OUTAGE
    engine.approve_case("a")

    engine.labels.withdraw("a")

    assert engine.labels.list_uploads() == []


def test_volumes_need_no_archive(workspace, engine, archive):
    engine.approve_case("a")
    expected = engine.worklist.list_volumes()
    engine.close()
    archive.refresh_error = OUTAGE
    archive.incomplete_case_id = "a"

    with open_engine(workspace, archive) as engine:
        assert [engine.worklist.list_volumes(), len(expected)] == [expected, 1]


def test_incomplete_series_does_not_block_next_case(engine, archive):
    archive.incomplete_case_id = "a"

    assert {engine.worklist.select_next_case(name).case_id for name in ("first", "second")} == set("bc")


def test_outage_is_not_reported_as_empty_worklist(engine, archive):
    for case_id in "bc":
        engine.approve_case(case_id)
    archive.incomplete_case_id = "a"

    with pytest.raises(ServiceUnavailableError):
        engine.worklist.select_next_case()
