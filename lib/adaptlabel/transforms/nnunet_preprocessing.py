"""The preprocessing that nnU-Net's plans prescribe: transpose, crop to the nonzero voxels, normalize, resample.

It is written here, and tested against nnU-Net's own, so that serving a model does not need the nnunetv2 package.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from nibabel import orientations
from scipy import ndimage
from torch import Tensor

from adaptlabel.data.scan import Scan, check_size
from adaptlabel.transforms.splines import resample_spline
from adaptlabel.transforms.volume import PreprocessedVolume
from adaptlabel.utils.errors import InputError, get_choice

NORMALIZATION_SCHEMES = (
    "ZScoreNormalization",
    "CTNormalization",
    "NoNormalization",
    "RescaleTo01Normalization",
    "RGBTo01Normalization",
)
MIN_STD = 1e-8
ANISOTROPY_THRESHOLD = 3
TORCH_MODE_ORDERS = {"nearest-exact": 0, "linear": 1}


@dataclass(frozen=True)
class ResamplingConfig:
    """One of the plans' resampling functions, with its arguments.

    Attributes:
        order: The spline order.
        order_z: The spline order along the coarse axis, where that is resampled separately.
        force_separate_z: Whether it is. None leaves that to `anisotropy_threshold`.
        anisotropy_threshold: The ratio of the largest to the smallest spacing above which an axis counts as coarse.
        is_enabled: False if the scan keeps its grid.
    """

    order: int = 1
    order_z: int = 0
    force_separate_z: bool | None = None
    anisotropy_threshold: float = ANISOTROPY_THRESHOLD
    is_enabled: bool = True

    @classmethod
    def from_plan(cls, configuration: dict[str, Any], field_name: str) -> Self:
        """Read the function `field_name` of the plans' `configuration`, or raise `InputError` if it is unknown."""
        function_name = configuration[field_name]
        arguments = configuration[f"{field_name}_kwargs"]
        threshold = arguments.get("separate_z_anisotropy_threshold", ANISOTROPY_THRESHOLD)
        if function_name == "resample_data_or_seg_to_shape":
            order = arguments.get("order", 3)
            return cls(order, arguments.get("order_z", 0), arguments.get("force_separate_z", False), threshold)
        if function_name == "resample_torch_fornnunet":
            order = get_choice(f"mode of {field_name}", arguments.get("mode", "linear"), TORCH_MODE_ORDERS)
            mode_z = arguments.get("aniso_axis_mode", "nearest-exact")
            order_z = get_choice(f"aniso_axis_mode of {field_name}", mode_z, TORCH_MODE_ORDERS)
            return cls(order, order_z, arguments.get("force_separate_z"), threshold)
        if function_name == "no_resampling_hack":
            return cls(is_enabled=False)
        raise InputError(
            f"The plans set {field_name}={function_name!r}, which is custom code that cannot be run here. If it "
            "resamples as resample_data_or_seg_to_shape does, write that name in its place."
        )

    def find_coarse_axis(self, input_spacing: np.ndarray, output_spacing: np.ndarray) -> int | None:
        """Return the axis that is resampled separately from `input_spacing` to `output_spacing`, if there is one."""
        if self.force_separate_z is None:
            spacings = [input_spacing, output_spacing]
            candidates = [each for each in spacings if each.max() / each.min() > self.anisotropy_threshold]
        else:
            candidates = [input_spacing] if self.force_separate_z else []
        if not candidates:
            return None
        # A file stores its spacing in float32, so equal spacings of an oblique scan differ in the affine.
        [coarse_axes] = np.nonzero(np.isclose(candidates[0], candidates[0].max(), rtol=1e-6))
        return int(coarse_axes[0]) if len(coarse_axes) == 1 else None

    def get_axis_orders(self, coarse_axis: int | None) -> tuple[int, ...]:
        """Return the spline order of each axis, given the `coarse_axis`."""
        return tuple(self.order_z if axis == coarse_axis else self.order for axis in range(3))


@dataclass(frozen=True)
class NnUNetPreprocessor:
    """Converts a scan to the input of an nnU-Net.

    Attributes:
        axis_order: The plans' `transpose_forward`.
        spacing: The target spacing in millimeters: in-plane for a 2D configuration, else of all three axes.
        normalization_schemes: The class name of each channel's normalization.
        use_mask_for_norm: Whether each channel's z-score is restricted to the nonzero region.
        intensity_properties: The training set's statistics by channel index, for CT normalization.
        image_resampling: How the image is resampled.
        logit_resampling: How the logits return to the scan's grid.
        orientation: The axis codes to which a scan is reoriented first, or None to keep each file's axes.
        zooms_first: Whether the scan is resampled before all else, as TotalSegmentator does it.
    """

    axis_order: tuple[int, ...]
    spacing: tuple[float, ...]
    normalization_schemes: tuple[str, ...]
    use_mask_for_norm: tuple[bool, ...]
    intensity_properties: dict[str, dict[str, float]]
    image_resampling: ResamplingConfig
    logit_resampling: ResamplingConfig
    orientation: str | None = None
    zooms_first: bool = False

    def __post_init__(self) -> None:
        for scheme in self.normalization_schemes:
            get_choice("entry of normalization_schemes", scheme, dict.fromkeys(NORMALIZATION_SCHEMES))

    def __call__(self, scan: Scan, device: torch.device) -> PreprocessedVolume:
        """Preprocess `scan`. The result is on `device`."""
        image, affine = self._reorient(scan)
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        target_spacing = np.array([spacing[0], *self.spacing][-3:])
        if self.zooms_first:
            image, affine = _zoom(image, affine, spacing / target_spacing)
            spacing = target_spacing
        elif not self.image_resampling.is_enabled:
            target_spacing = spacing

        is_nonzero = (image != 0).any(axis=0)
        bounding_boxes = ndimage.find_objects(is_nonzero.view(np.uint8))
        box = bounding_boxes[0] if bounding_boxes else tuple(slice(0, size) for size in is_nonzero.shape)
        channels = [self._normalize(channel[box], index, is_nonzero[box]) for index, channel in enumerate(image)]

        cropped_shape = np.array(channels[0].shape)
        output_shape = np.rint(cropped_shape * spacing / target_spacing).astype(int).clip(1)
        check_size(output_shape, "At the model's spacing, the scan")
        coarse_axis = self.image_resampling.find_coarse_axis(spacing, target_spacing)
        resampled = self._resample(torch.from_numpy(np.stack(channels)).to(device), output_shape, coarse_axis)

        scales = cropped_shape / output_shape
        to_input_indices = np.diag([*scales, 1])
        to_input_indices[:3, 3] = (scales - 1) / 2 + [axis_range.start for axis_range in box]
        volume = PreprocessedVolume.from_scan(scan, resampled.transpose(0, 1).contiguous(), affine @ to_input_indices)
        if self.zooms_first:
            return replace(volume, interpolation_orders=(0, 0, 0))
        coarse_axis = self.logit_resampling.find_coarse_axis(target_spacing, spacing)
        return replace(volume, interpolation_orders=self.logit_resampling.get_axis_orders(coarse_axis))

    def _reorient(self, scan: Scan) -> tuple[np.ndarray, np.ndarray]:
        """Return the channels, shape (I, D, H, W), and their affine. `axis_order` permutes the reverse of NIfTI's."""
        current = orientations.io_orientation(scan.affine)
        target = orientations.axcodes2ornt(self.orientation) if self.orientation else current
        reorientation = orientations.ornt_transform(current, target)
        axes = [2 - axis for axis in self.axis_order]
        channels = [orientations.apply_orientation(channel, reorientation).transpose(axes) for channel in scan.channels]
        affine = scan.affine @ orientations.inv_ornt_aff(reorientation, scan.shape)
        return np.array(channels, np.float32), affine[:, [*axes, 3]]

    def _normalize(self, image: np.ndarray, channel_index: int, is_nonzero: np.ndarray) -> np.ndarray:
        match self.normalization_schemes[channel_index]:
            case "CTNormalization":
                properties = self.intensity_properties[str(channel_index)]
                clipped = image.clip(properties["percentile_00_5"], properties["percentile_99_5"])
                return (clipped - properties["mean"]) / max(properties["std"], MIN_STD)
            case "RescaleTo01Normalization":
                return (image - image.min()) / max(np.ptp(image), MIN_STD)
            case "RGBTo01Normalization":
                return image / 255
            case "ZScoreNormalization" if self.use_mask_for_norm[channel_index]:
                is_body = ndimage.binary_fill_holes(is_nonzero)
                body_values = image[is_body]
                return np.where(is_body, (image - body_values.mean()) / max(body_values.std(), MIN_STD), image)
            case "ZScoreNormalization":
                return (image - image.mean()) / max(image.std(), MIN_STD)
        return image

    def _resample(self, image: Tensor, shape: np.ndarray, coarse_axis: int | None) -> Tensor:
        """Resample `image`, shape (I, D, H, W). As in scikit-image, a spline's overshoot is clipped."""
        fine_dims = [axis + 1 for axis in range(3) if axis != coarse_axis]
        minimum = image.amin(fine_dims, keepdim=True)
        maximum = image.amax(fine_dims, keepdim=True)
        for dim in fine_dims:
            image = _resize_axis(image, dim, shape[dim - 1], self.image_resampling.order)
        image = image.clamp(minimum, maximum)
        if coarse_axis is None:
            return image
        return _resize_axis(image, coarse_axis + 1, shape[coarse_axis], self.image_resampling.order_z)


def _resize_axis(image: Tensor, dim: int, size: int, order: int) -> Tensor:
    """Resample dimension `dim` of `image` to `size` elements that cover the same extent."""
    positions = (np.arange(size) + 0.5) * (image.shape[dim] / size) - 0.5
    return resample_spline(image, dim, positions, order)


def _zoom(image: np.ndarray, affine: np.ndarray, factors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Resample as TotalSegmentator does: linearly, with aligned corner voxels, and truncated to integers."""
    input_shape = np.array(image.shape[1:])
    output_shape = np.rint(input_shape * factors).clip(1)
    check_size(output_shape, "At the model's spacing, the scan")
    # In float64, like the tool: truncation would turn a rounding error into a difference of 1.
    channels = [
        ndimage.zoom(channel, output_shape / input_shape, np.float64, order=1, mode="nearest") for channel in image
    ]
    scales = np.where(output_shape > 1, (input_shape - 1) / (output_shape - 1).clip(1), 2 * input_shape)
    return np.trunc(channels).astype(np.float32), affine @ np.diag([*scales.clip(1e-3), 1])
