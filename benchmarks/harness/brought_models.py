"""Small networks of other kinds than the bundled ones, trained on CHAOS T2 on first use."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from monai.networks.nets import UNet

import adaptlabel
from adaptlabel.io.scan_sources import find_labeled_cases
from adaptlabel.models.network import NetworkRunner
from adaptlabel.training.config import TrainingConfig
from adaptlabel.training.dataset import SliceDataset
from adaptlabel.training.source_training import train_network
from harness.commands import run_adaptlabel
from harness.paths import DATA_DIRECTORY, RUN_DIRECTORY
from harness.streams import ABDOMEN_LABELS

T2_STUDIES = DATA_DIRECTORY / "chaos/t2spir"
NNUNET_STEP_COUNT = 700
UNET_STEP_COUNT = 1000
UNET_ARGUMENTS = {
    "spatial_dims": 2,
    "in_channels": 1,
    "out_channels": 5,
    "channels": [16, 32, 64, 96, 128],
    "strides": [2] * 4,
    "num_res_units": 1,
}


def train_nnunet() -> Path:
    """Return a small `3d_fullres` model with instance norm, from nnU-Net's own trainer. It needs nnunetv2."""
    project_directory = RUN_DIRECTORY / "models/nnunet"
    if not any(project_directory.rglob("checkpoint_final.pth")):
        script = Path(__file__).with_name("train_nnunet.py")
        arguments = [project_directory, "3d_fullres", str(NNUNET_STEP_COUNT), "nnUNetTrainerNoMirroring"]
        subprocess.run(
            [sys.executable, script, *arguments, *T2_STUDIES.glob("*.nii.gz")], check=True, stdout=sys.stderr
        )
    return next(project_directory.rglob("checkpoint_final.pth")).parents[1]


def train_monai_unet() -> Path:
    """Return MONAI's 2D UNet with its default instance norm, as a bundle that `adaptlabel model add` made."""
    bundle_directory = RUN_DIRECTORY / "models/monai-unet"
    if bundle_directory.exists():
        return bundle_directory
    torch.manual_seed(0)
    module = UNet(**UNET_ARGUMENTS)
    checkpoint = bundle_directory.with_suffix(".pt")
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    torch.save(module.state_dict(), checkpoint)
    options = ["--network", "UNet", "--arguments", json.dumps(UNET_ARGUMENTS), "--labels", ",".join(ABDOMEN_LABELS)]
    run_adaptlabel("model", "add", checkpoint, *options, "--spacing", "2.5", "--out", bundle_directory)

    model = adaptlabel.load_model(bundle_directory)
    dataset = SliceDataset.read(find_labeled_cases(T2_STUDIES), model.preprocess, model.labels)
    config = TrainingConfig.parse({"steps": UNET_STEP_COUNT})
    train_network(NetworkRunner(module, model.device), dataset, config, range(UNET_STEP_COUNT))
    torch.save(module.state_dict(), bundle_directory / "models/model.pt")
    return bundle_directory
