import numpy as np
import pytest
from monai.transforms import LoadImage

import adaptlabel
from support.batches import SHORT_SCHEDULE, copy_tiny_studies, read_tiny_label, read_voxels
from support.helpers import TINY_MODEL, TINY_STUDIES, annotate_queries

SCAN_PATH = TINY_STUDIES / "a.nii.gz"


@pytest.fixture(scope="module")
def tiny_model():
    return adaptlabel.load_model(TINY_MODEL, device="cpu")


@pytest.fixture(scope="module")
def expected_mask(tiny_model):
    with adaptlabel.open_engine(tiny_model, str(TINY_STUDIES), manage_label_files=False) as engine:
        return engine.segment_case("a").mask


@pytest.mark.parametrize(
    "convert_path", [lambda path: path, adaptlabel.read_scan, LoadImage(ensure_channel_first=True)]
)
def test_scan_in_any_form_gives_same_mask(tiny_model, expected_mask, convert_path):
    with adaptlabel.open_engine(tiny_model) as engine:
        assert np.array_equal(engine.segment_case(convert_path(SCAN_PATH)).mask, expected_mask)


def test_batch_gives_engine_mask(expected_mask, tmp_path):
    [case] = adaptlabel.segment_files(str(SCAN_PATH), str(TINY_MODEL), str(tmp_path)).cases

    assert np.array_equal(read_voxels(case.path), expected_mask)


def test_array_of_points_annotates_tensor(tiny_model):
    tensor = LoadImage()(SCAN_PATH)

    with adaptlabel.open_engine(tiny_model, settings=SHORT_SCHEDULE) as engine:
        result = engine.annotate_case(tensor, {"spleen": np.array([[2, 3, 4]])})

    assert result.mask[2, 3, 4] == tiny_model.labels["spleen"]


def test_open_engine_is_exported(tiny_model, tmp_path):
    studies = copy_tiny_studies(tmp_path / "studies", "a")
    with adaptlabel.open_engine(tiny_model, studies, settings=SHORT_SCHEDULE) as engine:
        engine.annotate_case("a", annotate_queries(engine.segment_case("a"), read_tiny_label("a")))

        result = adaptlabel.export_model(engine, str(tmp_path / "export"))

    assert adaptlabel.load_model(result.output_directory).fingerprint != tiny_model.fingerprint


def test_reopened_engine_keeps_classes(tmp_path):
    adaptlabel.open_engine(adaptlabel.load_model(TINY_MODEL, classes="spleen"), state_directory=tmp_path).close()

    with adaptlabel.reopen_engine(tmp_path) as engine:
        assert list(engine.model.labels) == ["spleen"]


def test_simulation_takes_path_pairs(tiny_model, tmp_path):
    pair = (str(SCAN_PATH), TINY_STUDIES / "labels/final/a.nii.gz")

    sweep = adaptlabel.simulate(tiny_model, TINY_STUDIES, tmp_path, methods="source", cases=["b", pair])

    assert [case.case_id for case in sweep.results[0].cases] == ["b", "a"]


@pytest.mark.parametrize(
    ("function_name", "arguments", "message"),
    [
        ("load_model", {"model": 3}, "model must be .* got 3"),
        ("load_model", {"model": "brain"}, "Unknown model 'brain'"),
        ("load_model", {"model": TINY_MODEL, "device": "tpu"}, "Unknown device 'tpu'"),
        ("open_engine", {"model": TINY_MODEL, "method": "best"}, "Unknown method 'best'"),
        ("open_engine", {"model": TINY_MODEL, "studies": 3}, "studies must be a path, got 3"),
        ("open_engine", {"model": TINY_MODEL, "studies": "missing"}, "missing"),
        ("open_engine", {"model": TINY_MODEL, "settings": ["seed"]}, r"settings must map .* got \['seed'\]"),
        ("open_engine", {"model": TINY_MODEL, "settings": {"seed": -1}}, "'seed' cannot be -1"),
        ("reopen_engine", {"state_directory": "missing"}, "missing"),
        ("segment_files", {"inputs": [], "model": TINY_MODEL, "output_directory": "masks"}, "inputs is empty"),
        ("segment_files", {"inputs": SCAN_PATH, "model": TINY_MODEL, "output_directory": None}, "output_directory"),
        ("simulate", {"model": TINY_MODEL, "studies": None, "output_directory": "trial"}, "studies is None"),
        (
            "simulate",
            {"model": TINY_MODEL, "studies": TINY_STUDIES, "output_directory": "trial", "round_count": 0},
            "'round_count' cannot be 0",
        ),
        ("export_model", {"engine": None, "output_directory": "export"}, "engine must be .* got None"),
    ],
)
def test_invalid_argument_is_named(function_name, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    with pytest.raises(adaptlabel.InputError, match=message):
        getattr(adaptlabel, function_name)(**arguments)
