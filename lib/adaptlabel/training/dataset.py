"""Fully labeled slices, and randomly augmented batches of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from adaptlabel.data.scan import Mask, Scan
from adaptlabel.io.scan_sources import LabeledCase
from adaptlabel.models.formats.bundle_writer import SIZE_DIVISOR
from adaptlabel.ops.device import to_device_of
from adaptlabel.transforms.intensity import jitter_intensity, randomize_contrast
from adaptlabel.transforms.spatial import AffineTransform2D, compute_slice_centers, pad_to_size
from adaptlabel.transforms.volume import PreprocessedVolume
from adaptlabel.utils.errors import InputError

FOREGROUND_CROP_FRACTION = 0.6
AFFINE_MAGNITUDE = 0.15


class SliceDataset:
    """The slices of `labeled_volumes`, each a volume with its ground truth, padded to one size.

    Raises:
        InputError: If no labeled voxel lies in the network's field of view.
    """

    def __init__(self, labeled_volumes: Sequence[tuple[PreprocessedVolume, Mask]]) -> None:
        sizes = np.array([volume.slices.shape[2:] for volume, _ in labeled_volumes])
        self._view_size = tuple(int(size) for size in np.ceil(np.median(sizes, axis=0) / SIZE_DIVISOR) * SIZE_DIVISOR)
        padded_size = tuple(sizes.max(axis=0))
        slices = []
        class_indices = []
        for volume, ground_truth in labeled_volumes:
            slices.append(pad_to_size(volume.slices, padded_size))
            resampled_ground_truth = volume.resample_mask_to_network(ground_truth)[:, None].float()
            class_indices.append(pad_to_size(resampled_ground_truth, padded_size))
        self._slices = torch.cat(slices)
        self._class_indices = torch.cat(class_indices)
        self._foreground_pixels = self._class_indices[:, 0].nonzero().cpu()
        if not len(self._foreground_pixels):
            raise InputError("No label lies in the network's field of view. Check the labels, `spacing` and `field`.")
        # Slices with more classes are drawn more often.
        class_counts = torch.tensor([float(len(indices.unique())) for indices in self._class_indices])
        self._sampling_weights = class_counts.sqrt()

    @classmethod
    def read(
        cls,
        cases: Sequence[LabeledCase],
        preprocess: Callable[[Scan], PreprocessedVolume],
        labels: Mapping[str, int],
        *,
        channels: int = 1,
        ignored_labels: Mapping[str, int] | None = None,
    ) -> Self:
        """Read labeled cases from their files.

        Args:
            cases: The cases.
            preprocess: Converts a scan to the network's input.
            labels: The mask value of each class, in the order of the network's outputs.
            channels: The number of channels of each scan.
            ignored_labels: Classes that the label files may contain too, and that count as background.

        Raises:
            InputError: If a case is unreadable or blank.
        """
        labeled_volumes = []
        for case in cases:
            scan, ground_truth = case.read(labels, channels=channels, ignored_labels=ignored_labels)
            if scan.is_blank:
                raise InputError(f"Case {case.id!r} is blank: all of its voxels are equal.")
            volume = replace(preprocess(scan), values=(0, *labels.values()))
            labeled_volumes.append((volume, ground_truth))
        return cls(labeled_volumes)

    def sample_batch(
        self,
        batch_size: int,
        generator: torch.Generator,
        *,
        crop_size: int | None = None,
        noise_std: float = 0,
        randomizes_contrast: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Draw augmented slices.

        Args:
            batch_size: The number of slices, N.
            generator: Source of randomness.
            crop_size: The side of random crops, most of them around a foreground pixel. By default, whole slices.
            noise_std: The standard deviation of additive Gaussian noise.
            randomizes_contrast: Whether to apply random intensity curves.

        Returns:
            The slices, shape (N, I, H, W), and their class indices as floats, shape (N, H, W).
        """
        indices = torch.multinomial(self._sampling_weights, batch_size, replacement=True, generator=generator)
        centers = compute_slice_centers(self._slices)[indices]
        view_size = self._view_size
        if crop_size:
            view_size = (crop_size, crop_size)
            centers = centers * 2 * torch.rand(batch_size, 2, generator=generator)
            foreground_count = round(FOREGROUND_CROP_FRACTION * batch_size)
            pixel_indices = torch.randint(len(self._foreground_pixels), (foreground_count,), generator=generator)
            pixels = self._foreground_pixels[pixel_indices]
            indices[:foreground_count] = pixels[:, 0]
            centers[:foreground_count] = pixels[:, 1:]
        transform = AffineTransform2D.random(centers, view_size, generator, magnitude=AFFINE_MAGNITUDE)
        indices = to_device_of(indices, self._slices)
        slices = jitter_intensity(transform(self._slices[indices]), generator)
        if randomizes_contrast:
            slices = randomize_contrast(slices, generator)
        if noise_std:
            slices += noise_std * to_device_of(torch.randn(slices.shape, generator=generator), slices)
        class_indices = transform(self._class_indices[indices], mode="nearest", padding="zeros")
        return slices, class_indices[:, 0]
