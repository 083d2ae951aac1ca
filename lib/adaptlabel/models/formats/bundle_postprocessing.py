"""Translating a bundle's `postprocessing`.

The transforms cannot simply be run. They take all outputs of the whole volume on the scan's grid, and adaptation needs
one logit for each class. Their activation, inversion and discretization are therefore read as settings. A transform
that assigns label values is found by running it on a small example. Any other runs on the label map, as it is.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from monai import transforms as monai
from monai.data import MetaTensor
from torch import Tensor

from adaptlabel.data.labels import MAX_LABEL_VALUE
from adaptlabel.data.scan import Mask
from adaptlabel.models.network import CodeScope
from adaptlabel.models.output_head import MIN_SIGMOID_PROBABILITY
from adaptlabel.transforms.postprocessing import LabelFilter

PREDICTION_KEY = "pred"
NEUTRAL_TRANSFORMS = (
    monai.Identityd,
    monai.EnsureTyped,
    monai.ToTensord,
    monai.ToNumpyd,
    monai.ToDeviced,
    monai.CastToTyped,
    monai.CopyItemsd,
    monai.DeleteItemsd,
    monai.SqueezeDimd,
)
SPATIAL_FILTERS = (monai.KeepLargestConnectedComponentd, monai.RemoveSmallObjectsd, monai.FillHolesd)
EXAMPLE_SIZE = 4
RANDOM_PATTERN_COUNT = 256


@dataclass(frozen=True)
class PostprocessingSteps:
    """A bundle's postprocessing, split at its discretization.

    Attributes:
        key: The key of the prediction.
        activation: `softmax`, `sigmoid` or None.
        takes_argmax: Whether the discretization is an argmax.
        threshold: The threshold of the discretization, if it has one.
        inverts_probabilities: Whether the activation precedes the inversion.
        inverts_labels: Whether the discretization precedes the inversion.
        inverts_nearest: Whether the inversion takes the nearest neighbor.
        label_steps: The transforms after the discretization, each with whether it precedes the inversion.
        unsupported_steps: Other transforms before the discretization, which cannot be applied.
    """

    key: str = PREDICTION_KEY
    activation: str | None = None
    takes_argmax: bool = False
    threshold: float | None = None
    inverts_probabilities: bool = False
    inverts_labels: bool = False
    inverts_nearest: bool = False
    label_steps: tuple[tuple[Any, bool], ...] = ()
    unsupported_steps: tuple[Any, ...] = ()

    @classmethod
    def parse(cls, transforms: Any) -> Self:
        """Split `transforms`, which is the evaluated `postprocessing`, or None."""
        steps = list(monai.Compose(transforms).flatten().transforms)
        steps = [step for step in steps if not isinstance(step, NEUTRAL_TRANSFORMS)]
        keys = [key for step in steps for key in getattr(step, "keys", ())]
        key = PREDICTION_KEY if PREDICTION_KEY in keys or not keys else keys[0]
        steps = [step for step in steps if key in getattr(step, "keys", [key])]
        is_inversion_pending = any(isinstance(step, monai.Invertd) for step in steps)

        parsed = cls(key)
        for step in steps:
            index = list(getattr(step, "keys", [key])).index(key)
            is_discrete = parsed.takes_argmax or parsed.threshold is not None
            if isinstance(step, monai.Invertd):
                is_inversion_pending = False
                parsed = replace(
                    parsed,
                    inverts_probabilities=parsed.activation is not None,
                    inverts_labels=is_discrete,
                    inverts_nearest=step.nearest_interp[index],
                )
            elif is_discrete:
                # A second discretization only changes the encoding.
                if not isinstance(step, monai.AsDiscreted):
                    parsed = replace(parsed, label_steps=(*parsed.label_steps, (step, is_inversion_pending)))
            elif isinstance(step, monai.AsDiscreted):
                threshold = 0.5 if step.rounding[index] else step.threshold[index]
                parsed = replace(parsed, takes_argmax=step.argmax[index], threshold=threshold)
            elif isinstance(step, monai.Activationsd) and step.other[index] is None:
                if step.sigmoid[index] or step.softmax[index]:
                    parsed = replace(parsed, activation="sigmoid" if step.sigmoid[index] else "softmax")
            else:
                parsed = replace(parsed, unsupported_steps=(*parsed.unsupported_steps, step))
        return parsed

    def compute_logit_threshold(self, *, has_final_activation: bool) -> float:
        """Return `threshold` as a logit. `has_final_activation` says whether the network returns probabilities."""
        if self.threshold is None:
            return 0
        if self.activation is None and not has_final_activation:
            return self.threshold
        return float(torch.tensor(self.threshold, dtype=torch.float64).logit(MIN_SIGMOID_PROBABILITY))


@dataclass
class LabelPipeline:
    """What the transforms after the discretization do.

    Attributes:
        values: The value that the bundle's pipeline writes for each label.
        assigns_values: Whether a transform chose those values. If not, they are the labels' output channels.
        sigmoid_priority: The label indices from the lowest priority to the highest, for sigmoid outputs.
        filter_steps: Each transform that filters the label map, with the labels' values at its input, and whether
            it precedes the inversion.
        unsupported_steps: The transforms that cannot be applied.
    """

    values: list[int]
    assigns_values: bool = False
    sigmoid_priority: tuple[int, ...] = ()
    filter_steps: list[tuple[Any, list[int], bool]] = field(default_factory=list)
    unsupported_steps: list[Any] = field(default_factory=list)


def analyze_label_steps(
    steps: PostprocessingSteps, label_channels: list[int], output_count: int, *, is_sigmoid: bool
) -> LabelPipeline:
    """Find out what `steps.label_steps` do.

    Args:
        steps: The bundle's postprocessing.
        label_channels: The network's output channel for each label.
        output_count: The number of output channels.
        is_sigmoid: Whether each output is thresholded separately.
    """
    label_count = len(label_channels)
    pipeline = LabelPipeline([1] if output_count == 1 else label_channels)
    if is_sigmoid:
        pipeline.sigmoid_priority = tuple(range(label_count))
    has_separate_channels = is_sigmoid and output_count > 1
    for step, precedes_inversion in steps.label_steps:
        if has_separate_channels:
            merge = _analyze_merge(step, steps.key, label_channels, output_count)
            if merge is None:
                pipeline.unsupported_steps.append(step)
                continue
            pipeline.values, pipeline.sigmoid_priority = merge
            pipeline.assigns_values = True
            has_separate_channels = False
            continue

        values = [0, *pipeline.values]
        results = _run_on_example(step, steps.key, torch.tensor([values]))
        if results is None or results[0] != 0:
            pipeline.unsupported_steps.append(step)
        elif results != values and _are_label_values(results[1:]):
            pipeline.values = results[1:]
            pipeline.assigns_values = True
        elif set(results) <= set(values):
            pipeline.filter_steps.append((step, pipeline.values, precedes_inversion))
        else:
            pipeline.unsupported_steps.append(step)
    return pipeline


def create_label_filter(
    step: Any, key: str, mask_values: Sequence[int], step_values: Sequence[int], slice_axis: int, code_scope: CodeScope
) -> LabelFilter:
    """Wrap the transform `step` as a filter of masks.

    Args:
        step: A dictionary transform.
        key: The key of the prediction.
        mask_values: The value of each label in a mask.
        step_values: The value of each label in the input and output of `step`.
        slice_axis: Where `step` expects the first axis of the mask.
        code_scope: The context in which `step` runs.
    """
    # The value of an added class passes through unchanged.
    to_step_values = np.arange(256, dtype=np.float32)
    to_step_values[list(mask_values)] = step_values
    to_mask_values = np.arange(256, dtype=np.uint8)
    to_mask_values[list(step_values)] = mask_values
    axis_order = [1, 2]
    axis_order.insert(slice_axis, 0)

    def filter_labels(mask: Mask, spacing: np.ndarray) -> Mask:
        affine = torch.as_tensor(np.diag([*spacing[axis_order], 1]))
        labels = MetaTensor(to_step_values[mask].transpose(axis_order)[None], affine=affine)
        with code_scope():
            filtered = np.asarray(step({key: labels})[key]).reshape(labels.shape[1:])
        return np.moveaxis(to_mask_values[filtered.astype(np.uint8)], slice_axis, 0)

    return filter_labels


def _analyze_merge(
    step: Any, key: str, label_channels: list[int], output_count: int
) -> tuple[list[int], tuple[int, ...]] | None:
    """Return the labels' values and priority if `step` merges binary channels by priority, or else None."""
    if isinstance(step, SPATIAL_FILTERS):
        return None
    label_count = len(label_channels)
    single_patterns = torch.eye(output_count)[label_channels]
    pairs = list(itertools.combinations(range(label_count), 2))
    pair_patterns = [single_patterns[list(pair)].sum(0, keepdim=True) for pair in pairs]
    random_patterns = torch.randint(2, (RANDOM_PATTERN_COUNT, output_count), generator=torch.Generator().manual_seed(0))
    patterns = torch.cat([single_patterns, *pair_patterns, random_patterns, torch.zeros(1, output_count)])
    results = _run_on_example(step, key, patterns.T)
    if results is None or not _are_label_values(results[:label_count]):
        return None

    values = results[:label_count]
    pair_winners = results[label_count : label_count + len(pairs)]
    priority = tuple(sorted(range(label_count), key=lambda index: pair_winners.count(values[index])))
    expected = torch.zeros(len(patterns))
    for index in priority:
        expected[patterns[:, label_channels[index]] > 0] = values[index]
    return (values, priority) if expected.tolist() == results else None


def _are_label_values(values: list[int]) -> bool:
    return len(set(values)) == len(values) and all(0 < value <= MAX_LABEL_VALUE for value in values)


def _run_on_example(step: Any, key: str, columns: Tensor) -> list[int] | None:
    """Run `step` on a volume whose N planes have the channel values `columns`, shape (channels, N).

    Returns:
        The value at the center of each plane, or None unless the result has one channel.
    """
    plane_count = columns.shape[1]
    example = columns.float()[..., None, None].repeat(1, 1, EXAMPLE_SIZE, EXAMPLE_SIZE)
    try:
        step.allow_missing_keys = True
        result = torch.as_tensor(step({key: MetaTensor(example)})[key])
        planes = result.reshape(plane_count, EXAMPLE_SIZE, EXAMPLE_SIZE)
    except Exception:  # The bundle's own code may raise anything, for example if it needs the image.
        return None
    return [int(value) for value in planes[:, EXAMPLE_SIZE // 2, EXAMPLE_SIZE // 2].tolist()]
