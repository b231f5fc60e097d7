"""Measures memory on the CPU, whose allocator keeps no statistics."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakBytes(TorchDispatchMode):
    """The most memory that the results of ops held at once, but for tiny ones."""

    peak = 0

    def __enter__(self):
        self._live = {}
        return super().__enter__()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in () if function.is_view else tree_leaves(result):
            if type(x) is torch.Tensor and not x.is_meta and x.nbytes >= 2048:
                self._live = {ref: size for ref, size in self._live.items() if not ref.expired()}
                self._live[StorageWeakRef(x.untyped_storage())] = x.untyped_storage().nbytes()
                self.peak = max(self.peak, sum(self._live.values()))
        return result
