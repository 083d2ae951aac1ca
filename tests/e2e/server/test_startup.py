"""Options, and both ways of starting: `adaptlabel serve` and `monailabel start_server`."""

import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest
import requests

from adaptlabel.client.client import find_free_port, run_server_process
from adaptlabel.server.config import list_servable_methods, resolve_config
from adaptlabel.server.launch import serve
from adaptlabel.utils.errors import InputError
from server_trials.http_annotator import HttpAnnotator
from support.helpers import REPOSITORY_ROOT, TINY_MODEL, annotate_queries
from support.tiny_server import SHORT_SCHEDULE, copy_tiny_studies, create_tiny_server, read_ground_truth

PROJECT_FILES = {"app/main.py": "print('mine')", "cache/notes.txt": "mine"}


def build_stock_command(studies_directory, state_directory, port, conf):
    conf = {"model": TINY_MODEL, "state": state_directory} | conf
    options = [part for name_and_value in conf.items() for part in ("--conf", *name_and_value)]
    location = ["--app", REPOSITORY_ROOT, "--studies", studies_directory, "--host", "127.0.0.1", "--port", port]
    return [str(part) for part in (sys.executable, "-m", "monailabel.main", "start_server", *location, *options)]


def write_project(directory):
    for name, text in PROJECT_FILES.items():
        (directory / name).parent.mkdir(parents=True)
        (directory / name).write_text(text)
    return directory


def list_tree(directory):
    return {str(path.relative_to(directory)): path.is_file() and path.read_text() for path in directory.rglob("*")}


@pytest.fixture(scope="module")
def refused_stock_start(tmp_path_factory):
    directory = tmp_path_factory.mktemp("refused")
    project = write_project(directory / "project")
    command = build_stock_command(copy_tiny_studies(directory / "studies"), project, find_free_port(), {})
    process = subprocess.run(command, capture_output=True, text=True, timeout=200)
    return SimpleNamespace(process=process, project=project)


def test_stock_start_fails_on_foreign_state_directory(refused_stock_start):
    assert refused_stock_start.process.returncode != 0


def test_stock_start_names_foreign_state_directory(refused_stock_start):
    error_lines = [line for line in refused_stock_start.process.stderr.splitlines() if "Error: " in line]

    assert str(refused_stock_start.project) in error_lines[0]


def test_stock_start_prints_no_traceback(refused_stock_start):
    assert "Traceback" not in refused_stock_start.process.stderr


def test_stock_start_leaves_foreign_state_directory_unchanged(refused_stock_start):
    assert list_tree(refused_stock_start.project) == PROJECT_FILES | {"app": False, "cache": False}


def test_serve_leaves_foreign_state_directory_unchanged(tmp_path):
    project = write_project(tmp_path / "state")

    with pytest.raises(RuntimeError, match=f"InputError: .*{project}"):
        create_tiny_server(tmp_path).start()

    assert list_tree(project) == PROJECT_FILES | {"app": False, "cache": False}


def test_serve_rejects_missing_studies_before_creating_state(tmp_path):
    with pytest.raises(RuntimeError, match=r"InputError: .*missing"):
        create_tiny_server(tmp_path, tmp_path / "missing").start()

    assert not (tmp_path / "state").exists()


def test_serve_rejects_occupied_port(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(InputError, match="Cannot listen on port"):
        serve(str(tmp_path), {}, port=listener.getsockname()[1])


@pytest.mark.parametrize(
    ("conf", "expected_message"),
    [
        ({"lerner": "paper"}, "Choose from: .*learner"),
        ({"learner": "best"}, "Choose from: odes, odes-paper, paper"),
        ({"learner": "full"}, "Unknown learner 'full'"),
        ({"sagtta.stepz": "3"}, "stepz"),
        ({"sagtta-paper.steps": "3"}, "steps.*21"),
        ({"series_description": "("}, "series_description"),
    ],
)
def test_invalid_option_is_named(conf, expected_message):
    with pytest.raises(InputError, match=expected_message):
        resolve_config({"model": str(TINY_MODEL)} | conf, "studies")


@pytest.mark.parametrize(("name", "registry_name"), list_servable_methods().items())
def test_learner_accepts_registry_name(name, registry_name):
    assert resolve_config({"model": str(TINY_MODEL), "learner": name}, "studies").method.name == registry_name


@pytest.mark.parametrize("learner", ["odes-paper", "source", "tent"])
def test_other_learner_serves_approved_click(tmp_path, learner):
    with create_tiny_server(tmp_path, learner=learner) as server:
        annotator = HttpAnnotator(server.url, "first")
        annotator.approve(annotator.click("a", spleen=[[1, 1, 1]])).raise_for_status()

        assert annotator.open_case("a").mask[1, 1, 1] == 2


def test_startup_counts_skipped_files(tmp_path):
    studies = copy_tiny_studies(tmp_path / "studies")
    (studies / "notes.txt").write_text("not a scan")

    with create_tiny_server(tmp_path, studies) as server:
        assert "Cases: 5\nFiles that belong to no case: 1." in server.log_path.read_text()


def test_classes_option_limits_labels(tmp_path):
    with create_tiny_server(tmp_path, classes="spleen") as server:
        assert server.client.labels == {"spleen": 2}


def annotate_first_case(client):
    initial_mask = client.segment_case("b").mask
    annotations = annotate_queries(client.segment_case("a"), read_ground_truth())
    client.annotate_case("a", annotations)
    client.wait_until_idle()
    requests.post(f"{client.url}/reload").raise_for_status()
    return initial_mask, {case_id: client.segment_case(case_id) for case_id in "ab"}


@pytest.fixture(scope="module", params=["stock start", "paper learner"])
def restart(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("restart")
    if request.param == "stock start":
        server = create_tiny_server(directory)
        command = build_stock_command(server.studies, server.state_directory, server.port, SHORT_SCHEDULE)
        with run_server_process(command, server.port, server.log_path) as (client, process):
            initial_mask, results_before = annotate_first_case(client)
            process.kill()
    else:
        with create_tiny_server(directory, learner="paper") as server:
            initial_mask, results_before = annotate_first_case(server.client)
    with server:
        results_after = {case_id: server.client.segment_case(case_id) for case_id in "ab"}
    return SimpleNamespace(initial_mask=initial_mask, before=results_before, after=results_after)


def test_annotations_change_next_case(restart):
    assert (restart.before["b"].mask != restart.initial_mask).any()


@pytest.mark.parametrize("restarted_case_id", ["a", "b"])
def test_mask_survives_kill(restart, restarted_case_id):
    assert (restart.after[restarted_case_id].mask == restart.before[restarted_case_id].mask).all()


@pytest.mark.parametrize("restarted_case_id", ["a", "b"])
def test_queries_survive_kill(restart, restarted_case_id):
    assert restart.after[restarted_case_id].query_patches == restart.before[restarted_case_id].query_patches
