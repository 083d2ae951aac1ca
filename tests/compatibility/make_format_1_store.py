"""Write `data/format-1` through the HTTP interface of commit 65a03ef, the release that defined state format 1.

PYTHONPATH=CHECKOUT_OF_THAT_COMMIT/lib python tests/compatibility/make_format_1_store.py

Case a is approved. Case b was finished by Next Sample, without a label. Case c was submitted. Case d was answered and
then rolled back. Case e has no annotations.
"""

import gzip
import json
import lzma
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import nibabel
import numpy as np
import requests

DATA_DIRECTORY = Path(__file__).with_name("data")
OUTPUT_DIRECTORY = DATA_DIRECTORY / "format-1"
PORT = 8731
URL = f"http://127.0.0.1:{PORT}"
LABEL_NAMES = ("background", "liver", "spleen")


def send(method, route, **arguments):
    response = requests.request(method, f"{URL}{route}", **arguments)
    response.raise_for_status()
    return response


def infer(model, case_id, output="json", **params):
    return send("POST", f"/infer/{model}?image={case_id}&output={output}", files={"params": (None, json.dumps(params))})


def fetch_mask(model, case_id):
    content = gzip.decompress(infer(model, case_id, "image").content)
    return np.asarray(nibabel.Nifti1Image.from_bytes(content).dataobj)


def wait_until_idle():
    while True:
        with suppress(requests.ConnectionError):
            status = send("GET", "/info/").json()["site"]
            if status["idle"]:
                return status
        time.sleep(0.1)


def annotate_queries(case_id, client_id):
    ground_truth = np.asarray(nibabel.load(DATA_DIRECTORY / f"studies/labels/final/{case_id}.nii.gz").dataobj)
    points = {name: [] for name in LABEL_NAMES}
    for query in infer("odes", case_id).json()["questions"]:
        points[LABEL_NAMES[ground_truth[tuple(query["center"])]]].append(query["center"])
    infer("odes_clicks", case_id, client_id=client_id, **points)
    return wait_until_idle()["version"]


def run_session():
    annotate_queries("a", "first")
    infer("odes_clicks", "a", client_id="first", liver=[[1, 1, 1]])
    send("POST", "/undo?image=a", json={"client_id": "first"})
    wait_until_idle()
    send("POST", "/review/approve?image=a")

    annotate_queries("b", "second")
    send("POST", "/activelearning/odes", json={"client_id": "second"})

    fetch_mask("odes", "c")
    label = (DATA_DIRECTORY / "studies/labels/final/c.nii.gz").read_bytes()
    form = {"label": ("c.nii.gz", label), "params": (None, json.dumps({"client_id": "first"}))}
    send("PUT", "/datastore/label?image=c", files=form)
    version = wait_until_idle()["version"]

    infer("odes_clicks", "d", client_id="second", absent=["spleen"], liver=[[2, 2, 2]])
    wait_until_idle()
    send("POST", f"/review/rollback?version={version}")

    masks = {f"odes-{case_id}": fetch_mask("odes", case_id) for case_id in "abcde"}
    masks["sagtta-e"] = fetch_mask("sagtta", "e")
    np.savez_compressed(OUTPUT_DIRECTORY / "served-masks.npz", **masks)
    status = wait_until_idle()
    expected = {"version": status["version"], "running_score": status["running_score"]}
    expected["policies"] = infer("sagtta", "e").json()["policies"]
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=2, ensure_ascii=False) + "\n")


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
        command = [sys.executable, "-m", "adaptlabel", "serve", f"--studies={studies}", f"--state={state_directory}"]
        command += [f"--model={DATA_DIRECTORY / 'model'}", f"--port={PORT}"]
        with subprocess.Popen([*command, "--conf=sagtta.steps=42", "--conf=precision=float32"]) as server:
            try:
                wait_until_idle()
                run_session()
            finally:
                server.terminate()
        save_store(state_directory / "site.sqlite")
        shutil.copytree(studies / "labels", OUTPUT_DIRECTORY / "labels", dirs_exist_ok=True)
