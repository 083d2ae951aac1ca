import threading

import pytest
import torch
from torch import nn

from adaptlabel.engine.background_worker import JobCancelledError
from adaptlabel.engine.layer_callback import call_at_layers

IMAGES = torch.randn(1, 1, 8, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def network():
    return nn.Sequential(nn.Conv3d(1, 2, 3), nn.LeakyReLU(inplace=True), nn.ConvTranspose3d(2, 1, 3))


def compute_gradient(network):
    network.zero_grad()
    network(IMAGES).square().sum().backward()
    return network[0].weight.grad


def test_each_layer_calls_in_both_passes(network):
    calls = []

    with call_at_layers(lambda: calls.append(None), is_enabled=True):
        compute_gradient(network)

    assert len(calls) == 4


def test_gradient_is_unchanged(network):
    expected = compute_gradient(network)

    with call_at_layers(lambda: None, is_enabled=True):
        assert torch.equal(compute_gradient(network), expected)


def test_backward_pass_can_be_cancelled(network):
    losses = []

    def cancel_after_forward_pass():
        if losses:
            raise JobCancelledError

    with call_at_layers(cancel_after_forward_pass, is_enabled=True):
        losses.append(network(IMAGES).sum())
        with pytest.raises(JobCancelledError):
            losses[0].backward()


def test_other_threads_are_unaffected(network):
    calls = []
    thread = threading.Thread(target=compute_gradient, args=(network,))

    with call_at_layers(lambda: calls.append(None), is_enabled=True):
        thread.start()
        thread.join()

    assert calls == []
