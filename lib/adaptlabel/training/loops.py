"""A short run of gradient steps, as in fine-tuning on one case and in replay."""

from collections.abc import Callable

import torch
from torch import Tensor

from adaptlabel.models.network import NetworkRunner

WARM_UP_STEP_COUNT = 3
MAX_GRADIENT_NORM = 1


def run_optimizer_steps(
    network: NetworkRunner, optimizer: torch.optim.Optimizer, compute_loss: Callable[[], Tensor], step_count: int
) -> None:
    """Train with clipped gradients under each batch's own statistics, with a short warm-up and a linear decay.

    Args:
        network: The network that `compute_loss` runs.
        optimizer: Holds the trainable parameters and the peak learning rate.
        compute_loss: Returns the scalar loss of a new batch.
        step_count: The number of steps.
    """

    def compute_learning_rate_scale(step_index: int) -> float:
        return min((step_index + 1) / WARM_UP_STEP_COUNT, 1) * (1 - step_index / step_count)

    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, compute_learning_rate_scale)
    with network.use_batch_statistics():
        for _ in range(step_count):
            optimizer.zero_grad()
            compute_loss().backward()
            torch.nn.utils.clip_grad_norm_(parameters, MAX_GRADIENT_NORM, foreach=True)
            optimizer.step()
            scheduler.step()
