"""Running a bundle's own preprocessing, inferer and postprocessing with MONAI, as a reference."""

import tempfile
import warnings
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
from monai import transforms as monai
from monai.data import MetaTensor
from monai.inferers import SimpleInferer
from monai.utils import TraceKeys
from torch import Tensor

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.models.formats.bundle_postprocessing import PREDICTION_KEY
from adaptlabel.models.formats.bundle_reader import ParsedBundle
from adaptlabel.models.network import get_main_output
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_shape


@torch.no_grad()
def run_bundle_pipeline(directory: Path, scan: Scan, device: torch.device) -> Mask:
    """Return the mask of `scan` from the bundle in `directory`, computed in float32 on `device`.

    Raises:
        InputError: If the bundle takes only 2D images, or its result is not on the scan's grid.
    """
    bundle = ParsedBundle(directory, device)
    if bundle.preprocessor.is_slice_wise:
        raise InputError("it takes 2D images, not scans")
    preprocessing = monai.Compose(bundle.config.evaluate("preprocessing")).flatten()
    postprocessing = monai.Compose(bundle.config.evaluate("postprocessing")).flatten()
    # Older bundles cause deprecation warnings.
    with bundle.config.code.activate(), warnings.catch_warnings(action="ignore"):
        data = _preprocess(preprocessing, scan, bundle.preprocessor.input_keys)
        image = torch.as_tensor(data[bundle.preprocessor.output_key]).as_subclass(Tensor)
        outputs = (bundle.inferer or SimpleInferer())(image[None].float().to(device), bundle.module)
        data[PREDICTION_KEY] = MetaTensor(get_main_output(outputs)[0].cpu())
        _restrict_inversion(postprocessing, preprocessing, data)
        prediction = torch.as_tensor(postprocessing(data)[PREDICTION_KEY]).as_subclass(Tensor).cpu().float()
    if prediction.shape[-3:] != scan.shape:
        raise InputError(f"its result has the shape {format_shape(prediction.shape)}, which is not the scan's")
    return _convert_to_mask(prediction.reshape(-1, *scan.shape), bundle)


def _preprocess(preprocessing: monai.Compose, scan: Scan, input_keys: list[Hashable]) -> dict[Hashable, Any]:
    for step in preprocessing.transforms:
        # A step may also name a label, which validation would load.
        step.allow_missing_keys = True
    with tempfile.TemporaryDirectory() as temporary_directory:
        paths = [f"{temporary_directory}/channel_{index}.nii.gz" for index in range(len(scan.channels))]
        for channel, path in zip(scan.channels, paths, strict=True):
            nibabel.save(nibabel.Nifti1Image(channel.astype(np.float32), scan.affine), path)
        if len(input_keys) == len(paths):
            return preprocessing(dict(zip(input_keys, paths, strict=True)))
        return preprocessing({input_keys[0]: paths})


def _restrict_inversion(postprocessing: monai.Compose, preprocessing: monai.Compose, data: dict[Hashable, Any]) -> None:
    """Keep `Invertd` from undoing `NormalizeIntensityd` on the prediction, as it did in the bundles' MONAI versions."""
    steps = [step for step in preprocessing.transforms if not isinstance(step, monai.NormalizeIntensityd)]
    for step in postprocessing.transforms:
        if isinstance(step, monai.Invertd):
            step.transform = monai.Compose(steps)
    for image in data.values():
        if isinstance(image, MetaTensor):
            image.applied_operations = [
                operation
                for operation in image.applied_operations
                if not operation[TraceKeys.CLASS_NAME].startswith("NormalizeIntensity")
            ]


def _convert_to_mask(prediction: Tensor, bundle: ParsedBundle) -> Mask:
    """Convert `prediction`, shape (K, I, J, K), which is a label map or has a channel for each output."""
    mask_values = np.array([0, *bundle.labels.values()], np.uint8)
    if len(prediction) > 1:
        head = replace(bundle.head, final_activation=None, logit_threshold=0.5)
        return mask_values[head(prediction.movedim(0, 1)).argmax(1).numpy()]
    lookup_table = np.zeros(256, np.uint8)
    lookup_table[[0, *bundle.label_pipeline.values]] = mask_values
    return lookup_table[prediction[0].round().clamp(0, 255).byte().numpy()]
