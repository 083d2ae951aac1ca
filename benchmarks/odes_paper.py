"""The ODES paper's tables: `python benchmarks/odes_paper.py [TABLE...]`."""

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pooch

import adaptlabel
from adaptlabel.evaluation.results import average_dice
from adaptlabel.ops.metrics import compute_mean_score
from harness.paths import DATA_DIRECTORY, RUN_DIRECTORY
from harness.streams import (
    SOURCE_CASE_IDS,
    Stream,
    average_initial_dice,
    find_cases,
    load_cord_orders,
    load_stream,
    run_stream,
    train_abdomen_model,
)
from harness.tables import print_table, run_tables

RESNET18_URL = "https://huggingface.co/timm/resnet18.a1_in1k/resolve/main/model.safetensors"
BASELINE_LEARNING_RATES = {
    "tent": (1e-4, 1e-3, 1e-2),
    "cotta": (1e-4, 1e-3, 1e-2),
    "ftta": (1e-4, 1e-3, 1e-2),
    "ttas": (5e-5, 5e-4, 5e-3),
    "sattca": (1e-5, 1e-3, 1e-2),
}
# RIPU diverges at 0.01.
RIPU_LEARNING_RATES = (2.5e-4, 2.5e-3)
REFERENCE_SETTINGS = {"mode": "pixel", "k": 10}
# The studies directory and the case ids on which each bundled model was trained.
SOURCE_DATA = {
    "abdomen-t1": ("chaos/t1_in", SOURCE_CASE_IDS),
    "abdomen-t2": ("chaos/t2spir", SOURCE_CASE_IDS),
    "spinal-cord": ("spinal-cord/ceitec_3T", []),
}
PAPER_CLASS_ORDER = ["liver", "left kidney", "right kidney", "spleen"]


class Variant(NamedTuple):
    title: str
    method: str
    settings: dict[str, Any]


CONTROLS = [Variant("source", "source", {}), Variant("bn", "bn", {})]
BUDGET_VARIANTS = [
    Variant(f"odes-paper, {mode}, K = {k}", "odes-paper", {"mode": mode, "k": k})
    for mode in ("pixel", "patch")
    for k in (100, 50, 10)
]


def load_paper_stream() -> Stream:
    encoder = pooch.retrieve(RESNET18_URL, None, "resnet18.safetensors", RUN_DIRECTORY / "models")
    options = ["--network", "deeplabv3", "--spacing", 1.7, "--steps", 800, "--batch", 8, "--rate", 0.001]
    return Stream("paper", train_abdomen_model("deeplab", "--encoder", encoder, *options), find_cases("chaos/t1_out"))


@cache
def compute_class_areas(model_name: str) -> str:
    """Return TTAS's size prior: each class's median area in mm² over the source slices that contain it."""
    areas_by_label = defaultdict(list)
    for _, label_path in find_cases(*SOURCE_DATA[model_name]):
        ground_truth = adaptlabel.read_scan(label_path)
        for label_value in range(1, ground_truth.voxels.max() + 1):
            pixel_counts = (ground_truth.voxels == label_value).sum(axis=(0, 1))
            areas_by_label[label_value].extend(pixel_counts[pixel_counts > 0] * ground_truth.spacing[:2].prod())
    return ",".join(f"{np.median(areas):.0f}" for areas in areas_by_label.values())


def tune_baseline(stream: Stream, method: str) -> Variant:
    """Choose the learning rate with the ground truth of `stream` itself, which favors the baseline."""
    prior = {"areas": compute_class_areas(stream.model)} if method == "ttas" else {}
    candidates = [{"rate": learning_rate} | prior for learning_rate in BASELINE_LEARNING_RATES[method]]
    settings = max(candidates, key=lambda candidate: run_stream(stream, method, **candidate).initial_dice)
    return Variant(method, method, settings)


def list_variants(tuning_stream: Stream) -> list[Variant]:
    baselines = [tune_baseline(tuning_stream, method) for method in BASELINE_LEARNING_RATES]
    return [*CONTROLS, *BUDGET_VARIANTS, *baselines]


def report_deeplab() -> None:
    stream = load_paper_stream()
    rows = []
    for title, method, settings in list_variants(load_stream("phase")):
        result = run_stream(stream, method, **settings)
        class_scores = [
            compute_mean_score(case.initial.dice_by_class[name] for case in result.cases) for name in PAPER_CLASS_ORDER
        ]
        rows.append([title, *class_scores, f"{result.initial_dice:.2f}"])
    print_table("Does the paper's Table I reproduce?", ["Method", *PAPER_CLASS_ORDER, "Mean"], rows)


def report_bundled_models() -> None:
    orders_by_stream = {
        "phase": [load_stream("phase")],
        "sequence": [load_stream("sequence")],
        "cord": load_cord_orders(),
    }
    scores = defaultdict(list)
    learning_rates = defaultdict(list)
    for stream_name, orders in orders_by_stream.items():
        for title, method, settings in list_variants(load_stream(stream_name)):
            scores[title].append(average_initial_dice(run_stream(order, method, **settings) for order in orders))
            if "rate" in settings:
                learning_rates[title].append(f"{settings['rate']:g}")
    header = ["Method", *orders_by_stream]
    print_table("Does Table I hold for the bundled models?", header, ([title, *row] for title, row in scores.items()))
    print_table("Which learning rates did the baselines get?", header, ([t, *row] for t, row in learning_rates.items()))


def report_offline_methods() -> None:
    phase = load_stream("phase")
    stream = phase.derive("80-20", cases=phase.cases[:8], test_cases=phase.cases[8:])
    learning_rate = max(RIPU_LEARNING_RATES, key=lambda rate: run_stream(stream, "ripu-sf", rate=rate).test_dice)
    source_studies, source_case_ids = SOURCE_DATA[stream.model]
    source_settings = {"source_studies": DATA_DIRECTORY / source_studies, "source_cases": ",".join(source_case_ids)}
    variants = [
        *CONTROLS,
        *BUDGET_VARIANTS,
        Variant(f"ripu-sf, rate {learning_rate}", "ripu-sf", {"rate": learning_rate}),
        Variant("ripu", "ripu", {"rate": learning_rate} | source_settings),
        Variant("full", "full", {}),
    ]
    rows = ([title, run_stream(stream, method, **settings).test_dice] for title, method, settings in variants)
    print_table("How does ODES compare with offline methods on held-out cases?", ["Method", "phase"], rows)


def print_ablation(title: str, changes_by_variant: dict[str, dict[str, Any]]) -> None:
    rows = []
    for variant_name, changes in changes_by_variant.items():
        result = run_stream(load_stream("phase"), "odes-paper", **REFERENCE_SETTINGS | changes)
        rows.append([variant_name, f"{result.initial_dice:.2f}"])
    print_table(title, ["Variant", "First-look Dice on phase"], rows)


def report_patch_size() -> None:
    patches = {f"{size} x {size}": {"mode": "patch", "patch": size} for size in (3, 5, 7, 9, 11)}
    print_ablation("Does the patch size matter?", {"pixels": {}} | patches)


def report_ranking() -> None:
    rankings = {name: {"ranking": name} for name in ("random", "reverse-kl", "l1", "l2")}
    print_ablation("Does ranking slices help?", {"kl": {}} | rankings | {"kl, 20 views": {"views": 20}})


def report_acquisition() -> None:
    functions = {name: {"acquisition": name} for name in ("entropy", "confidence", "random")}
    print_ablation("Does the acquisition function matter?", {"entropy-impurity": {}} | functions)


def report_budget() -> None:
    print_ablation("Do more pixels per slice help?", {"b = 0.1": {"b": 0.1}, "b = 1": {}, "b = 5": {"b": 5}})


def report_decay() -> None:
    decaying = {"k": 100, "decay": len(load_stream("phase").cases)}
    print_ablation("What does a decaying K cost?", {"K = 100": {"k": 100}, "decaying from 100": decaying})


def report_continuity() -> None:
    weights = {f"λ = {weight}": {"continuity": weight} for weight in (0, 0.01, 0.1, 1)}
    print_ablation("Does the continuity loss help?", weights)


def report_seeds() -> None:
    """Seeds change only the ranking's views, so this is the noise under every other table."""
    print_ablation("How large is the noise?", {f"seed {seed}": {"seed": seed} for seed in range(3)})


def report_forgetting() -> None:
    phase = load_stream("phase")
    same = load_stream("same")
    stream = phase.derive("cycles", cases=phase.cases * 3, test_cases=same.cases)
    result = run_stream(stream, "odes-paper", **REFERENCE_SETTINGS)
    case_count = len(phase.cases)
    rows = []
    for cycle_index in range(3):
        cases = result.cases[cycle_index * case_count : (cycle_index + 1) * case_count]
        mean_dice = average_dice(case.initial for case in cases)
        rows.append([cycle_index + 1, cases[0].initial.dice, cases[-1].initial.dice, mean_dice])
    print_table("Do further cycles over the stream help?", ["Cycle", "First case", "Last case", "All cases"], rows)
    rows = [[run_stream(same, "bn").initial_dice, result.test_dice]]
    print_table("Is the source domain forgotten?", ["Dice before", "After three cycles"], rows)


if __name__ == "__main__":
    run_tables(
        report_deeplab,
        report_bundled_models,
        report_offline_methods,
        report_patch_size,
        report_ranking,
        report_acquisition,
        report_budget,
        report_decay,
        report_continuity,
        report_seeds,
        report_forgetting,
    )
