"""The benchmark streams: a source model, and target cases in a fixed order."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Self

import adaptlabel
from adaptlabel import SimulationResult
from adaptlabel.io.scan_sources import find_labeled_cases
from harness.commands import run_adaptlabel
from harness.paths import DATA_DIRECTORY, MODEL_DIRECTORY, RUN_DIRECTORY

SOURCE_CASE_IDS = [f"chaos_{number:02}" for number in (1, 3, 8, 13, 19, 21, 31, 33, 36, 38)]
TARGET_CASE_IDS = [f"chaos_{number:02}" for number in (2, 5, 10, 15, 20, 22, 32, 34, 37, 39)]
ABDOMEN_LABELS = {"liver": 1, "right kidney": 2, "left kidney": 3, "spleen": 4}
# Keywords of `run_stream` that belong to the simulation. The others are the method's settings.
SIMULATION_KEYWORDS = ("annotator", "round_count", "query_count", "error_fraction")
# The model, the studies directories and the case ids of each stream.
STREAM_DEFINITIONS = {
    "same": ("abdomen-t1", ["chaos/t1_in"], TARGET_CASE_IDS),
    "phase": ("abdomen-t1", ["chaos/t1_out"], TARGET_CASE_IDS),
    "sequence": ("abdomen-t2", ["chaos/t1_out"], TARGET_CASE_IDS),
    "cord": ("spinal-cord", ["spinal-cord/juntendo_3T", "spinal-cord/milan_1p5T"], []),
    "sequence-3d": (MODEL_DIRECTORY / "nnunet-3d-t2", ["chaos/t1_out"], TARGET_CASE_IDS),
    "coil": (MODEL_DIRECTORY / "prostate-zones", ["prostate/coil"], []),
    "lesions": (MODEL_DIRECTORY / "prostate-lesions", ["prostate/lesions"], []),
}

# The image and the ground truth of each case.
CaseList = tuple[tuple[Path, Path], ...]

load_model = cache(adaptlabel.load_model)


@dataclass(frozen=True)
class Stream:
    """`cases` are annotated in order. `test_cases` are then scored without annotations."""

    name: str
    model: str | Path
    cases: CaseList
    test_cases: CaseList = ()

    def derive(self, suffix: str, **changes: Any) -> Self:
        """Return a variant with `changes`, whose runs are kept apart under `suffix`."""
        return replace(self, name=f"{self.name}-{suffix}", **changes)


def find_cases(studies: str, case_ids: Sequence[str] = ()) -> CaseList:
    """Return the cases `case_ids`, or all, of the directory `studies` under the data directory."""
    return tuple((case.image_path, case.label_path) for case in find_labeled_cases(DATA_DIRECTORY / studies, case_ids))


@cache
def load_stream(name: str) -> Stream:
    """Return the stream `name` of `STREAM_DEFINITIONS`."""
    model, studies_directories, case_ids = STREAM_DEFINITIONS[name]
    cases = tuple(case for studies in studies_directories for case in find_cases(studies, case_ids))
    return Stream(name, model, cases)


def load_cord_orders() -> list[Stream]:
    """Return `cord` in all six orders of its three cases."""
    stream = load_stream("cord")
    return [stream.derive(str(index), cases=order) for index, order in enumerate(itertools.permutations(stream.cases))]


def train_abdomen_model(name: str, *options: object) -> Path:
    """Return the model `name`, which `adaptlabel train` makes with `options` from T1 in phase on first use."""
    model_directory = RUN_DIRECTORY / "models" / name
    if not (model_directory / "models/model.pt").exists():
        data_options = ["--studies", DATA_DIRECTORY / "chaos/t1_in", "--labels", ",".join(ABDOMEN_LABELS)]
        run_adaptlabel("train", *data_options, "--held-out", "none", "--out", model_directory, *options)
    return model_directory


def run_stream(stream: Stream, method: str, *, seed: int = 0, **options: Any) -> SimulationResult:
    """Simulate `method` on `stream` with `seed`, or return the stored result.

    `options` holds those of `SIMULATION_KEYWORDS`, and the method's settings.
    """
    run_name = " ".join([method, f"seed={seed}", *(f"{name}={options[name]}" for name in sorted(options))])
    simulation_options = {name: options.pop(name) for name in SIMULATION_KEYWORDS if name in options}
    sweep = adaptlabel.simulate(
        load_model(stream.model),
        None,
        RUN_DIRECTORY / stream.name / run_name.replace("/", "_")[:200],
        methods=method,
        seeds=[seed],
        cases=stream.cases,
        test_cases=stream.test_cases,
        settings=options,
        **simulation_options,
    )
    return sweep.results[0]


def average_initial_dice(results: Iterable[SimulationResult]) -> float:
    """Return the mean first-look Dice of `results`."""
    return statistics.fmean(result.initial_dice for result in results)
