"""The frozen network on one scan, and the batches that the search draws from that scan."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from adaptlabel.methods.sagtta.intensity_mapping import IntensityMapping, ScanMapper
from adaptlabel.methods.sagtta.policy import NOISE_SIZE, SubPolicy
from adaptlabel.methods.sagtta.transforms import DIHEDRAL_TRANSFORMS, IDENTITY_TRANSFORM, DihedralTransform
from adaptlabel.models.network import NetworkRunner
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.class_maps import argmax_classes, compute_label_map_dice
from adaptlabel.ops.device import to_device_of
from adaptlabel.ops.sampling import sample_stratified, sample_uniform, subsample_strided
from adaptlabel.ops.slabs import split_slabs
from adaptlabel.training.patch_sampling import sample_patches
from adaptlabel.transforms.spatial import compute_center
from adaptlabel.transforms.volume import PreprocessedVolume

PROBE_SLICE_COUNT = 8
# A 2D network's fixed probe is every fourth eligible slice, within these limits.
FIXED_PROBE_STRIDE = 4
MIN_FIXED_PROBE_COUNT = 6
MAX_FIXED_PROBE_COUNT = 16
# Quantiles are estimated from this many values. The counts are primes, so that a stride rarely follows a column.
VOLUME_SAMPLE_COUNT = 100_003
SLICE_SAMPLE_COUNT = 2003
# Scaling by the maximum would let a few bright voxels squeeze all tissue into the bottom of the range.
UPPER_QUANTILE = 0.999
MIN_ELIGIBLE_MEAN = 0.2
MIN_TOLERATED_DICE = 0.9


@dataclass(frozen=True)
class SearchBatch:
    """The random inputs of one evaluation of a sub-policy.

    Attributes:
        slices: Scaled slices, shape (N, I, H, W).
        noise_samples: Draws of ε, shape (N or 1, `NOISE_SIZE`).
        dihedral_transform: The flip and rotation of all slices.
    """

    slices: Tensor
    noise_samples: Tensor
    dihedral_transform: DihedralTransform


@dataclass
class PassCounter:
    """The `count` of slices that have gone through the network, forward and backward."""

    count: int = 0

    def add(self, slice_count: int) -> None:
        """Count a pass of `slice_count` slices."""
        self.count += slice_count


class FrozenPredictor:
    """Runs a network on augmented views of one scan.

    Augmentations act on intensities scaled to [0, 1], and views are scaled back with the same constants. Normalizing
    each view anew would cancel brightness and contrast.

    Args:
        network: The network, which is never trained.
        slices: Its preprocessed input, shape (D, I, H, W).
        pass_counter: Counts the passes. By default it is a new one.
        uses_scan_statistics: Whether each view of the whole scan overwrites the batch-norm statistics with its own.

    Attributes:
        slices: The scaled input.
    """

    def __init__(
        self,
        network: NetworkRunner,
        slices: Tensor,
        pass_counter: PassCounter | None = None,
        *,
        uses_scan_statistics: bool = False,
    ) -> None:
        self.network = network
        self.pass_counter = pass_counter or PassCounter()
        self._uses_scan_statistics = uses_scan_statistics
        self._minimum = slices.amin((0, 2, 3), keepdim=True)
        samples = torch.stack([subsample_strided(channel, VOLUME_SAMPLE_COUNT) for channel in slices.unbind(1)])
        upper_quantile = samples.quantile(UPPER_QUANTILE, dim=1).view_as(self._minimum)
        maximum = torch.where(upper_quantile > self._minimum, upper_quantile, slices.amax())
        self._range = (maximum - self._minimum).clamp_min(1e-6)
        self.slices = (slices - self._minimum) / self._range

    def compute_logits(self, slices: Tensor) -> Tensor:
        """Return the logits (N, C, H, W) of the scaled `slices`, and count the pass."""
        self.pass_counter.add(len(slices))
        return self.network(self.restore_scale(slices))

    def iterate_view_logits(
        self, policy: SubPolicy, noise_samples: Tensor, dihedral_transform: DihedralTransform = IDENTITY_TRANSFORM
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield consecutive slabs of the logits (n, C, H, W) and the coverage (n, 1, H, W) of one view of the scan.

        The view is `policy` with `noise_samples` and `dihedral_transform`. Its spatial transforms are undone.
        """
        augmented = policy.augment(self.slices, noise_samples, dihedral_transform)
        network = self.network
        iterate_logits = (
            network.iterate_with_volume_statistics if self._uses_scan_statistics else network.iterate_logits
        )
        self.pass_counter.add(len(self.slices))
        start = 0
        for view_logits in iterate_logits(self.restore_scale(augmented.slices)):
            stop = start + len(view_logits)
            logits, coverage = augmented.select_slices(slice(start, stop)).invert(view_logits)
            yield logits.contiguous(), coverage
            start = stop

    def restore_scale(self, slices: Tensor) -> Tensor:
        """Convert the scaled `slices` to the network's intensities."""
        return slices * self._range + self._minimum

    def sample_slices(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw one eligible slice from each of `count` strata with `generator`, cropped to the network's window.

        For a 3D network the result is one slab around such a slice.
        """
        slice_indices, crop = self.sample_region(count, generator)
        return crop(self.slices[to_device_of(slice_indices, self.slices)])

    def sample_region(self, count: int, generator: torch.Generator) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the indices that `sample_slices(count, generator)` takes, and the function that crops those slices."""
        positions = sample_stratified(torch.ones(len(self._eligible_indices)), count, generator)
        slice_indices = self._eligible_indices[positions][torch.randperm(count, generator=generator)]
        slice_shape = self.slices.shape[2:]
        fits_window = self.network.sliding_window.get_window_shape(self.slices)[1:] == slice_shape
        if fits_window and not self.network.is_3d:
            return slice_indices, lambda slices: slices
        in_plane_centers = compute_center(slice_shape) * (1 + sample_uniform(generator, count, 2) / 2)
        crop_centers = torch.cat([slice_indices[:, None], in_plane_centers], dim=1)
        slice_indices, crop = sample_patches(self.network, self.slices, crop_centers, generator, magnitude=0)
        return slice_indices, partial(crop, mode="nearest")

    def get_fixed_region(self) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the slice indices on which policies are compared, and the function that crops those slices.

        They are evenly spaced eligible slices, or a 3D network's window at the scan's center.
        """
        if not self.network.is_3d:
            eligible_count = len(self._eligible_indices)
            count = min(max(len(self.slices) // FIXED_PROBE_STRIDE, MIN_FIXED_PROBE_COUNT), MAX_FIXED_PROBE_COUNT)
            positions = ((torch.arange(count) + 0.5) * eligible_count / count).long().unique()
            return self._eligible_indices[positions], lambda slices: slices
        depth, height, width = self.network.sliding_window.get_window_shape(self.slices)
        start = (len(self.slices) - depth) // 2
        top = (self.slices.shape[2] - height) // 2
        left = (self.slices.shape[3] - width) // 2
        return start + torch.arange(depth), lambda slices: slices[:, :, top : top + height, left : left + width]

    def sample_noise(self, count: int, generator: torch.Generator) -> Tensor:
        """Draw ε for `count` slices with `generator`. The slices of a 3D network share one draw."""
        return sample_uniform(generator, 1 if self.network.is_3d else count, NOISE_SIZE)

    def sample_batch(
        self, count: int, dihedral_transforms: Sequence[DihedralTransform], generator: torch.Generator
    ) -> SearchBatch:
        """Draw `count` slices, their noise, and one of `dihedral_transforms`, with `generator`."""
        transform_index = int(torch.randint(len(dihedral_transforms), (), generator=generator))
        slices = self.sample_slices(count, generator)
        noise_samples = self.sample_noise(count, generator)
        return SearchBatch(slices, noise_samples, dihedral_transforms[transform_index])

    @torch.no_grad()
    def find_tolerated_transforms(self, generator: torch.Generator) -> list[DihedralTransform]:
        """Return the dihedral transforms under which every class keeps its location, on slices from `generator`.

        If those slices show no foreground, only the identity is returned.
        """
        slices = self.sample_slices(PROBE_SLICE_COUNT, generator)
        reference_classes, class_count = self._predict_classes(slices)
        if not reference_classes.any():
            return [IDENTITY_TRANSFORM]
        tolerated_transforms = [IDENTITY_TRANSFORM]
        for transform in DIHEDRAL_TRANSFORMS[1:]:
            view_classes, _ = self._predict_classes(transform.apply(slices))
            dice = compute_label_map_dice(transform.invert(view_classes), reference_classes, class_count)
            if not (dice < MIN_TOLERATED_DICE).any():
                tolerated_transforms.append(transform)
        return tolerated_transforms

    @cached_property
    def _eligible_indices(self) -> Tensor:
        return find_eligible_slices(self.slices).cpu()

    def _predict_classes(self, slices: Tensor) -> tuple[Tensor, int]:
        """Return the class indices of the scaled `slices`, shape (N, 1, H, W), and the number of classes."""
        logits = self.compute_logits(slices)
        return torch.cat([argmax_classes(slab) for slab in split_slabs(logits)])[:, None], logits.shape[1]


class MappedPredictors:
    """Creates the predictors of `model` for the scan `volume` under intensity mappings.

    Attributes:
        source: The predictor of the unchanged scan. Its pass counter is shared by all the others.
    """

    def __init__(self, model: SourceModel, volume: PreprocessedVolume) -> None:
        self.source = FrozenPredictor(model.create_network(), volume.slices)
        self._model = model
        self._mapper = ScanMapper(volume)

    def create_predictor(self, mapping: IntensityMapping) -> FrozenPredictor:
        """Return the predictor of the whole scan under `mapping`."""
        return self._wrap_slices(self._mapper.apply(mapping), mapping)

    def create_probe_predictor(self, mapping: IntensityMapping) -> FrozenPredictor:
        """Return the predictor of the scan's fixed region under `mapping`."""
        return self._wrap_slices(self._map_probe(mapping), mapping)

    def create_training_predictor(self, mapping: IntensityMapping) -> FrozenPredictor:
        """Return `create_predictor(mapping)`, with the fixed region's statistics if it uses the scan's.

        Those last until the next pass of another predictor that uses the scan's statistics.
        """
        if mapping.uses_scan_statistics:
            probe_slices = self._map_probe(mapping)
            self._statistics_network.store_volume_statistics(probe_slices)
            self.source.pass_counter.add(len(probe_slices))
        return self.create_predictor(mapping)

    @cached_property
    def _statistics_network(self) -> NetworkRunner:
        """A second copy of the network, whose statistics are overwritten."""
        return self._model.create_network()

    def _map_probe(self, mapping: IntensityMapping) -> Tensor:
        slice_indices, crop = self.source.get_fixed_region()
        return crop(self._mapper.apply(mapping, to_device_of(slice_indices, self.source.slices)))

    def _wrap_slices(self, slices: Tensor, mapping: IntensityMapping) -> FrozenPredictor:
        uses_statistics = mapping.uses_scan_statistics
        network = self._statistics_network if uses_statistics else self.source.network
        return FrozenPredictor(network, slices, self.source.pass_counter, uses_scan_statistics=uses_statistics)


def find_eligible_slices(slices: Tensor) -> Tensor:
    """Return the indices of the `slices`, shape (D, I, H, W), that show enough tissue, or all if none does.

    A slice is eligible if its mean exceeds 0.2 once it is clipped and scaled between its 10th and 90th percentiles.
    """
    samples = torch.stack([subsample_strided(image, SLICE_SAMPLE_COUNT) for image in slices[:, 0]])
    lower, upper = samples.quantile(samples.new_tensor([0.1, 0.9]), dim=1, keepdim=True)
    scaled_samples = ((samples - lower) / (upper - lower).clamp_min(1e-6)).clamp(0, 1)
    is_eligible = scaled_samples.mean(1) > MIN_ELIGIBLE_MEAN
    return (is_eligible | ~is_eligible.any()).nonzero()[:, 0]
