"""On a GPU, the gradient of an average pool with padding is wrong if its input has channels last.

torch 2.11's kernel forgets the padding (pytorch/pytorch#188344), and Inductor calls that kernel for
large windows and with `ceil_mode`. Passes and Inductor both choose layouts, so no padding may
reach it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

aten = torch.ops.aten
AVERAGE_POOLS = {aten.avg_pool1d.default: 1, aten.avg_pool2d.default: 2}  # and their dimensions


def pool_padded_apart(
    pool: Any,
    x: Tensor,
    /,
    kernel_size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    *divisor: Any,
    **named_divisor: Any,
) -> Tensor:
    """Pools a padded copy. Pooling ones in both ways gives the factors that make up for that."""
    dims, wide = AVERAGE_POOLS[pool], torch.promote_types(x.dtype, torch.float32)
    padding = [*padding] * (dims // len(padding))
    if not any(padding):
        return pool(x, kernel_size, stride, padding, ceil_mode, *divisor, **named_divisor)
    sides = [n for n in reversed(padding) for _ in range(2)]
    ones = x.new_ones((1, *x.shape[-dims:]), dtype=wide)
    wanted = pool(ones, kernel_size, stride, padding, ceil_mode, *divisor, **named_divisor)

    def apart(values: Tensor) -> Tensor:
        pooled = pool(F.pad(values, sides), kernel_size, stride, [0] * dims, ceil_mode)
        # With `ceil_mode`, it may have one more window, which starts in the padding.
        return pooled[(..., *map(slice, wanted.shape[1:]))] if ceil_mode else pooled

    return (apart(x.to(wide)) * (wanted / apart(ones))).to(x.dtype)
