"""The default method: `python benchmarks/default_method.py [TABLE...]`."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np

import adaptlabel
from adaptlabel.data.diagnostics import PredictionDiagnostics
from adaptlabel.evaluation.annotators import AnnotatorInput, click_errors
from adaptlabel.evaluation.report import format_mean_std
from adaptlabel.evaluation.results import average_dice
from adaptlabel.methods.base import CaseInput
from adaptlabel.methods.interactive.config import AblationComponent
from adaptlabel.methods.interactive.local_correction import apply_correction
from adaptlabel.methods.registry import create_method
from adaptlabel.ops.metrics import compute_mean_dice
from harness.paths import RUN_DIRECTORY
from harness.streams import (
    SOURCE_CASE_IDS,
    STREAM_DEFINITIONS,
    Stream,
    average_initial_dice,
    load_cord_orders,
    load_model,
    load_stream,
    run_stream,
    train_abdomen_model,
)
from harness.tables import print_table, run_tables

SEEDS = (0, 1)
SCORE_HEADER = ["source", "First look", "Worst case, against source", "Reviewed", "Without answered voxels"]
KEYSTROKE_STREAMS = ("phase", "sequence", "coil")
ABLATION_CASE_COUNT = 4
# The stream on which each component should matter most.
ABLATION_STREAMS: dict[AblationComponent, str] = {
    "intensity_curves": "sequence",
    "trainable_adapter": "sequence",
    "replay": "sequence",
    "region_growing": "lesions",
    "component_filter": "lesions",
    "bias_field": "coil",
    "residual_field": "coil",
    "pseudo_labels": "coil",
    "prequential_scores": "coil",
}
KIDNEY_SWAP = np.array([0, 1, 3, 2, 4], np.uint8)
CLICKS_PER_CASE = 4
# The method whose masks are corrected on each stream: the better of the two that learn nothing.
CORRECTED_METHODS = {"phase": "bn", "same": "source", "coil": "bn", "cord": "source", "lesions": "source"}


def run_repeats(stream_name: str) -> list[adaptlabel.SimulationResult]:
    """Run each seed or, since `cord` has only three cases, each of its orders."""
    if stream_name == "cord":
        return [run_stream(order, "odes", seed=seed) for order, seed in zip(load_cord_orders(), itertools.cycle(SEEDS))]
    return [run_stream(load_stream(stream_name), "odes", seed=seed) for seed in SEEDS]


def build_score_row(title: str, stream: Stream, results: list[adaptlabel.SimulationResult]) -> list[object]:
    source_result = run_stream(stream, "source")
    source_dice = {case.image_path: case.initial.dice for case in source_result.cases}
    cases = [case for result in results for case in result.cases if case.initial.dice is not None]
    return [
        title,
        source_result.initial_dice,
        format_mean_std(result.initial_dice for result in results),
        f"{min(case.initial.dice - source_dice[case.image_path] for case in cases):+.0f}",
        format_mean_std(result.corrected_dice for result in results),
        format_mean_std(result.corrected_unannotated_dice for result in results),
    ]


def score_variant(title: str, stream: Stream, **options: object) -> list[object]:
    return build_score_row(title, stream, [run_stream(stream, "odes", **options)])


def report_streams() -> None:
    rows = (build_score_row(name, load_stream(name), run_repeats(name)) for name in STREAM_DEFINITIONS)
    print_table("What do three rounds of 16 questions gain?", ["Stream", *SCORE_HEADER], rows)


def report_effort() -> None:
    rows = []
    for stream in map(load_stream, ("same", "phase", "sequence", "cord")):
        published = run_stream(stream, "odes-paper", mode="pixel", k=100)
        clicked = run_stream(stream, "odes", annotator="clicks", query_count=4)
        pixel_count = round(statistics.fmean(case.pixel_count for case in published.cases))
        rows.append(
            [stream.name, pixel_count, published.initial_dice, clicked.corrected_dice, published.corrected_dice]
        )
    header = ["Stream", "ODES's pixels", "The mask that ODES serves", "Ours after 12 clicks", "ODES, pixels painted in"]
    print_table("What do 12 clicks buy?", header, rows)


def report_keystrokes() -> None:
    rows = []
    for stream in map(load_stream, KEYSTROKE_STREAMS):
        cases = [case for seed in SEEDS for case in run_stream(stream, "odes", seed=seed, annotator="keys").cases]
        round_dice = [statistics.fmean(case.rounds[index].dice for case in cases) for index in range(3)]
        rows.append([stream.name, average_dice(case.initial for case in cases), *round_dice])
    print_table("What does one keystroke per question gain?", ["Stream", "First look", "16 keys", "32", "48"], rows)


def report_lesions() -> None:
    stream = load_stream("lesions")
    cases = run_stream(stream, "odes").cases
    stages = {
        "source": [case.initial for case in run_stream(stream, "source").cases],
        "First look": [case.initial for case in cases],
        "Reviewed": [case.corrected for case in cases],
    }
    rows = []
    for title, stage in stages.items():
        counts = np.sum([dataclasses.astuple(metrics.detections) for metrics in stage], axis=0)
        rows.append([title, average_dice(stage), *counts])
    print_table("How many lesions are found?", ["Mask", "Dice", "Lesions", "Found", "Invented"], rows)


def measure_clicks(stream: Stream, method_name: str) -> Iterator[tuple[int, int, float, float]]:
    """Yield the voxels fixed and broken, the Dice gained and the CPU seconds of each click, on the uncorrected mask."""
    model = load_model(stream.model)
    for image_path, label_path in stream.cases:
        scan = adaptlabel.read_scan(image_path)
        ground_truth = adaptlabel.read_scan(label_path).voxels.astype(np.uint8)
        volume = model.preprocess(scan)
        mask = volume.compute_mask(create_method(method_name, model, {}).predict(CaseInput("", volume), {}).logits)
        initial_dice = compute_mean_dice(mask, ground_truth, model.labels)
        result = adaptlabel.SegmentationResult(mask, [], PredictionDiagnostics())
        for click in click_errors(AnnotatorInput(result, ground_truth, volume.axes[0], CLICKS_PER_CASE)):
            start = time.process_time()
            corrected = apply_correction(mask, click, scan)
            seconds = time.process_time() - start
            is_changed = corrected != mask
            fixed_count = np.count_nonzero(is_changed & (corrected == ground_truth))
            broken_count = np.count_nonzero(is_changed & (mask == ground_truth))
            dice_gain = compute_mean_dice(corrected, ground_truth, model.labels) - initial_dice
            yield fixed_count, broken_count, dice_gain, seconds


def report_corrections() -> None:
    rows = []
    for stream_name, method_name in CORRECTED_METHODS.items():
        fixed, broken, gains, seconds = np.array(list(measure_clicks(load_stream(stream_name), method_name))).T
        counts = [len(gains), round(fixed.mean()), round(broken.mean())]
        rows.append([stream_name, *counts, f"{gains.mean():.2f}", np.sum(gains < 0), round(1000 * seconds.max())])
    header = ["Stream", "Clicks", "Voxels fixed", "Broken", "Dice gained", "Clicks that lower Dice", "Slowest (ms)"]
    print_table("What does one click in a large error change?", header, rows)


def write_blank_case() -> tuple[Path, Path]:
    path = RUN_DIRECTORY / "blank.nii.gz"
    if not path.exists():
        scan = adaptlabel.read_scan(load_stream("phase").cases[0][0])
        adaptlabel.write_mask(path, np.zeros(scan.shape, np.uint8), scan)
    return path, path


def report_robustness() -> None:
    same, phase, sequence = map(load_stream, ("same", "phase", "sequence"))
    blank_case = write_blank_case()
    alternating_cases = (*same.cases[:3], *phase.cases[3:6], blank_case, blank_case, *same.cases[6:8], *phase.cases[8:])
    crop_options = ["--cases", ",".join(SOURCE_CASE_IDS), "--crop", 96, "--spacing", 2, "--steps", 2500]
    crop_model = train_abdomen_model("crops", *crop_options)
    variants = [
        ("same, clicks on errors only", same, {"annotator": "errors"}),
        ("phase, clicks on errors only", phase, {"annotator": "errors"}),
        ("same, 10% wrong answers", same, {"error_fraction": 0.1}),
        ("same and phase in turns, with blank scans", same.derive("alternating", cases=alternating_cases), {}),
        ("same, a model trained on crops", same.derive("crops", model=crop_model), {}),
        ("phase, in reverse order", phase.derive("reversed", cases=phase.cases[::-1]), {}),
        ("sequence, in reverse order", sequence.derive("reversed", cases=sequence.cases[::-1]), {}),
        ("abdomen-t2 on T1 in phase", sequence.derive("in-phase", cases=same.cases), {}),
    ]
    rows = (score_variant(title, stream, **options) for title, stream, options in variants)
    print_table("Does it hold with other experts, orders and models?", ["Stream", *SCORE_HEADER], rows)


def report_endurance() -> None:
    """The ten cases of `phase` recur ten times as new cases, with one round each."""
    phase = load_stream("phase")
    result = run_stream(phase.derive("100", cases=phase.cases * 10), "odes", round_count=1)
    rows = []
    for start, stop in ((0, 10), (10, 50), (90, 100)):
        cases = result.cases[start:stop]
        initial_dice = average_dice(case.initial for case in cases)
        corrected_dice = average_dice(case.corrected for case in cases)
        round_seconds = statistics.median(case.rounds[0].seconds for case in cases)
        rows.append(
            [f"{start + 1} to {stop}", initial_dice, corrected_dice, round_seconds, round(cases[-1].peak_memory_mb)]
        )
    header = ["Cases", "First look", "Reviewed", "Median round (s)", "Peak memory (MB)"]
    print_table("Does it drift or grow over 100 cases?", header, rows)


def report_ablation() -> None:
    def build_row(component: str, stream: Stream) -> list[object]:
        short_stream = stream.derive("short", cases=stream.cases[:ABLATION_CASE_COUNT])
        complete_cases = run_stream(stream, "odes").cases[:ABLATION_CASE_COUNT]
        ablated_cases = run_stream(short_stream, "odes", without=component).cases
        initial_dice = [average_dice(case.initial for case in cases) for cases in (complete_cases, ablated_cases)]
        corrected_dice = [average_dice(case.corrected for case in cases) for cases in (complete_cases, ablated_cases)]
        return [component, stream.name, *initial_dice, *corrected_dice]

    rows = (build_row(component, load_stream(name)) for component, name in ABLATION_STREAMS.items())
    header = ["Component", "Stream", "First look", "Without", "Reviewed", "Without"]
    print_table("What does each component contribute?", header, rows)


def write_variant(case: tuple[Path, Path], name: str, *, is_mirrored: bool) -> tuple[Path, Path]:
    """Write `case` with its kidneys' labels swapped, and with both files flipped left to right if `is_mirrored`."""
    paths = RUN_DIRECTORY / f"{name}.nii.gz", RUN_DIRECTORY / f"{name}-label.nii.gz"
    for source_path, path in zip(case, paths, strict=True):
        if path.exists():
            continue
        image = nibabel.as_closest_canonical(nibabel.load(source_path))
        voxels = np.asarray(image.dataobj)
        if source_path == case[1]:
            voxels = KIDNEY_SWAP[voxels]
        nibabel.save(nibabel.Nifti1Image(voxels[::-1] if is_mirrored else voxels, image.affine), path)
    return paths


def report_safeguards() -> None:
    phase = load_stream("phase")
    other_cases = phase.cases[3:7]
    swapped_case = write_variant(phase.cases[0], "swapped", is_mirrored=False)
    mirrored_case = write_variant(phase.cases[3], "mirrored", is_mirrored=True)
    result = run_stream(phase.derive("swapped", cases=(swapped_case,), test_cases=other_cases), "odes")
    # The first case of a stream is served before anything is learned.
    unadapted_results = [
        run_stream(phase.derive(f"alone-{index}", cases=(case,)), "odes", round_count=1)
        for index, case in enumerate(other_cases)
    ]
    is_held_back = result.cases[0].rounds[-1].diagnostics.held_back
    rows = [
        ["None", "", average_initial_dice(unadapted_results)],
        ["One with swapped kidneys", is_held_back, average_dice(case.initial for case in result.test_cases)],
    ]
    print_table("Does a wrong case harm others?", ["Annotated cases", "Held back", "Others' first look"], rows)

    stream = phase.derive("mirrored", cases=phase.cases[:3], test_cases=(phase.cases[3], mirrored_case))
    titled_cases = zip(("As acquired", "Mirrored"), run_stream(stream, "odes").test_cases, strict=True)
    rows = [[title, case.initial.dice, case.diagnostics.estimated_dice] for title, case in titled_cases]
    print_table("Is a mirrored scan trusted at an adapted site?", ["Scan", "Dice", "trust"], rows)


def report_estimated_dice() -> None:
    rows = []
    for stream_name in STREAM_DEFINITIONS:
        cases = [case for result in run_repeats(stream_name) for case in result.cases]
        pairs = [(case.diagnostics.estimated_dice, case.initial.dice) for case in cases]
        pairs += [(entry.diagnostics.estimated_dice, entry.dice) for case in cases for entry in case.rounds]
        estimated_pairs = [(estimate, dice) for estimate, dice in pairs if estimate is not None and dice is not None]
        close_count = sum(abs(estimate - dice) <= 10 for estimate, dice in estimated_pairs)
        lowest_dice = min((dice for _, dice in estimated_pairs), default="")
        rows.append([stream_name, len(pairs), len(estimated_pairs), close_count, lowest_dice])
    header = ["Stream", "Masks", "With an estimate", "Within 10", "Their lowest Dice"]
    print_table("Can the estimated Dice be trusted?", header, rows)


if __name__ == "__main__":
    run_tables(
        report_streams,
        report_lesions,
        report_keystrokes,
        report_corrections,
        report_effort,
        report_robustness,
        report_safeguards,
        report_endurance,
        report_ablation,
        report_estimated_dice,
    )
