import numpy as np
import pytest
import torch

from adaptlabel.training.dataset import SliceDataset
from adaptlabel.transforms.volume import PreprocessedVolume
from adaptlabel.utils.errors import InputError


def create_labeled_volume(channel_count, label_value):
    ground_truth = np.zeros((3, 32, 32), np.uint8)
    ground_truth[:, 8:24, 8:24] = label_value
    slices = torch.from_numpy(ground_truth > 0).float()[:, None].repeat(1, channel_count, 1, 1)
    return PreprocessedVolume(slices, np.eye(4), ground_truth.shape, np.ones(3), values=(0, 7)), ground_truth


@pytest.mark.parametrize("channel_count", [1, 2])
def test_batch_targets_match_every_channel(channel_count):
    dataset = SliceDataset([create_labeled_volume(channel_count, 7)])

    slices, class_indices = dataset.sample_batch(4, torch.Generator().manual_seed(0))

    agreement = ((slices > 0.5) == class_indices[:, None]).float().mean((0, 2, 3))
    assert (agreement > 0.97).tolist() == [True] * channel_count


def test_empty_labels_are_rejected():
    with pytest.raises(InputError, match="No label lies"):
        SliceDataset([create_labeled_volume(1, 0)])
