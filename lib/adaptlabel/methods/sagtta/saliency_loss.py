"""The saliency term β·L_sal: the similarity between the Integrated Gradients of different classes."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from adaptlabel.methods.sagtta.policy import SubPolicy, clamp_values
from adaptlabel.methods.sagtta.predictor import FrozenPredictor, SearchBatch
from adaptlabel.ops.saliency import compute_integrated_gradients
from adaptlabel.ops.sampling import sample_uniform

DIFFERENCE_STEP = 0.05
MAX_SALIENCY_CLASS_COUNT = 4
CLASS_INDEX_COUNT = 256


def compute_saliency_loss(saliency_maps: Tensor) -> Tensor:
    """Return L_sal, the mean cosine between all pairs of `saliency_maps`, shape (classes, ...), or 0 with no pair."""
    class_count = len(saliency_maps)
    if class_count < 2:
        return saliency_maps.new_zeros(())
    first_indices, second_indices = torch.triu_indices(class_count, class_count, 1)
    unit_vectors = functional.normalize(saliency_maps.flatten(1), dim=1)
    cosines = unit_vectors @ unit_vectors.T
    return cosines[first_indices, second_indices].mean()


def estimate_gradient(function: Callable[[Tensor], Tensor], point: Tensor, direction: Tensor, *, step: float) -> Tensor:
    """Estimate the gradient of the scalar `function` at `point`, by a central difference of `step` along `direction`.

    Over directions of random signs, the estimate's mean is the gradient.
    """
    difference = function(point + step * direction) - function(point - step * direction)
    return difference / (2 * step) * direction


@dataclass(frozen=True)
class SaliencyTerm:
    """Evaluates `weight`·L_sal with `predictor`.

    It uses the slice of a batch that shows the most classes, or the whole slab of a 3D network, and the largest
    classes there. An absent class has no map.
    """

    predictor: FrozenPredictor
    weight: float

    def compute_loss(self, policy: SubPolicy, batch: SearchBatch, predicted_classes: Tensor) -> Tensor:
        """Return the term for `policy` on `batch`, whose class indices are `predicted_classes`, shape (N, H, W)."""
        selected_slices, class_indices = self._select_slices_and_classes(predicted_classes)
        class_count = len(class_indices)
        if class_count < 2:
            return batch.slices.new_zeros(())
        augmented = policy.augment(
            batch.slices[selected_slices], batch.noise_samples[selected_slices], batch.dihedral_transform
        )

        def compute_grouped_logits(slices: Tensor) -> Tensor:
            """Return the logits of the selected classes, followed by one logit for all the others."""
            self.predictor.pass_counter.add(len(slices) * class_count)  # One backward pass per class will follow.
            logits = self.predictor.compute_logits(slices)
            selected_logits = logits[:, class_indices]
            other_logit = logits.index_fill(1, class_indices, -torch.inf).logsumexp(1, keepdim=True)
            return torch.cat([selected_logits, other_logit], dim=1)

        class_groups = torch.eye(class_count, class_count + 1)
        saliency_maps = compute_integrated_gradients(compute_grouped_logits, augmented.slices, class_groups)
        return self.weight * compute_saliency_loss(saliency_maps)

    def compute_gradient(
        self,
        policy: SubPolicy,
        batch: SearchBatch,
        predicted_classes: Tensor,
        is_active: Tensor,
        generator: torch.Generator,
    ) -> Tensor:
        """Estimate the term's gradient for the means of a sub-policy, along one random direction.

        Backpropagating through Integrated Gradients would miss how a ReLU network's gradient changes as units switch.

        Args:
            policy: The sub-policy.
            batch: The slices and draws, which both evaluations share.
            predicted_classes: The class indices predicted for `batch`, shape (N, H, W).
            is_active: Which of the policy's values affect its output, shape (2, 7).
            generator: Source of the direction.

        Returns:
            Shape (2, 7). The row of the spreads is 0.
        """

        def evaluate_values(values: Tensor) -> Tensor:
            shifted_policy = replace(policy, values=clamp_values(values))
            return self.compute_loss(shifted_policy, batch, predicted_classes).cpu()

        direction = sample_uniform(generator, *policy.values.shape).sign() * is_active
        direction[1] = 0
        return estimate_gradient(evaluate_values, policy.values, direction, step=DIFFERENCE_STEP)

    def _select_slices_and_classes(self, predicted_classes: Tensor) -> tuple[slice, Tensor]:
        flat_classes = predicted_classes.flatten(1).long()
        areas = flat_classes.new_zeros(len(flat_classes), CLASS_INDEX_COUNT)
        areas.scatter_add_(1, flat_classes, torch.ones_like(flat_classes))
        foreground_areas = areas[:, 1:]
        if self.predictor.network.is_3d:
            selected_slices = slice(None)
        else:
            slice_index = int((foreground_areas > 0).sum(1).argmax())
            selected_slices = slice(slice_index, slice_index + 1)
        largest = foreground_areas[selected_slices].sum(0).topk(MAX_SALIENCY_CLASS_COUNT)
        return selected_slices, largest.indices[largest.values > 0] + 1
