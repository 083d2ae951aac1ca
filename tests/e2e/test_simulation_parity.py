import shutil

import numpy as np

from adaptlabel.io.images import read_scan
from support.helpers import TINY_MODEL, TINY_STUDIES, annotate_queries, run_server


def test_simulation_gives_server_masks(run_cli, tmp_path):
    options = ["--method", "odes", "--expert", "patches", "--cases", "b,a", "--rounds", 2]
    run_cli("simulate", "--model", TINY_MODEL, "--studies", TINY_STUDIES, "--out", tmp_path / "output", *options)
    studies = shutil.copytree(TINY_STUDIES, tmp_path / "studies", ignore=shutil.ignore_patterns("labels"))

    with run_server(studies, tmp_path / "state", model=TINY_MODEL) as client:
        for case_id in "ba":
            ground_truth = read_scan(TINY_STUDIES / f"labels/final/{case_id}.nii.gz").voxels
            result = client.segment_case(case_id)
            assert np.array_equal(result.mask, read_scan(tmp_path / f"output/first-look/{case_id}.nii.gz").voxels)
            for _ in range(2):
                result = client.annotate_case(case_id, annotate_queries(result, ground_truth))
            assert np.array_equal(result.mask, read_scan(tmp_path / f"output/reviewed/{case_id}.nii.gz").voxels)
            client.wait_until_idle()
