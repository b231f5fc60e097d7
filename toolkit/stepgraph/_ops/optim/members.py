"""The ops on flat buffers, as the same work on each member. It serves ONNX, which has no layouts.

Here a flat buffer or a bucket is the list of its members, so state keeps its logical names. There
is one rank, and so nothing to exchange.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.builtin import global_norm, is_overflow
from stepgraph._ir.context import Context
from stepgraph._ir.op import Op
from stepgraph._ops.optim import flat
from stepgraph._ops.optim.formula import flat_update
from stepgraph._ops.optim.fused import FUSED
from stepgraph._ops.optim.gradients import clip_factor, scale
from stepgraph._ops.optim.rules import arguments_by_group
from stepgraph._ops.optim.shards import state_of
from stepgraph._ops.steps import Steps, run_steps

Members = list[Tensor]


def _scaled(members: Members, factor: Tensor | None) -> Members:
    return members if factor is None else [scale(member, factor) for member in members]


def _entry(values: Tensor, index: int) -> Tensor:
    return values[index] if values.dim() else values


@flat.pack.on_members
def _pack(context: Context, gradients: Members, buffer: str) -> Members:
    return [gradient.to(context.buffers[buffer].dtype) for gradient in gradients]


@flat.flat_accumulate.on_members
def _accumulate(context: Context, total: Members, bucket: Members, factor: Any) -> Members:
    return [a + b for a, b in zip(total, _scaled(bucket, factor), strict=True)]


@flat.flat_norm.on_members
def _norm(context: Context, buckets: Sequence[Members], factor: Tensor | None) -> Tensor:
    return global_norm(context, [g for bucket in buckets for g in _scaled(bucket, factor)])


def _update(op: Op) -> Callable[..., Any]:
    def run(
        context: Context,
        buckets: Sequence[Members],
        masters: Sequence[Members],
        moments: Sequence[Sequence[Members]],
        copies: Sequence[Members | None],
        lr: Tensor,
        step: Tensor,
        factor: Tensor | None,
        *,
        max_norm: float | None,
        groups: Sequence[Sequence[Any]],
        group_of: Sequence[int],
        settings: Tensor | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        norm = _norm(context, buckets, factor)
        skipped = is_overflow(norm)
        clip = None if max_norm is None else clip_factor(norm, max_norm)
        by_group = arguments_by_group(options, groups, settings)
        keywords = (by_group[index] for index in group_of)
        steps = (_entry(step, index) for index in range(len(group_of)))

        def updated(gradient: Tensor, *old: Tensor) -> Members:
            given = {k: v for k, v in next(keywords).items() if k in op.signature.parameters}
            operands = (gradient, old[0], old[1:], lr, own := next(steps))
            new = op(context, *operands, **given) if op.takes_context else op(*operands, **given)
            kept = skipped | (own < 0) if step.dim() else skipped
            return [torch.where(kept, a, b) for a, b in zip(old, new, strict=True)]

        new_masters, new_moments, new_copies = [], [], []
        for bucket, master, own, copy in zip(buckets, masters, moments, copies, strict=True):
            gradients = _scaled(_scaled(bucket, factor), clip)
            weights, *rest = map(list, zip(*map(updated, gradients, master, *own), strict=True))
            new_masters.append(weights)
            new_moments.append(rest)
            new_copies.append(copy and [weight.to(copy[0].dtype) for weight in weights])
        return norm, skipped, *state_of(new_masters, new_moments, new_copies)

    return run


@flat_update.on_members
def _formula(
    context: Context,
    bucket: Members,
    master: Members,
    moments: Sequence[Members],
    copy: Members | None,
    factor: Tensor | None,
    skipped: Tensor,
    scalars: Sequence[Tensor],
    *,
    steps: Steps,
    results: Sequence[str],
    **layout: Any,
) -> tuple[Any, ...]:
    def updated(index: int, gradient: Tensor, *old: Tensor) -> Members:
        own = (_entry(scalar, index) for scalar in scalars)
        new = run_steps(steps, [gradient, *old, *own], results, context)
        return [torch.where(skipped, a, b) for a, b in zip(old, new, strict=True)]

    each = map(updated, range(len(master)), _scaled(bucket, factor), master, *moments)
    weights, *rest = map(list, zip(*each, strict=True))
    return tuple(state_of([weights], [rest], [copy and [w.to(copy[0].dtype) for w in weights]]))


flat.as_bucket.on_members(lambda context, members, buffer, factor=None: _scaled(members, factor))
flat.reduce_scatter.on_members(lambda context, bucket, factor, *how: _scaled(bucket, factor))
flat.flat_clear.on_members(lambda context, total, after: list(map(torch.zeros_like, total)))
flat.member.on_members(lambda context, members, buffer, index, shape: members[index])
for _rule, _fused in FUSED.items():
    _fused.on_members(_update(_rule.op))
