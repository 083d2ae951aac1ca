import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.data.utils import compute_importance_map
from monai.inferers import sliding_window_inference
from torch import nn

from adaptlabel.models import network as network_module
from adaptlabel.models.network import NetworkRunner
from adaptlabel.models.normalization import replace_norms
from adaptlabel.models.sliding_window import SlidingWindowConfig, WindowBlending
from support.bundles import CPU

SLICES = 2 + 3 * torch.randn(8, 1, 12, 10, generator=torch.Generator().manual_seed(0))


def create_module(convolution_class, norm_class):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [convolution_class(1, 4, 3, padding=1), norm_class(4), nn.Tanh(), convolution_class(4, 3, 1)]
    return nn.Sequential(*layers).eval().requires_grad_(False)


def create_batch_norm_runner():
    module = create_module(nn.Conv2d, nn.BatchNorm2d)
    original = copy.deepcopy(module)
    replace_norms(module)
    return NetworkRunner(module, CPU), original


def create_window_runner(window, overlap, padding_mode="constant"):
    weights = partial(compute_importance_map, mode="gaussian")
    blending = WindowBlending((overlap,) * len(window), False, weights, padding_mode)
    layer_classes = (nn.Conv3d, nn.InstanceNorm3d) if len(window) == 3 else (nn.Conv2d, nn.InstanceNorm2d)
    return NetworkRunner(create_module(*layer_classes), CPU, SlidingWindowConfig(len(window), 2, window, blending))


def test_prediction_uses_stored_statistics():
    runner, original = create_batch_norm_runner()

    assert torch.allclose(runner.predict(SLICES), original(SLICES), atol=1e-5)


def test_volume_statistics_equal_training_mode():
    runner, original = create_batch_norm_runner()

    assert torch.allclose(runner.forward_with_volume_statistics(SLICES), original.train()(SLICES), atol=1e-5)


def test_volume_statistics_replace_stored_ones():
    runner, _ = create_batch_norm_runner()

    logits = runner.forward_with_volume_statistics(SLICES)

    assert torch.allclose(runner.predict(SLICES[:2]), logits[:2], atol=1e-5)


@pytest.mark.parametrize("statistics_slice_count", [3, 64])
def test_gradients_do_not_depend_on_batch_size(monkeypatch, statistics_slice_count):
    monkeypatch.setattr(network_module, "MAX_STATISTICS_PIXELS", statistics_slice_count * SLICES[0].numel())

    def compute_gradients(batch_size):
        runner, _ = create_batch_norm_runner()
        runner.batch_pixels = batch_size * SLICES[0].numel()
        parameters = list(runner.unfreeze_norms().values())
        loss = runner.forward_with_volume_statistics(SLICES).softmax(1)[:, 1].mean()
        return torch.cat(torch.autograd.grad(loss, parameters))

    assert torch.allclose(compute_gradients(1), compute_gradients(5), atol=1e-7)


@given(
    st.tuples(*[st.sampled_from([5, 7, 14, -1])] * 3),
    st.sampled_from([0, 0.25, 0.6]),
    st.sampled_from(["constant", "replicate"]),
)
def test_3d_windows_equal_monai(window, overlap, padding_mode):
    runner = create_window_runner(window, overlap, padding_mode)
    image = SLICES.movedim(0, 3)[None]
    expected = sliding_window_inference(image, window, 1, runner.module, overlap, "gaussian", padding_mode=padding_mode)

    assert torch.allclose(runner.predict(SLICES), expected[0].movedim(3, 0), atol=1e-5)


def test_2d_windows_equal_monai():
    runner = create_window_runner((7, 14), 0.5)
    expected = sliding_window_inference(SLICES, (7, 14), 1, runner.module, 0.5, "gaussian")

    assert torch.allclose(runner.predict(SLICES), expected, atol=1e-5)


def test_windows_with_many_outputs_equal_monai():
    runner = create_window_runner((7, 7, 9), 0.5)
    runner.module.append(nn.Conv3d(3, 20, 1).requires_grad_(False))
    slices = torch.cat([SLICES, SLICES.flip(2), SLICES[:3]])
    expected = sliding_window_inference(slices.movedim(0, 3)[None], (7, 7, 9), 1, runner.module, 0.5, "gaussian")

    assert torch.allclose(runner.predict(slices), expected[0].movedim(3, 0), atol=1e-5)


def test_window_gradients_equal_monai():
    runner = create_window_runner((7, 7, 5), 0.5)
    slices = SLICES.clone().requires_grad_()
    reference = sliding_window_inference(slices.movedim(0, 3)[None], (7, 7, 5), 1, runner.module, 0.5, "gaussian")

    actual, expected = (torch.autograd.grad(logits.square().sum(), slices)[0] for logits in (runner(slices), reference))

    assert torch.allclose(actual, expected, atol=1e-4)


def test_first_slab_needs_only_its_own_windows():
    runner = create_window_runner((12, 10, 4), 0.5)
    passes = []
    runner.module.register_forward_hook(lambda *arguments: passes.append(1))

    next(runner.iterate_logits(SLICES))

    assert len(passes) == 1


def test_float16_sums_keep_large_outputs_apart(monkeypatch):
    runner = create_window_runner((7, 7, 5), 0.5)
    runner.module[-1].bias += 1e5
    expected = runner.predict(SLICES)
    monkeypatch.setattr("adaptlabel.models.sliding_window.MAX_FLOAT32_SUM_ELEMENTS", 0)

    assert torch.allclose(runner.predict(SLICES), expected, rtol=0, atol=0.1)


def test_stored_volume_statistics_equal_training_mode():
    runner, original = create_batch_norm_runner()

    runner.store_volume_statistics(SLICES)

    assert torch.allclose(runner.predict(SLICES), original.train()(SLICES), atol=1e-5)
