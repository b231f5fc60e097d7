"""Sample inputs of the fused batch norm."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ops.samples import Sample, randn, samples

from . import fused_batch_norm


def _stock(
    x: Tensor,
    state: Sequence[Tensor],
    residual: Tensor | None,
    relu: bool,
    pool: Sequence[int],
    silu: bool,
) -> list[Tensor]:
    weight, bias, mean, variance = (tensor.clone() for tensor in state)
    y = F.batch_norm(x, mean, variance, weight, bias, True, 0.1, 1e-3)
    y = y if residual is None else y + residual
    y = y * y.sigmoid() if silu else y.relu() if relu else y
    y = F.max_pool2d(y, pool[0], pool[1], pool[2]) if pool else y
    return [y, y, mean, variance]


@samples(fused_batch_norm, reference=_stock, served_by=KERNEL)
def _with_what_follows(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    if not large and dtype != torch.float32:
        return  # the definition rounds before the ReLU and the pool, and so branches apart
    tails = [
        (False, False, ()),
        (True, False, ()),
        (True, True, ()),
        (True, False, (3, 2, 1)),
        (False, False, (2, 2, 0)),
        (True, False, (2, 1, 1)),
        (False, False, (4, 3, 2)),
        (False, False, (2, 3, 0)),
    ]
    for channels, (relu, adds, pool) in itertools.product(
        (8, 24, 96, 200) if large else [8], tails
    ):
        # On a coarse grid, so that fp32 and float64 agree on every ReLU and maximum.
        x, residual = (randn(dtype, 2, 150 if large else 5, channels, 13, 10) * 4).round() / 4
        state = [*torch.randn(3, channels), torch.randn(channels).abs()]
        options = {"momentum": 0.1, "eps": 1e-3, "relu": relu, "pool": pool}
        yield Sample(x + 5, state, residual if adds else None, **options).frozen(*state[2:])
        if relu and not (adds or pool):
            yield Sample(x + 5, state, None, **options | {"relu": False}, silu=True).frozen(
                *state[2:]
            )
