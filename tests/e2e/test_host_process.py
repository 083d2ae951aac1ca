"""What the library and the command do to a fresh Python process."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import adaptlabel
from support.batches import copy_tiny_studies, read_voxels
from support.helpers import REPOSITORY_ROOT, TINY_MODEL, TINY_STUDIES


def list_imported_modules(code):
    script = f"import json, sys\n{code}\nprint(json.dumps(list(sys.modules)))"
    return set(json.loads(subprocess.check_output([sys.executable, "-c", script], text=True).splitlines()[-1]))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("host")


@pytest.fixture(scope="module")
def api_process(directory):
    copy_tiny_studies(directory / "studies", "ab", with_labels=True)
    command = [sys.executable, "-P", REPOSITORY_ROOT / "tests/support/host_process.py", TINY_MODEL]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)


def test_api_prints_nothing(api_process):
    assert api_process.stdout + api_process.stderr == ""


def test_api_changes_no_process_state(api_process, directory):
    assert json.loads((directory / "changes.json").read_bytes()) == []


def test_import_loads_no_library():
    assert not list_imported_modules("import adaptlabel") & {"numpy", "pydantic", "torch"}


def test_help_loads_no_heavy_library():
    assert not list_imported_modules("import adaptlabel.cli.main") & {"monai", "numpy", "torch"}


def test_file_functions_do_not_load_pytorch():
    assert "torch" not in list_imported_modules("from adaptlabel import InputError, list_scans, read_scan, write_mask")


def test_command_start_up_changes_no_mask(labeled_studies, tmp_path):
    """The command imports MONAI without its optional packages, and the library with them."""
    scan_path = labeled_studies / "a.nii.gz"
    arguments = ["segment", scan_path, "--model", "abdomen-t1", "--out", tmp_path / "command"]
    subprocess.run([sys.executable, "-m", "adaptlabel", *arguments], check=True)

    [case] = adaptlabel.segment_files(scan_path, "abdomen-t1", tmp_path / "library").cases

    assert np.array_equal(read_voxels(tmp_path / "command/a.nii.gz"), read_voxels(case.path))


def test_bundle_can_import_packages_that_start_up_hides(tmp_path):
    model_directory = shutil.copytree(TINY_MODEL, tmp_path / "model")
    config_path = model_directory / "configs/inference.json"
    config = json.loads(config_path.read_bytes())
    config["imports"] = [
        "$import monai.handlers",
        "$import monai.engines",
        "$import matplotlib",
        "$import scipy.signal",
    ]
    config_path.write_text(json.dumps(config))
    arguments = ["segment", TINY_STUDIES / "a.nii.gz", "--model", model_directory, "--out", tmp_path / "masks"]

    subprocess.run([sys.executable, "-m", "adaptlabel", *arguments], check=False)

    assert (tmp_path / "masks/a.nii.gz").exists()
