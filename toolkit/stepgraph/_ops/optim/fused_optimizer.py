"""The fused, sharded optimizer ops.

Each takes the buckets of gradients, multiplies them by `factor` (unscale and mean), finds their
global norm, skips if it overflows, clips, updates this rank's shard of the masters and moments in
place, writes the half-precision copies, and all-gathers the new weights. It returns the norm, the
skip flag, and the state that it was given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.types import TensorType
from stepgraph._ops.kernels import use_kernel

from . import fused_optimizer_cuda, fused_optimizer_plain
from .shards import Rule, Update


def state_of(masters: Sequence[Any], moments: Sequence[Any], copies: Sequence[Any]) -> list[Any]:
    """The buffers in the order in which the ops return them."""
    return [*masters, *(m for pair in moments for m in pair), *(c for c in copies if c is not None)]


def _types(gradients: Any, masters: Any, moments: Any, copies: Any, *args: Any, **_: Any) -> Any:
    norm, skipped = TensorType(masters[0].dtype, ()), TensorType(torch.bool, ())
    return norm, skipped, *state_of(masters, moments, copies)


def _run(op_name: str, update: Update) -> tuple[torch.Tensor, ...]:
    kernel = use_kernel(update.context, op_name, *(master.dtype for master in update.masters))
    norm, skipped = (fused_optimizer_cuda if kernel else fused_optimizer_plain).apply(update)
    update.share_weights()
    return norm, skipped, *state_of(update.masters, update.moments, update.copies)


@op(direct=True, infer=_types)
def distributed_fused_lamb(
    context: Context, *operands: Any, betas: Sequence[float], eps: float, **layout: Any
) -> tuple[torch.Tensor, ...]:
    rule = Rule("lamb", betas, eps)
    return _run("distributed_fused_lamb", Update(context, rule, *operands, **layout))


@op(direct=True, infer=_types)
def distributed_fused_adam(
    context: Context,
    *operands: Any,
    betas: Sequence[float],
    eps: float,
    decoupled: bool,
    **layout: Any,
) -> tuple[torch.Tensor, ...]:
    rule = Rule("adamw" if decoupled else "adam", betas, eps)
    return _run("distributed_fused_adam", Update(context, rule, *operands, **layout))


@op(direct=True, infer=_types)
def distributed_fused_sgd(
    context: Context, *operands: Any, momentum: float, nesterov: bool, **layout: Any
) -> tuple[torch.Tensor, ...]:
    rule = Rule("sgd", (momentum, 0.0), nesterov=nesterov)
    return _run("distributed_fused_sgd", Update(context, rule, *operands, **layout))
