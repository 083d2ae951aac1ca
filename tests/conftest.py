import io
import os
import shutil
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

import nibabel
import pytest
from hypothesis import settings

from adaptlabel.io.images import read_scan
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY
from support.helpers import require_dependency

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    require_dependency("ADAPTLABEL_DATA" in os.environ, "ADAPTLABEL_DATA, the directory of real scans")
    return Path(os.environ["ADAPTLABEL_DATA"]).resolve()


@pytest.fixture(scope="session")
def model():
    return SourceModel("abdomen-t1", DeviceConfig.from_name("cpu"))


@pytest.fixture(scope="session")
def float32_model():
    """In float32, for comparisons with tight bounds."""
    return SourceModel("abdomen-t1", DeviceConfig.from_name("cpu", "float32"))


@pytest.fixture(scope="session")
def labeled_studies(tmp_path_factory):
    """A studies directory with ground truth: cases a, b and c, each the middle eight slices of a synthetic scan."""
    directory = tmp_path_factory.mktemp("labeled")
    (directory / "labels/final").mkdir(parents=True)
    for number, case_id in enumerate("abc", start=1):
        for subdirectory in (".", "labels/final"):
            image = nibabel.load(SAMPLE_DATA_DIRECTORY / "synthetic" / subdirectory / f"synthetic_{number}.nii.gz")
            nibabel.save(image.slicer[:, :, 8:16], directory / subdirectory / f"{case_id}.nii.gz")
    return directory


@pytest.fixture(scope="session")
def ground_truths(labeled_studies):
    return {case_id: read_scan(labeled_studies / f"labels/final/{case_id}.nii.gz").voxels for case_id in "abc"}


@pytest.fixture(scope="session")
def scan(labeled_studies):
    return read_scan(labeled_studies / "a.nii.gz")


@pytest.fixture
def studies(labeled_studies, tmp_path):
    """The same scans without their ground truth."""
    return shutil.copytree(labeled_studies, tmp_path / "studies", ignore=shutil.ignore_patterns("labels"))


@dataclass(frozen=True)
class CommandResult:
    exit_code: int
    stdout: str
    error_message: str


@pytest.fixture(scope="session")
def run_cli():
    """Run a command in this process."""
    from adaptlabel.cli.main import main

    def run_command(*arguments):
        stdout = io.StringIO()
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), pytest.raises(SystemExit) as raised:
            patch.setattr(sys, "argv", ["adaptlabel", *map(str, arguments)])
            main()
        exit_value = raised.value.code
        if isinstance(exit_value, str):
            return CommandResult(1, stdout.getvalue(), exit_value)
        return CommandResult(exit_value or 0, stdout.getvalue(), "")

    return run_command
