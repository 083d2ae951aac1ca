"""What every model format provides, so that the rest of the code need not know the format."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from adaptlabel.data.scan import Scan
from adaptlabel.models.network import CodeScope
from adaptlabel.models.output_head import OutputHead
from adaptlabel.models.sliding_window import SlidingWindowConfig
from adaptlabel.transforms.postprocessing import Postprocessor
from adaptlabel.transforms.volume import PreprocessedVolume


@dataclass(frozen=True)
class AddedOutput:
    """A class that the model's files lack: its `name`, its mask `value`, and the index of its output `channel`."""

    name: str
    value: int
    channel: int


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A model directory, parsed.

    Attributes:
        module: The network, with the weights of `checkpoint`.
        output_count: The number of its output channels.
        build_network: Builds the same network, untrained, with a given number of output channels.
        added_outputs: The outputs that `add_classes` appended.
        checkpoint: The weights from which adaptation starts.
        fingerprint_checkpoint: The file whose hash identifies the model in a state directory. It is `checkpoint`,
            except in a bundle that has `models/model.pt` and selects another file.
        fold_checkpoints: The weights that the model's own tool averages, if those are not just `checkpoint`.
        labels: The mask value of each foreground class, in the order of the class logits.
        max_label_value: The highest value that the model's files give to any class or part of a region.
        format_1_labels: The values under which state format 1 stored the classes, if not those of `labels`. It
            ignored the values that a bundle's postprocessing assigns.
        channels: The number of input channels.
        head: Converts the network's outputs to class logits.
        sliding_window: How the network takes a volume.
        preprocess: Converts a scan to the network's input.
        postprocessor: Converts class logits to a mask.
        orientation: The axis codes to which an nnU-Net's scans are reoriented, if any.
        requires_float32: Whether the unadapted model avoids bfloat16, which moves its mask away from its own tool's.
        code_scope: Returns the context in which the model's own code can import its modules.
        settings: Everything else in the directory that affects a mask, as JSON data.
        description: Text for the user by topic. No logic reads it.
    """

    module: nn.Module
    output_count: int
    build_network: Callable[[int], nn.Module]
    added_outputs: tuple[AddedOutput, ...] = ()
    checkpoint: Path
    fingerprint_checkpoint: Path
    fold_checkpoints: tuple[Path, ...] = ()
    labels: dict[str, int]
    max_label_value: int
    format_1_labels: dict[str, int] | None = None
    channels: int
    head: OutputHead
    sliding_window: SlidingWindowConfig
    preprocess: Callable[[Scan], PreprocessedVolume]
    postprocessor: Postprocessor
    orientation: str | None = None
    requires_float32: bool = True
    code_scope: CodeScope = nullcontext
    settings: dict[str, Any]
    description: dict[str, str] = field(default_factory=dict)
