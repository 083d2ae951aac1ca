"""Models that users bring: `python benchmarks/own_models.py [TABLE...]`."""

import statistics
import tempfile
from pathlib import Path

import adaptlabel
from adaptlabel.models.source_model import find_model
from harness.added_class import teach_class, write_without_last_class
from harness.brought_models import train_monai_unet, train_nnunet
from harness.store_size import measure_store_sizes
from harness.streams import ABDOMEN_LABELS, SOURCE_CASE_IDS, find_cases, load_stream, run_stream, train_abdomen_model
from harness.tables import print_table, run_tables

ADDED_CLASS_CASE_COUNT = 5
STORE_CASE_COUNTS = (1, 10, 100)


def report_other_networks() -> None:
    rows = []
    for name, train_model in (("monai-unet", train_monai_unet), ("nnunet", train_nnunet)):
        stream = load_stream("sequence").derive(name, model=train_model())
        source_dice = run_stream(stream, "source").initial_dice
        result = run_stream(stream, "odes")
        rows.append([name, source_dice, result.initial_dice, result.late_initial_dice, result.corrected_dice])
    header = ["Network", "Unadapted", "First look", "Late first look", "Reviewed"]
    print_table("How far do other networks recover from T2 to T1?", header, rows)


def report_robust_training() -> None:
    options = ["--cases", ",".join(SOURCE_CASE_IDS), "--spacing", 2, "--steps", 600]
    models = {
        "ordinary": train_abdomen_model("ordinary", *options),
        "robust": train_abdomen_model("robust", *options, "--robust"),
    }
    t2_stream = load_stream("same").derive("t2", cases=find_cases("chaos/t2spir"))
    streams = [load_stream("same"), load_stream("phase"), t2_stream]
    rows = []
    for name, model in models.items():
        scores = [run_stream(stream.derive(name, model=model), "source").initial_dice for stream in streams]
        rows.append([name, *scores])
    header = ["Training", "In phase", "Out of phase", "T2, the training patients"]
    print_table("Does contrast randomization replace adaptation?", header, rows)


def report_added_class() -> None:
    *other_names, added_name = ABDOMEN_LABELS
    cases = load_stream("same").cases[:ADDED_CLASS_CASE_COUNT]

    def measure_row(model_directory: Path, added_classes: list[str], annotator_name: str) -> list[object]:
        model = adaptlabel.load_model(model_directory, added_classes=added_classes)
        case_scores = teach_class(model, cases, annotator_name, ABDOMEN_LABELS)
        other_dice = statistics.fmean(scores[name] for scores in case_scores[1:] for name in other_names)
        return [bool(added_classes), annotator_name, *(scores[added_name] for scores in case_scores), other_dice]

    header = ["Added", "Expert", *(f"Spleen, case {index + 1}" for index in range(len(cases))), "Others, from case 2"]
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = write_without_last_class(find_model("abdomen-t1"), Path(temporary_directory))
        runs = [([added_name], "patches"), ([added_name], "errors"), ([], "patches")]
        rows = (measure_row(directory, *run) for run in runs)
        print_table("How fast does the first look learn a class that the model lacks?", header, rows)


def report_store_size() -> None:
    sizes = enumerate(measure_store_sizes(load_stream("same"), max(STORE_CASE_COUNTS)), start=1)
    rows = ([case_count, *size] for case_count, size in sizes if case_count in STORE_CASE_COUNTS)
    print_table("How large is the store with 31 million weights?", ["Cases", "MB", "Restorable versions"], rows)


if __name__ == "__main__":
    run_tables(report_other_networks, report_robust_training, report_added_class, report_store_size)
