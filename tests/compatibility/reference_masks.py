"""Seeded masks of every method. After a deliberate change, record them again:

OMP_NUM_THREADS=1 python tests/compatibility/reference_masks.py RUN_NAME...
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
from typer.testing import CliRunner

from adaptlabel.cli.main import app

DATA_DIRECTORY = Path(__file__).with_name("data")
CASE_IDS = ("a", "b", "c")
# The method, the studies and the options of each run. High rates make every update visible in the masks.
RUNS = {
    "odes": ("odes", "studies", []),
    "odes-reordered": ("odes", "reordered-studies", []),
    "odes-paper": ("odes-paper", "studies", ["k=50", "rate=0.05"]),
    "source": ("source", "studies", []),
    "bn": ("bn", "studies", []),
    "sagtta": ("sagtta", "studies", ["steps=42", "curves=off"]),
    "sagtta-reordered": ("sagtta", "reordered-studies", []),
    "sagtta-saliency": ("sagtta", "studies", ["steps=42", "beta=-0.01", "curves=off"]),
    "opttta": ("opttta", "studies", ["steps=42"]),
    "random-tta": ("random-tta", "studies", []),
    "tent": ("tent", "studies", ["rate=0.05"]),
    "cotta": ("cotta", "studies", ["rate=0.02", "momentum=0.5", "confidence=1", "views=2"]),
    "ftta": ("ftta", "studies", ["rate=0.05"]),
    "ttas": ("ttas", "studies", ["rate=0.05"]),
    "sattca": ("sattca", "studies", ["rate=0.05"]),
    "ripu-sf": ("ripu-sf", "studies", ["steps=30", "rate=0.002"]),
    "ripu": ("ripu", "studies", ["steps=30", "rate=0.002", f"source_studies={DATA_DIRECTORY / 'studies'}"]),
    "full": ("full", "studies", ["steps=20"]),
}


def compute_masks(run_name):
    """Return the masks before and after each case's annotations, shape (2, cases, I, J, K)."""
    method, studies, settings = RUNS[run_name]
    force_float32 = mock.patch("torch.cpu._is_avx512_bf16_supported", return_value=False)
    with force_float32, tempfile.TemporaryDirectory() as output_directory:
        arguments = ["simulate", "--model", DATA_DIRECTORY / "model", "--studies", DATA_DIRECTORY / studies]
        arguments += ["--cases", ",".join(CASE_IDS), "--method", method, "--questions", 4, "--device", "cpu"]
        arguments += ["--out", output_directory, *(f"--conf={setting}" for setting in settings)]
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        paths = [
            [Path(output_directory, stage, f"{case_id}.nii.gz") for case_id in CASE_IDS]
            for stage in ("first-look", "reviewed")
        ]
        return np.array([[nibabel.load(path).dataobj for path in stage_paths] for stage_paths in paths])


def get_reference_path(run_name):
    return DATA_DIRECTORY / "reference-masks" / f"{run_name}.npz"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        get_reference_path(name).parent.mkdir(exist_ok=True)
        np.savez_compressed(get_reference_path(name), masks=compute_masks(name))
