import numpy as np
import pytest
import torch
from scipy import ndimage
from torch import nn

from adaptlabel.methods.sagtta.intensity_mapping import IntensityMapping, ScanMapper, compute_closing
from adaptlabel.methods.sagtta.predictor import FrozenPredictor
from adaptlabel.methods.sagtta.state import MappedPolicy, MappedPolicySet, deserialize_policies
from adaptlabel.models.network import NetworkRunner
from adaptlabel.models.sliding_window import SlidingWindowConfig
from adaptlabel.ops.device import DeviceConfig
from adaptlabel.transforms.intensity_curves import apply_control_points
from adaptlabel.transforms.volume import PreprocessedVolume
from support.method_references import create_generator

SLICES = torch.rand(4, 2, 32, 32, generator=create_generator())
FULL_MAPPING = IntensityMapping(
    corrects_bias_field=True,
    gains=torch.rand(3, 3, 3, generator=create_generator()),
    control_points=torch.tensor([0.0, 1, 0]),
    closing_weight=-0.5,
    shading_exponent=1.5,
    uses_scan_statistics=True,
)


def apply_mapping(mapping, slices=SLICES):
    return ScanMapper(PreprocessedVolume(slices, np.eye(4), (4, 32, 32), np.ones(3))).apply(mapping)


def test_default_mapping_changes_nothing():
    assert apply_mapping(IntensityMapping()).equal(SLICES)


def test_mapping_keeps_moments():
    moments = torch.std_mean(apply_mapping(FULL_MAPPING)[:, 0])

    torch.testing.assert_close(moments, torch.std_mean(SLICES[:, 0]), atol=1e-4, rtol=0)


def test_second_channel_is_unchanged():
    assert apply_mapping(FULL_MAPPING)[:, 1].equal(SLICES[:, 1])


def test_blank_scan_stays_finite():
    assert apply_mapping(FULL_MAPPING, torch.zeros_like(SLICES)).isfinite().all()


def test_closing_equals_scipy():
    expected = ndimage.grey_closing(SLICES.numpy(), size=(1, 1, 3, 3), mode="nearest")

    np.testing.assert_array_equal(compute_closing(SLICES).numpy(), expected)


def test_shading_darkens_body_wall():
    slices = torch.zeros_like(SLICES)
    slices[..., 4:28, 4:28] = 1

    shaded = apply_mapping(IntensityMapping(shading_exponent=1.5), slices)

    assert shaded[0, 0, 4, 16] < 0.7 * shaded[0, 0, 16, 16]


def test_policy_survives_serialization():
    [restored] = deserialize_policies(MappedPolicySet([MappedPolicy(FULL_MAPPING)]).to_tensors()).policies

    assert apply_mapping(restored.mapping).equal(apply_mapping(FULL_MAPPING))


@pytest.fixture
def format_2_policies():
    return deserialize_policies(
        {
            "curve0/initial_curve": torch.tensor([0.0, 1, 0]),
            "curve0/offsets": torch.tensor([0, 0.4]),
            "curve0/gains": torch.ones(3, 3, 3),
        }
    )


def test_stored_curve_keeps_its_output(format_2_policies):
    intensities = SLICES[:, :1] - SLICES[:, 0].min()
    expected = apply_control_points(intensities * np.exp(0.7), torch.tensor([0, 1.2, 0.4]), intensities.flatten())

    mapped = apply_mapping(format_2_policies.policies[0].mapping)

    assert torch.allclose(mapped[:, :1], expected + SLICES[:, 0].min(), atol=1e-4)


def test_stored_curves_are_all_averaged(format_2_policies):
    assert not format_2_policies.stops_early


def test_fixed_region_of_3d_network_is_central_window():
    sliding_window = SlidingWindowConfig(dimensions=3, window=(2, 16, 8))
    network = NetworkRunner(nn.Conv3d(2, 2, 1), DeviceConfig.from_name("cpu", "float32"), sliding_window)

    slice_indices, crop = FrozenPredictor(network, SLICES).get_fixed_region()

    assert crop(SLICES[slice_indices]).equal(SLICES[1:3, :, 8:24, 12:20])
