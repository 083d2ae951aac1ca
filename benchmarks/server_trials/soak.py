"""Trials under kills, concurrent clients and many cases."""

import hashlib
import itertools
import random
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import psutil
import requests

from adaptlabel.client.client import AdaptLabelClient
from adaptlabel.data.annotations import Annotations
from adaptlabel.storage.reader import StateReader
from server_trials.forked_server import ForkedServer
from server_trials.http_annotator import HttpAnnotator

BYTES_PER_MB = 1 << 20
# The relative frequency of each action of a client in the concurrency trial.
ACTION_WEIGHTS = {"annotate": 15, "undo": 5, "next": 10, "other model": 20, "control": 50}


@dataclass(frozen=True)
class CrashResult:
    """Annotations that were acknowledged and those of them that were lost, versions made, and store defects."""

    acknowledged_count: int
    lost_count: int
    version_count: int
    store_problems: list[str]


@dataclass(frozen=True)
class ConcurrencyResult:
    """Actions done, versions whose control mask was fetched several times, and those at which the masks differed."""

    action_count: int
    compared_version_count: int
    inconsistent_version_count: int
    last_failure: str


@dataclass(frozen=True)
class EnduranceSample:
    """The duration of one case's annotation round, and the sizes of the server and the store after it."""

    round_seconds: float
    resident_mb: float
    store_mb: float


def write_noisy_copies(image: nibabel.Nifti1Image, studies_directory: Path, case_count: int) -> list[str]:
    """Write `case_count` copies of `image` with different noise to `studies_directory`, and return their case ids."""
    studies_directory.mkdir()
    case_ids = [f"case{index}" for index in range(case_count)]
    for index, case_id in enumerate(case_ids):
        nibabel.save(add_noise(image, seed=index), studies_directory / f"{case_id}.nii.gz")
    return case_ids


def add_noise(image: nibabel.Nifti1Image, seed: int) -> nibabel.Nifti1Image:
    """Return `image` with slight noise from `seed`, which makes it another scan."""
    noise = np.random.default_rng(seed).integers(0, 9, image.shape, np.int16)
    voxels = np.asarray(image.dataobj) + noise
    return nibabel.Nifti1Image(voxels.astype(np.int16), image.affine)


def run_crash_trial(server: ForkedServer, case_ids: Sequence[str], kill_count: int) -> CrashResult:
    """Click on `case_ids` while the running `server` is killed `kill_count` times, each at a random moment."""
    generator = random.Random(0)
    annotator = HttpAnnotator(server.url, "simulated")
    shape = annotator.open_case(case_ids[0]).mask.shape
    unused_points = itertools.product(*map(range, shape))
    label_name = next(iter(server.client.labels))
    acknowledged_points = []
    store_problems = []
    for _ in range(kill_count):
        timer = threading.Timer(generator.uniform(0.05, 2), server.process.kill)
        timer.start()
        with suppress(requests.RequestException):
            for point in unused_points:
                case_id = generator.choice(case_ids)
                annotator.click(case_id, **{label_name: [point]})
                acknowledged_points.append((case_id, point))
        timer.join()
        server.restart()
        with StateReader(server.state_directory) as reader:
            store_problems.extend(reader.check())

    stored_points = {
        (case_id, tuple(annotation["first_point"]))
        for case_id in case_ids
        for annotation in annotator.call("GET", "/answers", image=case_id)
    }
    lost_count = len(set(acknowledged_points) - stored_points)
    return CrashResult(len(acknowledged_points), lost_count, server.client.get_status()["version"], store_problems)


def run_concurrency_trial(
    server: ForkedServer, case_ids: Sequence[str], client_count: int, duration_seconds: float
) -> ConcurrencyResult:
    """Let `client_count` clients work on `server` for `duration_seconds`. Any response but 200 raises.

    The last of `case_ids` is a control that is never annotated, so each version has exactly one correct mask for it.
    """
    *annotated_case_ids, control_case_id = case_ids
    digests_by_version = defaultdict(list)
    deadline = time.monotonic() + duration_seconds

    def run_client(client_index: int) -> int:
        generator = random.Random(client_index)
        client = AdaptLabelClient(server.url, f"simulated {client_index}")
        action_count = 0
        while time.monotonic() < deadline:
            case_id = generator.choice(annotated_case_ids)
            [action] = generator.choices(list(ACTION_WEIGHTS), list(ACTION_WEIGHTS.values()))
            if action == "annotate":
                _confirm_queries(client, case_id, query_count=1)
            elif action == "undo":
                client.undo_annotation(case_id)
            elif action == "next":
                client.select_next_case()
            elif action == "other model":
                client.segment_case(case_id, generator.choice(["source", "bn", "uncertainty", "odes_review"]))
            else:
                result = client.segment_case(control_case_id)
                digests_by_version[result.diagnostics.version].append(hashlib.sha256(result.mask.tobytes()).digest())
            action_count += 1
        return action_count

    with ThreadPoolExecutor(client_count) as pool:
        total_action_count = sum(pool.map(run_client, range(client_count)))
    return ConcurrencyResult(
        action_count=total_action_count,
        compared_version_count=sum(len(digests) > 1 for digests in digests_by_version.values()),
        inconsistent_version_count=sum(len(set(digests)) > 1 for digests in digests_by_version.values()),
        last_failure=server.client.get_status()["last_failure"],
    )


def run_endurance_trial(server: ForkedServer, case_ids: Sequence[str]) -> Iterator[EnduranceSample]:
    """Annotate one round on each of `case_ids` on the running `server`, and yield the measurements after each."""
    for case_id in case_ids:
        round_seconds = _confirm_queries(server.client, case_id, query_count=16)
        resident_bytes = psutil.Process(server.process.pid).memory_info().rss
        store_bytes = (server.state_directory / "site.sqlite").stat().st_size
        yield EnduranceSample(round_seconds, resident_bytes / BYTES_PER_MB, store_bytes / BYTES_PER_MB)


def _confirm_queries(client: AdaptLabelClient, case_id: str, query_count: int) -> float:
    """Label each query patch as it was predicted, and return the seconds that the server took to learn from that."""
    result = client.segment_case(case_id, query_count=query_count)
    annotations = Annotations.concatenate(
        Annotations.from_mask(result.mask, query_patch.points) for query_patch in result.query_patches
    )
    start_time = time.perf_counter()
    client.annotate_case(case_id, annotations)
    return time.perf_counter() - start_time
