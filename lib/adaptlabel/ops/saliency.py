"""Integrated Gradients (Sundararajan et al., 2017)."""

from collections.abc import Callable

import torch
from torch import Tensor


def compute_integrated_gradients(
    network: Callable[[Tensor], Tensor], slices: Tensor, class_groups: Tensor, *, step_count: int = 2
) -> Tensor:
    """Compute S = (x − x₀) ⊙ the mean gradient of F along the line from x₀ to x.

    The baseline x₀ is constant at the minimum of `slices`. All groups share each forward pass.

    Args:
        network: Maps slices to class logits of shape (D, C, H, W).
        slices: The input x, shape (D, I, H, W). If it requires a gradient, so does the result.
        class_groups: Shape (G, C). Each row marks the classes whose summed probability is one F.
        step_count: The integral is evaluated at the midpoints of this many equal intervals.

    Returns:
        Attributions of shape (G, D, I, H, W).
    """
    baseline = slices.amin()
    create_graph = slices.requires_grad and torch.is_grad_enabled()
    gradient_sum = slices.new_zeros(len(class_groups), *slices.shape)
    for fraction in (torch.arange(step_count) + 0.5) / step_count:
        with torch.enable_grad():
            interpolated = (baseline + fraction * (slices - baseline)).requires_grad_()
            class_totals = network(interpolated).softmax(1).sum((0, 2, 3))
            group_totals = class_groups.to(slices) @ class_totals
            gradients = [
                torch.autograd.grad(total, interpolated, retain_graph=True, create_graph=create_graph)[0]
                for total in group_totals
            ]
        gradient_sum = gradient_sum + torch.stack(gradients)
    return (slices - baseline) * gradient_sum / step_count
