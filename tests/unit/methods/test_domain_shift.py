import math

import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence

from adaptlabel.methods.domain_shift import (
    Gaussian,
    compute_gaussian_kl,
    compute_relative_entropy,
    compute_slice_shifts,
    sample_view_matrices,
)
from adaptlabel.transforms.spatial import AffineTransform2D, compute_slice_centers
from support.method_references import create_generator, load_reference_network, load_tiny_case, load_tiny_model

REFERENCE_DISTANCES = {
    "kl": kl_divergence,
    "reverse-kl": lambda source, target: kl_divergence(target, source),
    "l1": lambda source, target: (source.mean - target.mean).abs(),
    "l2": lambda source, target: (source.mean - target.mean) ** 2,
}


def compute_reference_shift(views, distance, layer_count):
    network = load_reference_network()
    layer_distances = []

    def record_distance(norm, inputs):
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        source = Normal(norm.running_mean, (norm.running_var + norm.eps).sqrt())
        target = Normal(mean, (variance + norm.eps).sqrt())
        layer_distances.append(REFERENCE_DISTANCES[distance](source, target).sum().item())

    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.register_forward_pre_hook(record_distance)
    network(views.double())
    return sum(layer_distances[-layer_count:])


def test_gaussian_kl_matches_formula():
    narrow = Gaussian(torch.tensor(0.0), torch.tensor(1.0))
    wide = Gaussian(torch.tensor(1.0), torch.tensor(4.0))

    divergences = [float(compute_gaussian_kl(narrow, wide)), float(compute_gaussian_kl(wide, narrow))]

    assert divergences == pytest.approx([math.log(2) + 2 / 8 - 0.5, -math.log(2) + 5 / 2 - 0.5])


@pytest.mark.parametrize("batch_pixels", [1, 1 << 30])
@pytest.mark.parametrize(("distance", "layer_count"), [("kl", 0), ("reverse-kl", 3), ("l1", 0), ("l2", 2)])
def test_shifts_match_loop_over_slices(distance, layer_count, batch_pixels):
    slices = load_tiny_case("a").volume.slices[:3]
    expected = []
    for image, matrices in zip(slices, sample_view_matrices(3, 4, create_generator()), strict=True):
        copies = image.expand(4, -1, -1, -1)
        views = AffineTransform2D(matrices, compute_slice_centers(copies), image.shape[1:])(copies)
        expected.append(compute_reference_shift(views, distance, layer_count))
    network = load_tiny_model().create_network()
    network.batch_pixels = batch_pixels

    shifts = compute_slice_shifts(
        network, slices, create_generator(), view_count=4, distance=distance, layer_count=layer_count
    )

    assert shifts.tolist() == pytest.approx(expected, rel=5e-3)


def test_inverted_slice_ranks_first():
    slices = load_tiny_case("a").volume.slices.clone()
    slices[4] *= -1

    shifts = compute_slice_shifts(load_tiny_model().create_network(), slices, create_generator(), view_count=6)

    assert shifts.argmax() == 4


def test_blank_slices_have_finite_shifts():
    shifts = compute_slice_shifts(load_tiny_model().create_network(), torch.zeros(2, 1, 32, 32), create_generator())

    assert shifts.isfinite().all()


def test_relative_entropy_matches_formula():
    probabilities = torch.full((1, 2, 2, 2), 0.5)

    assert compute_relative_entropy(probabilities).tolist() == pytest.approx([4 * math.log(2) / (2 + 1)])


def test_first_views_are_flips():
    matrices = sample_view_matrices(1, 6, create_generator())

    assert matrices[0, :3].tolist() == [[[1, 0], [0, 1]], [[-1, 0], [0, 1]], [[1, 0], [0, -1]]]


def test_rotations_reach_30_degrees():
    matrices = sample_view_matrices(50, 6, create_generator())

    assert 25 < matrices[:, 3, 1, 0].asin().rad2deg().abs().max() <= 30
