import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from adaptlabel.methods.interactive.ensemble import WeightedAverage
from adaptlabel.ops import compact_maps, slabs
from adaptlabel.ops.compact_maps import ClassMaps
from adaptlabel.ops.filters import downsample_2x
from adaptlabel.ops.losses import compute_dice_cross_entropy

BFLOAT16_PRECISION = 2**-8


@pytest.fixture(scope="module", autouse=True)
def small_limits():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compact_maps, "MAX_DENSE_ELEMENTS", 0)
        patch.setattr(slabs, "MAX_SLAB_ELEMENTS", 1000)
        yield


def create_logits(class_count=12, seed=0):
    return 4 * torch.randn(7, class_count, 6, 5, generator=torch.Generator().manual_seed(seed))


def compress(maps):
    return ClassMaps.from_slabs(maps.split(3), len(maps))


@given(st.integers(4, 256), st.integers(0, 99), st.sampled_from([-50, 0, 50]))
def test_best_values_survive(class_count, seed, offset):
    logits = create_logits(class_count, seed) + offset
    expected, best_classes = logits.topk(2, dim=1)

    actual = compress(logits)[:].gather(1, best_classes)

    assert torch.allclose(actual, expected, rtol=BFLOAT16_PRECISION)


def test_argmax_equals_dense():
    logits = create_logits(118)

    assert compress(logits).argmax().long().equal(logits.argmax(1))


def test_probabilities_keep_their_sum():
    probabilities = (create_logits(118) / 4).softmax(1)

    assert torch.allclose(compress(probabilities)[:].sum(1), torch.ones(()), atol=BFLOAT16_PRECISION)


def test_size_does_not_depend_on_class_count():
    assert compress(create_logits(200)).nbytes == compress(create_logits(5)).nbytes


def test_few_classes_stay_exact():
    logits = create_logits(3)

    assert compress(logits)[:].equal(logits)


def test_index_tensor_selects_slices():
    maps = compress(create_logits())
    slice_indices = torch.tensor([5, 0, 5])

    assert maps[slice_indices].equal(maps[:][slice_indices])


def test_map_aligns_other_arguments():
    logits = create_logits(3).repeat(1, 1, 2, 2)
    offsets = torch.arange(7.0).view(7, 1, 1, 1)

    assert ClassMaps(logits).map(torch.add, offsets)[:].equal(logits + offsets)


def test_half_resolution_equals_dense():
    logits = create_logits(3).repeat(1, 1, 2, 2)

    assert ClassMaps(logits).half_resolution[:].equal(downsample_2x(logits))


def test_class_sums_span_slabs():
    logits = create_logits()

    assert torch.allclose(ClassMaps(logits).compute_class_sums(), logits.sum((0, 2, 3)), atol=1e-4)


def test_nan_gives_valid_classes():
    assert compress(torch.full((7, 12, 6, 5), torch.nan)).argmax().max() < 12


def test_loss_gradient_does_not_depend_on_slabs(monkeypatch):
    logits = create_logits().requires_grad_()
    targets = create_logits(seed=1).argmax(1)

    (actual,) = torch.autograd.grad(compute_dice_cross_entropy(logits, targets), logits)
    monkeypatch.setattr(slabs, "MAX_SLAB_ELEMENTS", logits.numel())
    (expected,) = torch.autograd.grad(compute_dice_cross_entropy(logits, targets), logits)

    assert torch.allclose(actual, expected, atol=1e-8)


def test_ensemble_mean_of_compact_maps_is_close_to_dense():
    members = [(2 * create_logits(seed=seed)).softmax(1) for seed in range(2)]
    average = WeightedAverage(temperature=1)

    for probabilities in members:
        average.add(compress(probabilities), torch.zeros(11))

    expected, best_classes = torch.stack(members).mean(0)[:, 1:].max(1, keepdim=True)
    assert torch.allclose(average.get_mean()[:].gather(1, best_classes + 1), expected, atol=0.05)
