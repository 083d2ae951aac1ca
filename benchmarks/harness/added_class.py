"""A model that lacks one class, and a simulated expert who teaches it."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from monai.bundle import ConfigParser
from scipy import ndimage

import adaptlabel
from adaptlabel import Annotations, SourceModel
from adaptlabel.evaluation.annotators import AnnotatorInput, SimulatedAnnotator
from adaptlabel.io.file_names import parse_case_id
from adaptlabel.io.labels import read_label
from adaptlabel.models.formats.bundle_config import iterate_components
from adaptlabel.ops.metrics import compute_dice
from harness.rounds import ROUND_COUNT
from harness.streams import CaseList

CLICK_COUNT = 3
INTERACTION_COUNT = 16
# The expert clicks an added class whose initial Dice is lower.
MIN_DETECTED_DICE = 50


def write_without_last_class(bundle_directory: Path, output_directory: Path) -> Path:
    """Copy the bundle in `bundle_directory` to `output_directory`, without the last channel of its output layer."""
    shutil.copytree(bundle_directory, output_directory, dirs_exist_ok=True)
    metadata_path = output_directory / "configs/metadata.json"
    metadata = json.loads(metadata_path.read_text())
    prediction_format = metadata["network_data_format"]["outputs"]["pred"]
    prediction_format["channel_def"].popitem()
    prediction_format["num_channels"] = output_count = len(prediction_format["channel_def"])
    metadata_path.write_text(json.dumps(metadata))

    config_path = output_directory / "configs/inference.json"
    config = json.loads(config_path.read_text())
    for _, component in iterate_components(config):
        if "out_channels" in component:
            component["out_channels"] = output_count
    config_path.write_text(json.dumps(config))

    weights = torch.load(output_directory / "models/model.pt", weights_only=True)
    for name, tensor in ConfigParser(config).get_parsed_content("network_def").state_dict().items():
        weights[name] = weights[name][tuple(map(slice, tensor.shape))].clone()
    torch.save(weights, output_directory / "models/model.pt")
    return output_directory


def teach_class(model: SourceModel, cases: CaseList, annotator_name: str, labels: dict[str, int]) -> list[dict]:
    """Annotate `cases` of one directory, and return the Dice of `labels` in each initial prediction of `model`.

    `annotator_name` is a strategy of `SimulatedAnnotator`. No query finds a class that was never annotated, so an
    annotator who answers queries first clicks each added class that is mostly missing.
    """
    annotator = SimulatedAnnotator(annotator_name, model.values)
    case_scores = []
    studies = cases[0][0].parent
    with adaptlabel.open_engine(model, studies, manage_label_files=False) as engine:
        for image_path, label_path in cases:
            engine.consolidate()
            loaded_scan = engine.load_scan(parse_case_id(image_path))
            ground_truth = read_label(label_path, loaded_scan.scan, labels)
            result = engine.segment_case(loaded_scan)
            case_scores.append(compute_dice(result.mask, ground_truth, labels))
            if len(case_scores) == len(cases):
                break
            ground_truth = ground_truth * np.isin(ground_truth, model.values)
            for name in model.added_classes:
                if annotator_name != "errors" and case_scores[-1][name] < MIN_DETECTED_DICE:
                    clicks = click_class(ground_truth, labels[name], loaded_scan.slice_axis)
                    result = engine.annotate_case(loaded_scan, clicks)
            for _ in range(ROUND_COUNT):
                annotator_input = AnnotatorInput(result, ground_truth, loaded_scan.slice_axis, INTERACTION_COUNT)
                result = engine.annotate_case(loaded_scan, Annotations.concatenate(annotator.annotate(annotator_input)))
    return case_scores


def click_class(ground_truth: np.ndarray, label_value: int, slice_axis: int) -> Annotations:
    """Click the deepest point of `label_value` in `ground_truth` on three evenly spaced slices along `slice_axis`."""
    is_inside = np.moveaxis(ground_truth == label_value, slice_axis, 0)
    slice_indices = np.flatnonzero(is_inside.any(axis=(1, 2)))
    fractions = (np.arange(CLICK_COUNT) + 0.5) / CLICK_COUNT
    points = []
    for slice_index in slice_indices[(fractions * len(slice_indices)).astype(int)]:
        depths = ndimage.distance_transform_edt(is_inside[slice_index])
        points.append(np.insert(np.unravel_index(depths.argmax(), depths.shape), slice_axis, slice_index))
    return Annotations.from_mask(ground_truth, np.array(points))
