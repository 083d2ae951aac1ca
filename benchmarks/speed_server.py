"""Waiting over HTTP, as ratios within one run: `python benchmarks/speed_server.py [TABLE...]`. Use a quiet machine."""

import json
import shutil
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import nibabel
import numpy as np
import requests

import adaptlabel
from adaptlabel.client.client import AdaptLabelClient, find_free_port
from harness.paths import BENCHMARK_DIRECTORY
from harness.rounds import annotate_queries, measure_rounds
from harness.tables import print_table, run_tables
from harness.timing import format_speedup, measure_median_seconds, measure_seconds
from harness.workloads import (
    create_studies,
    create_temporary_directory,
    get_bundles,
    get_full_size_nnunet,
    get_image_path,
    get_label_path,
    read_ground_truth,
    run_server,
)

POLL_INTERVAL_SECONDS = 0.02
COLD_REQUEST_COUNT = 4
CLICK_COUNT = 5
PROGRESS_POLL_INTERVAL_SECONDS = 0.5


@contextmanager
def run_stock_server(studies: Path, bundle: Path) -> Iterator[str]:
    """Serve `bundle` with MONAI Label's own inference task, and yield the address."""
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    app_directory = shutil.copytree(BENCHMARK_DIRECTORY / "stock_app", create_temporary_directory() / "app")
    command = [sys.executable, "-m", "monailabel.main", "start_server", "--app", app_directory, "--studies", studies]
    command += ["--host", "127.0.0.1", "--port", str(port), "--conf", "model", bundle, "--verbose", "WARNING"]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            while process.poll() is None and not is_reachable(url):
                time.sleep(POLL_INTERVAL_SECONDS)
            yield url
        finally:
            process.kill()


def is_reachable(url: str) -> bool:
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/info/").ok
    return False


def request_mask(url: str, model: str, case_id: str) -> None:
    form = {"params": (None, json.dumps({"result_extension": ".nrrd", "result_dtype": "uint8"}))}
    requests.post(f"{url}/infer/{model}?image={case_id}", files=form).raise_for_status()


def measure_cold_request(url: str, model: str, studies: Path, scan_name: str) -> float:
    """Return the median seconds for a file that the server has never read. The first request is a warm-up."""
    image = nibabel.load(get_image_path(scan_name))
    voxels = np.asarray(image.dataobj).copy()
    durations = []
    for _ in range(COLD_REQUEST_COUNT):
        voxels[:4, 0, 0] = np.random.default_rng().integers(100, size=4)
        nibabel.save(nibabel.Nifti1Image(voxels, image.affine), studies / f"{scan_name}.nii.gz")
        durations.append(measure_seconds(request_mask, url, model, scan_name))
    return statistics.median(durations[1:])


def compare_with_stock_server(*scan_names: str) -> None:
    rows = []
    for network_name, bundle in get_bundles().items():
        studies = create_studies(*scan_names)
        with run_stock_server(studies, bundle) as url:
            stock_seconds = {name: measure_cold_request(url, "source", studies, name) for name in scan_names}
        with run_server(studies, model=bundle, precision="float32") as client:
            for name in scan_names:
                durations = [measure_cold_request(client.url, model, studies, name) for model in ("source", "odes")]
                cells = [format_speedup(seconds, stock_seconds[name]) for seconds in durations]
                rows.append([f"{network_name}, {name}", f"{stock_seconds[name]:.2f}", *cells])
    print_table("How long does a mask take over HTTP?", ["Network, scan", "Stock", "source", "odes"], rows)


def report_masks() -> None:
    compare_with_stock_server("small", "typical")


def report_large_masks() -> None:
    compare_with_stock_server("CT-sized")


def adapt_as_published(model: adaptlabel.SourceModel, studies: Path) -> None:
    with adaptlabel.open_engine(model, studies, method="odes-paper") as engine:
        annotations = annotate_queries(engine.segment_case("typical"), read_ground_truth("typical"))
        engine.annotate_case("typical", annotations)


def report_learning() -> None:
    # The baseline runs in a process of its own, since `configure_runtime` changes how memory is allocated.
    script = BENCHMARK_DIRECTORY / "plain_odes.py"
    output = subprocess.check_output([sys.executable, script, get_image_path("typical"), get_label_path("typical")])
    forward_seconds, plain_case_seconds = json.loads(output)

    studies = create_studies("typical", "other")
    with run_server(studies, precision="float32") as client:
        round_seconds = statistics.median(measure_rounds(client, "typical", read_ground_truth("typical")))
    adaptlabel.configure_runtime()
    model = adaptlabel.load_model("abdomen-t1", precision="float32")
    case_seconds = measure_median_seconds(adapt_as_published, model, studies, repeat_count=3)

    round_cell = f"{round_seconds:.2f} ({round_seconds / forward_seconds:.1f} passes)"
    rows = [
        ["A round, against a forward pass", f"{forward_seconds:.2f}", round_cell],
        ["A case of odes-paper", f"{plain_case_seconds:.2f}", format_speedup(case_seconds, plain_case_seconds)],
    ]
    print_table("How long does learning take?", ["Work", "Plain PyTorch (s)", "Ours (s)"], rows)


def measure_corrections(client: AdaptLabelClient, case_id: str) -> list[float]:
    """Return the seconds of single clicks on random foreground voxels of the ground truth, each against the mask."""
    foreground_points = np.argwhere(read_ground_truth(case_id))
    mask = client.segment_case(case_id).mask
    durations = []
    for point in np.random.default_rng(0).choice(foreground_points, CLICK_COUNT):
        click = adaptlabel.Annotations(point[None], np.array([mask[*point] == 0], np.uint8))
        durations.append(measure_seconds(client.annotate_case, case_id, click, scope="local"))
    return durations


def report_interaction() -> None:
    studies = create_studies("typical", "other")
    with run_server(studies) as client:

        def fetch_next_case_id() -> str:
            return requests.post(f"{client.url}/activelearning/odes", json={}).json()["id"]

        case_id = fetch_next_case_id()
        annotations = annotate_queries(client.segment_case(case_id), read_ground_truth(case_id))
        learning_thread = threading.Thread(target=client.annotate_case, args=(case_id, annotations))
        learning_thread.start()
        info_durations = []
        while learning_thread.is_alive():
            info_durations.append(measure_seconds(requests.get, f"{client.url}/info/"))
            time.sleep(POLL_INTERVAL_SECONDS)
        client.wait_until_idle()
        correction_durations = measure_corrections(client, case_id)
        client.wait_until_idle()
        prepared_seconds = measure_seconds(lambda: request_mask(client.url, "odes", fetch_next_case_id()))
        cold_seconds = measure_cold_request(client.url, "odes", studies, "other")
    durations = {
        "/info while the server learns, median": statistics.median(info_durations),
        "The same, at worst": max(info_durations),
        "A correction while the server learns, median": statistics.median(correction_durations),
        "Next Sample and its mask, prepared ahead": prepared_seconds,
        "A mask that was not prepared": cold_seconds,
    }
    rows = ([name, round(1000 * seconds)] for name, seconds in durations.items())
    print_table("Does the server stay responsive?", ["Wait", "Milliseconds"], rows)


def iterate_full_size_waits() -> Iterator[tuple[str, float]]:
    """Yield each wait with its seconds. The server is stopped in the middle of its first round, twice."""
    studies = create_studies()
    # Random weights predict poorly, so the first look would try every intensity curve.
    options = {
        "model": get_full_size_nnunet(),
        "directory": create_temporary_directory(),
        "without": "intensity_curves",
    }
    ground_truth = read_ground_truth("typical")

    with run_server(studies, **options) as client:
        # Scans that arrive after the start are neither scored nor prepared ahead.
        for scan_name in ("typical", "other"):
            shutil.copy(get_image_path(scan_name), studies)
        yield "A first look", measure_seconds(client.segment_case, "typical")
        annotations = annotate_queries(client.segment_case("typical"), ground_truth)
        yield "16 answers", measure_seconds(client.annotate_case, "typical", annotations)
        while client.get_learning_progress("typical").fraction == 0:
            time.sleep(PROGRESS_POLL_INTERVAL_SECONDS)
        yield "The better mask, as estimated after one step", client.get_learning_progress("typical").remaining_seconds
        yield "A correction during the round, median", statistics.median(measure_corrections(client, "typical"))
        yield "`/info` during the round", measure_seconds(client.get_status)
        yield "Another case's first look during the round", measure_seconds(client.segment_case, "other")
        annotations = annotate_queries(client.segment_case("typical"), ground_truth)
        stop_time = time.perf_counter()
    yield "Stopping the server during the round", time.perf_counter() - stop_time
    with run_server(studies, waits_until_idle=False, **options) as client:
        yield "16 answers after a restart", measure_seconds(client.annotate_case, "typical", annotations)
        yield "Approving during the round", measure_seconds(client.approve_case, "typical")


def report_full_size() -> None:
    rows = ([name, f"{seconds:.2f}"] for name, seconds in iterate_full_size_waits())
    print_table("Does the expert wait for a full-size nnU-Net?", ["Wait", "Seconds"], rows)


if __name__ == "__main__":
    run_tables(report_masks, report_large_masks, report_learning, report_interaction, report_full_size)
