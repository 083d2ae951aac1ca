"""F-TTA (Hu et al., MICCAI 2021): smooth contours and a high regional nuclear norm."""

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from adaptlabel.methods.base import CaseInput, UnsupervisedMethod
from adaptlabel.methods.norm_adaptation import NormAdaptationMethod, OptimizerConfig
from adaptlabel.ops.losses import compute_nuclear_norm


class FttaConfig(OptimizerConfig):
    """Hyperparameters of F-TTA."""

    nuclear_weight: float = Field(default=0.001, ge=0, description="Weight of the nuclear norm, which is maximized.")
    contour_window_size: int = Field(default=9, ge=2, le=32, description="Side of a contour window in pixels.")


def compute_contour_loss(probabilities: Tensor, window_size: int) -> Tensor:
    """Return the mean over disjoint windows of the L2 norm, across classes, of max − min.

    Args:
        probabilities: Shape (D, C, H, W).
        window_size: The side of a window in pixels.
    """
    maxima = functional.max_pool2d(probabilities, window_size)
    minima = -functional.max_pool2d(-probabilities, window_size)
    return torch.linalg.vector_norm(maxima - minima, dim=1).mean()


class Ftta(NormAdaptationMethod[FttaConfig], UnsupervisedMethod[FttaConfig]):
    """Fully test-time adaptation of the normalization layers."""

    name = "ftta"
    config_type = FttaConfig

    def compute_loss(self, logits: Tensor, case: CaseInput) -> Tensor:
        """Return contour − weight·nuclear norm for `logits`, shape (D, C, H, W). `case` is not used."""
        probabilities = logits.softmax(1)
        contour_loss = compute_contour_loss(probabilities, self.config.contour_window_size)
        return contour_loss - self.config.nuclear_weight * compute_nuclear_norm(probabilities).mean()
