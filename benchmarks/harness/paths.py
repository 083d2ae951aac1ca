"""Where the benchmarks read and write."""

import os
from pathlib import Path

BENCHMARK_DIRECTORY = Path(__file__).resolve().parents[1]
# Finished runs are kept here, so that an interrupted table resumes.
RUN_DIRECTORY = BENCHMARK_DIRECTORY / "runs"
# The directory that `adaptlabel data` filled.
DATA_DIRECTORY = Path(os.environ.get("ADAPTLABEL_DATA", "data")).resolve()
# Source models that are not bundled.
MODEL_DIRECTORY = Path(os.environ.get("ADAPTLABEL_MODELS", DATA_DIRECTORY.with_name("models"))).resolve()
