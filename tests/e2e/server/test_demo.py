import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from adaptlabel.io.images import read_scan
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY


@pytest.fixture(scope="module")
def demo(run_cli, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("demo")
    result = run_cli("demo", "--out", output_directory)
    rows = re.findall(r"^synthetic\S* +(\S+) +\S+ +(\S+)$", result.stdout, re.MULTILINE)
    gains = [float(corrected_dice) - float(source_dice) for source_dice, corrected_dice in rows]
    return SimpleNamespace(result=result, gains=gains, output_directory=output_directory)


def test_demo_exits_without_error(demo):
    assert demo.result.exit_code == 0, demo.result.error_message


def test_demo_improves_four_cases(demo):
    assert [gain > 0 for gain in demo.gains] == [True] * 4


def test_demo_saves_picture(demo):
    assert (demo.output_directory / "before-after.png").read_bytes().startswith(b"\x89PNG")


def test_generator_reproduces_bundled_scans(tmp_path):
    bundled_directory = SAMPLE_DATA_DIRECTORY / "synthetic"
    relative_paths = [path.relative_to(bundled_directory) for path in bundled_directory.rglob("*.nii.gz")]

    subprocess.run([sys.executable, SAMPLE_DATA_DIRECTORY / "generate.py", tmp_path], check=True)

    agreements = [
        (read_scan(tmp_path / path).voxels == read_scan(bundled_directory / path).voxels).mean()
        for path in relative_paths
    ]
    assert [agreement > 0.999 for agreement in agreements] == [True] * 10
