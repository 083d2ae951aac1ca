"""The loss and the update of each one-step method, against the papers' formulas on a plain PyTorch network."""

import itertools
import math
from functools import cache

import numpy as np
import pytest
import torch
from skimage import measure
from torch import nn
from torch.distributions import Categorical

from adaptlabel.methods.norm_adaptation import AdamState, run_adam_step
from adaptlabel.methods.registry import create_method
from adaptlabel.models.network import NetworkRunner
from adaptlabel.utils.errors import InputError
from support.method_references import (
    compute_flat_gradient,
    compute_point_cross_entropy,
    compute_relative_error,
    flatten_tensors,
    get_norm_parameters,
    load_reference_network,
    load_tiny_case,
    load_tiny_model,
)

LEARNING_RATE = 0.01
CASE_IDS = "ab"


def split_windows(probabilities, size):
    """Return shape (D, C, window count, size²)."""
    return probabilities.unfold(2, size, size).unfold(3, size, size).flatten(4).flatten(2, 3)


def compute_tent_reference(probabilities, case):
    return Categorical(probabilities.movedim(1, -1)).entropy().mean()


def compute_ftta_reference(probabilities, case):
    windows = split_windows(probabilities, 9)
    contour = (windows.amax(3) - windows.amin(3)).square().sum(1).sqrt().mean()
    cells = split_windows(probabilities, 4).amax(3)
    nuclear_norm = torch.linalg.matrix_norm(cells, "nuc").mean() * 64 / math.sqrt(cells.shape[2])
    return contour - 0.001 * nuclear_norm


def compute_ttas_reference(probabilities, case):
    slice_count, class_count, height, width = probabilities.shape
    coordinates, class_indices = case.get_annotated_points()
    class_weights = torch.tensor([0.1, 0.9, 0.9]).view(3, 1, 1)
    entropy = (class_weights * torch.special.entr(probabilities)).sum(1).mean()

    fractions = probabilities.mean((2, 3))
    prior = torch.zeros(slice_count, class_count).double()
    positions = torch.cartesian_prod(torch.arange(height), torch.arange(width)).double()
    squared_distances = []
    for class_index in (1, 2):
        slice_indices = coordinates[class_indices == class_index, 0].long().unique()
        prior[slice_indices, class_index] = fractions[slice_indices, class_index].median().item()
        masses = probabilities[slice_indices, class_index].flatten(1)
        centroids = masses @ positions / masses.sum(1, keepdim=True)
        squared_distances.append((centroids - centroids.mean(0).detach()).square().sum(1))
    prior[:, 0] = 1 - prior.sum(1)
    divergence = (fractions * ((fractions + 1e-6).log() - (prior + 1e-6).log())).sum() / slice_count
    return entropy + divergence + 1e-4 * torch.cat(squared_distances).mean()


def compute_sattca_reference(probabilities, case):
    coordinates, class_indices = case.get_annotated_points()
    spacing = case.volume.spacing
    predicted = probabilities.argmax(1).numpy()
    voxel_indices = np.moveaxis(np.indices(predicted.shape), 0, -1)
    class_losses = []
    for class_index in (1, 2):
        regions = measure.regionprops(measure.label(predicted == class_index, connectivity=1))
        extent = min(max(regions, key=lambda region: region.area).image.shape * spacing)
        diameter = max(1, min(int(0.8 * extent), int(0.02 * extent**2)))
        center = np.quantile(coordinates[class_indices == class_index].numpy(), 0.5, axis=0, method="lower")
        is_inside = np.linalg.norm((voxel_indices - center) * spacing, axis=-1) <= diameter / 2
        inside = probabilities[:, class_index][torch.from_numpy(is_inside)]
        class_losses.append(1 - 2 * inside.mean() / (inside.mean() + 1) - 0.5 * inside.log().mean())
    return sum(class_losses) / 2


def compute_odes_reference(probabilities, case):
    pair_losses = [
        -current.gather(0, following.argmax(0, keepdim=True)).log().mean()
        for current, following in itertools.pairwise(probabilities)
    ]
    return compute_point_cross_entropy(probabilities, case) + 0.1 * sum(pair_losses) / len(pair_losses)


REFERENCE_LOSSES = {
    "tent": compute_tent_reference,
    "ftta": compute_ftta_reference,
    "ttas": compute_ttas_reference,
    "sattca": compute_sattca_reference,
    "odes-paper": compute_odes_reference,
}
for_each_method = pytest.mark.parametrize("method_name", REFERENCE_LOSSES)


@cache
def run_reference_adam(method_name):
    """Return the parameter names, the first case's gradient, and the change of the parameters over both cases."""
    network = load_reference_network()
    parameters = get_norm_parameters(network)
    initial_values = flatten_tensors(parameters, parameters)
    values = initial_values
    first_moment = second_moment = 0
    gradients = []
    for step, case in enumerate(map(load_tiny_case, CASE_IDS), start=1):
        loss = REFERENCE_LOSSES[method_name](network(case.volume.slices.double()).softmax(1), case)
        gradients.append(compute_flat_gradient(loss, parameters))
        first_moment = 0.9 * first_moment + 0.1 * gradients[-1]
        second_moment = 0.999 * second_moment + 0.001 * gradients[-1] ** 2
        direction = first_moment / (1 - 0.9**step) / ((second_moment / (1 - 0.999**step)).sqrt() + 1e-8)
        values = values - LEARNING_RATE * direction
        nn.utils.vector_to_parameters(values, parameters.values())
    return list(parameters), gradients[0], values - initial_values


@cache
def run_method(method_name):
    """Return the state after each case."""
    method = create_method(method_name, load_tiny_model(), {"rate": LEARNING_RATE})
    shared_state = {}
    states = []
    for case in map(load_tiny_case, CASE_IDS):
        shared_state = method.adapt(case, method.predict(case, shared_state), shared_state).shared_state
        states.append(AdamState.from_tensors(shared_state))
    return states


@for_each_method
def test_loss_matches_reference(method_name):
    case = load_tiny_case("a")
    logits = load_reference_network()(case.volume.slices.double()).detach()

    loss = create_method(method_name, load_tiny_model(), {}).compute_loss(logits.float(), case)

    assert float(loss) == pytest.approx(float(REFERENCE_LOSSES[method_name](logits.softmax(1), case)), rel=1e-4)


@for_each_method
def test_gradient_matches_reference(method_name):
    names, expected_gradient, _ = run_reference_adam(method_name)

    gradient = flatten_tensors(run_method(method_name)[0].first_moments, names) / 0.1

    assert compute_relative_error(gradient, expected_gradient) < 1e-3


@for_each_method
def test_two_updates_match_reference(method_name):
    names, _, expected_change = run_reference_adam(method_name)

    weights = flatten_tensors(run_method(method_name)[1].weights, names)

    change = weights - flatten_tensors(load_tiny_model().source_weights, names)
    assert compute_relative_error(change, expected_change) < 1e-2


@for_each_method
def test_only_norm_layers_are_trained(method_name):
    assert set(run_method(method_name)[1].weights) == set(get_norm_parameters(load_reference_network()))


def test_prediction_uses_adapted_weights_with_volume_statistics():
    state = run_method("tent")[1]
    case = load_tiny_case("c")
    network = load_reference_network()
    network.load_state_dict(state.weights, strict=False)

    logits = create_method("tent", load_tiny_model(), {}).predict(case, state.to_tensors()).logits[:]

    assert compute_relative_error(logits, network(case.volume.slices.double()).detach()) < 1e-4


@pytest.mark.parametrize("method_name", ["sattca", "odes-paper"])
def test_unannotated_case_changes_nothing(method_name):
    method = create_method(method_name, load_tiny_model(), {})
    case = load_tiny_case("a", annotated=False)

    assert method.adapt(case, method.predict(case, {}), {}).shared_state == {}


def test_network_without_norm_layers_is_refused(monkeypatch):
    model = load_tiny_model()
    network = NetworkRunner(nn.Conv2d(1, 3, 1).requires_grad_(False), model.device)
    monkeypatch.setattr(model, "create_network", lambda weights: network)
    method = create_method("tent", model, {})
    case = load_tiny_case("a")

    with pytest.raises(InputError, match="normalization layers"):
        method.adapt(case, method.predict(case, {}), {})


def test_unused_parameter_keeps_its_value():
    parameters = {"used": torch.ones(1, requires_grad=True), "unused": torch.ones(1, requires_grad=True)}

    state = run_adam_step(parameters, parameters["used"].sum(), AdamState(), learning_rate=0.25)

    assert {name: weight.item() for name, weight in state.weights.items()} == {"used": 0.75, "unused": 1}


def test_state_keeps_stored_keys():
    weights = {"scale": torch.ones(1)}

    tensors = AdamState(weights, weights, weights, 3).to_tensors()

    assert set(tensors) == {"steps", "weights/scale", "exp_avg/scale", "exp_avg_sq/scale"}
