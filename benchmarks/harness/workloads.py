"""The scans, networks and servers that the speed benchmarks time."""

import atexit
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import nibabel
import numpy as np
import torch
from scipy import ndimage

import adaptlabel
from adaptlabel.client.client import AdaptLabelClient, find_free_port, run_server_process
from adaptlabel.utils.resources import BUNDLED_MODELS_DIRECTORY
from harness.commands import ADAPTLABEL_COMMAND, run_adaptlabel
from harness.paths import DATA_DIRECTORY, MODEL_DIRECTORY, RUN_DIRECTORY

WORKLOAD_DIRECTORY = RUN_DIRECTORY / "speed"
LABEL_SUBDIRECTORY = "labels/final"
# The patient, shape and spacing of each scan. No default was tuned on these patients.
SCANS = {
    "small": ("chaos_03", (128, 128, 12), (3, 3, 18)),
    "typical": ("chaos_08", (256, 256, 32), (1.7, 1.7, 8)),
    "other": ("chaos_13", (256, 256, 32), (1.7, 1.7, 8)),
    "tenfold": ("chaos_08", (256, 256, 320), (1.7, 1.7, 0.8)),
    "CT-sized": ("chaos_08", (512, 512, 400), (0.8, 0.8, 0.64)),
}
UNET_3D = {"spatial_dims": 3, "in_channels": 1, "out_channels": 5, "channels": [8, 16, 32, 64], "strides": [2] * 3}


def create_temporary_directory() -> Path:
    """Return a new directory that is deleted at exit."""
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory


def get_image_path(scan_name: str) -> Path:
    """Return the file of the scan `scan_name` of `SCANS`, which is written on first use."""
    return _resample(scan_name, ".")


def get_label_path(scan_name: str) -> Path:
    """Return the file of the ground truth of `scan_name`."""
    return _resample(scan_name, LABEL_SUBDIRECTORY)


@cache
def read_ground_truth(scan_name: str) -> np.ndarray:
    """Return the ground truth of `scan_name`, shape (I, J, K)."""
    return adaptlabel.read_scan(get_label_path(scan_name)).voxels


def create_studies(*scan_names: str) -> Path:
    """Return a new studies directory with the scans `scan_names`, and no labels."""
    studies = create_temporary_directory()
    for scan_name in scan_names:
        shutil.copy(get_image_path(scan_name), studies)
    return studies


def create_labeled_studies(scan_name: str) -> Path:
    """Return a new studies directory with the scan `scan_name` and its ground truth."""
    studies = create_studies(scan_name)
    (studies / LABEL_SUBDIRECTORY).mkdir(parents=True)
    shutil.copy(get_label_path(scan_name), studies / LABEL_SUBDIRECTORY)
    return studies


def get_bundles() -> dict[str, Path]:
    """Return the bundled 2D model, and an untrained 3D one, whose speckled masks are the worst case."""
    bundle_3d = WORKLOAD_DIRECTORY / "unet-3d"
    if not bundle_3d.exists():
        from monai.networks.nets import UNet

        checkpoint = create_temporary_directory() / "model.pt"
        torch.manual_seed(0)
        torch.save(UNet(**UNET_3D).state_dict(), checkpoint)
        network_options = ["--network", "UNet", "--arguments", json.dumps(UNET_3D), "--labels", "a,b,c,d"]
        input_options = ["--spacing", "2,2,6", "--window", "128,128,32"]
        run_adaptlabel("model", "add", checkpoint, *network_options, *input_options, "--out", bundle_3d)
    return {"2D": BUNDLED_MODELS_DIRECTORY / "abdomen-t1", "3D": bundle_3d}


def get_full_size_nnunet() -> Path:
    """Return nnU-Net results with the planner's default 3D network, of 31 million random weights."""
    directory = WORKLOAD_DIRECTORY / "nnunet-3d-full-size"
    checkpoint_path = directory / "fold_0/checkpoint_final.pth"
    if not checkpoint_path.exists():
        from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

        checkpoint_path.parent.mkdir(parents=True, exist_ok=True)
        for file_name in ("plans.json", "dataset.json"):
            shutil.copyfile(MODEL_DIRECTORY / directory.name / file_name, directory / file_name)
        plan = json.loads((directory / "plans.json").read_text())["configurations"]["3d_fullres"]["architecture"]
        class_count = len(json.loads((directory / "dataset.json").read_text())["labels"])
        torch.manual_seed(0)
        network = get_network_from_plans(
            plan["network_class_name"], plan["arch_kwargs"], plan["_kw_requires_import"], 1, class_count
        )
        checkpoint = {
            "network_weights": network.state_dict(),
            "trainer_name": "nnUNetTrainerNoMirroring",
            "init_args": {"configuration": "3d_fullres"},
            "inference_allowed_mirroring_axes": None,
        }
        torch.save(checkpoint, checkpoint_path)
    return directory


@contextmanager
def run_server(
    studies: Path,
    *,
    model: object = "abdomen-t1",
    directory: Path | None = None,
    waits_until_idle: bool = True,
    **conf: object,
) -> Iterator[AdaptLabelClient]:
    """Run `adaptlabel serve`, and yield a client.

    Args:
        studies: The scans.
        model: A name or a directory.
        directory: Holds the state and the log. The default is a new one.
        waits_until_idle: Whether the background work at start-up ends first.
        **conf: The server's options.
    """
    directory = directory or create_temporary_directory()
    port = find_free_port()
    command = [*ADAPTLABEL_COMMAND, "serve", "--studies", studies, "--model", model, "--port", port]
    command += ["--state", directory / "state", *(f"--conf={name}={value}" for name, value in conf.items())]
    with run_server_process(command, port, directory / "server.log") as (client, _):
        if waits_until_idle:
            client.wait_until_idle()
        yield client


def _resample(scan_name: str, subdirectory: str) -> Path:
    patient, shape, spacing = SCANS[scan_name]
    path = WORKLOAD_DIRECTORY / "scans" / subdirectory / f"{scan_name}.nii.gz"
    if path.exists():
        return path
    voxels = adaptlabel.read_scan(DATA_DIRECTORY / "chaos/t1_out" / subdirectory / f"{patient}.nii.gz").voxels
    for axis, size in enumerate(shape):
        nearest_indices = (np.arange(size) + 0.5) * voxels.shape[axis] / size
        voxels = voxels.take(nearest_indices.astype(int), axis)
    if subdirectory != LABEL_SUBDIRECTORY:
        # Smooths the steps between repeated slices.
        voxels = ndimage.uniform_filter1d(voxels, max(shape[2] // 32, 1), axis=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    affine = np.diag([-spacing[0], -spacing[1], spacing[2], 1])
    nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
    return path
