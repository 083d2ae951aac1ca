"""Waiting in the Python API: `python benchmarks/speed_python.py [TABLE...]`. Use a quiet machine."""

import shutil
import statistics
import time
from pathlib import Path
from types import SimpleNamespace

import torch

import adaptlabel
from adaptlabel.evaluation.memory import MemoryMonitor
from adaptlabel.ops.metrics import compute_mean_dice
from adaptlabel.workflows.estimate_times import estimate_times
from harness import workloads
from harness.rounds import measure_rounds
from harness.tables import print_table, run_tables
from harness.timing import measure_median_seconds, measure_seconds
from harness.workloads import get_full_size_nnunet, get_image_path

# The stock training task is stopped at this multiple of our time.
STOCK_TRAINING_TIME_FACTOR = 12


def segment_file(engine: adaptlabel.AdaptationEngine, path: Path) -> None:
    engine.segment_case(adaptlabel.read_scan(path))


def report_scan_sizes() -> None:
    rows = []
    for network_name, bundle in workloads.get_bundles().items():
        model = adaptlabel.load_model(bundle, precision="float32")
        for scan_name in ("small", "typical", "tenfold", "CT-sized"):
            with adaptlabel.open_engine(model, method="source") as engine:
                image_path = workloads.get_image_path(scan_name)
                source_seconds = measure_median_seconds(segment_file, engine, image_path, repeat_count=3)
            with adaptlabel.open_engine(model, workloads.create_studies(scan_name)) as engine:
                initial_seconds = measure_seconds(engine.segment_case, scan_name)
                round_durations = measure_rounds(engine, scan_name, workloads.read_ground_truth(scan_name))
            durations = [source_seconds, initial_seconds, statistics.median(round_durations)]
            rows.append([f"{network_name}, {scan_name}", *(f"{seconds:.2f}" for seconds in durations)])
    print_table("How does the wait grow with the scan?", ["Network, scan", "source", "First look", "Round"], rows)


def report_sagtta() -> None:
    scan_names = ("typical", "other")
    rows = []
    with adaptlabel.open_engine("abdomen-t1", workloads.create_studies(*scan_names), method="sagtta") as engine:
        for scan_name in scan_names:
            start = time.perf_counter()
            result = engine.segment_case(scan_name)
            rows.append([result.diagnostics.search_stage, time.perf_counter() - start])
    print_table("How long does SaGTTA search?", ["Policies", "Seconds"], rows)


def score_test_scan(engine: adaptlabel.AdaptationEngine) -> float:
    mask = engine.segment_case("typical").mask
    return compute_mean_dice(mask, workloads.read_ground_truth("typical"), engine.model.labels)


def report_stock_training() -> None:
    """A T2 model learns from two T1 scans, and is scored on a third. The stock task gets their full labels."""
    from stock_app.main import EVALUATION_INTERVAL_EPOCHS, StockTrainTask

    training_scans = ("small", "other")
    studies = workloads.create_studies(*training_scans, "typical")
    with adaptlabel.open_engine("abdomen-t2", studies) as engine:
        start = time.perf_counter()
        for scan_name in training_scans:
            measure_rounds(engine, scan_name, workloads.read_ground_truth(scan_name))
            engine.consolidate()
        our_seconds = time.perf_counter() - start
        our_dice = score_test_scan(engine)
        bundle = engine.model.directory

    tuned_bundle = shutil.copytree(bundle, workloads.create_temporary_directory() / "bundle")
    stock_scores = []
    scoring_durations = []

    def should_stop(module: torch.nn.Module) -> bool:
        scoring_start = time.perf_counter()
        torch.save(module.state_dict(), tuned_bundle / "models/model.pt")
        with adaptlabel.open_engine(tuned_bundle, studies, method="source") as tuned_engine:
            stock_scores.append(score_test_scan(tuned_engine))
        scoring_durations.append(time.perf_counter() - scoring_start)
        training_seconds = time.perf_counter() - start - sum(scoring_durations)
        return stock_scores[-1] >= our_dice or training_seconds > STOCK_TRAINING_TIME_FACTOR * our_seconds

    datalist = [
        {"image": str(workloads.get_image_path(name)), "label": str(workloads.get_label_path(name))}
        for name in training_scans
    ]
    request = {"max_epochs": 10**5, "device": "cpu", "val_split": 0, "multi_gpu": False, "dataset": "CacheDataset"}
    task = StockTrainTask(str(bundle), workloads.create_temporary_directory(), should_stop)
    start = time.perf_counter()
    stock_seconds = measure_seconds(task, request, SimpleNamespace(datalist=lambda: datalist)) - sum(scoring_durations)

    epoch_count = EVALUATION_INTERVAL_EPOCHS * len(stock_scores)
    header = ["Our Dice", "Our seconds", "BasicTrainTask's epochs", "Its best Dice", "Its seconds, without scoring"]
    row = [our_dice, our_seconds, epoch_count, max(stock_scores), stock_seconds]
    print_table("Is learning faster than stock training?", header, [row])


def report_full_size() -> None:
    """The round's time is extrapolated from its first steps, as by `adaptlabel model check`."""
    model = adaptlabel.load_model(get_full_size_nnunet(), device="cpu", precision="float32")
    with MemoryMonitor() as monitor:
        estimate = estimate_times(model, adaptlabel.read_scan(get_image_path("typical")))
    pass_count = estimate.round_seconds / estimate.initial_seconds
    row = [estimate.initial_seconds, estimate.round_seconds, pass_count, round(monitor.peak_mb)]
    print_table("What does a full-size nnU-Net cost?", ["One pass (s)", "Round (s)", "Passes", "Peak (MB)"], [row])


if __name__ == "__main__":
    adaptlabel.configure_runtime()
    run_tables(report_full_size, report_scan_sizes, report_sagtta, report_stock_training)
