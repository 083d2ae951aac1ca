"""The `model` commands."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import adaptlabel
from adaptlabel.cli.options import (
    AddedClassesOption,
    ClassesOption,
    DeviceOption,
    MovedModelOption,
    MovedStudiesOption,
    PrecisionOption,
    StateDirectoryOption,
    StoredMethodOption,
    load_selected_model,
)
from adaptlabel.cli.stored_engine import open_stored_engine
from adaptlabel.data.labels import MAX_LABEL_VALUE, parse_labels
from adaptlabel.utils.filesystem import check_empty_directory
from adaptlabel.utils.formatting import format_count, format_list, format_shape, split_list

if TYPE_CHECKING:
    from adaptlabel.models.source_model import SourceModel
    from adaptlabel.workflows.estimate_times import TimeEstimate
    from adaptlabel.workflows.inspect_model import NetworkSummary, PipelineComparison

TOPIC_WIDTH = 21
SIGNIFICANT_DIGIT_COUNT = 3

app = typer.Typer(no_args_is_help=True, help="Check, wrap and export models.")


@app.command("check")
def check_model(
    model: Annotated[str, typer.Argument(help="A name, a MONAI bundle or an nnU-Net results directory.")],
    scan_path: Annotated[
        Path | None, typer.Option("--scan", help="One of your scans.", show_default="a synthetic MR")
    ] = None,
    image_path: Annotated[Path, typer.Option("--out", help="Receives the picture.")] = Path("model-check.png"),
    compare: Annotated[bool, typer.Option(help="Run the model's own pipeline too, and print the agreement.")] = True,
    estimate: Annotated[bool, typer.Option(help="Predict the time of a first look and of a round.")] = True,
    classes: ClassesOption = "",
    added_classes: AddedClassesOption = None,
    device: DeviceOption = "auto",
    precision: PrecisionOption = "auto",
) -> None:
    """Say what a model is and what would be adapted, draw one prediction, compare it with its own, and time it."""
    from adaptlabel.workflows.estimate_times import estimate_times
    from adaptlabel.workflows.inspect_model import compare_with_own_pipeline, predict_sample, summarize_network

    source_model = load_selected_model(model, device, classes, added_classes, precision)
    for topic, text in _describe_model(source_model, summarize_network(source_model)).items():
        print(f"{topic + ':':<{TOPIC_WIDTH}}{text}", flush=True)
    if scan_path is None and source_model.channels > 1:
        print("Give --scan to draw a prediction.")
        return

    prediction = predict_sample(source_model, scan_path, image_path)
    volumes = (f"{name} {_format_volume(volume_ml)} mL" for name, volume_ml in prediction.volumes_ml.items())
    print(f"On {prediction.scan_name} it finds: {format_list(volumes)}. See {image_path}.", flush=True)
    if compare:
        print(
            _describe_comparison(compare_with_own_pipeline(source_model, prediction.scan, prediction.mask)), flush=True
        )
    if estimate:
        print(_describe_times(estimate_times(source_model, prediction.scan), source_model))


@app.command("add")
def add_model(
    checkpoint: Annotated[
        Path, typer.Argument(exists=True, dir_okay=False, help="A state dict, Lightning, TorchScript or safetensors.")
    ],
    network: Annotated[str, typer.Option(help="A MONAI network such as UNet, PACKAGE.CLASS, or FILE.py:CLASS.")],
    labels: Annotated[str, typer.Option(metavar="NAME[=VALUE],...", help="The foreground outputs, in order.")],
    output_directory: Annotated[Path, typer.Option("--out", help="The new bundle's directory.")],
    arguments: Annotated[str, typer.Option(metavar="JSON", help="The network's arguments.")] = "{}",
    orientation: Annotated[str, typer.Option(help="Of the training arrays. Slices lie along the last axis.")] = "RAS",
    spacing: Annotated[str, typer.Option(metavar="X,Y[,Z]", help="In mm.", show_default="each scan's own")] = "",
    intensity: Annotated[str, typer.Option(help="zscore, minmax, none, or LOW:HIGH clipped to 0 to 1.")] = "zscore",
    window: Annotated[str, typer.Option(metavar="X,Y[,Z]", help="Slide a window of this size.")] = "",
    sigmoid: Annotated[bool, typer.Option("--sigmoid", help="The outputs are sigmoids, not a softmax.")] = False,
) -> None:
    """Wrap a plain checkpoint as a MONAI bundle. Give the preprocessing that it was trained with."""
    label_values = parse_labels(split_list(labels))
    check_empty_directory(output_directory)

    from adaptlabel.workflows.convert_checkpoint import ConversionConfig, convert_checkpoint

    settings = {
        "network": network,
        "arguments": arguments,
        "orientation": orientation.upper(),
        "spacing": split_list(spacing),
        "intensity": intensity,
        "window": split_list(window),
        "sigmoid": sigmoid,
    }
    convert_checkpoint(checkpoint, label_values, ConversionConfig.parse(settings), output_directory)
    print(f"Wrote {output_directory}. Try it on one of your scans with `adaptlabel model check`.")


@app.command("export")
def export_adapted_model(
    state_directory: StateDirectoryOption,
    output_directory: Annotated[Path, typer.Option("--out", help="The new model's directory.")],
    model: MovedModelOption = None,
    studies: MovedStudiesOption = None,
    method: StoredMethodOption = None,
) -> None:
    """Write the adapted model, with your scans' statistics frozen in, for the model's own tool to run."""
    check_empty_directory(output_directory)
    with open_stored_engine(state_directory, model, studies, method) as engine:
        result = adaptlabel.export_model(engine, output_directory)
    cost = result.volume_statistics_dice - result.frozen_statistics_dice
    print(
        f"Dice against the reviewed masks of {format_count(result.case_count, 'case')}: "
        f"{result.volume_statistics_dice:.1f} as served, "
        f"{result.frozen_statistics_dice:.1f} as exported, a cost of {cost:z.1f}. "
        "The weights learned from these cases, so only the cost is a fair figure."
    )
    print(f"Wrote version {result.version_id} to {output_directory}.")


def _describe_model(model: "SourceModel", summary: "NetworkSummary") -> dict[str, str]:
    spec = model.spec
    sliding_window = spec.sliding_window
    labels = (f"{name} = {value}" for name, value in model.labels.items())
    ranking = "BN-KL" if summary.has_stored_statistics else "entropy per foreground pixel (no stored statistics)"
    return {
        "Model": model.name,
        **spec.description,
        "Network": f"{type(spec.module).__name__}, {sliding_window.dimensions}D, input channels: {model.channels}",
        "Window": format_shape(sliding_window.window) or "none",
        "Outputs": _describe_outputs(model),
        "Labels": format_list(labels, max_items=MAX_LABEL_VALUE),
        "Normalization": format_list(f"{count} {kind}" for kind, count in summary.norm_layer_counts.items()),
        "odes adapts": f"all {summary.parameter_count:,} weights",
        "odes-paper adapts": f"{summary.norm_parameter_count:,} scales and shifts of the normalization layers",
        "Cases are ranked by": ranking,
    }


def _describe_outputs(model: "SourceModel") -> str:
    head = model.spec.head
    description = "sigmoid" if head.sigmoid_priority else "softmax"
    if head.final_activation:
        description += ", which the network applies itself"
    if len(head.sigmoid_priority) > 1:
        names = list(model.spec.labels)
        descending_names = format_list(names[index] for index in reversed(head.sigmoid_priority))
        description += f"; where several are on, the priority is {descending_names}"
    return description


def _format_volume(volume_ml: float) -> str:
    integer_digit_count = math.floor(math.log10(volume_ml)) + 1
    return f"{volume_ml:.{max(0, SIGNIFICANT_DIGIT_COUNT - integer_digit_count)}f}"


def _describe_times(times: "TimeEstimate", model: "SourceModel") -> str:
    return (
        f"Expected on {model.device} for such a scan: {times.initial_seconds:.1f} s for a first look, or up to "
        f"{times.max_initial_seconds:.1f} s if it is unfamiliar, and {times.round_seconds:.1f} s for a round."
    )


def _describe_comparison(comparison: "PipelineComparison") -> str:
    if comparison.failure is not None:
        return f"The model's own pipeline could not be run: {comparison.failure}"
    if comparison.agreement is None:
        return "The model's own pipeline finds nothing either, so there is no agreement to measure. Try another scan."
    return (
        f"Agreement with the model's own pipeline: {comparison.agreement:.2f}% of "
        f"{comparison.foreground_count:,} foreground voxels."
    )
