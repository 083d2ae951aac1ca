"""Inputs and outputs of the commands that work on many scans."""

import csv
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pydicom

import adaptlabel
from adaptlabel.client.client import find_free_port
from support.helpers import TINY_STUDIES, is_reachable, wait_until
from support.viewers import write_dicom_series

SHORT_SCHEDULE = {"fine_tuning.step_count": 4, "replay.step_count": 4}
SHORT_SCHEDULE_OPTIONS = [f"--conf={name}={value}" for name, value in SHORT_SCHEDULE.items()]


def copy_tiny_studies(directory, case_ids="abc", *, with_labels=False):
    """Copy cases of the tiny studies into `directory`, and return it."""
    for subdirectory in [".", "labels/final"] if with_labels else ["."]:
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for case_id in case_ids:
            shutil.copy(TINY_STUDIES / subdirectory / f"{case_id}.nii.gz", directory / subdirectory)
    return directory


def write_tiny_series(case_id, directory, **attributes):
    """Write a tiny case as a DICOM series with `attributes` into `directory`, and return its files."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    paths, _, _ = write_dicom_series(adaptlabel.read_scan(TINY_STUDIES / f"{case_id}.nii.gz"), directory)
    for path in paths:
        dataset = pydicom.dcmread(path)
        dataset.update(attributes)
        dataset.save_as(path)
    return paths


@contextmanager
def run_serve_command(*arguments):
    """Run `adaptlabel serve` on a free port, and yield its URL."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "adaptlabel", "serve", *arguments, "--port", str(port)]
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() is not None or is_reachable(f"{url}/info/"))
            assert process.poll() is None
            yield url
        finally:
            process.kill()


def read_voxels(path):
    return adaptlabel.read_scan(path).voxels


def read_tiny_label(case_id):
    return read_voxels(TINY_STUDIES / f"labels/final/{case_id}.nii.gz")


def read_volume_table(output_directory):
    """Return the rows of a batch's CSV file by case id."""
    with (output_directory / "volumes.csv").open(encoding="utf-8-sig", newline="") as file:
        return {row["case"]: row for row in csv.DictReader(file)}
