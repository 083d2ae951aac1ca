import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from adaptlabel.methods.sagtta import transforms
from adaptlabel.methods.sagtta.policy import NOISE_SIZE, Operation, SubPolicy
from adaptlabel.methods.sagtta.search import SCHEDULES
from adaptlabel.methods.sagtta.transforms import DIHEDRAL_TRANSFORMS
from adaptlabel.ops.sampling import sample_uniform
from support.method_references import create_generator

RAMP = (torch.arange(24.0)[:, None] + 2 * torch.arange(40.0)).expand(2, 1, -1, -1)
SPATIAL_POLICY = SubPolicy(
    (Operation.RESIZE_CROP, Operation.FLIP_ROTATE),
    torch.tensor([[0, 1, 0, 0, 0.2, 0.1, 0.1], [0, 0, 0, 0, 0, 0, 0.1]]),
)


def invert_ramp_view(dihedral_transform, seed):
    augmented = SPATIAL_POLICY.augment(RAMP, sample_uniform(create_generator(seed), 2, NOISE_SIZE), dihedral_transform)
    return augmented.invert(augmented.slices)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [(transforms.adjust_gamma, 0.0625), (transforms.adjust_contrast, 0.5), (transforms.adjust_brightness, 1.25)],
)
def test_intensity_operation_matches_formula(operation, expected):
    assert float(operation(torch.full((1, 1, 1, 1), 0.25), torch.tensor([1.0]))) == expected


def test_blur_matches_scipy():
    image = torch.rand(1, 1, 9, 14, generator=create_generator())

    blurred = transforms.apply_gaussian_blur(image, torch.tensor([1.5]))

    expected = ndimage.gaussian_filter(image[0, 0].numpy(), 1.5, mode="mirror", radius=3)
    assert np.allclose(blurred[0, 0], expected, atol=1e-6)


def test_candidate_count():
    assert len({policy.operations for policy in SubPolicy.create_candidates()}) == 21


def test_published_schedule_step_count():
    assert SCHEDULES["published"].step_count == 21_000


@given(st.sampled_from(DIHEDRAL_TRANSFORMS), st.integers(0, 99))
def test_inversion_restores_ramp(dihedral_transform, seed):
    restored, _ = invert_ramp_view(dihedral_transform, seed)

    assert (restored - RAMP)[..., 7:-7, 9:-9].abs().max() < 1e-3


@given(st.sampled_from(DIHEDRAL_TRANSFORMS), st.integers(0, 99))
def test_crop_covers_part_of_slice(dihedral_transform, seed):
    _, coverage = invert_ramp_view(dihedral_transform, seed)

    assert 0.5 < coverage.mean() < 0.9


def test_gradients_match_finite_differences():
    image = torch.rand(2, 1, 8, 11, generator=create_generator()).double() + 0.1
    noise_samples = torch.rand(2, NOISE_SIZE, generator=create_generator()) - 0.5
    values = torch.tensor([[0.2, 0.9, 0.1, 0.1, 0.13, 0.17, 0.05], [0.05] * 7]).double().requires_grad_()

    def augment_image(values):
        return SubPolicy(tuple(Operation), values).augment(image, noise_samples, DIHEDRAL_TRANSFORMS[5]).slices

    assert torch.autograd.gradcheck(augment_image, values, eps=1e-7, atol=1e-4, fast_mode=True)
