import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from adaptlabel.methods.domain_shift import Gaussian
from adaptlabel.methods.sagtta import losses
from adaptlabel.methods.sagtta.config import SagttaConfig
from adaptlabel.methods.sagtta.objective import PolicyObjective
from adaptlabel.methods.sagtta.policy import Operation, Parameter, SubPolicy
from adaptlabel.methods.sagtta.predictor import FrozenPredictor, find_eligible_slices
from adaptlabel.methods.sagtta.saliency_loss import compute_saliency_loss
from adaptlabel.methods.sagtta.transforms import DIHEDRAL_TRANSFORMS, adjust_gamma
from adaptlabel.models.network import NetworkRunner
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.ops.losses import compute_nuclear_norm
from adaptlabel.ops.saliency import compute_integrated_gradients
from support.method_references import create_generator, load_tiny_case, load_tiny_model

UNIFORM = torch.full((1, 2, 8, 8), 0.5)
HALVES = torch.eye(2)[:, None, :, None].expand(2, 256, 2, 128).reshape(1, 2, 256, 256)
SHIFTED_LAYER = losses.LayerStatistics(
    stored=Gaussian(torch.zeros(2), torch.ones(2)), measured=Gaussian(torch.tensor([2.0, 0]), torch.ones(2))
)
ENTROPY_ONLY = {"alpha": 0, "sureness": 0, "divergence": 0}
IMAGE = 3 * torch.rand(1, 1, 10, 12, generator=create_generator()).double()


def create_threshold_network(weights, biases):
    layer = nn.Conv2d(1, 2, 1)
    layer.weight.data = torch.tensor(weights).view(2, 1, 1, 1)
    layer.bias.data = torch.tensor(biases)
    return NetworkRunner(layer, DeviceConfig.from_name("cpu", "float32"))


@pytest.fixture(scope="module")
def smooth_network():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 6, 3, padding=1), nn.GELU(), nn.Conv2d(6, 3, 3, padding=1)).double()


@pytest.mark.parametrize(
    ("compute_term", "argument", "expected"),
    [
        (losses.compute_entropy_loss, UNIFORM, math.log(2)),
        (losses.compute_class_marginal_loss, UNIFORM, -math.log(2)),
        (compute_nuclear_norm, HALVES, 2 * 2048**0.5),
        (losses.compute_statistics_loss, [SHIFTED_LAYER], 2),
        (losses.compute_divergence_loss, [SHIFTED_LAYER] * 3, math.log(3)),
        (compute_saliency_loss, torch.tensor([[1.0, 0], [0, 2], [3, 3]]), 2 * 0.5**0.5 / 3),
        (compute_saliency_loss, torch.ones(1, 4), 0),
    ],
)
def test_term_matches_formula(compute_term, argument, expected):
    assert float(compute_term(argument)) == pytest.approx(expected)


@pytest.mark.parametrize(("probabilities", "expected"), [(HALVES, 1), (UNIFORM, 0.5), (0 * UNIFORM, 0)])
def test_foreground_confidence(probabilities, expected):
    assert float(losses.compute_foreground_confidence(probabilities)) == pytest.approx(expected, abs=1e-3)


def test_objective_adds_weighted_terms():
    predictor = FrozenPredictor(create_threshold_network([0.0, 0], [0.0, 0]), torch.ones(1, 1, 256, 256))
    config = SagttaConfig.parse({"alpha": -0.01, "sureness": 0.2, "marginal": 0.3})

    loss = PolicyObjective(predictor, config).compute_loss(SubPolicy.create_identity(), create_generator())

    # Every probability is 0.5, so the 4096 x 2 matrix has the single singular value √2048.
    assert float(loss) == pytest.approx(math.log(2) - 0.01 * 2048**0.5 - 0.2 * 0.5 - 0.3 * math.log(2), abs=1e-4)


@pytest.mark.parametrize(("step_count", "tolerance"), [(2, 0.1), (32, 1e-3)])
def test_integrated_gradients_are_complete(smooth_network, step_count, tolerance):
    maps = compute_integrated_gradients(smooth_network, IMAGE, torch.eye(3), step_count=step_count)

    baseline = torch.full_like(IMAGE, IMAGE.min())
    expected = (smooth_network(IMAGE).softmax(1) - smooth_network(baseline).softmax(1)).sum((0, 2, 3))
    assert (maps.flatten(1).sum(1) - expected).abs().max() < tolerance * expected.abs().max()


@pytest.fixture
def compute_gamma_saliency(smooth_network):
    def compute_loss(theta):
        maps = compute_integrated_gradients(smooth_network, adjust_gamma(IMAGE, theta), torch.eye(3)[1:])
        return compute_saliency_loss(maps)

    return compute_loss


def test_saliency_gradient_is_not_zero(compute_gamma_saliency):
    theta = torch.tensor([0.3]).double().requires_grad_()

    assert torch.autograd.grad(compute_gamma_saliency(theta), theta)[0].abs() > 1e-3


def test_saliency_gradient_matches_finite_differences(compute_gamma_saliency):
    assert torch.autograd.gradcheck(compute_gamma_saliency, torch.tensor([0.3]).double().requires_grad_())


@pytest.fixture(scope="module")
def saliency_slopes():
    """The slope of the saliency term in gamma: as the search estimates it, and from two values of the loss."""
    predictor = FrozenPredictor(load_tiny_model().create_network(), load_tiny_case("a").volume.slices[3:4])
    without_term = PolicyObjective(predictor, SagttaConfig.parse(ENTROPY_ONLY))
    with_term = PolicyObjective(predictor, SagttaConfig.parse(ENTROPY_ONLY | {"beta": 1}))
    policy = SubPolicy((Operation.GAMMA,), SubPolicy.create_identity().values)

    def compute_term(gamma_shift):
        values = policy.values.clone()
        values[0, Parameter.GAMMA] += gamma_shift
        shifted_policy = replace(policy, values=values)
        loss = with_term.compute_loss(shifted_policy, create_generator())
        return float(loss - without_term.compute_loss(shifted_policy, create_generator()))

    gradient = with_term.compute_gradient(policy, 8, create_generator())
    gradient -= without_term.compute_gradient(policy, 8, create_generator())
    return float(gradient[0, Parameter.GAMMA]), (compute_term(0.05) - compute_term(-0.05)) / 0.1


def test_saliency_term_affects_search(saliency_slopes):
    assert abs(saliency_slopes[0]) > 1e-3


def test_search_follows_saliency_slope(saliency_slopes):
    estimated_slope, expected_slope = saliency_slopes

    assert estimated_slope == pytest.approx(expected_slope, rel=0.05)


@pytest.mark.parametrize(("settings", "erasing_wins"), [({}, False), ({"sureness": 0}, True)])
def test_confidence_term_prevents_erasure(settings, erasing_wins):
    slices = torch.zeros(2, 1, 32, 32)
    slices[..., 8:16, 8:16] = 1
    predictor = FrozenPredictor(create_threshold_network([0.0, 12], [0.0, -11]), slices)
    objective = PolicyObjective(predictor, SagttaConfig.parse(settings))
    erasing_policy = SubPolicy((Operation.BRIGHTNESS,), torch.tensor([[0, 1, 0, -1, 0, 0, 0], [0.0] * 7]))

    erasing_loss = objective.compute_loss(erasing_policy, create_generator())

    assert bool(erasing_loss < objective.compute_loss(SubPolicy.create_identity(), create_generator())) == erasing_wins


def test_pixelwise_network_tolerates_all_transforms():
    predictor = FrozenPredictor(create_threshold_network([-1.0, 1], [0.0, 0]), load_tiny_case("a").volume.slices)

    assert predictor.find_tolerated_transforms(create_generator()) == list(DIHEDRAL_TRANSFORMS)


def test_empty_prediction_tolerates_only_identity():
    predictor = FrozenPredictor(create_threshold_network([0.0, 0], [1.0, 0]), load_tiny_case("a").volume.slices)

    assert predictor.find_tolerated_transforms(create_generator()) == [DIHEDRAL_TRANSFORMS[0]]


def test_empty_slices_are_not_eligible():
    slices = torch.rand(3, 1, 16, 16, generator=create_generator()) * torch.tensor([0, 1, 0]).view(3, 1, 1, 1)

    assert find_eligible_slices(slices).tolist() == [1]
