import json
import shutil

import numpy as np
import pytest

from adaptlabel.io.images import read_scan
from adaptlabel.ops.metrics import compute_mean_dice
from support.helpers import TINY_LABELS, TINY_MODEL, TINY_STUDIES, save_nifti

SWEEP_OPTIONS = ["--method", "bn", "--method", "sagtta", "--conf", "steps=21", "--cases", "a,b"]


@pytest.fixture(scope="module")
def run_simulate(run_cli):
    def run_command(output_directory, *options, studies=TINY_STUDIES):
        return run_cli("simulate", "--model", TINY_MODEL, "--studies", studies, "--out", output_directory, *options)

    return run_command


@pytest.fixture(scope="module")
def sweep_directory(run_simulate, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("sweep")
    assert run_simulate(output_directory, *SWEEP_OPTIONS).error_message == ""
    return output_directory


@pytest.fixture(scope="module")
def report(sweep_directory):
    return (sweep_directory / "report.html").read_text()


@pytest.fixture(scope="module")
def keys_directory(run_simulate, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("keys")
    options = ["--method", "odes", "--expert", "keys", "--cases", "a", "--rounds", 2, "--questions", 3]
    assert run_simulate(output_directory, *options, "--conf", "fine_tuning.step_count=2").error_message == ""
    return output_directory


def read_result(directory):
    return json.loads((directory / "result.json").read_text())


@pytest.mark.parametrize(("key", "subdirectory"), [("first_look", "first-look"), ("reviewed", "reviewed")])
def test_reported_dice_matches_saved_masks(run_simulate, tmp_path, key, subdirectory):
    run_simulate(tmp_path, "--method", "odes-paper", "--cases", "b,a")

    scores = []
    for case_id in "ba":
        mask = read_scan(tmp_path / f"{subdirectory}/{case_id}.nii.gz").voxels
        ground_truth = read_scan(TINY_STUDIES / f"labels/final/{case_id}.nii.gz").voxels
        scores.append(compute_mean_dice(mask, ground_truth, TINY_LABELS))
    assert read_result(tmp_path)[key] == pytest.approx(np.mean(scores))


def test_result_counts_keystrokes(keys_directory):
    assert read_result(keys_directory)["acts"] == 6


def test_report_counts_keystrokes(keys_directory):
    assert "6 keystrokes" in (keys_directory / "report.html").read_text()


def test_keys_label_more_than_boxes(keys_directory):
    assert read_result(keys_directory)["cases"][0]["pixels"] > 6 * 25


def test_result_records_default_hyperparameters(sweep_directory):
    assert read_result(sweep_directory / "sagtta-seed0")["hyperparameters"]["temperature"] > 1


def test_sweep_repeats_only_missing_run(run_simulate, sweep_directory):
    (sweep_directory / "bn-seed0/result.json").unlink()

    assert run_simulate(sweep_directory, *SWEEP_OPTIONS).stdout.count("already done") == 1


def test_sweep_repeats_run_whose_default_changed(run_simulate, sweep_directory):
    result = read_result(sweep_directory / "sagtta-seed0")
    result["hyperparameters"]["temperature"] = 1
    (sweep_directory / "sagtta-seed0/result.json").write_text(json.dumps(result))

    run_simulate(sweep_directory, *SWEEP_OPTIONS)

    assert read_result(sweep_directory / "sagtta-seed0")["hyperparameters"]["temperature"] > 1


def test_report_is_self_contained(report):
    assert report.count('src="data:image/png') == report.count("src=") == 7


def test_report_leads_with_gain_over_unadapted_model(report, sweep_directory):
    gain = (
        read_result(sweep_directory / "bn-seed0")["first_look"]
        - read_result(sweep_directory / "unadapted")["first_look"]
    )

    assert f"<b>bn</b> changes that by <b>{gain:+.1f}</b>" in report.partition("<h2>")[0]


@pytest.mark.parametrize("text", ["<dt>HD95", "<dt>bn", "<dt>source", "Policies after the last case"])
def test_report_explains_terms(report, text):
    assert text in report


def test_report_draws_case_name_with_dollar_signs(run_simulate, tmp_path):
    (tmp_path / "studies/labels/final").mkdir(parents=True)
    for subdirectory in (".", "labels/final"):
        shutil.copy(TINY_STUDIES / subdirectory / "a.nii.gz", tmp_path / "studies" / subdirectory / "$^^$.nii.gz")

    assert run_simulate(tmp_path / "output", "--method", "source", studies=tmp_path / "studies").exit_code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--method", "best"], "Choose from: odes"),
        (["--method", "odes", "--expert", "oracle"], "'oracle'. Choose from:"),
        (["--method", "tent", "--conf", "steps=3"], "Unknown option 'steps'"),
    ],
)
def test_invalid_option_stops_before_output(run_simulate, tmp_path, options, message):
    assert message in run_simulate(tmp_path / "output", *options).error_message
    assert not (tmp_path / "output").exists()


@pytest.mark.parametrize(("factor", "spacing", "message"), [(3, 2, "3, 6"), (1, 3, "grid")])
def test_invalid_label_stops_before_output(run_simulate, tmp_path, factor, spacing, message):
    studies = shutil.copytree(TINY_STUDIES, tmp_path / "studies")
    label_path = studies / "labels/final/c.nii.gz"
    save_nifti(label_path, read_scan(label_path).voxels * factor, np.diag([spacing, spacing, 6, 1]))

    assert message in run_simulate(tmp_path / "output", "--method", "odes", studies=studies).error_message
    assert not (tmp_path / "output").exists()


def test_missing_label_is_named(run_simulate, tmp_path):
    studies = shutil.copytree(TINY_STUDIES, tmp_path / "studies")
    (studies / "labels/final/c.nii.gz").unlink()

    assert "'c' has no" in run_simulate(tmp_path / "output", "--method", "odes", studies=studies).error_message
