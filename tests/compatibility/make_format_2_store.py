"""Write `data/format-2` with commit 9452548, the last that wrote state format 2.

PYTHONPATH=CHECKOUT_OF_THAT_COMMIT/lib python tests/compatibility/make_format_2_store.py

Only the liver is served. Cases a and b have answers, which make the spleen background. Case a is approved.
"""

import lzma
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

import adaptlabel

DATA_DIRECTORY = Path(__file__).with_name("data")
OUTPUT_DIRECTORY = DATA_DIRECTORY / "format-2"


def run_session(engine):
    for case_id in "ab":
        ground_truth = adaptlabel.read_scan(DATA_DIRECTORY / f"studies/labels/final/{case_id}.nii.gz").voxels
        points = {"liver": np.argwhere(ground_truth == 1)[::40], "background": np.argwhere(ground_truth == 2)[::5]}
        engine.annotate_case(case_id, points, scope="global")
    engine.approve_case("a")
    masks = {case_id: engine.segment_case(case_id).mask for case_id in "cab"}
    np.savez_compressed(OUTPUT_DIRECTORY / "served-masks.npz", **masks)


def save_store(database_path):
    with closing(sqlite3.connect(database_path, isolation_level=None)) as connection:
        connection.execute("UPDATE model SET folder = 'model', studies = 'studies'")
        connection.execute("VACUUM")
    (OUTPUT_DIRECTORY / "site.sqlite.xz").write_bytes(lzma.compress(database_path.read_bytes()))


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        studies = Path(temporary_directory, "studies")
        state_directory = Path(temporary_directory, "state")
        shutil.copytree(DATA_DIRECTORY / "studies", studies, ignore=shutil.ignore_patterns("labels"))
        model = adaptlabel.load_model(DATA_DIRECTORY / "model", precision="float32", classes=["liver"])
        with adaptlabel.open_engine(model, studies, state_directory) as engine:
            run_session(engine)
        save_store(state_directory / "site.sqlite")
        shutil.copytree(studies / "labels", OUTPUT_DIRECTORY / "labels", dirs_exist_ok=True)
