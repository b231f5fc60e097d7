"""The fused, sharded form of each update op: `distributed_fused_adam` for `adam`, and so on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import Op, op
from stepgraph._ir.types import TensorType

from . import plain
from .bucket import Bucket
from .rules import RULES, Rule
from .shards import Update, state_of


def _types(gradients: Any, masters: Any, moments: Any, copies: Any, *args: Any, **_: Any) -> Any:
    norm, skipped = TensorType(masters[0].dtype, ()), TensorType(torch.bool, ())
    return norm, skipped, *state_of(masters, moments, copies)


def _fused(rule: Rule) -> Op:
    def definition(
        context: Context,
        gradients: Sequence[Bucket],
        masters: Sequence[Tensor],
        moments: Sequence[Sequence[Tensor]],
        copies: Sequence[Tensor | None],
        lr: Tensor,
        step: Tensor,
        pending: Tensor | None,
        *,
        max_norm: float | None,
        buffers: Sequence[str],
        shard: Sequence[str | None],
        groups: Sequence[Sequence[Any]],
        group_of: Sequence[int],
        settings: Tensor | None = None,
        after: Sequence[Tensor] = (),
        **options: Any,
    ) -> tuple[Tensor, ...]:
        """Multiply the gradients by `pending` (unscale and mean), find their global norm, skip if
        it overflows, clip, update this rank's shard of the masters and moments in place, write the
        half-precision copies, and all-gather the new weights. `Update` explains the arguments.

        It returns the norm, the skip flag, and the state that it was given.
        """
        state = gradients, masters, moments, copies, lr, step, pending, max_norm
        update = Update(context, rule, *state, buffers, shard, groups, group_of, settings, options)
        return update.finish(*plain.apply(update))

    definition.__name__ = f"distributed_fused_{rule.op.name}"
    return op(direct=True, infer=_types)(definition)


FUSED = {rule: _fused(rule) for rule in RULES}
