"""The rotary position embedding, on the one matrix that holds query, key and value."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32


def _check(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> None:
    if packed.dim() == cos.dim() == 3 and cos.shape == sin.shape:
        (batches, positions, columns), (given, angles, width) = packed.shape, cos.shape
        whole = width > 0 and width % 2 == columns % width == 0 and 0 < heads <= columns // width
        if whole and given in (1, batches) and angles == positions:
            return
    raise ValueError("its operands do not fit together")


@op(check=_check, sharding="packed: b t _, cos: b t _, sin: b t _ -> b t _")
def rotary(packed: Tensor, cos: Tensor, sin: Tensor, heads: int) -> Tensor:
    """Each of the first `heads` heads in `[batch, positions, columns]`, with the halves a and b,
    becomes `[a, b] * cos + [-b, a] * sin`. The angles are `[batch or 1, positions, head width]`."""
    width, compute = cos.shape[2], at_least_fp32(packed.dtype)
    cos, sin = cos.to(compute), sin.to(compute)
    turned, rest = packed.split([heads * width, packed.shape[2] - heads * width], 2)
    x = turned.to(compute).unflatten(2, (heads, width))
    low, high = x.split(width // 2, 3)
    y = x * cos.unsqueeze(2) + torch.cat([-high, low], 3) * sin.unsqueeze(2)
    return torch.cat([y.flatten(2).to(packed.dtype), rest], 2)
