"""Random draws and subsampling. Draws are made on the CPU, so that a seed gives the same values on every device."""

import math
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

ArrayT = TypeVar("ArrayT", Tensor, np.ndarray)


def sample_uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """Draw a tensor of `shape` from U(−1, 1) with `generator`."""
    return torch.rand(shape, generator=generator) * 2 - 1


def sample_stratified(weights: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Draw one index from each of `count` strata of equal total weight.

    Args:
        weights: Non-negative weight of each index, shape (N,).
        count: Number of strata.
        generator: Source of randomness.

    Returns:
        Ascending indices, shape (count,).
    """
    quantiles = (torch.arange(count) + torch.rand(count, generator=generator)) / count
    indices = torch.searchsorted(weights.cumsum(0), quantiles * weights.sum())
    return indices.clamp_max(len(weights) - 1)


def subsample_strided(values: ArrayT, max_count: int) -> ArrayT:
    """Return at most `max_count` evenly spaced elements of `values` as a vector, to estimate a quantile quickly."""
    stride = 1 + math.prod(values.shape) // max_count
    return values.reshape(-1)[::stride]
