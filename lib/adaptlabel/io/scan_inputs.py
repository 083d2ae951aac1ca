"""Converting what a Python caller holds, a path, an array or a tensor, to a `Scan`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from adaptlabel.data.scan import LPS_RAS, Scan, check_size
from adaptlabel.io.images import read_scan, validate_scan
from adaptlabel.io.locations import DicomSeries
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_count

if TYPE_CHECKING:
    from torch import Tensor

ImageInput: TypeAlias = "str | os.PathLike[str] | np.ndarray | Tensor | Scan | DicomSeries"


def convert_to_scan(image: ImageInput, *, affine: ArrayLike | None = None, channels: int = 1) -> Scan:
    """Return `image` as a validated scan.

    Args:
        image: A location, a `Scan`, or an array or tensor of shape (I, J, K), (C, I, J, K) or (I, J, K, C). Arrays and
            tensors are copied.
        affine: Maps voxel indices to RAS millimeters, shape (4, 4). An array needs it, and a MONAI `MetaTensor`
            has its own.
        channels: The expected number of channels, C.

    Raises:
        InputError: If `image` is unreadable or no volume, or if `affine` is missing, invalid or given in vain.
    """
    if affine is not None and isinstance(image, str | os.PathLike | Scan | DicomSeries):
        raise InputError(f"affine is only for arrays and tensors, but image is a {type(image).__name__}.")
    if isinstance(image, Scan):
        return image
    if isinstance(image, DicomSeries):
        return read_scan(image, channels=channels)
    if isinstance(image, str | os.PathLike):
        return read_scan(Path(image).expanduser(), channels=channels)

    voxels = _move_channels_last(convert_to_array("image", image), channels)
    check_size(voxels.shape, "image")
    affine_matrix = _get_tensor_affine(image) if affine is None else convert_to_array("affine", affine)
    if affine_matrix.shape != (4, 4):
        raise InputError(f"affine must have shape (4, 4), got {affine_matrix.shape}.")
    # Scans read from files are in Fortran order, and the order of summation affects the preprocessing.
    scan = Scan(voxels.copy(order="F"), affine_matrix.astype(np.float64))
    return validate_scan(scan, "image", channels)


def convert_to_array(parameter_name: str, value: Any) -> np.ndarray:
    """Return `value`, an array, a nested list or a tensor on any device, as a NumPy array.

    Raises:
        InputError: If it holds anything but real numbers. The message names `parameter_name`.
    """
    # Tensors are recognized by their methods, so that reading an array does not import PyTorch.
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
        value = value.numpy()
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise InputError(f"{parameter_name} must be a rectangular array, got {value!r:.60}.") from error
    if array.dtype.kind not in "biuf":
        raise InputError(f"{parameter_name} must be an array or a tensor of real numbers, got {value!r:.60}.")
    return array


def _move_channels_last(voxels: np.ndarray, channels: int) -> np.ndarray:
    if voxels.ndim == 4 and voxels.shape[0] == channels:
        return np.moveaxis(voxels, 0, -1)
    if voxels.ndim == 4 and voxels.shape[-1] == channels:
        return voxels
    if voxels.ndim == 3 and channels == 1:
        return voxels
    raise InputError(
        f"image has shape {voxels.shape}, expected a volume with {format_count(channels, 'channel')}, "
        f"such as ({channels}, I, J, K)."
    )


def _get_tensor_affine(image: Any) -> np.ndarray:
    if not hasattr(image, "affine"):
        raise InputError(
            f"image is a {type(image).__name__} without geometry, and affine is None. "
            "Call read_scan(image, affine=...) with the 4 x 4 matrix from voxel indices to RAS millimeters."
        )
    affine = convert_to_array("image.affine", image.affine)
    is_lps = getattr(image, "meta", {}).get("space") == "LPS"
    return LPS_RAS @ affine if is_lps and affine.shape == (4, 4) else affine
