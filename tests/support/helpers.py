"""Constants and functions that tests of several areas share."""

import os
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
import pytest
import requests

from adaptlabel.client.client import find_free_port, run_server_process
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.scan_sources import DirectorySource
from adaptlabel.methods.registry import create_method
from adaptlabel.ops.metrics import compute_mean_dice
from harness.rounds import annotate_queries
from server_trials.forked_server import ForkedServer

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]
ABDOMEN_LABELS = {"liver": 1, "right kidney": 2, "left kidney": 3, "spleen": 4}
TARGET_CASES = [f"chaos_{number:02}" for number in (2, 5, 10, 15, 20, 22, 32, 34, 37, 39)]
# A tiny network and five small labeled scans, a to e, for tests of anything but accuracy.
TINY_MODEL = REPOSITORY_ROOT / "tests/compatibility/data/model"
TINY_STUDIES = REPOSITORY_ROOT / "tests/compatibility/data/studies"
TINY_LABELS = {"liver": 1, "spleen": 2}
POLL_INTERVAL_SECONDS = 0.05


def save_nifti(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def score_mask(mask, ground_truth):
    return compute_mean_dice(mask, ground_truth, ABDOMEN_LABELS)


def require_dependency(dependency, description):
    """Skip the test if `dependency` is missing. In CI that is a failure."""
    if not dependency:
        stop_test = pytest.fail if os.environ.get("ADAPTLABEL_SKIP_NOTHING") else pytest.skip
        stop_test(f"needs {description}")
    return dependency


def require_program(name):
    return require_dependency(shutil.which(name) or shutil.which(name, path="/usr/sbin"), name)


def wait_until(condition, timeout_seconds=120):
    """Return the first true result of `condition`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(POLL_INTERVAL_SECONDS)
    return result


def is_reachable(url):
    try:
        requests.get(url, timeout=10, verify=False)
    except requests.ConnectionError:
        return False
    return True


def create_test_engine(model, studies, state_directory=None, method="odes", frozen=False, **settings):
    scan_source = DirectorySource(studies, channels=model.channels)
    return AdaptationEngine(create_method(method, model, settings), scan_source, state_directory, frozen=frozen)


def run_annotation_rounds(engine, case_id, ground_truth, rounds=1):
    result = engine.segment_case(case_id)
    for _ in range(rounds):
        result = engine.annotate_case(case_id, annotate_queries(result, ground_truth))
    return result


def build_stock_command(studies, state_directory, port, **conf):
    command = [sys.executable, "-m", "monailabel.main", "start_server", "--app", REPOSITORY_ROOT]
    command += ["--studies", studies, "--host", "127.0.0.1", "--port", port]
    for name, value in ({"state": state_directory} | conf).items():
        command += ["--conf", name, value]
    return command


@contextmanager
def run_stock_server(studies, state_directory, **conf):
    """Yield a client of `monailabel start_server --app .`."""
    port = find_free_port()
    command = build_stock_command(studies, state_directory, port, **conf)
    with run_server_process(command, port, state_directory.with_suffix(".log")) as (client, _):
        yield client


@contextmanager
def run_server(studies, state_directory, prepare=dict, **conf):
    """Yield a client of `adaptlabel serve`, with the server's `studies` and the `ForkedServer` as `server`."""
    with ForkedServer(studies, state_directory, conf, prepare) as server:
        server.client.server = server
        server.client.studies = studies
        yield server.client
