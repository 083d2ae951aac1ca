"""Folding batch normalization into the convolution before it, for a network whose statistics never change."""

import copy
import itertools
from collections import Counter

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from adaptlabel.models.normalization import AdaptiveBatchNorm

# The class is named rather than imported, since MONAI takes seconds to import.
DYNUNET_BLOCK = "monai.networks.blocks.dynunet_block.UnetBasicBlock"
DYNUNET_BLOCK_PAIRS = (("conv1.conv", "norm1"), ("conv2.conv", "norm2"))


def fold_batch_norms(module: nn.Module) -> nn.Module:
    """Return a network with the outputs of `module` under its stored statistics, and fewer layers.

    Only blocks with a known `forward` are folded: `nn.Sequential` and DynUNet's. `module` itself is returned if it has
    nothing to fold, and is never changed.
    """
    if not _find_pairs(module):
        return module
    folded_module = copy.deepcopy(module)
    for block, convolution_name, norm_name in _find_pairs(folded_module):
        convolution = block.get_submodule(convolution_name)
        norm = block.get_submodule(norm_name)
        assert isinstance(convolution, nn.Conv2d | nn.Conv3d)
        assert isinstance(norm, AdaptiveBatchNorm)
        convolution.weight, convolution.bias = fuse_conv_bn_weights(
            convolution.weight, convolution.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )
        block.set_submodule(norm_name, nn.Identity())
    return folded_module.requires_grad_(False)


def _find_pairs(module: nn.Module) -> list[tuple[nn.Module, str, str]]:
    """Return each block with the names of a convolution in it and of the norm that alone receives its output."""
    parent_counts = Counter(child for block in module.modules() for child in block.children())
    pairs = []
    for block in module.modules():
        for convolution_name, norm_name in _list_consecutive_names(block):
            convolution = block.get_submodule(convolution_name)
            is_plain_convolution = type(convolution) in (nn.Conv2d, nn.Conv3d) and parent_counts[convolution] == 1
            if is_plain_convolution and isinstance(block.get_submodule(norm_name), AdaptiveBatchNorm):
                pairs.append((block, convolution_name, norm_name))
    return pairs


def _list_consecutive_names(block: nn.Module) -> list[tuple[str, str]]:
    block_type = type(block)
    if f"{block_type.__module__}.{block_type.__name__}" == DYNUNET_BLOCK:
        return list(DYNUNET_BLOCK_PAIRS)
    names = [name for name, _ in block.named_children()]
    # A layer that occurs twice is listed once.
    if isinstance(block, nn.Sequential) and block_type.forward is nn.Sequential.forward and len(names) == len(block):
        return list(itertools.pairwise(names))
    return []
