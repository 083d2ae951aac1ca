"""Real scans through the stock server and its client, with annotations from the ground truth."""

import shutil

import numpy as np
import pytest

from adaptlabel.io.images import read_scan
from harness.rounds import annotate_queries
from support.helpers import TARGET_CASES, run_stock_server, score_mask


def run_stream(sequence_directory, tmp_path, case_ids, round_count, **conf):
    """Return the mean Dice before and after each case's annotations."""
    studies = tmp_path / "studies"
    studies.mkdir()
    for case_id in case_ids:
        shutil.copy(sequence_directory / f"{case_id}.nii.gz", studies)
    scores = []
    with run_stock_server(studies, tmp_path / "state", **conf) as client:
        for case_index, case_id in enumerate(case_ids):
            ground_truth = read_scan(sequence_directory / f"labels/final/{case_id}.nii.gz").voxels
            initial_result = result = client.segment_case(case_id)
            assert initial_result.diagnostics.version >= case_index
            for _ in range(round_count):
                result = client.annotate_case(case_id, annotate_queries(result, ground_truth))
            scores.append((score_mask(initial_result.mask, ground_truth), score_mask(result.mask, ground_truth)))
    return np.mean(scores, axis=0)


@pytest.mark.parametrize(("sequence", "min_dice"), [("t1_in", 88), ("t1_out", 84)])
def test_published_odes_reaches_initial_dice(data_directory, tmp_path, sequence, min_dice):
    initial_dice, _ = run_stream(data_directory / "chaos" / sequence, tmp_path, TARGET_CASES, 1, learner="paper")

    assert initial_dice >= min_dice


def test_default_method_recovers_from_other_sequence(data_directory, tmp_path):
    _, corrected_dice = run_stream(data_directory / "chaos/t1_out", tmp_path, TARGET_CASES[:2], 3, model="abdomen-t2")

    assert corrected_dice >= 82
