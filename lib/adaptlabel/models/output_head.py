"""From a network's outputs, whatever their kind, to one logit for the background and for each label."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from adaptlabel.transforms.postprocessing import convert_sigmoid_logits
from adaptlabel.utils.errors import InputError

Activation = Literal["softmax", "sigmoid"]

MIN_SOFTMAX_PROBABILITY = 1e-30
# The distance from 1 that float32 still resolves.
MIN_SIGMOID_PROBABILITY = 1e-7


@dataclass(frozen=True)
class OutputHead:
    """Converts outputs of shape (D, K, H, W) to class logits of shape (D, C, H, W).

    Attributes:
        channel_ids: For each label, its number in the model's list of outputs, in which 0 is the background.
        sigmoid_priority: For sigmoid outputs, the label indices from the lowest priority to the highest. Else empty.
        logit_threshold: The logit above which a sigmoid output is on.
        final_activation: The activation in which the network itself ends, if it returns probabilities.
        selected_indices: The class indices to keep, if not all. The others count as background.
    """

    channel_ids: tuple[int, ...]
    sigmoid_priority: tuple[int, ...] = ()
    logit_threshold: float = 0
    final_activation: Activation | None = None
    selected_indices: tuple[int, ...] | None = None

    def __call__(self, outputs: Tensor) -> Tensor:
        """Return the class logits of `outputs`."""
        if self.final_activation == "softmax":
            outputs = outputs.clamp_min(MIN_SOFTMAX_PROBABILITY).log()
        elif self.final_activation == "sigmoid":
            outputs = outputs.logit(MIN_SIGMOID_PROBABILITY)

        channels = self.find_label_channels(outputs.shape[1])
        if self.sigmoid_priority:
            logits = convert_sigmoid_logits(outputs[:, channels] - self.logit_threshold, self.sigmoid_priority)
        elif outputs.shape[1] == 1:
            logits = convert_sigmoid_logits(outputs, [0])
        elif outputs.shape[1] == len(channels) + 1:
            logits = outputs
        else:
            # An output that the model does not name counts as background.
            logits = _select_classes(outputs, channels)

        return logits if self.selected_indices is None else _select_classes(logits, list(self.selected_indices))

    def find_label_channels(self, output_count: int) -> list[int]:
        """Return the output channel of each label, or raise `InputError` if `output_count` does not fit the labels."""
        label_count = len(self.channel_ids)
        if output_count == label_count + 1:
            return list(range(1, output_count))
        if output_count > max(self.channel_ids):
            return list(self.channel_ids)
        if output_count == label_count and (self.sigmoid_priority or output_count == 1):
            return list(range(output_count))
        raise InputError(f"The network has {output_count} outputs, which does not fit its {label_count} labels.")


def _select_classes(logits: Tensor, indices: list[int]) -> Tensor:
    """Merge the channels outside `indices` into a background, so that the others win exactly where they did."""
    other_indices = [index for index in range(logits.shape[1]) if index not in indices]
    background = logits[:, other_indices].amax(dim=1, keepdim=True)
    return torch.cat([background, logits[:, indices]], dim=1)
