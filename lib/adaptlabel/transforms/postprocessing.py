"""From class logits to a mask, in the order of operations of the model's own pipeline."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from adaptlabel.data.scan import Mask
from adaptlabel.ops.class_maps import argmax_classes
from adaptlabel.transforms.volume import PreprocessedVolume

# Maps a 3D array of label values and its spacing in millimeters to the filtered array.
LabelFilter = Callable[[Mask, np.ndarray], Mask]


@dataclass(frozen=True)
class Postprocessor:
    """The default takes the argmax of the interpolated logits.

    Attributes:
        sigmoid_priority: For sigmoid outputs, as in `convert_sigmoid_logits`. Each is then interpolated separately.
        logit_threshold: The logit of the probability above which a sigmoid output is on.
        interpolates_probabilities: Whether the activation precedes the interpolation.
        discretizes_first: Whether the classes are chosen on the network's grid, before the interpolation.
        network_grid_filters: Applied to the labels of shape (D, H, W), if `discretizes_first`.
        scan_grid_filters: Applied to the final mask.
    """

    sigmoid_priority: tuple[int, ...] = ()
    logit_threshold: float = 0
    interpolates_probabilities: bool = False
    discretizes_first: bool = False
    network_grid_filters: tuple[LabelFilter, ...] = ()
    scan_grid_filters: tuple[LabelFilter, ...] = ()

    def __call__(self, volume: PreprocessedVolume, slabs: Iterable[Tensor]) -> Mask:
        """Return the mask of `volume`, given consecutive `slabs` of its class logits of shape (D, C, H, W)."""
        if self.discretizes_first:
            mask = self._resample_labels(volume, slabs)
        elif self.sigmoid_priority:
            mask = volume.resample_and_classify(map(self._compute_margins, slabs), self._classify_margins)
        elif self.interpolates_probabilities:
            mask = volume.resample_argmax(slab.contiguous().softmax(1) for slab in slabs)
        else:
            mask = volume.resample_argmax(slabs)
        if not self.scan_grid_filters:
            return mask
        scan_spacing = np.linalg.norm(volume.spacing[:, None] * volume.to_slices[:3, :3], axis=0)
        for label_filter in self.scan_grid_filters:
            mask = label_filter(mask, scan_spacing)
        return mask

    def _resample_labels(self, volume: PreprocessedVolume, slabs: Iterable[Tensor]) -> Mask:
        label_values = volume.to_label_values(torch.cat([argmax_classes(slab) for slab in slabs]))
        for label_filter in self.network_grid_filters:
            label_values = label_filter(label_values, volume.spacing)
        class_indices = volume.to_class_indices(label_values)[:, None].float()
        # Some bundles interpolate their labels linearly, which gives fractions.
        return volume.resample_and_classify([class_indices], lambda maps: maps[:, 0].round().byte())

    def _compute_margins(self, class_logits: Tensor) -> Tensor:
        """Return by how much each sigmoid output exceeds its threshold, in ascending priority."""
        margins = recover_sigmoid_logits(class_logits, self.sigmoid_priority)
        if not self.interpolates_probabilities:
            return margins
        threshold = margins.new_tensor(self.logit_threshold)
        return (margins + threshold).sigmoid() - threshold.sigmoid()

    def _classify_margins(self, margins: Tensor) -> Tensor:
        class_indices = torch.zeros_like(margins[:, 0], dtype=torch.uint8)
        for label_index, margin in zip(self.sigmoid_priority, margins.unbind(1), strict=True):
            class_indices.masked_fill_(margin > 0, label_index + 1)
        return class_indices


def convert_sigmoid_logits(sigmoid_logits: Tensor, priority: Sequence[int]) -> Tensor:
    """Return class logits whose argmax is the output of highest priority that is on, or else the background.

    Each class logit is the best logit of lower priority plus the class's sigmoid logit, so nothing is lost.

    Args:
        sigmoid_logits: Shape (D, K, H, W).
        priority: The indices of the K outputs, from the lowest priority to the highest.

    Returns:
        Shape (D, K + 1, H, W): the background, then the outputs in their original order.
    """
    ordered = sigmoid_logits[:, list(priority)]
    background = torch.zeros_like(ordered[:, :1])
    best_lower_logits = torch.cat([background, ordered[:, :-1].relu()], dim=1).cumsum(1)
    foreground = best_lower_logits + ordered
    return torch.cat([background, foreground[:, np.argsort(priority).tolist()]], dim=1)


def recover_sigmoid_logits(class_logits: Tensor, priority: Sequence[int]) -> Tensor:
    """Invert `convert_sigmoid_logits` on `class_logits`, and return shape (D, K, H, W) in the order of `priority`."""
    ordered = class_logits[:, [0, *(index + 1 for index in priority)]]
    return ordered[:, 1:] - ordered[:, :-1].cummax(dim=1).values
