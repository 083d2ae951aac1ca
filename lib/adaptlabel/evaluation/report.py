"""`report.html`: one self-contained page for a sweep."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter, getitem
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure

from adaptlabel.evaluation.annotators import EFFORT_UNITS
from adaptlabel.evaluation.charts import plot_effort, plot_learning_curves, plot_reliability
from adaptlabel.evaluation.plots import Overlay, plot_overlays
from adaptlabel.evaluation.results import (
    CORRECTED_MASK_DIRECTORY,
    INITIAL_MASK_DIRECTORY,
    SALIENCY_FIGURE_FILE,
    SimulationResult,
)
from adaptlabel.io.images import read_scan
from adaptlabel.io.labels import read_label
from adaptlabel.methods.registry import get_method_entry
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.metrics import compute_mean_score

FIGURE_DPI = 110


@dataclass(frozen=True)
class _MethodSection:
    """What the template shows of one method. Figures are data URLs, and come from the first seed."""

    label: str
    description: str
    results: Sequence[SimulationResult]
    initial_gain: float
    corrected_gain: float
    example_figure: str
    saliency_figure: str | None


def write_report(
    path: Path, results: Mapping[Path, SimulationResult], unadapted_result: SimulationResult, model: SourceModel
) -> None:
    """Write the report.

    Args:
        path: The HTML file.
        results: Each run, by its output directory.
        unadapted_result: The run among them against which gains are measured.
        model: The source model.
    """
    results_by_method = group_by_method(results.values())
    # Reversed, so that the first seed's directory is the one that remains.
    directories = {result.config.label: directory for directory, result in reversed(list(results.items()))}
    sections = [
        _build_section(method_results, directories[label], unadapted_result, model)
        for label, method_results in results_by_method.items()
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("adaptlabel.evaluation", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["mean_std"] = format_mean_std
    environment.filters["case_means"] = _compute_case_means
    environment.filters["get_item"] = getitem
    page = environment.get_template("report.html").render(
        model=model,
        effort_units=EFFORT_UNITS,
        sections=sections,
        unadapted=unadapted_result,
        learning_curves=_encode_figure(plot_learning_curves(results_by_method)),
        effort=_encode_figure(plot_effort(results_by_method)),
        reliability=_encode_figure(plot_reliability(results_by_method)),
    )
    path.write_text(page, encoding="utf-8")


def group_by_method(results: Iterable[SimulationResult]) -> dict[str, list[SimulationResult]]:
    """Group `results` that differ only in their seed, by label."""
    results_by_method: dict[str, list[SimulationResult]] = {}
    for result in results:
        results_by_method.setdefault(result.config.label, []).append(result)
    return results_by_method


def format_mean_std(values: Iterable[float | None], digits: int = 1) -> str:
    """Format the mean of `values` with `digits` decimals, and their standard deviation if there are several."""
    valid_values = [value for value in values if value is not None]
    if not valid_values:
        return "–"
    mean = f"{np.mean(valid_values):,.{digits}f}"
    if len(valid_values) == 1:
        return mean
    return f"{mean} ± {np.std(valid_values, ddof=1):,.{digits}f}"


def _compute_case_means(
    results: Sequence[SimulationResult], attribute_path: str, class_name: str | None = None
) -> list[float | None]:
    """Return each run's mean over cases of the attribute, or of its entry for `class_name`."""
    means = []
    for result in results:
        values = list(map(attrgetter(attribute_path), result.cases))
        if class_name is not None:
            values = [values_by_class[class_name] for values_by_class in values]
        means.append(compute_mean_score(values))
    return means


def _build_section(
    results: Sequence[SimulationResult], directory: Path, unadapted_result: SimulationResult, model: SourceModel
) -> _MethodSection:
    unadapted_dice = unadapted_result.initial_dice or 0
    initial_dice = compute_mean_score(result.initial_dice for result in results) or 0
    corrected_dice = compute_mean_score(result.corrected_dice for result in results) or 0
    saliency_path = directory / SALIENCY_FIGURE_FILE
    return _MethodSection(
        label=results[0].config.label,
        description=get_method_entry(results[0].config.method).description,
        results=results,
        initial_gain=initial_dice - unadapted_dice,
        corrected_gain=corrected_dice - unadapted_dice,
        example_figure=_encode_figure(_plot_best_and_worst(results[0], directory, model)),
        saliency_figure=_encode_png(saliency_path.read_bytes()) if saliency_path.exists() else None,
    )


def _plot_best_and_worst(result: SimulationResult, directory: Path, model: SourceModel) -> Figure:
    ranked_cases = sorted(result.cases, key=lambda case: case.corrected.dice or 0)
    overlays = []
    for rank_name, case in (("Best", ranked_cases[-1]), ("Worst", ranked_cases[0])):
        scan = read_scan(case.image_path, channels=model.channels)
        ground_truth = read_label(case.label_path, scan, model.labels, ignored_labels=model.ignored_labels)
        initial_mask = read_scan(directory / INITIAL_MASK_DIRECTORY / f"{case.case_id}.nii.gz").voxels
        corrected_mask = read_scan(directory / CORRECTED_MASK_DIRECTORY / f"{case.case_id}.nii.gz").voxels
        title = f"{rank_name}, {case.case_id}: first look {format_mean_std([case.initial.dice])}"
        overlays.append(Overlay(title, scan, ground_truth, initial_mask, case.display_slice, case.display_queries))
        title = f"reviewed {format_mean_std([case.corrected.dice])}"
        overlays.append(Overlay(title, scan, ground_truth, corrected_mask, case.display_slice))
    return plot_overlays([overlays], model.labels)


def _encode_figure(figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=FIGURE_DPI)
    return _encode_png(png.getvalue())


def _encode_png(png: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"
