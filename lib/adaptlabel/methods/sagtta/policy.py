"""A sub-policy: five of seven operations, with a learned mean μ and spread σ for each parameter."""

import itertools
import math
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import NamedTuple, Self

import torch
from torch import Tensor

from adaptlabel.methods.base import TensorDict, add_prefixes, extract_prefix
from adaptlabel.methods.sagtta import transforms
from adaptlabel.methods.sagtta.transforms import IDENTITY_TRANSFORM, DihedralTransform
from adaptlabel.ops.device import to_device_of
from adaptlabel.transforms.spatial import AffineTransform2D


class Operation(IntEnum):
    """The operations in the order of their application. The values are stored."""

    GAMMA = 0
    BLUR = 1
    CONTRAST = 2
    BRIGHTNESS = 3
    IDENTITY = 4
    RESIZE_CROP = 5
    FLIP_ROTATE = 6


class Parameter(IntEnum):
    """The columns of a sub-policy's values, which are stored in this order."""

    GAMMA = 0
    BLUR_SIGMA = 1
    CONTRAST = 2
    BRIGHTNESS = 3
    ROW_CROP = 4
    COLUMN_CROP = 5
    ROTATION_RADIANS = 6


class _ParameterSpec(NamedTuple):
    initial_mean: float
    initial_spread: float
    lower_bound: float
    upper_bound: float


_PARAMETER_SPECS = {
    Parameter.GAMMA: _ParameterSpec(0, 0.001, -0.75, 3),
    Parameter.BLUR_SIGMA: _ParameterSpec(1, 0, 0.1, 3),
    Parameter.CONTRAST: _ParameterSpec(0, 0.001, -0.75, 3),
    Parameter.BRIGHTNESS: _ParameterSpec(0, 0.001, -1, 1),
    Parameter.ROW_CROP: _ParameterSpec(0.1, 0, 0, 0.5),
    Parameter.COLUMN_CROP: _ParameterSpec(0.1, 0, 0, 0.5),
    Parameter.ROTATION_RADIANS: _ParameterSpec(0, 0.1, -0.3, 0.3),
}
_INITIAL_VALUES, _BOUNDS = torch.tensor(list(_PARAMETER_SPECS.values())).T.split(2)
_INTENSITY_OPERATIONS = (
    (Operation.GAMMA, Parameter.GAMMA, transforms.adjust_gamma),
    (Operation.BLUR, Parameter.BLUR_SIGMA, transforms.apply_gaussian_blur),
    (Operation.CONTRAST, Parameter.CONTRAST, transforms.adjust_contrast),
    (Operation.BRIGHTNESS, Parameter.BRIGHTNESS, transforms.adjust_brightness),
)
OPERATIONS_PER_POLICY = 5
MAX_SPREAD = 0.5
# One ε for each parameter, and two for the shift of the crop.
NOISE_SIZE = len(Parameter) + 2


@dataclass(frozen=True)
class AugmentedBatch:
    """Augmented `slices`, shape (N, I, H, W), which went through `affine_transform` and then `dihedral_transform`."""

    slices: Tensor
    affine_transform: AffineTransform2D | None = None
    dihedral_transform: DihedralTransform = IDENTITY_TRANSFORM

    def select_slices(self, slice_range: slice) -> "AugmentedBatch":
        """Return the views in `slice_range` with their transforms."""
        transform = self.affine_transform
        if transform is not None:
            transform = replace(transform, linear=transform.linear[slice_range], centers=transform.centers[slice_range])
        return AugmentedBatch(self.slices[slice_range], transform, self.dihedral_transform)

    def invert(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Undo the spatial transforms on the `logits` of these slices.

        Returns:
            Logits of shape (N, C, H, W), and the coverage of shape (N, 1, H, W): 1 where the view shows the pixel.
        """
        logits = self.dihedral_transform.invert(logits)
        if self.affine_transform is None:
            return logits, torch.ones_like(logits[:, :1])
        inverse = self.affine_transform.inverse()
        is_covered = inverse.build_grid(logits).abs().amax(3) <= 1
        return inverse(logits), is_covered.to(logits.dtype)[:, None]


@dataclass(frozen=True)
class PolicyOptimizerState:
    """AdamW's scalar `step_count` and its moments, which have the shape of a sub-policy's values."""

    step_count: Tensor
    first_moment: Tensor
    second_moment: Tensor

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`. The stored keys are those of PyTorch's optimizer state."""
        return cls(tensors["step"], tensors["exp_avg"], tensors["exp_avg_sq"])

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize into copies, which an optimizer may update in place."""
        tensors = {"step": self.step_count, "exp_avg": self.first_moment, "exp_avg_sq": self.second_moment}
        return {key: tensor.clone() for key, tensor in tensors.items()}


@dataclass(frozen=True)
class SubPolicy:
    """A random augmentation. Noise samples are draws of ε from U(−1, 1), shape (N or 1, `NOISE_SIZE`).

    Attributes:
        operations: The operations that it applies.
        values: μ and σ of each `Parameter`, shape (2, 7).
        optimizer_state: It persists from scan to scan, and is None before the first step.
    """

    operations: tuple[Operation, ...]
    values: Tensor
    optimizer_state: PolicyOptimizerState | None = None

    @classmethod
    def create_candidates(cls, *, blur_sigma: float = 1) -> list[Self]:
        """Return all 21 untrained sub-policies, whose blur starts at `blur_sigma` pixels."""
        combinations = itertools.combinations(Operation, OPERATIONS_PER_POLICY)
        return [cls.create_untrained(operations, blur_sigma=blur_sigma) for operations in combinations]

    @classmethod
    def create_untrained(cls, operations: tuple[Operation, ...], *, blur_sigma: float, brightness: float = 0) -> Self:
        """Return the untrained sub-policy of `operations` that starts at `blur_sigma` pixels and at `brightness`."""
        values = _INITIAL_VALUES.clone()
        values[0, Parameter.BLUR_SIGMA] = blur_sigma
        values[0, Parameter.BRIGHTNESS] = brightness
        return cls(operations, values)

    @classmethod
    def create_identity(cls) -> Self:
        """Return the sub-policy that changes nothing."""
        return cls((Operation.IDENTITY,), _INITIAL_VALUES.clone())

    @classmethod
    def from_tensors(cls, tensors: TensorDict) -> Self:
        """Deserialize `tensors`."""
        operations = tuple(map(Operation, tensors["rows"].tolist()))
        moments = extract_prefix(tensors, "moments")
        return cls(operations, tensors["values"], PolicyOptimizerState.from_tensors(moments) if moments else None)

    def to_tensors(self) -> dict[str, Tensor]:
        """Serialize under the stored keys."""
        moments = self.optimizer_state.to_tensors() if self.optimizer_state else {}
        return {"rows": torch.tensor(self.operations), "values": self.values, **add_prefixes({"moments": moments})}

    @property
    def is_identity(self) -> bool:
        """Whether it has no operation that changes anything."""
        return self.operations == (Operation.IDENTITY,)

    def add_spatial_offsets(self, crop_fraction: float, radians: float) -> "SubPolicy":
        """Return a copy whose mean view is cropped by another `crop_fraction`, and rotated by another `radians`."""
        values = self.values.clone()
        crop_parameters = [Parameter.ROW_CROP, Parameter.COLUMN_CROP]
        if Operation.RESIZE_CROP not in self.operations:
            values[0, crop_parameters] = 0
        values[0, crop_parameters] += crop_fraction
        values[0, Parameter.ROTATION_RADIANS] += radians
        return SubPolicy(tuple(sorted({*self.operations, Operation.RESIZE_CROP, Operation.FLIP_ROTATE})), values)

    def compute_parameters(self, noise_samples: Tensor) -> Tensor:
        """Return θ = μ + σ·ε within its bounds, shape (7, N), for ε = `noise_samples`."""
        means, spreads = self.values.to(noise_samples)
        parameters = means + spreads * noise_samples[:, : len(Parameter)]
        return parameters.clamp(*_BOUNDS.to(noise_samples)).T

    def apply_intensity_operations(self, slices: Tensor, noise_samples: Tensor) -> Tensor:
        """Return `slices`, shape (N, I, H, W), under the intensity operations alone, for `noise_samples`."""
        parameters = to_device_of(self.compute_parameters(noise_samples), slices)
        for operation, parameter, apply_operation in _INTENSITY_OPERATIONS:
            if operation in self.operations:
                slices = apply_operation(slices, parameters[parameter])
        return slices

    def augment(self, slices: Tensor, noise_samples: Tensor, dihedral_transform: DihedralTransform) -> AugmentedBatch:
        """Apply all operations to `slices`, shape (N, I, H, W), for `noise_samples`.

        `dihedral_transform` is used only if the sub-policy has `Operation.FLIP_ROTATE`.
        """
        noise_samples = noise_samples.to(slices.dtype).expand(len(slices), -1)
        slices = self.apply_intensity_operations(slices, noise_samples)
        has_crop = Operation.RESIZE_CROP in self.operations
        has_rotation = Operation.FLIP_ROTATE in self.operations
        if not has_crop and not has_rotation:
            return AugmentedBatch(slices)

        parameters = self.compute_parameters(noise_samples)
        crop_fractions = torch.stack([parameters[Parameter.ROW_CROP], parameters[Parameter.COLUMN_CROP]], dim=1)
        radians = parameters[Parameter.ROTATION_RADIANS]
        if not has_crop:
            crop_fractions = torch.zeros_like(crop_fractions)
        if not has_rotation:
            radians = torch.zeros_like(radians)
            dihedral_transform = IDENTITY_TRANSFORM
        shifts = noise_samples[:, len(Parameter) :]
        affine_transform = transforms.build_resize_crop(slices, crop_fractions, shifts, radians)
        augmented_slices = dihedral_transform.apply(affine_transform(slices))
        return AugmentedBatch(augmented_slices, affine_transform, dihedral_transform)

    def format_description(self) -> str:
        """Return the operations with their mean parameters, for display."""
        means, spreads = self.values.tolist()
        mean_degrees = math.degrees(means[Parameter.ROTATION_RADIANS])
        spread_degrees = math.degrees(spreads[Parameter.ROTATION_RADIANS])
        descriptions = {
            Operation.GAMMA: f"gamma {1 + means[Parameter.GAMMA]:.2f}",
            Operation.BLUR: f"blur of {means[Parameter.BLUR_SIGMA]:.2f} pixels",
            Operation.CONTRAST: f"contrast x {1 + means[Parameter.CONTRAST]:.2f}",
            Operation.BRIGHTNESS: f"brightness {means[Parameter.BRIGHTNESS]:+.2f}",
            Operation.IDENTITY: "identity",
            Operation.RESIZE_CROP: f"crop of {means[Parameter.ROW_CROP]:.0%} by {means[Parameter.COLUMN_CROP]:.0%}",
            Operation.FLIP_ROTATE: f"rotation by {mean_degrees:.0f} ± {spread_degrees:.0f} degrees",
        }
        return ", ".join(descriptions[operation] for operation in self.operations)


def clamp_values(values: Tensor) -> Tensor:
    """Return a sub-policy's `values`, shape (2, 7), with μ inside its bounds and σ from 0 to `MAX_SPREAD`."""
    means = values[0].clamp(*_BOUNDS)
    spreads = values[1].abs().clamp_max(MAX_SPREAD)
    return torch.stack([means, spreads])
