"""Matmuls in which each row has its own expert's matrix, at the cost of one matrix for all.

Weights are [experts, inputs, outputs], and may be transposed views. `choices` is [tokens, k]: the
experts that each token goes to. A number that is no expert's marks a choice that is dropped.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.linear import ACTIVATIONS

from .groups import by_blocks, by_groups, is_kept, sort_choices

# Which columns of the first layer are activated, and then multiplied by the others.
GATES = ("first", "second", "even", "odd")
# For the first layer and then for the second, a and b: the weights count as weights + a @ b.
Adapters = Sequence[Tensor | None]


class Middle(NamedTuple):
    """What `expert_mlp` does between its layers."""

    activation: str
    gate: str | None
    sharpness: float = 1.0
    limit: float | None = None
    shift: float = 0.0


def _check_groups(x: Tensor, weights: Tensor, ends: Tensor) -> None:
    if x.dim() != 2 or ends.shape != weights.shape[:1] or ends.is_floating_point():
        raise ValueError("it needs a matrix of rows, and an integer for the end of each group")
    _check_layer(x, x.shape[1], weights)


@op(
    precision="half",
    flops=lambda x, weights: _flops(x.shape[0], weights),
    check=_check_groups,
)
def grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """The rows from ends[e - 1] up to ends[e] times weights[e]. Those after the last give zeros."""
    product: Tensor = (by_groups if x.device.type == "cpu" else by_blocks)(x, weights, ends)
    return product


def _check_linear(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None) -> None:
    _check_choices(x, choices)
    if x.dim() != 3 or x.shape[1] not in (1, choices.shape[1]):
        raise ValueError("it needs one row for each token, or one for each choice")
    _check_layer(x, x.shape[2], weights, bias)


@op(
    precision="half",
    sharding="x: t _ _, choices: t _ -> t _ _",
    flops=lambda choices, weights: _flops(math.prod(choices.shape), weights),
    check=_check_linear,
)
def expert_linear(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    """y[t, j] = x[t, j] @ weights[e] + bias[e], where e = choices[t, j]; zeros if it is dropped."""
    ends, order = sort_choices(choices, weights.shape[0])
    rows = x.expand(-1, choices.shape[1], -1).flatten(0, 1).index_select(0, order)
    products = grouped_matmul(rows, weights, ends)
    numbers = torch.arange(order.shape[0], device=x.device)
    places = torch.zeros_like(order).scatter(0, order, numbers)
    y: Tensor = products.index_select(0, places).unflatten(0, choices.shape)
    return y if bias is None else y + of_choices(bias, choices)


def of_choices(table: Tensor, choices: Tensor) -> Tensor:
    """table[choices], with zeros for those that are dropped."""
    kept = is_kept(choices, table.shape[0])
    return F.embedding(choices.where(kept, 0), table).where(kept.unsqueeze(2), 0)


def _check_sum(answers: Tensor, choices: Tensor) -> None:
    _check_choices(answers, choices)
    if answers.dim() != 3 or answers.shape[1] != choices.shape[1]:
        raise ValueError("it needs one row for each choice")


@op(sharding="answers: t _ _, choices: t _ -> t _", check=_check_sum)
def sum_choices(answers: Tensor, choices: Tensor, experts: int) -> Tensor:
    """For each token, the sum of the rows of those of its choices that are not dropped."""
    return answers.where(is_kept(choices, experts).unsqueeze(2), 0).sum(1)


def _check_mlp(
    x: Tensor,
    choices: Tensor,
    scores: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: str | None,
    sharpness: float,
    adapters: Adapters,
    mask: Tensor | None,
) -> None:
    _check_choices(x, choices)
    if activation not in ACTIVATIONS or gate not in (None, *GATES) or not sharpness > 0:
        raise ValueError(f"it has no activation {activation!r} with the gate {gate!r}")
    if x.dim() != 2 or scores.shape != choices.shape or len(adapters) != 4:
        raise ValueError("it needs a matrix of tokens, and a score for each choice")
    _check_layer(x, x.shape[1], up, up_bias, *adapters[:2])
    parts = 1 if gate is None else 2
    _check_layer(x, up.shape[2] // parts, down, down_bias, *adapters[2:])
    if up.shape[2] % parts or up.shape[0] != down.shape[0]:
        raise ValueError("its two layers do not fit together")
    if mask is not None and mask.shape != (*choices.shape, down.shape[1]):
        raise ValueError("its mask needs a hidden row for each choice")


@op(
    precision="half",
    sharding="x: t _, choices: t _, scores: t _, mask: t _ _ -> t _",
    flops=lambda choices, up, down, adapters: _flops(math.prod(choices.shape), up, down, *adapters),
    check=_check_mlp,
)
def expert_mlp(
    x: Tensor,
    choices: Tensor,
    scores: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: str | None,
    *,
    sharpness: float = 1.0,
    limit: float | None = None,
    shift: float = 0.0,
    adapters: Adapters = (None,) * 4,
    mask: Tensor | None = None,
) -> Tensor:
    """For each token, the sum over its choices of the score times the answer of that expert's MLP.

    Between the layers is f(g) = activation(sharpness * g) / sharpness. With a gate it is
    f(min(g, limit)) * (clamp(u, -limit, limit) + shift), where u are the other columns. That is
    then multiplied by `mask`, a dropout's factors for each choice, which get no gradient.
    """

    def layer(x: Tensor, weights: Tensor, bias: Tensor | None, a: Any, b: Any) -> Tensor:
        y: Tensor = expert_linear(x, choices, weights, bias)
        if b is not None:
            y = y + expert_linear(expert_linear(x, choices, a, None), choices, b, None)
        return y

    def f(g: Tensor) -> Tensor:
        function = ACTIVATIONS[activation]
        return function(g) if sharpness == 1 else function(sharpness * g) / sharpness

    wide = at_least_fp32(x.dtype)
    z = layer(x.unsqueeze(1), up, up_bias, *adapters[:2]).to(wide)
    if gate is None:
        hidden = f(z)
    else:
        parts = z.chunk(2, 2) if gate in GATES[:2] else (z[..., ::2], z[..., 1::2])
        g, u = parts[::-1] if GATES.index(gate) % 2 else parts
        if limit is not None:
            g, u = g.clamp(max=limit), u.clamp(-limit, limit)
        hidden = f(g) * (u + shift if shift else u)
    hidden = hidden if mask is None else hidden * mask.detach()
    answers = layer(hidden.to(x.dtype), down, down_bias, *adapters[2:])
    scores = scores.to(wide).where(is_kept(choices, up.shape[0]), 0)
    return (answers * scores.unsqueeze(2)).sum(1).to(x.dtype)


def _flops(rows: int, *weights: Tensor | None) -> int:
    return 2 * rows * sum(math.prod(each.shape[1:]) for each in weights if each is not None)


def _check_choices(x: Tensor, choices: Tensor) -> None:
    if choices.dim() != 2 or choices.dtype != torch.int64 or x.shape[:1] != choices.shape[:1]:
        raise ValueError("its choices must be a matrix of int64, with a row for each token")


def _check_layer(
    x: Tensor,
    inputs: int,
    weights: Tensor,
    bias: Tensor | None = None,
    a: Tensor | None = None,
    b: Tensor | None = None,
) -> None:
    if weights.dim() != 3 or weights.shape[1] != inputs or not weights.shape[0]:
        raise ValueError(f"it needs a matrix of {inputs} rows for each expert")
    if any(each is not None and each.dtype != x.dtype for each in (weights, bias, a, b)):
        raise ValueError("its rows and its weights must have one dtype")
    experts, _, outputs = weights.shape
    if bias is not None and bias.shape != (experts, outputs):
        raise ValueError("its bias does not fit its weights")
    found = [each.shape for each in (a, b) if each is not None]
    if found and found != [(experts, inputs, found[0][-1]), (experts, found[0][-1], outputs)]:
        raise ValueError("its adapter does not fit its weights")
