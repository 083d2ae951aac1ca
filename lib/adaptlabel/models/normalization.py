"""Replacements for a network's normalization layers, with the same tensor names and outputs."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class AdaptiveBatchNorm(nn.Module):
    """Replaces the batch norm `layer`, and lets the caller choose the statistics.

    Attributes:
        uses_batch_statistics: If set, a batch is normalized with its own statistics, and exactly those overwrite the
            running ones. A later pass over any part of that batch therefore gives the same result.
        group_size: If not 0, each group of this many consecutive images is normalized separately.
        run_statistics: The mean and variance of each group in the last such pass, both of shape (groups, channels).
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm) -> None:
        super().__init__()
        self.weight = layer.weight
        self.bias = layer.bias
        self.eps = layer.eps
        self.register_buffer("running_mean", layer.running_mean)
        self.register_buffer("running_var", layer.running_var)
        self.uses_batch_statistics = False
        self.group_size = 0
        self.run_statistics = (self.running_mean, self.running_var)

    def forward(self, features: Tensor) -> Tensor:
        """Normalize `features`, shape (N, channels, ...)."""
        if self.group_size:
            return self._normalize_groups(features)
        # One value for each channel, as after global pooling of a single slice, has no variance.
        has_single_value = features.numel() == features.shape[1]
        if not self.uses_batch_statistics or has_single_value:
            return functional.batch_norm(
                features, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps
            )
        normalized, mean, inverse_std = torch.native_batch_norm(
            features, self.weight, self.bias, None, None, True, 0.0, self.eps
        )
        self.running_mean = mean.detach().float()
        self.running_var = self._to_variance(inverse_std.detach())
        return normalized

    def _normalize_groups(self, features: Tensor) -> Tensor:
        image_count, channel_count, height, width = features.shape
        group_count = image_count // self.group_size
        group_pixels = self.group_size * height * width
        # In channels-last memory a group is one tall image, so instance normalization does the job without a copy.
        groups = features.permute(0, 2, 3, 1).reshape(group_count, -1, width, channel_count).permute(0, 3, 1, 2)
        if features.is_cuda:
            # The CUDA kernel takes neither that layout nor mixed types.
            groups = groups.float().contiguous()
        normalized, mean, inverse_std = torch.native_group_norm(
            groups, self.weight, self.bias, group_count, channel_count, group_pixels, channel_count, self.eps
        )
        self.run_statistics = (mean.float(), self._to_variance(inverse_std))
        return normalized.permute(0, 2, 3, 1).reshape(image_count, height, width, channel_count).permute(0, 3, 1, 2)

    def _to_variance(self, inverse_std: Tensor) -> Tensor:
        return (inverse_std.float() ** -2 - self.eps).clamp_min(0)


class ContiguousGroupNorm(nn.GroupNorm):
    """Replaces the group norm `layer`. On a CPU, its backward pass is up to eight times as fast with channels first."""

    def __init__(self, layer: nn.GroupNorm) -> None:
        super().__init__(layer.num_groups, layer.num_channels, layer.eps, layer.affine)
        self.weight = layer.weight
        self.bias = layer.bias

    def forward(self, features: Tensor) -> Tensor:
        """Normalize `features`, shape (N, channels, ...)."""
        return super().forward(features.contiguous() if features.requires_grad else features)


class AffineInstanceNorm(nn.GroupNorm):
    """Replaces the instance norm `layer` with faster kernels. It always has a scale and a shift to adapt.

    Attributes:
        is_source_affine: Whether `layer` has a scale and a shift too.
    """

    def __init__(self, layer: nn.InstanceNorm2d | nn.InstanceNorm3d) -> None:
        super().__init__(layer.num_features, layer.num_features, layer.eps)
        self.is_source_affine = layer.affine
        if layer.affine:
            self.weight = layer.weight
            self.bias = layer.bias

    def forward(self, features: Tensor) -> Tensor:
        """Normalize `features`, shape (N, channels, ...)."""
        if len(features) == 1:
            return self._normalize_image(features)
        # One group for each channel has the fastest forward pass, but a CPU's backward pass takes 20 times as long.
        if features.is_cpu and features.requires_grad:
            return torch.cat([self._normalize_image(image) for image in features.split(1)])
        return super().forward(features)

    def _normalize_image(self, image: Tensor) -> Tensor:
        return torch.native_batch_norm(image, self.weight, self.bias, None, None, True, 0.0, self.eps)[0]


NORMALIZATION_LAYER_TYPES = (AdaptiveBatchNorm, nn.GroupNorm, nn.LayerNorm, nn.BatchNorm2d, nn.BatchNorm3d)


def replace_norms(module: nn.Module) -> None:
    """Replace the batch, instance and group norm layers of `module` in place."""
    # A layer may be registered under several names, and must remain one layer.
    replacements = {layer: _create_replacement(layer) for layer in module.modules()}
    for name, layer in list(module.named_modules(remove_duplicate=False)):
        if replacements[layer] is not layer:
            module.set_submodule(name, replacements[layer])


def _create_replacement(layer: nn.Module) -> nn.Module:
    if isinstance(layer, nn.BatchNorm2d | nn.BatchNorm3d | nn.SyncBatchNorm) and layer.track_running_stats:
        return AdaptiveBatchNorm(layer)
    if isinstance(layer, nn.InstanceNorm2d | nn.InstanceNorm3d) and not layer.track_running_stats:
        return AffineInstanceNorm(layer)
    if type(layer) is nn.GroupNorm:
        return ContiguousGroupNorm(layer)
    return layer
