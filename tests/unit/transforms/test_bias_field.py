import pytest
import torch

from adaptlabel.transforms.bias_field import compute_gain_ratio, correct_bias_field


def create_phantom(gain_exponent):
    """A noisy square in air, under a gain that rises along the rows."""
    slices = torch.zeros(4, 1, 64, 64)
    slices[..., 4:60, 4:60] = 1 + 0.1 * torch.rand(4, 1, 56, 56, generator=torch.Generator().manual_seed(0))
    return slices * torch.exp(gain_exponent * torch.linspace(0, 1, 64))[:, None]


@pytest.mark.parametrize(("gain_exponent", "expected"), [(0, 1), (2, 4)])
def test_gain_ratio(gain_exponent, expected):
    assert compute_gain_ratio(create_phantom(gain_exponent)) == pytest.approx(expected, rel=0.15)


def test_blank_scan_has_even_gain():
    assert compute_gain_ratio(torch.zeros(2, 1, 8, 8)) == 1


def test_correction_evens_gain():
    assert compute_gain_ratio(correct_bias_field(create_phantom(2))) < 1.3
