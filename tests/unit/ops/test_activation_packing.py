from contextlib import nullcontext

import pytest
import torch
from torch import nn

from adaptlabel.ops import activation_packing
from adaptlabel.ops.activation_packing import pack_large_activations


def compute_gradient(context):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.LeakyReLU(inplace=True), nn.Conv2d(8, 2, 3))
        images = torch.randn(2, 1, 32, 32)
    with context:
        outputs = network(images)
    return torch.autograd.grad(outputs.square().mean(), network[0].weight)[0]


def test_small_network_keeps_exact_gradient():
    assert compute_gradient(pack_large_activations()).equal(compute_gradient(nullcontext()))


def test_packed_gradient_is_close(monkeypatch):
    monkeypatch.setattr(activation_packing, "MIN_PACKED_ELEMENTS", 1000)
    expected = compute_gradient(nullcontext())

    relative_error = (compute_gradient(pack_large_activations()) - expected).norm() / expected.norm()

    assert 0 < relative_error < 0.01


def test_changed_tensor_is_packed_again(monkeypatch):
    monkeypatch.setattr(activation_packing, "MIN_PACKED_ELEMENTS", 2)
    weight = torch.ones((), requires_grad=True)
    values = torch.ones(4)

    with pack_large_activations():
        first_total = (weight * values).sum()
        second_total = (weight * values.add_(1)).sum()

    assert torch.autograd.grad(first_total + second_total, weight)[0] == pytest.approx(12)
