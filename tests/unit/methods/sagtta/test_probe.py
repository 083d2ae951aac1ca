from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from adaptlabel.methods.sagtta.losses import ConfidenceAccumulator
from adaptlabel.methods.sagtta.policy import Operation, SubPolicy
from adaptlabel.methods.sagtta.predictor import MappedPredictors
from adaptlabel.methods.sagtta.probe import ScanProbe
from adaptlabel.methods.sagtta.state import MappedPolicy
from adaptlabel.models.network import NetworkRunner
from adaptlabel.ops.class_maps import prepend_background
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.transforms.volume import PreprocessedVolume
from support.method_references import create_generator


class IntensityClassifier(nn.Module):
    """Gives each pixel the class whose entry of `intensities` is nearest."""

    def __init__(self, intensities):
        super().__init__()
        self.intensities = torch.tensor(intensities)[:, None, None]

    def forward(self, images):
        return -1000 * (images - self.intensities).square()


def create_probe(class_intensities, square_intensities, square_size=16):
    """Return the probe of a scan with a square of each of `square_intensities`."""
    slices = torch.zeros(2, 1, 64, 64)
    for index, intensity in enumerate(square_intensities):
        slices[..., :square_size, 16 * index : 16 * index + square_size] = intensity
    network = NetworkRunner(IntensityClassifier(class_intensities), DeviceConfig.from_name("cpu", "float32"))
    volume = PreprocessedVolume(slices, np.eye(4), (2, 64, 64), np.ones(3))
    model = SimpleNamespace(create_network=lambda: network)
    return ScanProbe(MappedPredictors(model, volume), lambda: None)


def create_contrast_policy(factor):
    values = torch.tensor([[0, 1, factor - 1, 0, 0, 0, 0], [0.0] * 7])
    return MappedPolicy(sub_policy=SubPolicy((Operation.CONTRAST,), values))


def test_policy_that_restores_classes_has_grounds():
    assert create_probe([0, 1, 2], [0.25, 0.5]).has_grounds(create_contrast_policy(4))


def test_policy_that_erases_classes_is_unsafe():
    assert not create_probe([0, 1, 2], [1, 2]).is_safe(create_contrast_policy(0.25))


def test_policy_that_keeps_mask_is_safe():
    assert create_probe([0, 1, 2], [1, 2]).is_safe(create_contrast_policy(1.1))


def test_policy_that_keeps_mask_has_no_grounds():
    assert not create_probe([0, 1, 2], [1, 2]).has_grounds(create_contrast_policy(1.1))


@pytest.mark.parametrize(("square_intensities", "expected"), [([0.2, 0.3], True), ([0.2, 0.3, 1], False)])
def test_gain_must_not_cost_confident_class(square_intensities, expected):
    # The policy finds classes 2 and 3, and turns any square of class 1 into class 3.
    probe = create_probe([0, 1, 0.8, 1.2], square_intensities)

    assert probe.has_grounds(create_contrast_policy(4)) == expected


@pytest.mark.parametrize(("square_size", "expected"), [(16, True), (4, False)])
def test_single_label_needs_large_structure(square_size, expected):
    assert create_probe([0, 1], [0.25], square_size).has_grounds(create_contrast_policy(4)) == expected


def test_pooled_confidence_prefers_compact_class():
    foreground = torch.zeros(1, 2, 32, 32)
    foreground[0, 0, :16, :16] = 1
    foreground[0, 1, 16::2] = 1
    accumulator = ConfidenceAccumulator()

    accumulator.add(prepend_background(foreground))

    assert accumulator.compute_confidences()[1].tolist() == pytest.approx([1, 0.5], abs=1e-3)


def test_confidences_do_not_depend_on_slabs():
    probabilities = torch.rand(4, 3, 16, 16, generator=create_generator())
    whole = ConfidenceAccumulator()
    by_slab = ConfidenceAccumulator()

    whole.add(probabilities)
    for slab in probabilities.split(3):
        by_slab.add(slab)

    assert torch.allclose(by_slab.compute_confidences(), whole.compute_confidences())
