"""Running a bundle's own preprocessing on a scan in memory."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from monai import transforms as monai
from monai.data import MetaTensor

from adaptlabel.data.scan import Scan, check_size
from adaptlabel.ops.interpolation import interpolate_axis
from adaptlabel.transforms.nearest_ties import AxisSamples, add_tie_directions, trace_nearest_inversion
from adaptlabel.transforms.volume import PreprocessedVolume
from adaptlabel.utils.errors import InputError
from adaptlabel.utils.formatting import format_list, format_shape

IMAGE_KEY = "image"
LABEL_KEY = "label"
# These are skipped: the scan is already in memory, with its channels first, on the right device.
LOADING_TRANSFORMS = (
    monai.LoadImaged | monai.EnsureChannelFirstd | monai.EnsureTyped | monai.ToTensord | monai.ToDeviced
)


class BundlePreprocessor:
    """Converts a scan to the input of a bundle's network.

    Args:
        transforms: The bundle's `preprocessing`.
        device: Where the transforms run.
        slice_axis: The spatial axis of the preprocessed image along which slices are taken.
        takes_2d_images: Whether the bundle's network and inferer are 2D. Unless a transform is 3D, each slice of a
            scan is then preprocessed separately.
        channel_count: The number of input channels.
        interpolation_order: 1 if predictions return to the scan's grid linearly, 0 if by nearest neighbor.

    Attributes:
        input_keys: The one key under which the bundle loads the image, or one key for each channel.
        output_key: The key of the network's input.
        is_slice_wise: Whether each slice is preprocessed separately.

    Raises:
        ValueError: If a transform has only keys that nothing loads.
    """

    def __init__(
        self,
        transforms: Any,
        device: torch.device,
        slice_axis: int = 2,
        *,
        takes_2d_images: bool = False,
        channel_count: int = 1,
        interpolation_order: int = 1,
    ) -> None:
        steps = monai.Compose(transforms).flatten().transforms
        self.input_keys = _find_input_keys(steps, channel_count)
        self.output_key = self.input_keys[0] if len(self.input_keys) == 1 else IMAGE_KEY
        self._steps = _select_image_steps(steps, {*self.input_keys, self.output_key})
        for step in self._steps:
            # A step may also name a label, which validation would load.
            step.allow_missing_keys = True
        self._device = device
        self._slice_axis = slice_axis
        self._interpolation_order = interpolation_order
        self.is_slice_wise = takes_2d_images and not any(_is_3d_transform(step) for step in self._steps)

    def __call__(self, scan: Scan) -> PreprocessedVolume:
        """Preprocess `scan`, or raise `InputError` if a transform rejects it."""
        # The voxels stay in a file's memory order, since transposing them is cheaper once they are resampled.
        voxels = torch.from_numpy(np.stack([channel.T for channel in scan.channels], dtype=np.float32))
        image = MetaTensor(voxels.to(self._device).permute(0, 3, 2, 1), affine=torch.as_tensor(scan.affine))
        nearest_samples: list[AxisSamples] = []
        try:
            image = self._transform_each_slice(image) if self.is_slice_wise else self._transform(image, nearest_samples)
        except (RuntimeError, ValueError, KeyError) as error:
            raise InputError(
                f"The model's preprocessing cannot take this scan of {format_shape(scan.shape)}: {error}"
            ) from error
        slices = image.as_tensor().float().movedim(1 + self._slice_axis, 0).contiguous()
        column_order = [self._slice_axis, *(axis for axis in range(4) if axis != self._slice_axis)]
        affine = image.affine.cpu().numpy()[:, column_order]
        orders = (self._interpolation_order,) * 3
        volume = PreprocessedVolume.from_scan(scan, slices, affine, interpolation_orders=orders)
        return add_tie_directions(volume, scan.affine, nearest_samples) if nearest_samples else volume

    def __str__(self) -> str:
        step_names = format_list(type(step).__name__ for step in self._steps)
        return f"{step_names}, on each slice alone" if self.is_slice_wise else step_names

    def _transform(self, image: MetaTensor, nearest_samples: list[AxisSamples] | None = None) -> MetaTensor:
        """Run the steps on `image`. If predictions return by nearest neighbor, extend `nearest_samples`."""
        data: dict[Hashable, Any] = {}
        for key, channels in zip(self.input_keys, image.as_tensor().chunk(len(self.input_keys)), strict=True):
            data[key] = MetaTensor(channels, affine=image.affine)
            data[f"{key}_meta_dict"] = data[key].meta
        for step in self._steps:
            if isinstance(step, monai.Spacingd):
                keys = [key for key in step.keys if key in data]
                if keys and nearest_samples is not None and self._interpolation_order == 0:
                    nearest_samples += trace_nearest_inversion(step, keys[0], data[keys[0]])
                data |= {key: _apply_spacing(step, key, data[key]) for key in keys}
            else:
                data = dict(step(data))
            # A step that concatenates the channels may return a plain array.
            if self.output_key in data and not isinstance(data[self.output_key], MetaTensor):
                if self.output_key in self.input_keys:
                    raise ValueError(f"{type(step).__name__} discards the image's geometry")
                data[self.output_key] = MetaTensor(data[self.output_key], affine=data[self.input_keys[0]].affine)
        return data[self.output_key].to(self._device)

    def _transform_each_slice(self, image: MetaTensor) -> MetaTensor:
        plane_affine = torch.diag(torch.cat([image.pixdim[:2], image.affine.new_ones(2)]))
        planes = [self._transform(MetaTensor(plane, affine=plane_affine)) for plane in image.as_tensor().unbind(3)]
        if any(not torch.allclose(plane.affine, planes[0].affine) for plane in planes):
            raise ValueError("it puts each slice on a different grid")
        to_original_indices = torch.linalg.solve(plane_affine, planes[0].affine)
        voxels = torch.stack([plane.as_tensor() for plane in planes], dim=3)
        return MetaTensor(voxels, affine=image.affine @ to_original_indices)


def _find_input_keys(steps: Sequence[Any], channel_count: int) -> list[Hashable]:
    keyed_steps = [step for step in steps if hasattr(step, "keys")]
    loaders = [step for step in keyed_steps if isinstance(step, monai.LoadImaged)] or keyed_steps
    loaded_keys = list(dict.fromkeys(key for loader in loaders for key in loader.keys))
    image_keys = [key for key in loaded_keys if key != LABEL_KEY]
    if IMAGE_KEY in image_keys or not image_keys:
        input_keys: list[Hashable] = [IMAGE_KEY]
    else:
        input_keys = image_keys if len(image_keys) == channel_count else image_keys[:1]

    # Steps for other keys are skipped, so a misspelled key must not pass for one of those.
    known_keys = {*loaded_keys, *(name for step in steps if isinstance(step, monai.CopyItemsd) for name in step.names)}
    if len(input_keys) > 1:
        known_keys.add(IMAGE_KEY)
    for step in keyed_steps:
        is_optional = getattr(step, "allow_missing_keys", False) or isinstance(step, monai.DeleteItemsd)
        if known_keys.isdisjoint(step.keys) and not is_optional:
            raise ValueError(f"{type(step).__name__} has the keys {format_list(step.keys)}, which nothing loads")
    return input_keys


def _select_image_steps(steps: Sequence[Any], image_keys: set[Hashable]) -> list[Any]:
    """Return the `steps` that act on `image_keys` or their copies, or that do not declare their keys."""
    keys = set(image_keys)
    selected_steps = []
    for step in steps:
        if isinstance(step, LOADING_TRANSFORMS) or keys.isdisjoint(getattr(step, "keys", keys)):
            continue
        selected_steps.append(step)
        if isinstance(step, monai.CopyItemsd):
            keys.update(step.names)
    return selected_steps


def _is_3d_transform(step: object) -> bool:
    match step:
        case monai.Orientationd():
            return len(step.ornt_transform.axcodes or "") == 3
        case monai.Spacingd():
            return len(step.spacing_transform.pixdim) == 3
        case monai.Resized():
            return np.size(step.resizer.spatial_size) == 3
    return False


def _apply_spacing(transform: monai.Spacingd, key: Hashable, image: MetaTensor) -> MetaTensor:
    """Let MONAI choose the grid, then interpolate axis by axis, which gives its values without a 3D sampling grid."""
    pending: Any = transform({key: MetaTensor(image.as_tensor(), affine=image.affine)}, lazy=True)[key]
    output_shape = pending.peek_pending_shape()
    check_size(output_shape, "At the model's spacing, the scan")
    key_index = transform.keys.index(key)
    settings = (transform.mode[key_index], transform.padding_mode[key_index], transform.align_corners[key_index])
    if settings != ("bilinear", "border", False) or transform.spacing_transform.diagonal or image.ndim < 4:
        return transform({key: image})[key]  # type: ignore[return-value]

    output_affine = pending.peek_pending_affine()
    to_input_indices = torch.linalg.solve(image.affine, output_affine.to(image.affine))
    voxels = image.as_tensor().permute(0, 3, 2, 1)
    # Whole slices are the cheapest to blend, and leave less work for the other axes.
    for axis in (2, 0, 1):
        input_size = image.shape[axis + 1]
        indices = torch.arange(output_shape[axis])
        positions = (indices * to_input_indices[axis, axis] + to_input_indices[axis, 3]).clamp(0, input_size - 1)
        if len(indices) != input_size or (positions - indices).abs().max() > 1e-3:
            voxels = interpolate_axis(voxels.contiguous(), 3 - axis, positions.to(voxels))
    return MetaTensor(voxels.permute(0, 3, 2, 1).contiguous(), affine=output_affine)
