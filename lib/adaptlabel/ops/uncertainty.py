"""Per-pixel uncertainty."""

from torch import Tensor


def compute_entropy(probabilities: Tensor) -> Tensor:
    """Return H(v) = −Σ_c P_c(v) ln P_c(v) for `probabilities` of shape (D, C, H, W), as shape (D, H, W)."""
    log_probabilities = probabilities.clamp_min(1e-30).log()
    return -(probabilities * log_probabilities).sum(dim=1)
