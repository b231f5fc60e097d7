"""Lets a tape do without inputs that will be computed again before it is played."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks


class Loan:
    """Autograd saves a note in place of each lent tensor, or view of one, until it is repaid."""

    def __init__(self) -> None:
        self._repaid: dict[int, Tensor] = {}
        self._types: dict[int, Any] = {}

    def lending(self, tensors: Mapping[int, Tensor]) -> AbstractContextManager[Any]:
        """Record the op within this. The hooks live as long as the tape, and hold no tensor."""
        self._types = {key: (tensor.shape, tensor.dtype) for key, tensor in tensors.items()}
        keys, repaid = {id(tensor): key for key, tensor in tensors.items()}, self._repaid

        def pack(saved: Tensor) -> Any:
            if id(saved) in keys:
                return keys[id(saved)], None
            base = saved._base
            if id(base) in keys and base is not None and base.is_contiguous():
                offset = saved.storage_offset() - base.storage_offset()
                return keys[id(base)], (saved.shape, saved.stride(), offset)
            return saved.detach()

        def unpack(packed: Any) -> Tensor:
            if isinstance(packed, Tensor):
                return packed
            key, view = packed
            if view is None:
                return repaid[key]
            base, (shape, strides, offset) = repaid[key].contiguous(), view
            return base.as_strided(shape, strides, base.storage_offset() + offset)

        return saved_tensors_hooks(pack, unpack)

    def repay(self, tensors: Mapping[int, Tensor]) -> None:
        """Give equal tensors back, under the same keys."""
        # A program file may name any tensor here, and backward kernels trust the sizes of theirs.
        if any((t.shape, t.dtype) != self._types.get(key) for key, t in tensors.items()):
            raise ValueError("a recomputed input is not like the one that the op ran on")
        self._repaid.update(tensors)
