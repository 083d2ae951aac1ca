"""`adaptlabel segment --scheduler`, on a real Dask cluster on the loopback address."""

import os
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest

import adaptlabel
from adaptlabel.client.client import find_free_port
from support.batches import SHORT_SCHEDULE, copy_tiny_studies, read_tiny_label, read_volume_table, read_voxels
from support.helpers import TINY_MODEL, TINY_STUDIES, annotate_queries, save_nifti

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
CASE_COUNT = 20


@contextmanager
def run_dask(*arguments):
    with subprocess.Popen([sys.executable, "-m", "dask", *arguments, *LOOPBACK_OPTIONS]) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def run_scheduler():
    port = find_free_port()
    with run_dask("scheduler", "--port", str(port)):
        yield f"tcp://127.0.0.1:{port}"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Has a store in which case `a` is annotated, and scans with that case, a damaged one and many others."""
    directory = tmp_path_factory.mktemp("cluster")
    scans = copy_tiny_studies(directory / "scans", "ab")
    with adaptlabel.open_engine(TINY_MODEL, scans, directory / "state", settings=SHORT_SCHEDULE) as engine:
        engine.annotate_case("a", annotate_queries(engine.segment_case("a"), read_tiny_label("a")))
    os.truncate(scans / "b.nii.gz", 1000)
    scan = adaptlabel.read_scan(TINY_STUDIES / "c.nii.gz")
    for index in range(CASE_COUNT):
        save_nifti(scans / f"case{index}.nii.gz", np.roll(scan.voxels, index - CASE_COUNT // 2, axis=0), scan.affine)
    return directory


@pytest.fixture(scope="module")
def results(directory):
    """The batch on a cluster that loses one of its two workers after the first mask, and the same batch locally."""
    inputs = {"inputs": directory / "scans", "model": TINY_MODEL, "state_directory": directory / "state"}
    with run_scheduler() as address:
        worker_arguments = ["worker", address, "--nthreads", "1", "--no-nanny"]
        with run_dask(*worker_arguments) as lost_worker, run_dask(*worker_arguments):
            cluster_result = adaptlabel.segment_files(
                output_directory=directory / "cluster",
                scheduler=address,
                worker_timeout=120,
                on_case=lambda case: case.path and lost_worker.kill(),
                **inputs,
            )
    return cluster_result, adaptlabel.segment_files(output_directory=directory / "local", **inputs)


def test_only_damaged_scan_fails(results):
    assert [case.case_id for case in results[0].failures] == ["b"]


def test_masks_equal_local_masks(results):
    cluster_masks, local_masks = ([read_voxels(case.path) for case in result.cases if case.path] for result in results)

    assert np.array_equal(cluster_masks, local_masks)


def test_table_equals_local_table(results, directory):
    assert read_volume_table(directory / "cluster") == read_volume_table(directory / "local")


def test_scheduler_without_workers_is_reported(run_cli, tmp_path):
    with run_scheduler() as address:
        options = ["--model", TINY_MODEL, "--out", tmp_path, "--scheduler", address, "--worker-timeout", 1]
        result = run_cli("segment", TINY_STUDIES, *options)

    assert "has had no worker for 1 s" in result.error_message
