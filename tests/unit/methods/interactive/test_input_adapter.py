import pytest
import torch

from adaptlabel.methods.interactive.input_adapter import InputAdapter
from adaptlabel.transforms.intensity_curves import INTENSITY_CURVES

SLICES = 5 + 2 * torch.randn(4, 2, 16, 16, generator=torch.Generator().manual_seed(0))
PEAK_CURVE_INDEX = INTENSITY_CURVES.index((0, 1, 0))


@pytest.mark.parametrize("curve_index", range(len(INTENSITY_CURVES)))
def test_untrained_adapter_keeps_moments(curve_index):
    output = InputAdapter(curve_index).build_transform(SLICES)(SLICES)

    torch.testing.assert_close(torch.std_mean(output[:, 0]), torch.std_mean(SLICES[:, 0]))


def test_peak_curve_reorders_intensities():
    dark, middle, bright = InputAdapter(PEAK_CURVE_INDEX).build_transform(SLICES)(torch.tensor([[[[1.0, 5, 9]]]]))[
        0, 0, 0
    ]

    assert middle > max(dark, bright) + 2


def test_other_channels_are_unchanged():
    assert InputAdapter(0).build_transform(SLICES)(SLICES)[:, 1].equal(SLICES[:, 1])


def test_patch_is_transformed_like_volume():
    transform = InputAdapter(PEAK_CURVE_INDEX).build_transform(SLICES)

    torch.testing.assert_close(transform(SLICES[1:2, :, 4:8]), transform(SLICES)[1:2, :, 4:8])


def test_residual_curve_scales_with_volume():
    adapter = InputAdapter(0)
    untrained_output = adapter.build_transform(SLICES)(SLICES)
    adapter.residual_curve.fill_(0.1)

    difference = (adapter.build_transform(SLICES)(SLICES) - untrained_output)[:, 0]

    torch.testing.assert_close(difference, (0.3 * SLICES[:, 0].std()).expand_as(difference))


def test_constant_volume_gives_finite_output():
    slices = torch.ones(2, 1, 8, 8)

    assert InputAdapter(0).requires_grad_().build_transform(slices)(slices).isfinite().all()
