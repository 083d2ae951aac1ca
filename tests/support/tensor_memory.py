"""The memory of the tensors that a stretch of code creates."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class TensorMemoryTracker(TorchDispatchMode):
    """Records the highest total size of this thread's live tensors as `peak_bytes`, and one's as `largest_bytes`."""

    def __init__(self):
        super().__init__()
        self.peak_bytes = 0
        self.largest_bytes = 0
        self._sizes = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        outputs = function(*arguments, **(keywords or {}))
        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.untyped_storage() not in self._sizes:
                self._sizes[output.untyped_storage()] = output.untyped_storage().nbytes()
                self.largest_bytes = max(self.largest_bytes, output.untyped_storage().nbytes())
                self.peak_bytes = max(self.peak_bytes, sum(self._sizes.values()))
        return outputs
