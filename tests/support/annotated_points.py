"""Inputs for the default method's functions, on an identity grid."""

import numpy as np
import torch

from adaptlabel.methods.interactive.points import AnnotatedPoints
from adaptlabel.transforms.volume import PreprocessedVolume


def create_points(coordinates, class_indices):
    coordinates = torch.as_tensor(coordinates, dtype=torch.float32).view(-1, 3)
    return AnnotatedPoints(coordinates, torch.as_tensor(class_indices, dtype=torch.long))


def create_volume(slices):
    """Wrap `slices`, shape (D, 1, H, W), as slices of 4 mm with pixels of 1 mm."""
    return PreprocessedVolume(slices, np.eye(4), tuple(slices[:, 0].shape), np.array([4.0, 1, 1]))
