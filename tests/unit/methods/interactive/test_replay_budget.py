from types import SimpleNamespace

import pytest
import torch

from adaptlabel.methods.interactive.config import ReplayConfig
from adaptlabel.methods.interactive.replay import load_replay_cases


@pytest.mark.parametrize(("max_voxel_count", "expected"), [(1000, list(range(10))), (400, [0, 3, 6, 9]), (1, [9])])
def test_large_cases_are_thinned_evenly(max_voxel_count, expected):
    def load_case(index):
        return SimpleNamespace(index=index, label_map=torch.zeros(100))

    cases = load_replay_cases(range(10), load_case, ReplayConfig(max_voxel_count=max_voxel_count))

    assert [case.index for case in cases] == expected
