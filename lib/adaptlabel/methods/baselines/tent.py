"""TENT (Wang et al., ICLR 2021): minimize the prediction's entropy."""

from torch import Tensor

from adaptlabel.methods.base import CaseInput, UnsupervisedMethod
from adaptlabel.methods.norm_adaptation import NormAdaptationMethod, OptimizerConfig
from adaptlabel.ops.uncertainty import compute_entropy


class Tent(NormAdaptationMethod[OptimizerConfig], UnsupervisedMethod[OptimizerConfig]):
    """Entropy minimization on the normalization layers, with no reset between cases."""

    name = "tent"

    def compute_loss(self, logits: Tensor, case: CaseInput) -> Tensor:
        """Return the mean pixel entropy of `logits`, shape (D, C, H, W). `case` is not used."""
        return compute_entropy(logits.softmax(1)).mean()
