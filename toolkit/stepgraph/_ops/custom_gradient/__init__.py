"""The op that keeps a custom autograd Function: values, and a backward written down as literals.

The Function's forward is ordinary nodes. Its backward is a list of steps (see steps.py), whose
inputs are the saved tensors and then the gradients of the values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.types import TensorType
from stepgraph._ops.steps import check_steps, run_steps

# The steps and gradients of a backward that hands its one gradient on as it is.
STRAIGHT_THROUGH: tuple[list[Any], list[str]] = ([], ["%0"])


def _types(
    name: str, values: Sequence[TensorType], inputs: Any, saved: Any, steps: Any, gradients: Any
) -> tuple[TensorType, ...]:
    check_steps(steps)
    return tuple(values)


@op(infer=_types)
def custom_gradient(
    context: Context,
    name: str,
    values: Sequence[Tensor],
    inputs: Sequence[Tensor],
    saved: Sequence[Tensor],
    steps: Sequence[Any],
    gradients: Sequence[str],
) -> tuple[Tensor, ...]:
    """`values` as they are. In the backward, each of `inputs` gets its register in `gradients`."""
    if not any(x.requires_grad for x in inputs):
        return tuple(value.detach() for value in values)
    results: tuple[Tensor, ...] = _Replay.apply((context, values, saved, steps, gradients), *inputs)
    return results


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.context, values, saved, ctx.steps, ctx.gradients = recipe
        ctx.save_for_backward(*(tensor.detach() for tensor in saved))
        return tuple(value.detach() for value in values)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [
            register if needed else None
            for register, needed in zip(ctx.gradients, ctx.needs_input_grad[1:], strict=True)
        ]
        return None, *run_steps(ctx.steps, [*ctx.saved_tensors, *cotangents], wanted, ctx.context)
