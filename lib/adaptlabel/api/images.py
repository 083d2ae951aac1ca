"""Finding and reading scans, and writing masks. None of this imports PyTorch."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from adaptlabel.api.arguments import PathInput, convert_to_path, create_series_filter
from adaptlabel.data.scan import Scan
from adaptlabel.io import images
from adaptlabel.io.scan_index import ScanIndex, index_directory
from adaptlabel.io.scan_inputs import ImageInput, convert_to_array, convert_to_scan
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list

if TYPE_CHECKING:
    from torch import Tensor

MASK_SUFFIXES = (".nii.gz", ".nii", ".nrrd")


def list_scans(
    directory: PathInput, *, modality: str | None = None, series_description: str | None = None, channels: int = 1
) -> ScanIndex:
    """Find the image files in a directory, and the DICOM series at any depth. Only headers are read.

    Args:
        directory: Image files, or a PACS export.
        modality: Only DICOM series of these comma-separated modalities, such as "MR,CT".
        series_description: Only DICOM series whose description matches this case-insensitive regular expression.
        channels: The model's channel count. With several, `CASE_0000`, `CASE_0001` and so on are one case.

    Returns:
        The `cases` by id, and the `skipped_files`, each with the reason.

    Raises:
        InputError: If `directory` does not exist, or a filter is invalid.
    """
    series_filter = create_series_filter(modality, series_description)
    return index_directory(convert_to_path("directory", directory), channels=channels, series_filter=series_filter)


def read_scan(image: ImageInput, *, affine: ArrayLike | None = None, channels: int = 1) -> Scan:
    """Read a scan, or make one from an array.

    Args:
        image: An image file, a directory with one DICOM series, a location from `list_scans`, a MONAI `MetaTensor`,
            or an array or tensor of shape (I, J, K) or (C, I, J, K).
        affine: For an array or tensor, the map from voxel indices to RAS millimeters, shape (4, 4).
        channels: The model's channel count, C.

    Raises:
        InputError: If `image` is unreadable or no volume, or if `affine` is missing or invalid.
    """
    return convert_to_scan(image, affine=affine, channels=channels)


def write_mask(path: PathInput, mask: "np.ndarray | Tensor", scan: ImageInput) -> Path:
    """Write a mask with its scan's geometry. A file at `path` is replaced atomically.

    Args:
        path: Ends in `.nii.gz`, `.nii` or `.nrrd`.
        mask: Integer label values from 0 to 255, shape (I, J, K) or (1, I, J, K).
        scan: The scan, as `read_scan` returns or accepts it.

    Returns:
        `path`.

    Raises:
        InputError: If `path` has another suffix or is the scan's own, or if `mask` does not fit `scan`.
    """
    output_path = convert_to_path("path", path)
    check_mask_suffix("path", output_path)
    if isinstance(scan, str | Path) and Path(scan).expanduser().resolve() == output_path.resolve():
        raise InputError(f"path={str(output_path)!r} is the scan itself, which the mask would replace.")
    reference_scan = convert_to_scan(scan)
    images.write_mask(output_path, _convert_to_mask(mask, reference_scan.shape), reference_scan)
    return output_path


def check_mask_suffix(parameter_name: str, path: Path) -> None:
    """Raise `InputError`, naming `parameter_name`, unless a mask can be written in the format of `path`."""
    if not path.name.endswith(MASK_SUFFIXES):
        raise InputError(f"{parameter_name} must end in one of {format_list(MASK_SUFFIXES)}, got {str(path)!r}.")


def _convert_to_mask(mask: "np.ndarray | Tensor", shape: tuple[int, ...]) -> np.ndarray:
    voxels = convert_to_array("mask", mask)
    if voxels.shape not in (shape, (1, *shape)):
        raise InputError(f"mask has shape {voxels.shape}, expected the scan's shape {shape}.")
    label_values = np.nan_to_num(voxels).clip(0, 255).astype(np.uint8)
    is_invalid = label_values != voxels
    if is_invalid.any():
        raise InputError(f"mask must hold integers from 0 to 255, got {voxels[is_invalid][0]}.")
    return label_values.reshape(shape)
