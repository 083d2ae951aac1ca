"""Runs the `sh` and `python` blocks of the manual in order, with the tiny model and scans in place of the samples."""

import re
import shlex
import shutil
import subprocess

import pytest
import requests
import typer

import adaptlabel
from adaptlabel.cli.main import app
from support.batches import run_serve_command
from support.helpers import REPOSITORY_ROOT, TINY_MODEL, TINY_STUDIES
from support.nnunet_results import TOTALSEGMENTATOR_PATH, create_nnunet

DOCS_DIRECTORY = REPOSITORY_ROOT / "docs"
CODE_BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def write_sample_data(directory):
    for subdirectory in (".", "labels/final"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        for number, case_id in enumerate("abc", start=1):
            target_path = directory / subdirectory / f"synthetic_{number}.nii.gz"
            shutil.copy(TINY_STUDIES / subdirectory / f"{case_id}.nii.gz", target_path)


def run_shell_block(code, run_cli):
    for line in code.replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program != "adaptlabel":
            subprocess.run(line, shell=True, check=True)
        elif arguments[0] == "serve":
            with run_serve_command(*arguments[1:]) as url:
                requests.get(f"{url}/review", timeout=60).raise_for_status()
        else:
            result = run_cli(*arguments)
            assert result.exit_code == 0, f"{line}\n{result.error_message}"


@pytest.mark.parametrize("page", ["getting-started", "cli", "python-api", "batch", "adding-a-method"])
def test_examples_run(page, run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_sample_data(tmp_path / "sample-data/synthetic")
    shutil.copytree(TINY_MODEL, tmp_path / "tiny-model")
    blocks = CODE_BLOCK.findall((DOCS_DIRECTORY / f"{page}.md").read_text().replace("abdomen-t1", "tiny-model"))
    namespace = {"__name__": "example"}

    assert blocks
    for language, code in blocks:
        if language == "python":
            exec(compile(code, f"{page}.md", "exec"), namespace)
        else:
            run_shell_block(code, run_cli)


def test_totalsegmentator_steps_run(run_cli, tmp_path, monkeypatch):
    """With random weights in its place. The last line, which runs TotalSegmentator itself, is left out."""
    labels = {"background": 0, "liver": 1, "spleen": 2, "pancreas": 3, "stomach": 4}
    directory = tmp_path / ".totalsegmentator/nnunet/results" / TOTALSEGMENTATOR_PATH
    create_nnunet(directory, older_class="PlainConvUNet", dataset={"labels": labels}, output_count=5, spacing=[16] * 3)
    write_sample_data(tmp_path / "scans")
    for subdirectory in ("scans", "scans/labels/final"):
        (tmp_path / subdirectory / "synthetic_1.nii.gz").rename(tmp_path / subdirectory / "first.nii.gz")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    text = (DOCS_DIRECTORY / "totalsegmentator.md").read_text()
    text = text.replace("$MODEL", re.search(r"^MODEL=(.*)", text, re.MULTILINE)[1])

    run_shell_block("\n".join(re.findall(r"^adaptlabel .*", text, re.MULTILINE)), run_cli)

    assert (tmp_path / "adapted" / TOTALSEGMENTATOR_PATH / "fold_0/checkpoint_final.pth").is_file()


def test_python_reference_names_every_export():
    text = (DOCS_DIRECTORY / "python-api.md").read_text()

    assert [name for name in adaptlabel.__all__ if name not in text] == []


def test_command_reference_names_every_command():
    text = (DOCS_DIRECTORY / "cli.md").read_text()
    commands = typer.main.get_command(app).commands
    names = [*commands, *(name for command in commands.values() for name in getattr(command, "commands", []))]

    assert [name for name in names if not re.search(rf"`(\w+ )?{name}\b", text)] == []
