"""Running nnU-Net's own predictor, as a reference. It needs the nnunetv2 package."""

import contextlib
import io
import tempfile
import warnings
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from nibabel import orientations
from scipy import ndimage

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.models.formats.checkpoint import read_checkpoint
from adaptlabel.models.formats.nnunet_results import NnUNetResults


def run_nnunet_pipeline(directory: Path, scan: Scan, device: torch.device) -> Mask:
    """Return the mask of `scan` from nnU-Net's predictor for the results in `directory`, computed on `device`.

    The reorientation and resampling that TotalSegmentator and MRSegmentator put around that predictor are done here,
    with the same library calls.
    """
    results = NnUNetResults.read(directory)
    scan_orientation = orientations.io_orientation(scan.affine)
    axis_codes = results.find_orientation()
    model_orientation = orientations.axcodes2ornt(axis_codes) if axis_codes else scan_orientation
    reorientation = orientations.ornt_transform(scan_orientation, model_orientation)
    images = [
        nibabel.Nifti1Image(channel.astype(np.float32), scan.affine).as_reoriented(reorientation)
        for channel in scan.channels
    ]
    reoriented_shape = np.array(images[0].shape)

    # nnU-Net prints its progress, and warns about older plans.
    with contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings(action="ignore"):
        predictor = _create_predictor(results, device)
        if results.tool.zooms_first:
            spacing = np.array(predictor.configuration_manager.spacing)[results.plans["transpose_backward"]][::-1]
            images = [_zoom_image(image, spacing) for image in images]
        mask = _predict(predictor, images)
    if results.tool.zooms_first:
        mask = ndimage.zoom(mask, reoriented_shape / mask.shape, order=0, mode="nearest")
    return orientations.apply_orientation(mask, orientations.ornt_transform(model_orientation, scan_orientation))


def _create_predictor(results: NnUNetResults, device: torch.device) -> Any:
    """Initialize the predictor manually, since its own loader would run any pickled code in a checkpoint."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
    from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
    from nnunetv2.training.nnUNetTrainer.variants.network_architecture.nnUNetTrainerBN import nnUNetTrainerBN
    from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

    checkpoints = [read_checkpoint(path) for path in results.predictor_checkpoints]
    trainer_name = checkpoints[0]["trainer_name"]
    plans = PlansManager(results.plans)
    configuration = plans.get_configuration(checkpoints[0]["init_args"]["configuration"])
    trainer = nnUNetTrainerBN if trainer_name.startswith("nnUNetTrainerBN") else nnUNetTrainer
    channel_count = len(configuration.normalization_schemes)
    output_count = plans.get_label_manager(results.dataset).num_segmentation_heads
    network = trainer.build_network_architecture(plans, configuration, channel_count, output_count, False)

    predictor = nnUNetPredictor(
        tile_step_size=1 - results.window_overlap,
        use_mirroring=results.tool.uses_mirroring,
        device=device,
        allow_tqdm=False,
    )
    fold_weights = [checkpoint["network_weights"] for checkpoint in checkpoints]
    mirror_axes = checkpoints[0].get("inference_allowed_mirroring_axes")
    predictor.manual_initialization(
        network, plans, configuration, fold_weights, results.dataset, trainer_name, mirror_axes
    )
    return predictor


def _zoom_image(image: nibabel.Nifti1Image, spacing: np.ndarray) -> nibabel.Nifti1Image:
    factors = np.array(image.header.get_zooms()) / spacing
    voxels = ndimage.zoom(image.get_fdata(), factors, order=1, mode="nearest")
    return nibabel.Nifti1Image(voxels.astype(np.int32), image.affine @ np.diag([*(1 / factors), 1]))


def _predict(predictor: Any, images: list[nibabel.Nifti1Image]) -> Mask:
    from nnunetv2.imageio.nibabel_reader_writer import NibabelIO

    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = [f"{temporary_directory}/scan_{index:04}.nii" for index in range(len(images))]
        for image, path in zip(images, paths, strict=True):
            nibabel.save(image, path)
        voxels, properties = NibabelIO().read_images(paths)
    return predictor.predict_single_npy_array(voxels, properties).T.astype(np.uint8)
