"""Speed baselines in plain float32 PyTorch: `python benchmarks/plain_odes.py IMAGE LABEL`.

It prints the seconds of one forward pass and of one case of ODES as published, as a JSON list.
"""

import copy
import itertools
import json
import sys
from collections.abc import Callable

import nibabel
import torch
from monai.bundle import ConfigParser
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import rotate

from adaptlabel.utils.resources import BUNDLED_MODELS_DIRECTORY
from harness.timing import measure_median_seconds

SLICE_PERCENT = 10
PIXEL_PERCENT = 1
PATCH_SIZE = 5
CONTINUITY_WEIGHT = 0.1
LEARNING_RATE = 0.01
UNLABELED = -100


def find_batch_norms(network: nn.Module) -> list[nn.BatchNorm2d]:
    return [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d)]


def compute_slice_shift(network: nn.Module, image: Tensor) -> float:
    """Return the KL divergence of the statistics of six views of `image`, shape (1, H, W), from the stored ones."""
    views = [image, image.flip(-2), image.flip(-1)]
    views += [rotate(view, float(torch.empty(()).uniform_(-30, 30))) for view in views]
    divergences = []

    def record_divergence(layer: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        source_variance = layer.running_var + layer.eps
        slice_variance = variance + layer.eps
        squared_error = source_variance + (layer.running_mean - mean) ** 2
        divergences.append(((slice_variance / source_variance).log() + squared_error / slice_variance - 1).sum() / 2)

    network = copy.deepcopy(network).train()
    for layer in find_batch_norms(network):
        layer.register_forward_pre_hook(record_divergence)
    with torch.no_grad():
        network(torch.stack(views))
    return float(sum(divergences))


def compute_patch_mean(maps: Tensor) -> Tensor:
    return functional.avg_pool2d(maps, PATCH_SIZE, 1, PATCH_SIZE // 2, count_include_pad=False)


def select_patches(probabilities: Tensor) -> list[tuple[slice, slice]]:
    """Return the disjoint patches with the highest entropy times impurity, for `probabilities` of shape (C, H, W)."""
    one_hot = functional.one_hot(probabilities.argmax(0), len(probabilities)).movedim(2, 0).float()
    impurity = torch.special.entr(compute_patch_mean(one_hot)).sum(0)
    scores = compute_patch_mean(torch.special.entr(probabilities)).sum(0) * impurity
    patches = []
    for _ in range(round(PIXEL_PERCENT * scores.numel() / 100 / PATCH_SIZE**2)):
        center = divmod(int(scores.argmax()), scores.shape[1])
        scores[build_window(center, PATCH_SIZE - 1)] = -1
        patches.append(build_window(center, PATCH_SIZE // 2))
    return patches


def build_window(center: tuple[int, int], radius: int) -> tuple[slice, slice]:
    row, column = center
    return slice(max(0, row - radius), row + radius + 1), slice(max(0, column - radius), column + radius + 1)


def adapt_to_case(network: nn.Module, preprocess: Callable, image_path: str, ground_truth: Tensor) -> None:
    """Batch statistics need the whole volume in one pass. Everything else goes slice by slice."""
    slices = preprocess({"image": image_path})["image"].as_tensor().movedim(3, 0)
    shifts = torch.tensor([compute_slice_shift(network, image) for image in slices])
    network = copy.deepcopy(network).train().requires_grad_(False)
    parameters = [parameter for layer in find_batch_norms(network) for parameter in layer.requires_grad_().parameters()]
    slice_shape = ground_truth.shape[1:]
    with torch.no_grad():
        resampled = [functional.interpolate(logits[None], slice_shape, mode="bilinear") for logits in network(slices)]
        probabilities = torch.cat([logits.softmax(1) for logits in resampled])
    # The mask that would be served.
    probabilities.argmax(1)

    annotations = torch.full_like(ground_truth, UNLABELED)
    for slice_index in shifts.topk(max(1, SLICE_PERCENT * len(slices) // 100)).indices:
        for patch in select_patches(probabilities[slice_index]):
            annotations[slice_index][patch] = ground_truth[slice_index][patch]

    logits = network(slices)
    pairs = itertools.pairwise(logits)
    continuity = sum(functional.cross_entropy(first[None], second.argmax(0)[None]) for first, second in pairs)
    supervised = functional.cross_entropy(functional.interpolate(logits, slice_shape, mode="bilinear"), annotations)
    (supervised + CONTINUITY_WEIGHT * continuity / (len(logits) - 1)).backward()
    torch.optim.Adam(parameters, LEARNING_RATE).step()


def main() -> None:
    image_path, label_path = sys.argv[1:]
    bundle = BUNDLED_MODELS_DIRECTORY / "abdomen-t1"
    parser = ConfigParser()
    parser.read_config(bundle / "configs/inference.json")
    network = parser.get_parsed_content("network_def").eval()
    network.load_state_dict(torch.load(bundle / "models/model.pt", weights_only=True))
    preprocess = parser.get_parsed_content("preprocessing")
    ground_truth = torch.tensor(nibabel.load(label_path).get_fdata()).movedim(2, 0).long()

    with torch.no_grad():
        forward_seconds = measure_median_seconds(network, torch.randn(32, 1, 256, 256))
    case_seconds = measure_median_seconds(adapt_to_case, network, preprocess, image_path, ground_truth, repeat_count=3)
    print(json.dumps([forward_seconds, case_seconds]))


if __name__ == "__main__":
    main()
