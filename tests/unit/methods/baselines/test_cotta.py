import pytest
import torch

from adaptlabel.methods.base import Prediction
from adaptlabel.methods.baselines.cotta import CottaState, restore_weights
from adaptlabel.methods.registry import create_method
from adaptlabel.ops.compact_maps import ClassMaps
from support.method_references import (
    compute_flat_gradient,
    compute_relative_error,
    create_generator,
    flatten_tensors,
    load_reference_network,
    load_tiny_case,
    load_tiny_model,
)

SETTINGS = {"rate": 0.01, "momentum": 0.75, "restore": 0}
TEACHER_LOGITS = torch.randn(6, 3, 64, 64, generator=create_generator())


def adapt_once(shared_state=None, **settings):
    method = create_method("cotta", load_tiny_model(), SETTINGS | settings)
    result = method.adapt(load_tiny_case("a"), Prediction(ClassMaps(TEACHER_LOGITS)), shared_state or {})
    return CottaState.from_tensors(result.shared_state)


def predict_logits(state, **settings):
    method = create_method("cotta", load_tiny_model(), settings)
    return method.predict(load_tiny_case("a"), state.to_tensors()).logits[:]


@pytest.fixture(scope="module")
def names():
    return [name for name, _ in load_reference_network().named_parameters()]


@pytest.fixture(scope="module")
def source_weights(names):
    return flatten_tensors(load_tiny_model().source_weights, names)


@pytest.fixture(scope="module")
def expected_gradient():
    network = load_reference_network()
    log_probabilities = network(load_tiny_case("a").volume.slices.double()).log_softmax(1)
    loss = -(TEACHER_LOGITS.softmax(1) * log_probabilities).sum(1).mean()
    return compute_flat_gradient(loss, dict(network.named_parameters()))


@pytest.fixture(scope="module")
def state():
    return adapt_once()


def test_gradient_matches_soft_cross_entropy(state, names, expected_gradient):
    gradient = flatten_tensors(state.student.first_moments, names) / 0.1

    assert compute_relative_error(gradient, expected_gradient) < 1e-3


def test_student_descends_gradient(state, names, source_weights, expected_gradient):
    change = flatten_tensors(state.student.weights, names) - source_weights

    # A bias in front of batch norm has no gradient but rounding noise.
    has_gradient = expected_gradient.abs() > 1e-5
    assert compute_relative_error(change[has_gradient], -0.01 * expected_gradient[has_gradient].sign()) < 1e-2


def test_teacher_is_moving_average(state, names, source_weights):
    next_state = adapt_once(state.to_tensors())

    first_student = flatten_tensors(state.student.weights, names)
    second_student = flatten_tensors(next_state.student.weights, names)
    expected = 0.75 * (0.75 * source_weights + 0.25 * first_student) + 0.25 * second_student
    assert torch.allclose(flatten_tensors(next_state.teacher_weights, names), expected, atol=1e-6)


def test_full_restoration_resets_student(names, source_weights):
    assert flatten_tensors(adapt_once(restore=1).student.weights, names).equal(source_weights)


def test_restoration_follows_probability():
    restored = restore_weights({"w": torch.zeros(100_000)}, {"w": torch.ones(100_000)}, 0.01, create_generator())

    assert float(restored["w"].mean()) == pytest.approx(0.01, abs=0.001)


def test_confident_scan_gets_teacher_prediction(state):
    teacher = load_reference_network()
    teacher.load_state_dict(state.teacher_weights, strict=False)

    logits = predict_logits(state, confidence=0)

    assert compute_relative_error(logits, teacher(load_tiny_case("a").volume.slices.double()).detach()) < 1e-4


def test_uncertain_scan_is_augmented(state):
    probabilities = predict_logits(state, confidence=1, views=2).softmax(1)

    assert compute_relative_error(probabilities, predict_logits(state, confidence=0).softmax(1)) > 1e-3


def test_average_of_unaugmented_views_is_teacher_prediction(state):
    probabilities = predict_logits(state, confidence=1, views=2, noise_std=0, jitter_magnitude=0).exp()

    assert torch.allclose(probabilities, predict_logits(state, confidence=0).softmax(1), atol=1e-5)
