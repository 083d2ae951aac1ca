"""Intensity mappings: deterministic changes of a whole scan's first channel, which precede a sub-policy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from adaptlabel.methods.base import TensorDict
from adaptlabel.ops.device import to_device_of
from adaptlabel.ops.filters import downsample_2x
from adaptlabel.ops.sampling import subsample_strided
from adaptlabel.transforms.bias_field import correct_bias_field
from adaptlabel.transforms.intensity_curves import MAX_QUANTILE_SAMPLES, apply_control_points
from adaptlabel.transforms.volume import PreprocessedVolume

# A voxel above this fraction of the mean intensity belongs to the body.
MIN_BODY_INTENSITY = 0.5
# The sigma of the body density, as a fraction of the square root of the body's mean area in a slice.
BODY_SIGMA_FRACTION = 0.18
# The factor from a stored gain parameter to a logarithmic gain.
LOG_GAIN_SCALE = 0.7


@dataclass(frozen=True, eq=False)
class IntensityMapping:
    """Operations in the order of their application. The defaults change nothing.

    Attributes:
        corrects_bias_field: Whether the scan is divided by its smooth gain.
        gains: Gain parameters on a (slice, row, column) grid that spans the volume. The search does not set them,
            but stored curves may have them.
        control_points: A piecewise linear curve that need not be monotonic, shape (K,).
        closing_weight: If positive, the weight of a 3 x 3 closing, which fills thin dark lines. If negative, that of
            an opening, which removes thin bright ones.
        shading_exponent: The scan is multiplied by this power of the body density, which darkens the body wall.
        uses_scan_statistics: Whether batch norm takes the statistics of the mapped scan instead of the stored ones.
    """

    corrects_bias_field: bool = False
    gains: Tensor | None = None
    control_points: Tensor | None = None
    closing_weight: float = 0
    shading_exponent: float = 0
    uses_scan_statistics: bool = False

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`, which may also hold an initial curve with learned offsets."""
        if "initial_curve" in tensors:
            initial_curve = tensors["initial_curve"]
            control_points = initial_curve + _resample_linear(tensors["offsets"], len(initial_curve))
            return cls(gains=tensors["gains"], control_points=control_points, uses_scan_statistics=True)
        return cls(
            corrects_bias_field=bool(tensors["corrects_bias_field"]),
            gains=tensors.get("gains"),
            control_points=tensors.get("control_points"),
            closing_weight=float(tensors["closing_weight"]),
            shading_exponent=float(tensors["shading_exponent"]),
            uses_scan_statistics=bool(tensors["uses_scan_statistics"]),
        )

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the attributes' names."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        return {name: torch.as_tensor(value, dtype=torch.float32) for name, value in values.items()}

    def list_descriptions(self) -> list[str]:
        """Return a phrase for each operation that changes something, for display."""
        descriptions = []
        if self.corrects_bias_field:
            descriptions.append("bias-field correction")
        if self.gains is not None:
            gains = (LOG_GAIN_SCALE * self.gains).exp()
            descriptions.append(f"gain {gains.min():.2f} to {gains.max():.2f}")
        if self.control_points is not None:
            points = ", ".join(f"{point:.2f}" for point in self.control_points[::2].tolist())
            descriptions.append(f"intensity curve through {points}")
        if self.closing_weight:
            descriptions.append("closing" if self.closing_weight > 0 else "opening")
        if self.shading_exponent:
            descriptions.append("darkened body wall")
        if self.uses_scan_statistics:
            descriptions.append("the scan's statistics")
        return descriptions


IDENTITY_MAPPING = IntensityMapping()


class ScanMapper:
    """Applies mappings to `volume`, and estimates its smooth fields once."""

    def __init__(self, volume: PreprocessedVolume) -> None:
        self._volume = volume
        self._minimum = volume.slices[:, 0].min()

    def apply(self, mapping: IntensityMapping, slice_indices: Tensor | slice = slice(None)) -> Tensor:
        """Return the slices `slice_indices` under `mapping`, shape (N, I, H, W), with their mean and variance."""
        slices = (self._corrected_slices if mapping.corrects_bias_field else self._volume.slices)[slice_indices]
        changes_moments = mapping.closing_weight or mapping.shading_exponent
        if mapping.gains is None and mapping.control_points is None and not changes_moments:
            return slices
        original = slices[:, :1] - self._minimum
        channel = original
        if mapping.gains is not None:
            log_gains = _resample_linear(LOG_GAIN_SCALE * mapping.gains.permute(1, 2, 0), len(self._volume.slices))
            log_gains = to_device_of(log_gains.permute(2, 0, 1), slices)[slice_indices]
            channel = channel * _resample_in_plane(log_gains, slices, align_corners=True).exp()
        if mapping.control_points is not None:
            reference = subsample_strided(original, MAX_QUANTILE_SAMPLES)
            channel = apply_control_points(channel, to_device_of(mapping.control_points, slices), reference)
        if mapping.closing_weight > 0:
            channel = channel.lerp(compute_closing(channel), mapping.closing_weight)
        if mapping.closing_weight < 0:
            channel = channel.lerp(-compute_closing(-channel), -mapping.closing_weight)
        if mapping.shading_exponent:
            shading = self._body_density[slice_indices] ** mapping.shading_exponent
            channel = (channel - channel.min()) * _resample_in_plane(shading, slices, align_corners=False)
        if changes_moments:
            channel = (channel - channel.mean()) * (original.std() / channel.std().clamp_min(1e-6)) + original.mean()
        return torch.cat([channel + self._minimum, slices[:, 1:]], dim=1)

    @cached_property
    def _corrected_slices(self) -> Tensor:
        return correct_bias_field(self._volume.slices)

    @cached_property
    def _body_density(self) -> Tensor:
        """The blurred body mask at a quarter of the in-plane resolution, with a maximum of 1, shape (D, h, w)."""
        intensities = self._volume.slices[:, 0] - self._minimum
        is_body = intensities > MIN_BODY_INTENSITY * intensities.mean()
        body_fractions = downsample_2x(downsample_2x(is_body.float())).cpu()
        sigma = BODY_SIGMA_FRACTION * float(body_fractions.sum((1, 2)).mean().sqrt())
        slice_spacing, row_spacing, _ = self._volume.spacing
        slice_sigma = 4 * sigma * row_spacing / slice_spacing
        density = ndimage.gaussian_filter(body_fractions.numpy(), (slice_sigma, sigma, sigma))
        return to_device_of(torch.from_numpy(density / max(density.max(), 1e-6)), intensities)


def compute_closing(slices: Tensor) -> Tensor:
    """Return the grayscale closing of `slices`, shape (N, I, H, W), by a square of 3 x 3 pixels."""
    return -_dilate(-_dilate(slices))


def _dilate(slices: Tensor) -> Tensor:
    """It equals `max_pool2d` with stride 1, and is several times faster on a CPU."""
    padded = functional.pad(slices, (1, 1, 1, 1), mode="replicate")
    row_maxima = padded[..., :-2].maximum(padded[..., 1:-1]).maximum(padded[..., 2:])
    return row_maxima[:, :, :-2].maximum(row_maxima[:, :, 1:-1]).maximum(row_maxima[:, :, 2:])


def _resample_in_plane(maps: Tensor, slices: Tensor, *, align_corners: bool) -> Tensor:
    """Interpolate `maps`, shape (N, h, w), to the size of `slices`, as shape (N, 1, H, W)."""
    return functional.interpolate(maps[:, None], slices.shape[2:], mode="bilinear", align_corners=align_corners)


def _resample_linear(values: Tensor, size: int) -> Tensor:
    """Interpolate the last axis of `values` to `size` points with the same ends."""
    rows = values.reshape(1, -1, values.shape[-1])
    return functional.interpolate(rows, size, mode="linear", align_corners=True).view(*values.shape[:-1], size)
