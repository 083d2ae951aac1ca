"""A copy of the tiny studies with a state directory, and a method whose training is instant and observable."""

import json
import shutil
import sqlite3
import threading
from contextlib import ExitStack, closing
from functools import cache

import nibabel
import numpy as np
import torch

from adaptlabel.data.query_patch import QueryPatch
from adaptlabel.engine.factory import create_engine
from adaptlabel.io.viewer_segmentation import ViewerSegmentation
from adaptlabel.methods.base import AdaptationResult, MethodConfig, Prediction, ReplayMethod
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.device import DeviceConfig
from support.helpers import TINY_MODEL, TINY_STUDIES, save_nifti

CPU = DeviceConfig.from_name("cpu", "float32")
SHAPE = (64, 64, 6)
# The only query patch of `ShiftingMethod`, three annotations inside it, and one outside it. All are in the air.
QUERY_PATCH = QueryPatch.from_center((2, 2, 2), patch_size=5, slice_axis=2, shape=SHAPE)
ANSWER = {"liver": [[1, 1, 2]]}
SECOND_ANSWER = {"spleen": [[3, 3, 2]]}
THIRD_ANSWER = {"liver": [[1, 3, 2]]}
CORRECTION = {"spleen": [[61, 61, 4]]}
GATE_TIMEOUT_SECONDS = 60


@cache
def load_tiny_model():
    return SourceModel(TINY_MODEL, CPU)


def write_model_variant(directory, class_names_by_value):
    """Return the tiny model with other class names or values."""
    shutil.copytree(TINY_MODEL, directory)
    path = directory / "configs/metadata.json"
    metadata = json.loads(path.read_text())
    metadata["network_data_format"]["outputs"]["pred"]["channel_def"] = {0: "background"} | class_names_by_value
    path.write_text(json.dumps(metadata))
    return SourceModel(directory, CPU)


def read_voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def load_ground_truth(case_id):
    return read_voxels(TINY_STUDIES / f"labels/final/{case_id}.nii.gz").astype(np.uint8)


def build_segmentation(mask):
    return ViewerSegmentation(mask, *np.zeros((4, *mask.shape), bool))


class Gate:
    """Holds a thread in `pass_through` from `close` until `open`."""

    def __init__(self):
        self._is_open = threading.Event()
        self._is_reached = threading.Event()
        self.open()

    def open(self):
        self._is_open.set()

    def close(self):
        self._is_reached.clear()
        self._is_open.clear()

    def pass_through(self):
        self._is_reached.set()
        assert self._is_open.wait(GATE_TIMEOUT_SECONDS)

    def wait_until_reached(self):
        assert self._is_reached.wait(GATE_TIMEOUT_SECONDS)


class ShiftingMethod(ReplayMethod):
    """Shifts the source model's mask by one column for each learned point and each consolidation."""

    name = "odes"

    def __init__(self, model):
        super().__init__(model, MethodConfig())
        self.adaptation_gate = Gate()
        self.consolidation_gate = Gate()

    def predict(self, case, shared_state):
        shift = sum(int(tensor) for tensor in (case.case_state or shared_state).values())
        logits = self.model.create_network().forward_with_volume_statistics(case.volume.slices)
        return Prediction(ClassMaps(logits.roll(shift, dims=3)))

    def select_queries(self, case, prediction, shared_state, query_count):
        return [QUERY_PATCH]

    def adapt(self, case, prediction, base_state):
        case.progress_callback(1, 4)
        self.adaptation_gate.pass_through()
        case.progress_callback(2, 4)
        point_count = torch.tensor(len(case.annotations) + len(case.annotations.absent))
        shared_state = {**base_state, "point_count": base_state.get("point_count", 0) + point_count}
        return AdaptationResult(shared_state, shared_state)

    def consolidate(self, shared_state, replay_buffer, yield_to_requests):
        self.consolidation_gate.pass_through()
        yield_to_requests()
        return {**shared_state, "consolidation_count": shared_state.get("consolidation_count", torch.tensor(0)) + 1}


class Workspace:
    """Cases a, b and c without labels under `directory`. It closes the engines that it opens."""

    def __init__(self, directory):
        self.studies = directory / "studies"
        self.state_directory = directory / "state"
        self.database_path = self.state_directory / "site.sqlite"
        self.studies.mkdir(parents=True)
        for case_id in "abc":
            self.copy_scan(case_id, case_id)
        self._engines = ExitStack()

    def open_engine(self, model=None, *, method=None, **options):
        """Close the previous engine, as a restart does, and open a new one."""
        self.close()
        method = method or ShiftingMethod(model or load_tiny_model())
        return self._engines.enter_context(create_engine(method, str(self.studies), self.state_directory, **options))

    def close(self):
        self._engines.close()

    def copy_scan(self, source_case_id, case_id):
        shutil.copyfile(TINY_STUDIES / f"{source_case_id}.nii.gz", self.get_scan_path(case_id))

    def get_scan_path(self, case_id):
        return self.studies / f"{case_id}.nii.gz"

    def get_label_path(self, case_id):
        return self.studies / f"labels/final/{case_id}.nii.gz"

    def write_label(self, case_id, mask):
        return save_nifti(self.get_label_path(case_id), mask, nibabel.load(self.get_scan_path(case_id)).affine)

    def list_replaced_labels(self):
        return sorted(path for path in self.studies.glob("labels/replaced/**/*") if path.is_file())

    def execute_sql(self, query, *parameters):
        with closing(sqlite3.connect(self.database_path, isolation_level=None)) as connection:
            return connection.execute(query, parameters).fetchall()

    def dump_database(self):
        with closing(sqlite3.connect(self.database_path)) as connection:
            return list(connection.iterdump())


def get_status(engine, case_id):
    return engine.worklist.get_case(case_id).status


def list_training_set(engine):
    """Return the number of annotated points that each case in the training set has, by case id."""
    case_ids = {engine.load_scan(name).scan.fingerprint: name for name in engine.scan_source.list_case_ids()}
    replay_buffer = engine.get_replay_buffer()
    cases = [replay_buffer.load_case(index)[0] for index in range(len(replay_buffer))]
    return {case_ids[case.fingerprint]: len(case.annotations) for case in cases}
