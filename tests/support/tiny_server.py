"""A real server with the tiny network and short training schedules."""

import itertools
import json
import shutil

import nibabel
import numpy as np
import requests

from server_trials.forked_server import ForkedServer
from server_trials.soak import add_noise
from support.helpers import TINY_MODEL, TINY_STUDIES

SHORT_SCHEDULE = {"fine_tuning.step_count": 4, "replay.step_count": 4}
_case_numbers = itertools.count()


def copy_tiny_studies(directory):
    """Copy the scans a to e without their labels."""
    return shutil.copytree(TINY_STUDIES, directory, ignore=shutil.ignore_patterns("labels"))


def create_tiny_server(directory, studies=None, prepare=dict, **conf):
    """Return a server that is not started yet. By default it serves its own copy of the tiny scans."""
    schedule = SHORT_SCHEDULE if conf.get("learner", "odes") == "odes" else {}
    studies = studies or copy_tiny_studies(directory / "studies")
    return ForkedServer(studies, directory / "state", {"model": TINY_MODEL} | schedule | conf, prepare)


def add_case(server, case_id=None):
    """Write a scan that the server has never seen, with the anatomy of case a, and return its id."""
    case_number = next(_case_numbers)
    case_id = case_id or f"case{case_number}"
    image = add_noise(nibabel.load(TINY_STUDIES / "a.nii.gz"), seed=case_number)
    # The hidden name keeps the background worker from reading a partial file.
    nibabel.save(image, server.studies / ".new.nii.gz")
    (server.studies / ".new.nii.gz").replace(server.studies / f"{case_id}.nii.gz")
    return case_id


def read_ground_truth(case_id="a"):
    return read_voxels(TINY_STUDIES / f"labels/final/{case_id}.nii.gz")


def read_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def get_label_path(server, case_id):
    return server.studies / f"labels/final/{case_id}.nii.gz"


def read_label_file(server, case_id):
    return read_voxels(get_label_path(server, case_id))


def post_infer(server, model_name, case_id, params, **query):
    """Request only the JSON. `params` may be text, to send invalid JSON."""
    form = {"params": (None, params if isinstance(params, str) else json.dumps(params))}
    query = {"image": case_id, "output": "json"} | query
    return requests.post(f"{server.url}/infer/{model_name}", params=query, files=form)


def write_tiny_model_with_gaps(directory):
    """Copy the tiny model, with the values 3 and 7 in place of 1 and 2."""
    shutil.copytree(TINY_MODEL, directory)
    metadata_path = directory / "configs/metadata.json"
    metadata = json.loads(metadata_path.read_text())
    metadata["network_data_format"]["outputs"]["pred"]["channel_def"] = {"0": "background", "3": "liver", "7": "spleen"}
    metadata_path.write_text(json.dumps(metadata))
    return directory
