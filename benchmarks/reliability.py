"""Long trials of a real server: `python benchmarks/reliability.py [TRIAL ...] [--model MODEL] [--scan FILE]`."""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import nibabel

from adaptlabel.utils.errors import get_choice
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY
from server_trials.forked_server import ForkedServer
from server_trials.soak import run_concurrency_trial, run_crash_trial, run_endurance_trial, write_noisy_copies
from server_trials.state_machine import run_state_machine

KILL_COUNT = 200
CLIENT_COUNT = 8
CONCURRENCY_MINUTES = 10
ENDURANCE_CASE_COUNT = 500
ENDURANCE_GROUP_SIZE = 100
STATE_MACHINE_STEP_COUNT = 5000
# The state machine tests storage and not accuracy.
MINIMAL_SCHEDULE = {"fine_tuning.step_count": 2, "replay.step_count": 2}

Conf = Mapping[str, object]


@contextmanager
def serve_copies(image: nibabel.Nifti1Image, conf: Conf, case_count: int) -> Iterator[tuple[ForkedServer, list[str]]]:
    """Yield a server with the options `conf` on `case_count` noisy copies of `image`, and their case ids."""
    with tempfile.TemporaryDirectory() as directory:
        case_ids = write_noisy_copies(image, Path(directory, "studies"), case_count)
        with ForkedServer(Path(directory, "studies"), Path(directory, "state"), conf) as server:
            yield server, case_ids


def report_crashes(image: nibabel.Nifti1Image, conf: Conf) -> None:
    """Print what SIGKILLs lose on copies of `image`, with the server options `conf`."""
    with serve_copies(image, conf, 10) as (server, case_ids):
        result = run_crash_trial(server, case_ids, KILL_COUNT)
    print(
        f"{KILL_COUNT} kills: {result.lost_count} of {result.acknowledged_count} acknowledged answers lost, "
        f"over {result.version_count} versions. Store problems: {result.store_problems}."
    )


def report_concurrency(image: nibabel.Nifti1Image, conf: Conf) -> None:
    """Print whether concurrent clients get consistent masks of copies of `image`, with the server options `conf`."""
    with serve_copies(image, conf, 9) as (server, case_ids):
        result = run_concurrency_trial(server, case_ids, CLIENT_COUNT, 60 * CONCURRENCY_MINUTES)
    print(
        f"{CLIENT_COUNT} clients, {CONCURRENCY_MINUTES} minutes: {result.action_count} actions, no error response. "
        f"Masks differed at {result.inconsistent_version_count} of {result.compared_version_count} versions. "
        f"Last failed update: {result.last_failure or 'none'}."
    )


def report_endurance(image: nibabel.Nifti1Image, conf: Conf) -> None:
    """Print median time, memory and store size over many copies of `image`, with the server options `conf`."""
    with serve_copies(image, conf, ENDURANCE_CASE_COUNT) as (server, case_ids):
        samples = list(run_endurance_trial(server, case_ids))
    for start in range(0, len(samples), ENDURANCE_GROUP_SIZE):
        group = samples[start : start + ENDURANCE_GROUP_SIZE]
        round_seconds = statistics.median(sample.round_seconds for sample in group)
        resident_mb = statistics.median(sample.resident_mb for sample in group)
        store_mb = statistics.median(sample.store_mb for sample in group)
        print(
            f"From case {start + 1}: round {round_seconds:.2f} s, memory {resident_mb:.0f} MB, store {store_mb:.0f} MB."
        )


def report_two_experts(image: nibabel.Nifti1Image, conf: Conf) -> None:
    """Run the state machine on copies of `image` with the server options `conf`. A failed invariant raises."""

    def print_progress(step_counts: Counter) -> None:
        print(f"{step_counts.total()} steps done.", file=sys.stderr, flush=True)

    step_counts = run_state_machine(image, {**conf, **MINIMAL_SCHEDULE}, STATE_MACHINE_STEP_COUNT, print_progress)
    print(f"Two simulated experts, {step_counts.total()} steps: every invariant held.")
    for step_name, count in step_counts.most_common():
        print(f"{count:>6}  {step_name}")


TRIALS = {
    "crashes": report_crashes,
    "concurrency": report_concurrency,
    "endurance": report_endurance,
    "two-experts": report_two_experts,
}


def main() -> None:
    """Run the trials that the command line names, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", help=f"Any of: {', '.join(TRIALS)}.")
    parser.add_argument("--model", default="abdomen-t1")
    parser.add_argument("--scan", type=Path, help="A small NIfTI scan. By default, a crop of a synthetic one.")
    arguments = parser.parse_args()
    reports = [get_choice("trial", name, TRIALS) for name in arguments.trials or TRIALS]
    if arguments.scan:
        image = nibabel.load(arguments.scan)
    else:
        image = nibabel.load(SAMPLE_DATA_DIRECTORY / "synthetic/synthetic_1.nii.gz").slicer[::2, ::2, 10:15]
    for report in reports:
        report(image, {"model": arguments.model})


if __name__ == "__main__":
    main()
