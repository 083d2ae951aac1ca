"""The size of a real store that receives what a large network's cases would write. Nothing is trained."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import adaptlabel
from adaptlabel.data.scan import Mask
from adaptlabel.methods.base import AdaptationResult
from adaptlabel.storage.label_store import RevisionKind
from adaptlabel.storage.served_mask_store import ServedMask
from adaptlabel.storage.stores import Stores
from harness.rounds import ROUND_COUNT
from harness.streams import Stream, load_model

# nnU-Net's default 3d_fullres network for CHAOS.
WEIGHT_COUNT = 31_000_000
# The label maps and probabilities in a case's state.
CASE_MAP_BYTES = 15_000_000
# The size is at its limit after a few cases, so most get one round, which saves writing tens of gigabytes.
FULL_CASE_INTERVAL = 10


def measure_store_sizes(stream: Stream, case_count: int) -> Iterator[tuple[float, int]]:
    """Yield the state directory's megabytes and its restorable versions after each of `case_count` cases.

    Each case adds training rounds, served masks, a label and a consolidation. The masks are those of `stream`.
    """
    shared_state = {"weights": torch.rand(WEIGHT_COUNT)}
    case_state = shared_state | {"maps": torch.zeros(CASE_MAP_BYTES, dtype=torch.uint8)}
    result = AdaptationResult(shared_state, case_state)
    labels = [adaptlabel.read_scan(label_path) for _, label_path in stream.cases]
    with (
        tempfile.TemporaryDirectory() as directory,
        closing(Stores(Path(directory), load_model(stream.model), "odes")) as stores,
    ):
        for index in range(case_count):
            round_count = 1 if index % FULL_CASE_INTERVAL else ROUND_COUNT
            label = labels[index % len(labels)]
            scan_id = stores.scans.register(f"case_{index}", label)
            _store_case(stores, scan_id, result, label.voxels.astype(np.uint8), round_count)
            megabytes = sum(path.stat().st_size for path in Path(directory).iterdir()) / 1e6
            yield megabytes, sum(summary.is_restorable for summary in stores.versions.list_summaries(None))


def _store_case(stores: Stores, scan_id: int, result: AdaptationResult, mask: Mask, round_count: int) -> None:
    versions = stores.versions
    for annotation_id in range(1, round_count + 1):
        base = versions.get_base(scan_id)
        version_id = versions.add_round(
            scan_id, annotation_id, result, mask, base=base, needs_consolidation=True, method_status={}
        )
        stores.served_masks.add(scan_id, "odes", ServedMask(mask, (), version_id), None)
    stores.labels.add_revision(scan_id, RevisionKind.APPROVED, mask)
    versions.add_consolidated(replace(versions.get_current(), unconsolidated_count=0))
