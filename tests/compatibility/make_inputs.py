"""Write the synthetic scans and the tiny network under `data/`. The other scripts here start from them.

They are committed, so this runs again only to replace every file in `data/`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.losses import DiceCELoss
from monai.networks.nets import UNet

DATA_DIRECTORY = Path(__file__).with_name("data")
SHAPE = (64, 64, 6)
AFFINE = np.diag([2.0, 2.0, 6.0, 1.0])
UNET_ARGUMENTS = {
    "spatial_dims": 2,
    "in_channels": 1,
    "out_channels": 3,
    "channels": [6, 8, 12],
    "strides": [2, 2],
    "norm": "batch",
}
# The intensities of air, body, liver and spleen.
SOURCE_INTENSITIES = (0, 80, 140, 200)
SHIFTED_INTENSITIES = (0, 95, 130, 205)
REORDERED_INTENSITIES = (0, 200, 130, 60)


def draw_phantom(seed, intensities):
    """Return an image and its label: two ellipsoids inside an elliptic cylinder, with noise."""
    random = np.random.default_rng(seed)
    indices = np.moveaxis(np.indices(SHAPE), 0, -1)
    tissues = np.zeros(SHAPE, np.uint8)
    ellipsoids = [((32, 32, 2.5), (29, 26, 50)), ((22, 30, 2.5), (12, 14, 4)), ((46, 36, 2.5), (7, 9, 3.5))]
    for tissue, (center, radii) in enumerate(ellipsoids, start=1):
        offsets = indices - center - random.uniform(-1, 1, 3) * (3, 3, 0.5)
        scaled_offsets = offsets / radii / random.uniform(0.85, 1.1, 3)
        tissues[np.linalg.norm(scaled_offsets, axis=-1) < 1] = tissue
    noise = random.normal(0, 14, SHAPE) * (tissues > 0)
    image = (np.take(intensities, tissues) + noise).clip(0, 255).astype(np.uint8)
    return image, tissues.clip(1) - 1


def write_studies(name, intensities):
    label_directory = DATA_DIRECTORY / name / "labels/final"
    label_directory.mkdir(parents=True, exist_ok=True)
    for seed, case_id in enumerate("abcde" if name == "studies" else "abc", start=100):
        image, label = draw_phantom(seed, intensities)
        nibabel.save(nibabel.Nifti1Image(image, AFFINE), DATA_DIRECTORY / name / f"{case_id}.nii.gz")
        nibabel.save(nibabel.Nifti1Image(label, AFFINE), label_directory / f"{case_id}.nii.gz")


def train_network():
    torch.manual_seed(0)
    network = UNet(**UNET_ARGUMENTS)
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    loss_function = DiceCELoss(to_onehot_y=True, softmax=True)
    for seed in range(150):
        phantom = draw_phantom(seed % 50, SOURCE_INTENSITIES)
        image, label = (torch.tensor(volume).permute(2, 0, 1)[:, None].float() for volume in phantom)
        optimizer.zero_grad()
        loss_function(network((image - image.mean()) / image.std()), label).backward()
        optimizer.step()
    return network


def write_model():
    with tempfile.TemporaryDirectory() as temporary_directory:
        checkpoint = Path(temporary_directory, "weights.pt")
        torch.save(train_network().state_dict(), checkpoint)
        options = ["--network", "UNet", "--arguments", json.dumps(UNET_ARGUMENTS), "--labels", "liver,spleen"]
        command = [sys.executable, "-m", "adaptlabel", "model", "add", checkpoint, *options]
        subprocess.run([*command, "--out", DATA_DIRECTORY / "model"], check=True)


if __name__ == "__main__":
    write_studies("studies", SHIFTED_INTENSITIES)
    write_studies("reordered-studies", REORDERED_INTENSITIES)
    write_model()
