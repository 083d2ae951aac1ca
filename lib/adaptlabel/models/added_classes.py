"""Giving a network outputs for classes that it lacks."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from adaptlabel.data.labels import check_labels
from adaptlabel.models.probing import trace_network
from adaptlabel.models.spec import AddedOutput, ModelSpec
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

# How far an added output starts below the background's logit, or below a sigmoid's threshold.
INITIAL_LOGIT_MARGIN = 4.0
MAX_PROBABILITY_CHANGE = 1e-3


def add_classes(spec: ModelSpec, names: Sequence[str]) -> ModelSpec:
    """Return `spec` with the classes `names`, which its network predicts nowhere. The other classes are unchanged.

    The network is built again with one more output for each new name. A name that `spec` has keeps its output and its
    value, and that output is reset.

    Raises:
        InputError: If a name is invalid, or the network cannot be extended.
    """
    new_names = [name for name in names if name not in spec.labels]
    first_channel_id = max(*spec.head.channel_ids, spec.output_count - 1) + 1
    first_value = max(first_channel_id, spec.max_label_value + 1)
    labels = spec.labels | {name: first_value + index for index, name in enumerate(new_names)}
    check_labels(labels)

    new_channel_ids = range(first_channel_id, first_channel_id + len(new_names))
    sigmoid_priority = spec.head.sigmoid_priority or ((0,) if spec.output_count == 1 else ())
    if sigmoid_priority:
        sigmoid_priority += tuple(range(len(spec.labels), len(labels)))
    head = replace(spec.head, channel_ids=(*spec.head.channel_ids, *new_channel_ids), sigmoid_priority=sigmoid_priority)
    output_count = spec.output_count + len(new_names)
    channels = dict(zip(labels, head.find_label_channels(output_count), strict=True))

    with spec.code_scope():
        if new_names:
            module = _pad_network(spec.module, spec.build_network(output_count), is_sigmoid=bool(sigmoid_priority))
        else:
            module = copy.deepcopy(spec.module)
        extended_spec = replace(
            spec,
            module=module,
            labels=labels,
            output_count=output_count,
            head=head,
            postprocessor=replace(spec.postprocessor, sigmoid_priority=sigmoid_priority),
            added_outputs=tuple(AddedOutput(name, labels[name], channels[name]) for name in new_names),
        )
        _initialize_outputs(extended_spec, [channels[name] for name in names], names)
        _verify_outputs(spec, extended_spec, names)
    return extended_spec


@torch.no_grad()
def _pad_network(source: nn.Module, extended: nn.Module, *, is_sigmoid: bool) -> nn.Module:
    """Load the weights of `source` into `extended`, which has more channels in some layers, and return it.

    No existing channel reads a new one. Each new one repeats channel 0, which is the background, or for sigmoid outputs
    is constant. That covers deep supervision, and networks with several layers of the outputs' width.
    """
    source_tensors = source.state_dict()
    for name, tensor in extended.state_dict().items():
        source_tensor = source_tensors[name]
        tensor.zero_()
        tensor[tuple(map(slice, source_tensor.shape))] = source_tensor
        if tensor.shape == source_tensor.shape or (is_sigmoid and tensor.ndim > 1):
            continue
        layer = extended.get_submodule(name.rpartition(".")[0])
        axis = _get_output_axis(layer) if tensor.ndim > 1 else 0
        rows = tensor.movedim(axis, 0)
        rows[source_tensor.shape[axis] :] = rows[0]
    return extended.to(next(source.parameters()).device).eval()


@torch.no_grad()
def _initialize_outputs(spec: ModelSpec, channels: list[int], names: Sequence[str]) -> None:
    """Set `channels` of the last convolution so that they never win, but have a gradient from the first step."""
    trace = trace_network(spec.module, spec.channels, spec.sliding_window.window)
    if trace is None or trace.outputs.shape[1] != spec.output_count:
        raise _build_error(names, f"it does not return {spec.output_count} outputs when it is built for that many")
    layer = trace.last_convolution
    if layer.out_channels != spec.output_count or layer.groups != 1 or layer.bias is None:
        raise _build_error(names, f"its last convolution, {layer}, has no kernel and bias for each output")
    kernels = layer.weight.movedim(_get_output_axis(layer), 0)
    if spec.head.sigmoid_priority:
        kernels[channels] = 0
        layer.bias[channels] = spec.head.logit_threshold - INITIAL_LOGIT_MARGIN
    else:
        kernels[channels] = kernels[0].clone()
        layer.bias[channels] = layer.bias[0] - INITIAL_LOGIT_MARGIN


def _verify_outputs(source_spec: ModelSpec, extended_spec: ModelSpec, names: Sequence[str]) -> None:
    """Check on a random image that the classes `names` win nowhere, and that the others are as in `source_spec`."""
    source_logits = _compute_probe_logits(source_spec)
    logits = _compute_probe_logits(extended_spec)
    added_indices = [index for index, name in enumerate(extended_spec.labels, start=1) if name in names]
    other_indices = [index for index in range(logits.shape[1]) if index not in added_indices]
    margins = logits[:, other_indices].amax(1) - logits[:, added_indices].amax(1)
    changes = logits[:, other_indices].softmax(1) - source_logits[:, other_indices].softmax(1)
    if margins.min() < INITIAL_LOGIT_MARGIN / 2 or changes.abs().max() > MAX_PROBABILITY_CHANGE:
        raise _build_error(names, "its last convolution does not set each output independently")


def _compute_probe_logits(spec: ModelSpec) -> Tensor:
    trace = trace_network(spec.module.eval(), spec.channels, spec.sliding_window.window)
    assert trace is not None
    return spec.head(trace.outputs)


def _get_output_axis(layer: nn.Module) -> int:
    """Return the axis of the kernel of `layer` that runs over its output channels."""
    return 1 if isinstance(layer, nn.ConvTranspose2d | nn.ConvTranspose3d) else 0


def _build_error(names: Sequence[str], cause: str) -> InputError:
    return InputError(
        f"The network cannot be given an output for {format_list(names)}: {cause}. "
        "Label a few scans with all classes, and run `adaptlabel train`."
    )
