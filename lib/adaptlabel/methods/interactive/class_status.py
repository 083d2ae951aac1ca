"""What a case's annotations have established about each class."""

from collections.abc import Collection

import torch
from torch import Tensor

from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.acquisition import iterate_smoothed_probabilities
from adaptlabel.methods.interactive.config import InteractiveConfig
from adaptlabel.methods.interactive.state import CaseState
from adaptlabel.ops.class_maps import argmax_one_hot, compute_soft_dice_of_slabs
from adaptlabel.ops.compact_maps import ClassMaps


class ClassStatus:
    """Boolean tensors of shape (C - 1,), with one entry for each foreground class.

    Args:
        case: The scan and its annotations.
        case_state: The method's state for it.
        config: Hyperparameters.

    Attributes:
        is_declared_absent: The annotator marked the class as absent.
        is_confirmed: A point is annotated with it.
        is_suppressed: It is left out of the mask, because it is absent or was rejected.
        is_queryable: It may still get queries.
    """

    def __init__(self, case: CaseInput, case_state: CaseState, config: InteractiveConfig) -> None:
        self._case = case
        self._case_state = case_state
        self._config = config
        self.is_declared_absent = self._flag_classes(case.annotations.absent)
        self.is_confirmed = self._flag_classes(case.annotations.foreground_labels) & ~self.is_declared_absent
        was_rejected = case_state.rejection_counts > 0
        is_under_limit = case_state.rejection_counts < config.class_status.max_rejection_count
        self.is_suppressed = self.is_declared_absent | (was_rejected & ~self.is_confirmed)
        self.is_queryable = ~self.is_declared_absent & (self.is_confirmed | is_under_limit)

    @property
    def is_out_of_distribution(self) -> bool:
        """Whether no ensemble member is consistent across slices, and annotations have not confirmed most classes."""
        config = self._config.class_status
        is_inconsistent = self._case_state.interslice_dice < config.min_interslice_dice
        return is_inconsistent and float(self.is_confirmed.float().mean()) <= config.max_confirmed_fraction

    def compute_confidences(self, half_logits: ClassMaps) -> Tensor:
        """Return each class's soft Dice between the mask of `half_logits` and the smoothed probabilities."""
        temperature = self._config.class_status.temperature
        smoothed = iterate_smoothed_probabilities(
            half_logits, self._case.volume, self._config.acquisition, temperature=temperature
        )
        masks = map(argmax_one_hot, half_logits.iterate_slabs())
        return compute_soft_dice_of_slabs(zip(masks, smoothed, strict=True))

    def _flag_classes(self, label_values: Collection[int]) -> Tensor:
        flags = [label_value in label_values for label_value in self._case.volume.values[1:]]
        return torch.tensor(flags, device=self._case.volume.slices.device)
