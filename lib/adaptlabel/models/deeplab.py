"""The ODES paper's network: DeepLabv3 on ResNet-18, with the decoder of DeepLabv3+."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.models import resnet18
from torchvision.models.segmentation.deeplabv3 import ASPP
from torchvision.ops import Conv2dNormActivation

ATROUS_RATES = (2, 4, 6)


class DeepLabV3(nn.Module):
    """A 2D network for one input channel. Trained bundles store this class's path, arguments and attribute names.

    Args:
        classes: The number of outputs, including the background.
        width: The number of channels in the decoder.
    """

    def __init__(self, *, classes: int, width: int = 128) -> None:
        super().__init__()
        self.encoder = resnet18()
        del self.encoder.fc
        # The last stage trades its stride for dilation, which leaves an output stride of 16.
        for layer in self.encoder.layer4.modules():
            if isinstance(layer, nn.Conv2d):
                layer.stride = (1, 1)
                if layer.kernel_size == (3, 3):
                    layer.dilation = layer.padding = (2, 2)
        self.pyramid = ASPP(512, ATROUS_RATES, width)
        self.detail = Conv2dNormActivation(64, width // 4, kernel_size=1)
        self.head = nn.Sequential(Conv2dNormActivation(width + width // 4, width), nn.Conv2d(width, classes, 1))

    def forward(self, slices: Tensor) -> Tensor:
        """Map `slices`, shape (D, 1, H, W), to logits of shape (D, classes, H, W)."""
        encoder = self.encoder
        stem_features = encoder.relu(encoder.bn1(encoder.conv1(slices.expand(-1, 3, -1, -1))))
        fine_features = encoder.layer1(encoder.maxpool(stem_features))
        coarse_features = self.pyramid(encoder.layer4(encoder.layer3(encoder.layer2(fine_features))))
        features = torch.cat([_resize_like(coarse_features, fine_features), self.detail(fine_features)], dim=1)
        return _resize_like(self.head(features), slices)


def _resize_like(maps: Tensor, like: Tensor) -> Tensor:
    return functional.interpolate(maps, like.shape[2:], mode="bilinear")
