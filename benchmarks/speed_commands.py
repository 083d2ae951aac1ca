"""Whole commands, start-up included: `python benchmarks/speed_commands.py [TABLE...]`. Use a quiet machine."""

import os
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

import adaptlabel
from harness.brought_models import train_nnunet
from harness.commands import CommandCost, run_adaptlabel
from harness.paths import DATA_DIRECTORY
from harness.tables import print_table, run_tables
from harness.timing import format_speedup, measure_seconds
from harness.workloads import create_labeled_studies, create_studies, create_temporary_directory, get_bundles

GNU_OPENMP_DEFAULT_SPIN_COUNT = "300000"
USAGE_ERROR_EXIT_CODE = 2


def run_segment(studies: Path, model: object, method: str, *options: object) -> CommandCost:
    output_directory = create_temporary_directory()
    return run_adaptlabel("segment", studies, "--model", model, "--method", method, "--out", output_directory, *options)


def report_start_up() -> None:
    help_costs = [run_adaptlabel("--help") for _ in range(5)]
    error_costs = [run_adaptlabel("segment", "--unknown", expected_exit_code=USAGE_ERROR_EXIT_CODE) for _ in range(5)]
    row = [round(1000 * statistics.median(cost.seconds for cost in costs)) for costs in (help_costs, error_costs)]
    print_table("How quickly does the command answer?", ["--help (ms)", "A usage error (ms)"], [row])


def report_one_scan() -> None:
    """`ADAPTLABEL_BASELINE` names a checkout of an earlier version. The two take turns."""
    studies = create_studies("typical")
    baseline_library = Path(os.environ["ADAPTLABEL_BASELINE"], "lib").resolve(strict=True)

    def measure_segment(**environment: str) -> float:
        options = ["--model", "abdomen-t1", "--out", create_temporary_directory()]
        return run_adaptlabel("segment", studies, *options, **environment).seconds

    durations = [(measure_segment(PYTHONPATH=str(baseline_library)), measure_segment()) for _ in range(3)]
    baseline_seconds, seconds = np.median(durations, axis=0).tolist()
    row = [baseline_seconds, format_speedup(seconds, baseline_seconds)]
    print_table("How long does `segment` take for one scan?", ["Baseline (s)", "Ours (s)"], [row])


def report_scan_sizes() -> None:
    """`simulate` runs one round, and also holds and scores the ground truth."""
    bundle = get_bundles()["2D"]
    rows = []
    for scan_name in ("typical", "tenfold", "CT-sized"):
        studies = create_labeled_studies(scan_name)
        costs = [run_segment(studies, bundle, method) for method in ("source", "sagtta")]
        options = ["--method", "odes", "--rounds", 1, "--out", create_temporary_directory()]
        costs.append(run_adaptlabel("simulate", "--studies", studies, "--model", bundle, *options))
        rows.append([scan_name, *costs])
    header = ["Scan", "segment, source", "segment, sagtta", "simulate, odes"]
    print_table("What do large scans cost?", header, rows)


def report_view_memory() -> None:
    studies = create_studies("small")
    rows = (
        [view_count, run_segment(studies, "abdomen-t1", "sagtta", "--conf=steps=21", f"--conf=views={view_count}")]
        for view_count in (4, 64)
    )
    print_table("Does SaGTTA's memory grow with its views?", ["Views", "Cost"], rows)


def measure_case_waiting(studies: Path, **environment: str) -> float:
    output_directory = create_temporary_directory()
    options = ["--studies", studies, "--model", "abdomen-t1", "--method", "odes", "--out", output_directory]
    run_adaptlabel("simulate", *options, **environment)
    return adaptlabel.SimulationResult.read(output_directory).cases[0].seconds


def compare_spin_counts(studies: Path) -> list[float]:
    durations = [
        (measure_case_waiting(studies, GOMP_SPINCOUNT=GNU_OPENMP_DEFAULT_SPIN_COUNT), measure_case_waiting(studies))
        for _ in range(3)
    ]
    return np.median(durations, axis=0).tolist()


def report_busy_core() -> None:
    """A viewer on the same machine may keep one core busy."""
    studies = create_labeled_studies("typical")
    rows = [["Quiet", *compare_spin_counts(studies)]]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            rows.append(["One core busy", *compare_spin_counts(studies)])
        finally:
            busy_process.kill()
    print_table("How long is a case beside a busy core?", ["Machine", "OpenMP's default (s)", "Ours (s)"], rows)


def report_nnunet() -> None:
    model = train_nnunet()
    studies = create_temporary_directory()
    case_ids = [f"chaos_{number:02}" for number in (2, 5, 10, 15)]
    for case_id in case_ids:
        shutil.copy(DATA_DIRECTORY / f"chaos/t1_out/{case_id}.nii.gz", studies / f"{case_id}_0000.nii.gz")
    expected_directory = create_temporary_directory()
    actual_directory = create_temporary_directory()

    predictor = Path(sys.executable).with_name("nnUNetv2_predict_from_modelfolder")
    command = [predictor, "-i", studies, "-o", expected_directory, "-m", model, "-f", "all", "-device", "cpu"]
    predictor_seconds = measure_seconds(subprocess.run, command, check=True, capture_output=True)
    cost = run_adaptlabel("segment", studies, "--model", model, "--method", "source", "--out", actual_directory)

    agreements = []
    for case_id in case_ids:
        expected = adaptlabel.read_scan(expected_directory / f"{case_id}.nii.gz").voxels
        actual = adaptlabel.read_scan(actual_directory / f"{case_id}_0000.nii.gz").voxels
        agreements.append((actual == expected)[(actual > 0) | (expected > 0)])
    row = [
        predictor_seconds,
        format_speedup(cost.seconds, predictor_seconds),
        f"{np.concatenate(agreements).mean():.3%}",
    ]
    header = ["nnU-Net's predictor (s)", "segment (s)", "Same foreground"]
    print_table("Is a 3D nnU-Net faster here than in its own predictor?", header, [row])


if __name__ == "__main__":
    tables = [report_start_up, report_scan_sizes, report_view_memory, report_busy_core, report_nnunet]
    if "ADAPTLABEL_BASELINE" in os.environ:
        tables.append(report_one_scan)
    run_tables(*tables)
