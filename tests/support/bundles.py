"""Tiny MONAI bundles with random weights, and stock MONAI as their reference."""

import json
import tempfile
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.bundle import ConfigParser
from scipy import ndimage

from adaptlabel.data.scan import Scan
from adaptlabel.models.formats.bundle_writer import build_inference_config, build_metadata, write_bundle
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.device import DeviceConfig

CPU = DeviceConfig.from_name("cpu", "float32")
LABELS = {"first": 1, "second": 2}
RESAMPLE = {"_target_": "Spacingd", "pixdim": [1.3, 1.3, 1.7]}
WINDOWS = {"_target_": "SlidingWindowInferer", "roi_size": [12, 12, 8], "overlap": 0.25}
SOFTMAX = {"_target_": "Activationsd", "softmax": True}
SIGMOID = {"_target_": "Activationsd", "sigmoid": True}
INVERT = {"_target_": "Invertd", "transform": "@preprocessing", "orig_keys": "image", "nearest_interp": False}
ARGMAX = {"_target_": "AsDiscreted", "argmax": True}
THRESHOLD = {"_target_": "AsDiscreted", "threshold": 0.5}


def define_unet(dimensions=3, norm="instance", in_channels=1, out_channels=3):
    return {
        "spatial_dims": dimensions,
        "in_channels": in_channels,
        "out_channels": out_channels,
        "norm": norm,
        "channels": [4, 8, 8],
        "strides": [2, 2],
        "num_res_units": 1,
    }


def create_weights(definition, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return ConfigParser({"network": definition}).get_parsed_content("network").state_dict()


def create_bundle(
    directory,
    *,
    network=None,
    weights=None,
    preprocessing=(RESAMPLE,),
    inferer=WINDOWS,
    postprocessing=(SOFTMAX, INVERT, ARGMAX),
    prediction_format=None,
    **entries,
):
    network = network or {"_target_": "UNet", **define_unet()}
    config = build_inference_config({"network_def": network}, list(preprocessing), inferer)
    save_step = config["postprocessing"]["transforms"][-1] | {"output_dtype": "float32"}
    config["postprocessing"]["transforms"] = [*({"keys": "pred"} | step for step in postprocessing), save_step]
    metadata = build_metadata(LABELS, description="Random weights", channel_count=network.get("in_channels", 1))
    if prediction_format:
        metadata["network_data_format"]["outputs"]["pred"] = prediction_format
    write_bundle(directory, config | entries, metadata, weights or create_weights(network))
    return directory


def edit_json(path, edit):
    content = json.loads(path.read_text())
    edit(content)
    path.write_text(json.dumps(content))


def create_noise_scan(shape=(27, 22, 13), spacing=(-0.93, -0.93, 2.3), channel_count=1):
    noise = np.random.default_rng(0).normal(size=(channel_count, *shape))
    smooth = ndimage.gaussian_filter(noise, (0, 2, 2, 1))
    voxels, *extra_channels = (smooth / smooth.std()).astype(np.float32)
    return Scan(voxels, np.diag([*spacing, 1]), extra_channels=tuple(extra_channels))


def save_scan(scan, path):
    voxels = np.stack(scan.channels, axis=3) if scan.extra_channels else scan.voxels
    nibabel.save(nibabel.Nifti1Image(voxels, scan.affine), path)
    return path


def segment_scan(directory, scan, **model_options):
    model = SourceModel(directory, CPU, **model_options)
    return model.segment(model.preprocess(scan))


def run_stock_bundle(directory, scan):
    """Run the bundle's `initialize` and `run` with MONAI alone, and return the file that it writes."""
    with tempfile.TemporaryDirectory() as scan_directory:
        save_scan(scan, Path(scan_directory, "scan.nii.gz"))
        overrides = {"bundle_root": str(directory), "dataset_dir": scan_directory, "output_dir": scan_directory}
        config = json.loads((directory / "configs/inference.json").read_text())
        parser = ConfigParser(config | overrides | {"device": "cpu"})
        parser.get_parsed_content("initialize")
        parser.get_parsed_content("run")
        return nibabel.load(Path(scan_directory, "scan/scan_trans.nii.gz")).get_fdata().round().squeeze()


def compute_agreement(first_mask, second_mask):
    """Return the fraction of either mask's foreground that has the same value in both. It is NaN if there is none."""
    return np.mean((first_mask == second_mask)[(first_mask > 0) | (second_mask > 0)])
