import numpy as np
import pytest
import torch
from monai.data import MetaTensor

import adaptlabel

AFFINE = np.array([[0, -2, 0, 10], [1.5, 0, 0, -20], [0, 0, 4, 30], [0, 0, 0, 1.0]])
VOXELS = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
MASK = (VOXELS % 3).astype(np.uint8)


@pytest.fixture
def scan():
    return adaptlabel.read_scan(VOXELS, affine=AFFINE)


@pytest.mark.parametrize(
    "image",
    [VOXELS[None], VOXELS[..., None], torch.tensor(VOXELS, requires_grad=True), torch.tensor(VOXELS).bfloat16()],
    ids=["channel-first", "channel-last", "tensor", "bfloat16"],
)
def test_array_layouts_give_same_scan(scan, image):
    assert adaptlabel.read_scan(image, affine=AFFINE).fingerprint == scan.fingerprint


def test_meta_tensor_gives_its_affine(scan):
    assert adaptlabel.read_scan(MetaTensor(VOXELS[None], affine=torch.tensor(AFFINE))).fingerprint == scan.fingerprint


def test_lps_meta_tensor_is_converted_to_ras():
    tensor = MetaTensor(VOXELS, affine=torch.tensor(np.diag([-1, -1, 1, 1]) @ AFFINE), meta={"space": "LPS"})

    assert np.array_equal(adaptlabel.read_scan(tensor).affine, AFFINE)


def test_channels_are_split():
    scan = adaptlabel.read_scan(np.stack([VOXELS, -VOXELS]), affine=AFFINE, channels=2)

    assert np.array_equal(scan.channels[1], -VOXELS)


def test_array_is_copied():
    voxels = np.asfortranarray(VOXELS)

    assert not np.shares_memory(adaptlabel.read_scan(voxels, affine=AFFINE).voxels, voxels)


@pytest.mark.parametrize(
    ("image", "affine", "message"),
    [
        (VOXELS, None, "affine is None"),
        (VOXELS, np.eye(3), r"affine must have shape \(4, 4\), got \(3, 3\)"),
        (VOXELS, np.zeros((4, 4)), "no usable voxel spacing"),
        (VOXELS[0], AFFINE, r"image has shape \(4, 5\)"),
        (VOXELS * np.nan, AFFINE, "image holds NaN"),
        (None, AFFINE, "image must be .* got None"),
        ("scan.nii.gz", AFFINE, "affine is only for arrays"),
        ("missing.nii.gz", None, "missing.nii.gz"),
    ],
)
def test_invalid_image_is_named(image, affine, message):
    with pytest.raises(adaptlabel.InputError, match=message):
        adaptlabel.read_scan(image, affine=affine)


@pytest.mark.parametrize("suffix", [".nii.gz", ".nii", ".nrrd"])
def test_mask_round_trips(scan, tmp_path, suffix):
    path = adaptlabel.write_mask(str(tmp_path / f"mask{suffix}"), torch.tensor(MASK[None]).float(), scan)

    assert adaptlabel.read_scan(path).fingerprint == adaptlabel.read_scan(MASK, affine=AFFINE).fingerprint


@pytest.mark.parametrize(
    ("file_name", "mask", "message"),
    [
        ("mask.png", MASK, "path must end in .*mask.png"),
        ("mask.nii", MASK.T, r"mask has shape \(5, 4, 3\)"),
        ("mask.nii", MASK + 0.5, "mask must hold integers from 0 to 255, got 0.5"),
        ("mask.nii", MASK.astype(int) + 256, "got 256"),
    ],
)
def test_invalid_mask_is_named(scan, tmp_path, file_name, mask, message):
    with pytest.raises(adaptlabel.InputError, match=message):
        adaptlabel.write_mask(tmp_path / file_name, mask, scan)


def test_mask_never_replaces_its_scan(scan, tmp_path):
    path = adaptlabel.write_mask(tmp_path / "scan.nii", MASK, scan)

    with pytest.raises(adaptlabel.InputError, match="is the scan itself"):
        adaptlabel.write_mask(path, MASK, str(path))
