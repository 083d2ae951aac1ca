import pytest
import torch
from monai.networks.nets import DynUNet
from torch import nn

from adaptlabel.models.folding import fold_batch_norms
from adaptlabel.models.normalization import AdaptiveBatchNorm, replace_norms

IMAGES = torch.randn(2, 2, 16, 16, generator=torch.Generator().manual_seed(0))


class ResidualSequence(nn.Sequential):
    def forward(self, images):
        features = self[0](images)
        return features + self[1](features)


def create_shared_convolution():
    convolution = nn.Conv2d(2, 2, 1)
    return nn.Sequential(nn.Sequential(convolution, nn.BatchNorm2d(2)), nn.Sequential(convolution, nn.ReLU()))


NETWORKS = {
    "sequence": lambda: nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU()),
    "no affine": lambda: nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3, affine=False)),
    "dynunet": lambda: DynUNet(2, 2, 3, [3] * 3, [1, 2, 2], [2, 2], filters=[4, 4, 4], norm_name="batch"),
    "own forward": lambda: ResidualSequence(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3)),
    "shared convolution": create_shared_convolution,
}


def create_network(name):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = NETWORKS[name]()
        # A pass in training mode gives the norms statistics other than 0 and 1.
        network(5 * IMAGES + 3)
    replace_norms(network)
    return network.eval().requires_grad_(False)


def count_norms(network):
    return sum(isinstance(layer, AdaptiveBatchNorm) for layer in network.modules())


@pytest.mark.parametrize("name", NETWORKS)
def test_outputs_are_unchanged(name):
    network = create_network(name)

    torch.testing.assert_close(fold_batch_norms(network)(IMAGES), network(IMAGES), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["sequence", "no affine", "dynunet"])
def test_known_blocks_lose_their_norms(name):
    assert count_norms(fold_batch_norms(create_network(name))) == 0


def test_original_keeps_its_norms():
    network = create_network("sequence")

    fold_batch_norms(network)

    assert count_norms(network) == 1
