"""The charts of a report. Each takes the results of all seeds, by method label."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from adaptlabel.evaluation.annotators import EFFORT_UNITS
from adaptlabel.evaluation.plots import escape_math, get_plot_color
from adaptlabel.evaluation.results import CaseResult, SimulationResult
from adaptlabel.ops.metrics import compute_mean_score

ResultsByMethod = Mapping[str, Sequence[SimulationResult]]

MARKERS = "osD^v"
MIN_BIN_FRACTION = 0.002
# A method's label lists its options. Unwrapped, a long one would leave the panels no width.
LEGEND_LINE_LENGTH = 28
LEGEND_MARGIN_INCHES = 0.3


def plot_learning_curves(results_by_method: ResultsByMethod) -> Figure:
    """Plot each case's Dice in stream order, for each entry of `results_by_method`."""
    figure, (initial_panel, corrected_panel) = _create_dice_panels()
    for method_index, (label, results) in enumerate(results_by_method.items()):
        style = _get_line_style(method_index, label)
        _plot_with_range(initial_panel, [[case.initial.dice for case in result.cases] for result in results], style)
        _plot_with_range(corrected_panel, [[case.corrected.dice for case in result.cases] for result in results], style)
    for panel, title in ((initial_panel, "First look"), (corrected_panel, "Reviewed")):
        panel.set(title=title, xlabel="Case, in stream order")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    _add_legend(figure, initial_panel)
    return figure


def plot_effort(results_by_method: ResultsByMethod) -> Figure:
    """Plot the mean Dice after each round against the effort spent, for each entry of `results_by_method`."""
    figure, (interaction_panel, pixel_panel) = _create_dice_panels()
    for method_index, (label, results) in enumerate(results_by_method.items()):
        curves = [_get_effort_curve(case) for result in results for case in result.cases if case.rounds]
        if not curves:
            curves = [np.array([[0], [0], [compute_mean_score(result.corrected_dice for result in results)]], float)]
        interaction_counts, pixel_counts, dice = np.nanmean(curves, axis=0)
        style = _get_line_style(method_index, label)
        interaction_panel.plot(interaction_counts, dice, **style)
        pixel_panel.plot(pixel_counts, dice, **style)
    interaction_panel.set_xlabel(f"Effort per case ({_describe_effort_units(results_by_method)})")
    pixel_panel.set_xlabel("Pixels labeled per case")
    _add_legend(figure, interaction_panel)
    return figure


def plot_reliability(results_by_method: ResultsByMethod) -> Figure:
    """Plot the accuracy of initial predictions against their confidence, for each entry of `results_by_method`."""
    figure = Figure(figsize=(7, 4), layout="constrained")
    panel = figure.subplots()
    panel.plot([0, 1], [0, 1], color="0.6", linestyle="--", label="calibrated")
    for method_index, (label, results) in enumerate(results_by_method.items()):
        bins = np.sum([case.reliability for result in results for case in result.cases], axis=0)
        populated_bins = bins[bins[:, 0] > MIN_BIN_FRACTION * bins[:, 0].sum()]
        voxel_counts, confidence_sums, correct_counts = populated_bins.T
        style = _get_line_style(method_index, label)
        panel.plot(confidence_sums / voxel_counts, correct_counts / voxel_counts, **style)
    panel.set(xlabel="Confidence", ylabel="Fraction of correct voxels", aspect=1)
    panel.grid(alpha=0.3)
    _add_legend(figure, panel)
    return figure


def _create_dice_panels() -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(11, 4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    panels[0].set_ylabel("Dice (%)")
    for panel in panels:
        panel.grid(alpha=0.3)
    return figure, panels


def _plot_with_range(panel: Axes, scores_by_seed: list[list[float | None]], style: dict[str, Any]) -> None:
    scores = np.array(scores_by_seed, float)
    case_numbers = np.arange(1, scores.shape[1] + 1)
    panel.plot(case_numbers, scores.mean(0), **style)
    panel.fill_between(case_numbers, scores.min(0), scores.max(0), color=style["color"], alpha=0.2, linewidth=0)


def _describe_effort_units(results_by_method: ResultsByMethod) -> str:
    annotators = [results[0].config.protocol.annotator for results in results_by_method.values()]
    return " or ".join(dict.fromkeys(EFFORT_UNITS[annotator] for annotator in annotators if annotator)) or "none"


def _get_effort_curve(case: CaseResult) -> np.ndarray:
    """Return cumulative interactions, cumulative pixels and Dice, shape (3, rounds + 1)."""
    interaction_counts = np.cumsum([0, *(entry.interaction_count for entry in case.rounds)])
    pixel_counts = np.cumsum([0, *(entry.pixel_count for entry in case.rounds)])
    # An offline method trains once more after its last round, so the last point is the final mask.
    dice = [case.initial.dice, *(entry.dice for entry in case.rounds[:-1]), case.corrected.dice]
    return np.array([interaction_counts, pixel_counts, dice], float)


def _get_line_style(method_index: int, label: str) -> dict[str, Any]:
    return {
        "label": escape_math(textwrap.fill(label, LEGEND_LINE_LENGTH)),
        "color": get_plot_color(method_index),
        "marker": MARKERS[method_index % len(MARKERS)],
        "markersize": 5,
        "clip_on": False,
    }


def _add_legend(figure: Figure, panel: Axes) -> None:
    handles, labels = panel.get_legend_handles_labels()
    legend = figure.legend(handles, labels, loc="outside right upper")
    legend_height = legend.get_window_extent().height / figure.dpi
    figure.set_figheight(max(figure.get_figheight(), legend_height + LEGEND_MARGIN_INCHES))
