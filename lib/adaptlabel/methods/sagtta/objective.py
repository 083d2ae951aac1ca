"""The unsupervised loss of a sub-policy on one scan, and its gradient."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from adaptlabel.methods.sagtta import losses
from adaptlabel.methods.sagtta.config import SagttaConfig
from adaptlabel.methods.sagtta.policy import SubPolicy
from adaptlabel.methods.sagtta.predictor import PROBE_SLICE_COUNT, FrozenPredictor, SearchBatch
from adaptlabel.methods.sagtta.saliency_loss import SaliencyTerm
from adaptlabel.methods.sagtta.transforms import IDENTITY_TRANSFORM, DihedralTransform
from adaptlabel.ops.class_maps import argmax_classes, prepend_background
from adaptlabel.ops.losses import compute_nuclear_norm
from adaptlabel.ops.slabs import list_slab_ranges


class PolicyObjective:
    """L = L_ent + α·L_nn + β·L_sal − w_s·S + w_bn·L_bn + w_cm·L_cm + w_kl·L_kl.

    Args:
        predictor: The network and the scan.
        config: The weights of the terms.
        dihedral_transforms: Each batch gets a random one of these.
    """

    def __init__(
        self,
        predictor: FrozenPredictor,
        config: SagttaConfig,
        dihedral_transforms: Sequence[DihedralTransform] = (IDENTITY_TRANSFORM,),
    ) -> None:
        self._predictor = predictor
        self._config = config
        self._dihedral_transforms = dihedral_transforms
        self._saliency_term = SaliencyTerm(predictor, config.saliency_weight) if config.saliency_weight else None

    @torch.no_grad()
    def compute_loss(self, policy: SubPolicy, generator: torch.Generator) -> Tensor:
        """Return the scalar loss of `policy`. Equal states of `generator` give all policies the same batch."""
        batch = self._predictor.sample_batch(PROBE_SLICE_COUNT, self._dihedral_transforms, generator)
        loss, predicted_classes = self._compute_differentiable_terms(policy, batch)
        if self._saliency_term:
            loss = loss + self._saliency_term.compute_loss(policy, batch, predicted_classes)
        return loss

    def compute_gradient(self, policy: SubPolicy, batch_size: int, generator: torch.Generator) -> Tensor:
        """Return the gradient for the values of `policy`, shape (2, 7), on `batch_size` slices from `generator`."""
        batch = self._predictor.sample_batch(batch_size, self._dihedral_transforms, generator)
        values = policy.values.clone().requires_grad_()
        with torch.enable_grad():
            loss, predicted_classes = self._compute_differentiable_terms(replace(policy, values=values), batch)
            [gradient] = torch.autograd.grad(loss, values)
        self._predictor.pass_counter.add(len(batch.slices))
        if self._saliency_term:
            is_active = gradient != 0
            gradient += self._saliency_term.compute_gradient(policy, batch, predicted_classes, is_active, generator)
        gradient = gradient.nan_to_num(0, 0, 0)
        if self._config.confidence_weight:
            # A faint class gives S rare, huge gradients, after which Adam would hardly move.
            gradient = gradient / gradient.norm().clamp_min(1e-9)
        return gradient

    def _compute_differentiable_terms(self, policy: SubPolicy, batch: SearchBatch) -> tuple[Tensor, Tensor]:
        """Return the loss without the saliency term, and the predicted class indices of shape (N, H, W)."""
        config = self._config
        augmented = policy.augment(batch.slices, batch.noise_samples, batch.dihedral_transform)
        needs_statistics = config.statistics_weight or config.divergence_weight
        with losses.record_layer_statistics(self._predictor.network.norms if needs_statistics else []) as layers:
            view_logits = self._predictor.compute_logits(augmented.slices)
        # Evenly spaced slices stand for an output of more than one slab, of which the terms would make several copies.
        stride = len(list_slab_ranges(view_logits.shape))
        # Without the inversion, zooming in would raise the nuclear norm.
        logits, coverage = augmented.select_slices(slice(None, None, stride)).invert(view_logits[::stride])
        probabilities = prepend_background(logits.contiguous().softmax(1)[:, 1:] * coverage)

        loss = losses.compute_entropy_loss(probabilities)
        loss = loss + config.nuclear_norm_weight * compute_nuclear_norm(probabilities).mean()
        if config.confidence_weight:
            loss = loss - config.confidence_weight * losses.compute_foreground_confidence(probabilities)
        if config.class_marginal_weight:
            loss = loss + config.class_marginal_weight * losses.compute_class_marginal_loss(probabilities)
        if layers:
            loss = loss + config.statistics_weight * losses.compute_statistics_loss(layers)
            loss = loss + config.divergence_weight * losses.compute_divergence_loss(layers)
        return loss, argmax_classes(logits).repeat_interleave(stride, 0)[: len(view_logits)]
