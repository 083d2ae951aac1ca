import pytest
import torch

from adaptlabel.methods.sagtta.calibration import calibrate_logits, compute_interior_fractions
from adaptlabel.ops.compact_maps import ClassMaps
from support.method_references import create_generator

LOGITS = ClassMaps(torch.randn(3, 4, 8, 8, generator=create_generator()))


def test_calibration_keeps_classes():
    assert calibrate_logits(LOGITS, 3.2).argmax().equal(LOGITS.argmax())


def test_unit_temperature_changes_nothing():
    assert calibrate_logits(LOGITS, 1)[:].equal(LOGITS[:])


@pytest.mark.parametrize(("voxel", "expected"), [((2, 6, 6), 1), ((1, 6, 6), 0.5), ((2, 3, 6), 0.5), ((1, 6, 3), 0)])
def test_interior_fraction(voxel, expected):
    label_map = torch.zeros(5, 12, 12, dtype=torch.uint8)
    label_map[1:4, 2:10, 2:10] = 1

    assert compute_interior_fractions(label_map)[voxel] == expected


def test_border_is_less_confident_than_interior():
    logits = torch.zeros(5, 2, 12, 12)
    logits[:, 1] = -1
    logits[1:4, 1, 2:10, 2:10] = 1

    probabilities = calibrate_logits(ClassMaps(logits), 3.2)[:].softmax(1)

    assert probabilities[1, 1, 2, 2] < logits.softmax(1)[1, 1, 2, 2] < probabilities[2, 1, 6, 6]
