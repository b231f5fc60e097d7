"""Tells whether the tensors that a checkpoint left out are the same in another executor."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from stepgraph._ir.state.variables import Variable

from ..storage import Storage

_BLOCK = 2**22  # words; bounds the memory that a digest takes
# SplitMix64's constants, as signed integers.
_STEP, _FIRST, _SECOND = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def digests(storage: Storage, names: Iterable[str]) -> dict[str, str]:
    """Of whole tensors, one at a time, so that sharding has no say. Collective."""
    return {name: digest(storage.variables[name], storage.read(name)) for name in sorted(names)}


def digest(variable: Variable, whole: Tensor) -> str:
    """The shape, the dtype, and a sum of the 32-bit words, each mixed with its position.

    Unlike a standard hash it runs on the tensor's device, so that a save of an adapter does not
    copy the whole frozen model to the host. It notices mistakes, and is no signature.
    """
    dtype = variable.model_dtype or variable.type.dtype
    data = whole.to(dtype).flatten().contiguous()
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    for start in range(0, data.nbytes, 4 * _BLOCK):
        block = data.view(torch.uint8)[start : start + 4 * _BLOCK]
        words = torch.cat([block, block.new_zeros(-len(block) % 4)]).view(torch.int32)
        mixed = torch.arange(len(words), device=data.device).add_(start // 4 + 1)
        mixed.mul_(_STEP).add_(words)
        for factor in (_FIRST, _SECOND):
            mixed.bitwise_xor_(mixed >> 32 & 0xFFFFFFFF).mul_(factor)
        total += mixed.sum()
    return f"{str(dtype).removeprefix('torch.')}{list(whole.shape)}:{int(total) % 2**64:016x}"
