"""A tensor in a temporary file, whose pages count toward the process's memory only while it is open."""

import math
import tempfile
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class FileBackedTensor:
    """Zeros of type float16 and of `shape`, whose dimensions are stored in `dim_order`, the slowest first.

    The file has no name, and ends with this object.

    Raises:
        OSError: If the temporary directory has no space for it.
    """

    def __init__(self, shape: Sequence[int], dim_order: Sequence[int]) -> None:
        self._stored_shape = tuple(shape[dim] for dim in dim_order)
        self._inverse_order = np.argsort(dim_order).tolist()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        # A sparse file on a full disk would end the process with SIGBUS at a later write.
        self._file.write(bytes(math.prod(shape) * np.dtype(np.float16).itemsize))
        self._file.flush()

    def open(self) -> Tensor:
        """Return a writable view of the file. It is unmapped when its last reference ends."""
        values = np.memmap(self._file, np.float16, "r+", shape=self._stored_shape)
        return torch.from_numpy(values).permute(self._inverse_order)
