import pytest
import torch
from torch import nn

from adaptlabel.models.normalization import replace_norms


@pytest.fixture(
    params=[
        (nn.InstanceNorm2d(4), (3, 4, 5, 6)),
        (nn.InstanceNorm3d(4, affine=True), (1, 4, 3, 5, 6)),
        (nn.GroupNorm(2, 4), (3, 4, 5, 6)),
        (nn.GroupNorm(2, 4, affine=False), (3, 4, 5, 6)),
    ]
)
def replaced_layer(request):
    layer, shape = request.param
    network = nn.Sequential(layer)
    replace_norms(network)
    features = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    return layer, network[0], features.movedim(1, -1).contiguous().movedim(-1, 1)


def test_layer_is_replaced(replaced_layer):
    layer, replacement, _ = replaced_layer

    assert type(replacement) is not type(layer)


def test_replacement_keeps_values(replaced_layer):
    layer, replacement, features = replaced_layer

    assert torch.allclose(replacement(features), layer(features), atol=1e-5)


def test_replacement_keeps_gradients(replaced_layer):
    layer, replacement, features = replaced_layer
    output_gradient = torch.randn(features.shape, generator=torch.Generator().manual_seed(1))
    features.requires_grad_()

    actual, expected = (torch.autograd.grad(m(features), features, output_gradient)[0] for m in (replacement, layer))

    assert torch.allclose(actual, expected, atol=1e-5)
