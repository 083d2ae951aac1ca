"""These need no MONAI Label: `python -m pytest --confcutdir tests/gpu tests/gpu`."""

import numpy as np
import pytest
import torch

import adaptlabel
from adaptlabel.ops.metrics import compute_mean_dice
from adaptlabel.utils.resources import SAMPLE_DATA_DIRECTORY
from harness.rounds import annotate_queries

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
STUDIES = SAMPLE_DATA_DIRECTORY / "synthetic"


def open_engine(device, method):
    model = adaptlabel.load_model("abdomen-t1", device=device)
    return adaptlabel.open_engine(model, STUDIES, method=method, manage_label_files=False)


def compute_masks(device, method):
    """Return the first case before and after a round of annotations, and then the second case."""
    with open_engine(device, method) as engine:
        initial_result = engine.segment_case("synthetic_1")
        if initial_result.query_patches:
            ground_truth = adaptlabel.read_scan(STUDIES / "labels/final/synthetic_1.nii.gz").voxels
            engine.annotate_case("synthetic_1", annotate_queries(initial_result, ground_truth))
            engine.consolidate()
        return [initial_result.mask, engine.segment_case("synthetic_1").mask, engine.segment_case("synthetic_2").mask]


@requires_gpu
@pytest.mark.parametrize(
    ("method", "min_dice"), [("source", 99), ("bn", 99), ("odes-paper", 97), ("odes", 90), ("sagtta", 90)]
)
def test_gpu_masks_agree_with_cpu(method, min_dice):
    labels = adaptlabel.load_model("abdomen-t1").labels
    mask_pairs = zip(compute_masks("cuda", method), compute_masks("cpu", method), strict=True)

    assert min(compute_mean_dice(gpu_mask, cpu_mask, labels) for gpu_mask, cpu_mask in mask_pairs) > min_dice


@requires_gpu
@pytest.mark.parametrize("method", ["source", "odes", "sagtta"])
def test_gpu_saliency_is_finite(method):
    with open_engine("cuda", method) as engine:
        assert np.isfinite(engine.segment_case("synthetic_1").compute_saliency()).all()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_gpu)])
def test_batch_shrinks_after_out_of_memory(device):
    network = adaptlabel.load_model("abdomen-t1", device=device, precision="float32").create_network()
    slices = torch.randn(8, 1, 64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    expected = network.predict(slices)

    def limit_batch_size(module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    network.module.register_forward_pre_hook(limit_batch_size)

    assert torch.allclose(network.predict(slices), expected, atol=1e-2)
