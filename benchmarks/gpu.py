"""Timings on the synthetic sample cases, without MONAI Label: `PYTHONPATH=lib python benchmarks/gpu.py [DEVICE]`."""

import statistics
import sys
from collections import defaultdict

import adaptlabel
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY
from harness.rounds import measure_rounds
from harness.tables import print_table
from harness.timing import measure_seconds

STUDIES = SAMPLE_DATA_DIRECTORY / "synthetic"
CASE_IDS = ("synthetic_1", "synthetic_2", "synthetic_3")


def measure_durations(model: adaptlabel.SourceModel) -> dict[str, list[float]]:
    """Return seconds by kind of work. Each ends with a mask or weights on the CPU, so no GPU work is pending."""
    durations = defaultdict(list)
    for method in ("source", "odes", "sagtta"):
        with adaptlabel.open_engine(model, STUDIES, method=method, manage_label_files=False) as engine:
            for case_id in CASE_IDS:
                engine.load_scan(case_id)
                durations[f"A mask of {method}"].append(measure_seconds(engine.segment_case, case_id))
                if method == "odes":
                    ground_truth = adaptlabel.read_scan(STUDIES / f"labels/final/{case_id}.nii.gz").voxels
                    durations["A round"] += measure_rounds(engine, case_id, ground_truth)
                    durations["Consolidation"].append(measure_seconds(engine.consolidate))
    return durations


def main() -> None:
    model = adaptlabel.load_model("abdomen-t1", device=sys.argv[1] if sys.argv[1:] else "cuda")
    rows = (
        [name, round(1000 * first_seconds), round(1000 * statistics.median(later_durations))]
        for name, (first_seconds, *later_durations) in measure_durations(model).items()
    )
    print_table(f"How fast is it on {model.device}?", ["Work", "The first time (ms)", "Later, median (ms)"], rows)


if __name__ == "__main__":
    main()
