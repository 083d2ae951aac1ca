"""What `adaptlabel simulate` prints, on a studies directory with two DICOM series of which a filter selects one."""

import re

import pytest

import adaptlabel
from support.batches import read_tiny_label, write_tiny_series
from support.helpers import TINY_MODEL


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("trial")


@pytest.fixture(scope="module")
def run_simulate(run_cli, output_directory, tmp_path_factory):
    studies = tmp_path_factory.mktemp("studies")
    write_tiny_series("a", studies / "dixon", SeriesDescription="t1 dixon")
    write_tiny_series("b", studies / "haste", SeriesDescription="t2 haste")
    adaptlabel.write_mask(studies / "labels/final/dixon.nii.gz", read_tiny_label("a"), studies / "dixon")
    paths = ["--model", TINY_MODEL, "--studies", studies, "--out", output_directory]
    return lambda: run_cli("simulate", *paths, "--method", "bn", "--series-description", "t1", "--classes", "liver")


@pytest.fixture(scope="module")
def output(run_simulate):
    result = run_simulate()
    assert result.error_message == ""
    return result.stdout


@pytest.mark.parametrize(
    "pattern",
    [
        r"Skipped 6 files, excluded by the filter series_description='t1'.*",
        r"\[1/1\] bn, seed 0",
        r"  dixon: first look [\d.]+, reviewed [\d.]+, 0 questions, [\d.]+ s",
        r"Unadapted model: [\d.]+",
        r"bn: first look [\d.]+, reviewed [\d.]+",
        r"Report: .*report\.html",
    ],
)
def test_line_is_printed(output, pattern):
    assert re.search(f"^{pattern}$", output, re.MULTILINE)


def test_rerun_is_reported_as_done(output, run_simulate):
    assert "[1/1] bn, seed 0: already done" in run_simulate().stdout


def test_only_selected_class_is_scored(output, output_directory):
    [case] = adaptlabel.SimulationResult.read(output_directory).cases

    assert list(case.initial.dice_by_class) == ["liver"]
