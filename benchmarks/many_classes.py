"""Peak memory of each stage of a case, for models with many classes.

The scan is a phantom with one rod for each class, which the network finds by its intensity. The network has two
convolutions, so the figures leave out a real one's activations, which depend on neither the scan's size nor the
classes. Training takes two steps, since further ones repeat the same allocations. Each row runs in a new process.

    python benchmarks/many_classes.py [ROW_NAME...]
"""

import math
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import adaptlabel
from adaptlabel.evaluation.memory import BYTES_PER_MB, MemoryMonitor
from adaptlabel.models.source_model import SourceModel
from adaptlabel.utils.runtime import configure_runtime
from harness.rod_phantom import create_phantom, write_phantom_model
from harness.rounds import annotate_queries
from harness.tables import print_table

SHORT_SCHEDULE = {"fine_tuning.step_count": 2, "replay.step_count": 2}


@dataclass(frozen=True)
class Workload:
    """A scan's `shape` and `spacing` in millimeters, and the `class_count` and `window` of a model for 1.5 mm."""

    shape: tuple[int, int, int]
    spacing: tuple[float, float, float]
    class_count: int
    window: tuple[int, ...]


WORKLOADS = {
    "small-3d": Workload((200, 200, 100), (1.5, 1.5, 1.5), 105, (96, 96, 96)),
    "small-3d-large-window": Workload((200, 200, 100), (1.5, 1.5, 1.5), 105, (128, 128, 128)),
    "small-2d": Workload((200, 200, 100), (1.5, 1.5, 1.5), 105, (200, 200)),
    "whole-body-3d": Workload((512, 512, 400), (0.8, 0.8, 1.5), 117, (128, 128, 128)),
    "whole-body-2d": Workload((512, 512, 400), (0.8, 0.8, 1.5), 117, (256, 256)),
}


def write_inputs(directory: Path, workload: Workload) -> None:
    """Write the model, the scan and its ground truth for `workload` to `directory`."""
    write_phantom_model(directory / "model", workload.class_count, workload.window)
    ground_truth = create_phantom(
        directory / "studies/case.nii", workload.shape, workload.spacing, workload.class_count
    )
    np.save(directory / "ground_truth.npy", ground_truth)


def load_model(directory: Path) -> SourceModel:
    """Load the model in `directory`. Its large weights need float32, which also takes the most memory."""
    return adaptlabel.load_model(directory / "model", device="cpu", precision="float32")


def measure_stage(run_stage: Callable[[], object]) -> str:
    """Return the peak resident memory and the CPU time of `run_stage`."""
    start_seconds = time.process_time()
    with MemoryMonitor() as monitor:
        run_stage()
    cell = f"{monitor.peak_mb * BYTES_PER_MB / 1e9:.1f} GB, {time.process_time() - start_seconds:.0f} s"
    print(cell, file=sys.stderr)
    return cell


def measure_default_method(directory: Path) -> list[str]:
    """Measure the first look, one round and its consolidation on the inputs in `directory`."""
    configure_runtime()
    ground_truth = np.load(directory / "ground_truth.npy", mmap_mode="r")
    annotations = []
    with adaptlabel.open_engine(
        load_model(directory),
        directory / "studies",
        directory / "state",
        settings=SHORT_SCHEDULE,
        max_wait_seconds=math.inf,
    ) as engine:
        return [
            measure_stage(lambda: annotations.append(annotate_queries(engine.segment_case("case"), ground_truth))),
            measure_stage(lambda: engine.annotate_case("case", annotations.pop())),
            measure_stage(engine.consolidate),
        ]


def measure_sagtta(directory: Path) -> str:
    """Measure SaGTTA's first scan, with its search, on the inputs in `directory`."""
    configure_runtime()
    with adaptlabel.open_engine(load_model(directory), directory / "studies", method="sagtta") as engine:
        return measure_stage(lambda: engine.segment_case("case"))


def measure_row(name: str) -> list[str]:
    """Return the table row of the workload `name`."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as directory_name, context.Pool(1, maxtasksperchild=1) as pool:
        directory = Path(directory_name)
        write_inputs(directory, WORKLOADS[name])
        return [name, *pool.apply(measure_default_method, (directory,)), pool.apply(measure_sagtta, (directory,))]


def main() -> None:
    """Print the rows that the command line names, or all."""
    names = sys.argv[1:] or list(WORKLOADS)
    if not set(names) <= WORKLOADS.keys():
        sys.exit(f"Choose from: {', '.join(WORKLOADS)}.")
    header = ["Workload", "First look", "Round", "Consolidation", "SaGTTA"]
    print_table("How much memory and CPU time do many classes take?", header, map(measure_row, names))


if __name__ == "__main__":
    main()
