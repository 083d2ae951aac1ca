"""The updates of RIPU and of full supervision, against optimizers that are written out."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from monai.losses import DiceCELoss
from torch import nn

from adaptlabel.data.annotations import Annotations
from adaptlabel.methods.baselines.ripu import RipuState
from adaptlabel.methods.registry import create_method
from adaptlabel.training.dataset import SliceDataset
from support.helpers import TINY_STUDIES
from support.method_references import (
    ListReplayBuffer,
    compute_flat_gradient,
    compute_point_cross_entropy,
    compute_relative_error,
    flatten_tensors,
    load_ground_truth,
    load_reference_network,
    load_tiny_case,
    load_tiny_model,
)

# A batch of all six slices makes the update independent of the random draws. A round has three steps.
RIPU_SETTINGS = {"steps": 45, "rate": 0.01, "batch_size": 6}


def consolidate(method_name, settings, shared_state):
    method = create_method(method_name, load_tiny_model(), settings)
    replay_buffer = ListReplayBuffer([(load_tiny_case("a"), load_ground_truth("a"))])
    return method.consolidate(shared_state, replay_buffer, lambda: None)


@pytest.fixture
def labeled_batch(monkeypatch):
    """Replace the randomly augmented training batches by the slices of case b."""
    volume = load_tiny_case("b").volume
    class_indices = volume.resample_mask_to_network(load_ground_truth("b")).long()
    monkeypatch.setattr(SliceDataset, "sample_batch", lambda *arguments, **keywords: (volume.slices, class_indices))
    return volume.slices.double(), class_indices


def run_reference_ripu(first_step, source_batch=None):
    case = load_tiny_case("a")
    network = load_reference_network().eval()
    convolutions = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d)]
    velocities = {}
    for step in range(first_step, first_step + 3):
        probabilities = network(case.volume.slices.double()).softmax(1)
        loss = compute_point_cross_entropy(probabilities, case) - (1 - probabilities[probabilities < 0.05]).log().mean()
        if source_batch:
            source_slices, class_indices = source_batch
            loss = loss - network(source_slices).log_softmax(1).gather(1, class_indices[:, None]).mean()
        network.zero_grad()
        loss.backward()
        for layer in convolutions:
            learning_rate = 0.01 * (1 - step / 45) ** 0.9 * (10 if layer is convolutions[-1] else 1)
            for parameter in layer.parameters():
                velocities[parameter] = 0.9 * velocities.get(parameter, 0) + parameter.grad + 5e-4 * parameter.data
                parameter.data -= learning_rate * velocities[parameter]
    return network.state_dict()


def compute_update_error(weights, expected_weights):
    names = list(weights)
    source_weights = flatten_tensors(load_tiny_model().source_weights, names)
    change = flatten_tensors(weights, names) - source_weights
    return compute_relative_error(change, flatten_tensors(expected_weights, names) - source_weights)


@pytest.mark.parametrize("first_step", [0, 9])
def test_source_free_ripu_update_matches_reference(first_step):
    shared_state = consolidate("ripu-sf", RIPU_SETTINGS, RipuState({}, first_step).to_tensors())

    assert compute_update_error(RipuState.from_tensors(shared_state).weights, run_reference_ripu(first_step)) < 2e-3


def test_ripu_update_matches_reference(labeled_batch):
    shared_state = consolidate("ripu", RIPU_SETTINGS | {"source_studies": TINY_STUDIES, "source_cases": "b"}, {})

    expected_weights = run_reference_ripu(0, labeled_batch)
    assert compute_update_error(RipuState.from_tensors(shared_state).weights, expected_weights) < 2e-3


def test_ripu_queries_new_pixels_each_round():
    method = create_method("ripu-sf", load_tiny_model(), {"b": 5})
    case = load_tiny_case("a", annotated=False)
    prediction = method.predict(case, {})
    first_points = np.array([patch.center for patch in method.select_queries(case, prediction, {}, 16)])
    annotated_case = replace(case, annotations=Annotations.from_mask(load_ground_truth("a"), first_points))

    second_points = np.array([patch.center for patch in method.select_queries(annotated_case, prediction, {}, 16)])

    assert len(np.unique([*first_points, *second_points], axis=0)) == 2 * 6 * round(0.01 * 64 * 64)


def test_full_supervision_update_matches_reference(labeled_batch):
    slices, class_indices = labeled_batch
    network = load_reference_network()
    parameters = dict(network.named_parameters())
    compute_loss = DiceCELoss(
        include_background=False, to_onehot_y=True, softmax=True, batch=True, smooth_nr=1, smooth_dr=1
    )
    gradient = compute_flat_gradient(compute_loss(network(slices), class_indices[:, None]), parameters)
    source_weights = flatten_tensors(parameters, parameters)
    # The one-cycle schedule starts at a 25th of the rate, and AdamW's first step is the gradient's sign.
    expected_change = -0.25 / 25 * (gradient.sign() + 0.05 * source_weights)

    weights = consolidate("full", {"steps": 1, "rate": 0.25}, {})

    change = flatten_tensors(weights, parameters) - source_weights
    has_gradient = gradient.abs() > 1e-5
    assert compute_relative_error(change[has_gradient], expected_change[has_gradient]) < 2e-3


def test_full_supervision_never_paints_ground_truth():
    mask = np.zeros((64, 64, 6), np.uint8)

    served_mask = create_method("full", load_tiny_model(), {}).apply_annotations(mask, load_tiny_case("a").annotations)

    assert not served_mask.any()


@pytest.mark.parametrize("method_name", ["ripu-sf", "full"])
def test_missing_scans_leave_state_unchanged(method_name):
    method = create_method(method_name, load_tiny_model(), {})

    assert method.consolidate({}, ListReplayBuffer([None]), lambda: None) == {}


@pytest.mark.parametrize(("method_name", "uses_volume_statistics"), [("source", False), ("bn", True)])
def test_control_matches_plain_network(method_name, uses_volume_statistics):
    case = load_tiny_case("a")
    network = load_reference_network().train(uses_volume_statistics)

    logits = create_method(method_name, load_tiny_model(), {}).predict(case, {}).logits[:]

    assert torch.allclose(logits.double(), network(case.volume.slices.double()), atol=1e-3)
