"""Short runs of the trials in benchmarks/reliability.py."""

import nibabel
import pytest

from server_trials.soak import run_concurrency_trial, run_crash_trial, run_endurance_trial, write_noisy_copies
from server_trials.state_machine import run_state_machine
from support.helpers import TINY_MODEL, TINY_STUDIES
from support.tiny_server import create_tiny_server

MINIMAL_SCHEDULE = {"fine_tuning.step_count": 2, "replay.step_count": 2}
# The store retains the weights of a bounded number of versions and cases. Both limits are reached by this case.
SATURATION_CASE_INDEX = 27


@pytest.fixture(scope="module")
def image():
    return nibabel.load(TINY_STUDIES / "a.nii.gz")


def create_trial_server(directory, image, case_count):
    case_ids = write_noisy_copies(image, directory / "studies", case_count)
    return create_tiny_server(directory, directory / "studies", **MINIMAL_SCHEDULE), case_ids


def test_two_experts_keep_invariants(image):
    """A violated invariant raises inside the state machine."""
    step_counts = run_state_machine(image, {"model": TINY_MODEL} | MINIMAL_SCHEDULE, step_count=150)

    assert step_counts.total() >= 150


@pytest.fixture(scope="module")
def crash_result(image, tmp_path_factory):
    server, case_ids = create_trial_server(tmp_path_factory.mktemp("crash"), image, 3)
    with server:
        return run_crash_trial(server, case_ids, kill_count=4)


def test_kills_lose_no_acknowledged_answer(crash_result):
    assert crash_result.acknowledged_count > crash_result.lost_count == 0


def test_kills_leave_store_intact(crash_result):
    assert crash_result.store_problems == []


@pytest.fixture(scope="module")
def concurrency_result(image, tmp_path_factory):
    server, case_ids = create_trial_server(tmp_path_factory.mktemp("concurrency"), image, 5)
    with server:
        return run_concurrency_trial(server, case_ids, client_count=8, duration_seconds=8)


def test_concurrent_clients_get_one_mask_per_version(concurrency_result):
    assert concurrency_result.compared_version_count > concurrency_result.inconsistent_version_count == 0


def test_concurrent_clients_cause_no_failed_update(concurrency_result):
    assert not concurrency_result.last_failure


def test_store_stops_growing(image, tmp_path):
    server, case_ids = create_trial_server(tmp_path, image, 40)

    with server:
        store_sizes = [sample.store_mb for sample in run_endurance_trial(server, case_ids)]

    assert store_sizes[-1] < 1.1 * store_sizes[SATURATION_CASE_INDEX]
