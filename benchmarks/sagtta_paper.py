"""SaGTTA's accuracy, calibration and cost: `python benchmarks/sagtta_paper.py [TABLE...]`."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

import adaptlabel
from adaptlabel.engine.engine import AdaptationEngine
from adaptlabel.io.scan_sources import FileListSource
from adaptlabel.methods.registry import create_method
from adaptlabel.ops.metrics import compute_calibration_error, compute_mean_dice, compute_reliability_bins
from adaptlabel.utils.runtime import configure_runtime
from harness.streams import STREAM_DEFINITIONS, load_model, load_stream
from harness.tables import print_table, run_tables


@dataclass(frozen=True)
class CaseResult:
    """One scan's `dice`, `ece`, and the CPU `seconds` from its file to its mask."""

    dice: float
    ece: float
    seconds: float


def segment_stream(stream_name: str, method: str) -> list[CaseResult]:
    """Segment the cases of the stream `stream_name` in order by `method`."""
    stream = load_stream(stream_name)
    model = load_model(stream.model)
    cases = {str(index): paths for index, paths in enumerate(stream.cases)}
    scan_source = FileListSource({case_id: image_path for case_id, (image_path, _) in cases.items()})
    results = []
    with AdaptationEngine(create_method(method, model, {}), scan_source) as engine:
        for case_id, (_, label_path) in cases.items():
            start_seconds = time.process_time()
            result = engine.segment_case(case_id)
            seconds = time.process_time() - start_seconds
            ground_truth = adaptlabel.read_scan(label_path).voxels
            bins = compute_reliability_bins(result.compute_confidence(), result.mask, ground_truth)
            dice = compute_mean_dice(result.mask, ground_truth, model.labels)
            results.append(CaseResult(dice, compute_calibration_error(bins), seconds))
    return results


def format_scores(results: Sequence[CaseResult]) -> str:
    dice = statistics.fmean(result.dice for result in results)
    ece = statistics.fmean(result.ece for result in results)
    return f"{dice:.1f} ({ece:.3f})"


def compare_with_source(stream_name: str) -> list[object]:
    """Return the scores of `source` and `sagtta` on `stream_name`, the worst change of a scan's Dice, and the costs."""
    source_results = segment_stream(stream_name, "source")
    results = segment_stream(stream_name, "sagtta")
    pairs = list(zip(results, source_results, strict=True))
    worst_change = min(result.dice - source.dice for result, source in pairs)
    first_cost, *later_costs = (result.seconds / source.seconds for result, source in pairs)
    costs = [first_cost, statistics.median(later_costs), max(later_costs)]
    return [format_scores(source_results), format_scores(results), f"{worst_change:+.1f}", *costs]


def report_streams() -> None:
    header = ["Stream", "Source", "Dice (ECE)", "Worst scan", "Cost: first scan", "Later, median", "Later, highest"]
    rows = ([f"`{name}`", *compare_with_source(name)] for name in STREAM_DEFINITIONS)
    print_table("What does the default gain?", header, rows)


if __name__ == "__main__":
    configure_runtime()
    run_tables(report_streams)
