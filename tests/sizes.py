"""The memory that tensors take, counted from the operators that make them."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


def _storages(values):
    return {id(s): s for s in (x.untyped_storage() for x in tree_leaves(values) if torch.is_tensor(x))}


class Sizes(TorchDispatchMode):
    """In bytes, of the tensors made inside it: the `largest`, and the `peak` of those alive at once."""

    def __init__(self):
        super().__init__()
        self.largest = self.peak = self._alive = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        given, result = _storages((args, kwargs)), operator(*args, **(kwargs or {}))
        for key, storage in _storages(result).items():
            if key not in given:
                self._add(size := storage.nbytes())
                self.largest = max(self.largest, size)
                weakref.finalize(storage, self._add, -size)
        return result

    def _add(self, size):
        self._alive += size
        self.peak = max(self.peak, self._alive)
