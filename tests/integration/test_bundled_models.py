import json

import nibabel
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.bundle import ConfigParser
from nibabel import orientations

from adaptlabel.data.scan import Scan
from adaptlabel.io.images import read_scan
from adaptlabel.models.source_model import SourceModel
from adaptlabel.utils.resources import BUNDLED_MODELS_DIRECTORY
from support.bundles import CPU, compute_agreement, run_stock_bundle
from support.helpers import score_mask

MODEL_NAMES = ["abdomen-t1", "abdomen-t2", "spinal-cord"]


def segment_with_volume_statistics(model, scan):
    volume = model.preprocess(scan)
    return volume.compute_mask(model.create_network().forward_with_volume_statistics(volume.slices))


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_is_small(name):
    assert sum(path.stat().st_size for path in (BUNDLED_MODELS_DIRECTORY / name).rglob("*")) < 10e6


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_card_states_intended_use(name):
    assert "Research use only" in (BUNDLED_MODELS_DIRECTORY / name / "docs/README.md").read_text()


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_preprocessing_equals_monai(name, labeled_studies, scan):
    model = SourceModel(name, CPU)
    parser = ConfigParser(json.loads((model.directory / "configs/inference.json").read_text()))

    expected = parser.get_parsed_content("preprocessing")({"image": labeled_studies / "a.nii.gz"})["image"]

    assert torch.allclose(model.preprocess(scan).slices, expected.as_tensor().permute(3, 0, 1, 2), atol=2e-3)


def test_mask_of_real_scan_equals_stock_monai(float32_model, data_directory):
    scan = read_scan(data_directory / "chaos/t1_in/chaos_02.nii.gz")

    mask = float32_model.segment(float32_model.preprocess(scan))

    assert compute_agreement(mask, run_stock_bundle(float32_model.directory, scan)) > 0.999


@pytest.mark.parametrize("axis_codes", ["RAS", "PIL", "SLA"])
def test_mask_does_not_depend_on_orientation(float32_model, scan, axis_codes):
    reorientation = orientations.ornt_transform(orientations.axcodes2ornt("LPS"), orientations.axcodes2ornt(axis_codes))
    image = nibabel.Nifti1Image(scan.voxels, scan.affine).as_reoriented(reorientation)
    expected = orientations.apply_orientation(segment_with_volume_statistics(float32_model, scan), reorientation)

    mask = segment_with_volume_statistics(float32_model, Scan(np.asarray(image.dataobj), image.affine))

    assert score_mask(mask, expected) > 99.9


@given(st.tuples(*[st.floats(0.7, 3)] * 3), st.permutations([0, 1, 2]), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_resampling_keeps_position(model, spacing, axes, signs):
    voxels = np.zeros((41, 37, 33), np.float32)
    voxels[6:21, 15:31, 9:22] = 1
    affine = np.diag([*np.multiply(spacing, signs), 1])[[*axes, 3]]
    volume = model.preprocess(Scan(voxels, affine))
    threshold = (volume.slices.max() + volume.slices.min()) / 2

    mask = volume.compute_mask(torch.cat([threshold.expand_as(volume.slices), volume.slices], dim=1))

    assert np.abs(np.argwhere(mask).mean(0) - [13, 22.5, 15]) * spacing == pytest.approx(0, abs=1.1)


@pytest.mark.parametrize("slice_count", [1, 3])
def test_thin_volume_is_segmented(model, scan, ground_truths, slice_count):
    slice_range = slice(4, 4 + slice_count)

    mask = segment_with_volume_statistics(model, Scan(scan.voxels[:, :, slice_range], scan.affine))

    assert np.mean(mask[ground_truths["a"][:, :, slice_range] == 1] == 1) > 0.7


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
class TestGpu:
    def test_gpu_is_default(self):
        assert SourceModel("abdomen-t1").device.torch_device.type == "cuda"

    def test_gpu_agrees_with_cpu(self, float32_model, scan):
        gpu_mask = segment_with_volume_statistics(SourceModel("abdomen-t1"), scan)

        assert score_mask(gpu_mask, segment_with_volume_statistics(float32_model, scan)) > 99
