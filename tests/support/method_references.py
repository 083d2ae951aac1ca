"""The tiny model as the methods see it, and as a plain float64 PyTorch network to compute expected values with."""

from functools import cache

import numpy as np
import torch
from monai.networks.nets import UNet
from torch import nn

from adaptlabel.data.annotations import Annotations
from adaptlabel.io.images import read_scan
from adaptlabel.methods.base import CaseInput
from adaptlabel.models.source_model import SourceModel
from adaptlabel.ops.device import DeviceConfig
from support.helpers import TINY_MODEL, TINY_STUDIES


class ListReplayBuffer(list):
    """A replay buffer of (case, mask) pairs."""

    def load_case(self, index):
        return self[index]


def create_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@cache
def load_tiny_model():
    return SourceModel(TINY_MODEL, DeviceConfig.from_name("cpu", "float32"))


@cache
def load_ground_truth(case_id):
    return read_scan(TINY_STUDIES / f"labels/final/{case_id}.nii.gz").voxels.astype(np.uint8)


@cache
def load_tiny_case(case_id, *, annotated=True):
    """Return a case. If it is `annotated`, every 37th voxel has its true label."""
    scan = read_scan(TINY_STUDIES / f"{case_id}.nii.gz")
    points = np.argwhere(np.ones(scan.shape))[::37]
    annotations = Annotations.from_mask(load_ground_truth(case_id), points) if annotated else Annotations()
    return CaseInput(case_id, load_tiny_model().preprocess(scan), annotations)


def load_reference_network():
    """Return the tiny network in training mode, where batch norm uses the batch's statistics."""
    network = UNet(2, 1, 3, channels=(6, 8, 12), strides=(2, 2), norm="batch")
    network.load_state_dict(torch.load(TINY_MODEL / "models/model.pt", weights_only=True))
    return network.double()


def get_norm_parameters(network):
    return {
        f"{layer_name}.{name}": parameter
        for layer_name, layer in network.named_modules()
        if isinstance(layer, nn.BatchNorm2d)
        for name, parameter in layer.named_parameters()
    }


def flatten_tensors(tensors, names):
    return torch.cat([tensors[name].detach().double().flatten() for name in names])


def compute_flat_gradient(loss, parameters):
    return torch.cat([gradient.flatten() for gradient in torch.autograd.grad(loss, list(parameters.values()))])


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def compute_point_cross_entropy(probabilities, case):
    coordinates, class_indices = case.get_annotated_points()
    slice_indices, rows, columns = coordinates.round().long().T
    return -probabilities[slice_indices, class_indices, rows, columns].log().mean()
