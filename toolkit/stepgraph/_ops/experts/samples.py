"""Sample inputs of the grouped matmuls, with references that give each row a copy of its matrix."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.samples import Sample, randn, samples

from . import expert_linear, expert_mlp, grouped_matmul, parallel, sum_choices


def _weights(dtype: torch.dtype, experts: int, inputs: int, outputs: int, flipped: bool) -> Tensor:
    shape = (experts, outputs, inputs) if flipped else (experts, inputs, outputs)
    weights = (torch.randn(shape) / inputs**0.5).to(dtype)
    return weights.mT if flipped else weights


def _choices(tokens: int, k: int, experts: int) -> Tensor:
    """Some are dropped, some repeat within a token, and expert 1 is idle."""
    choices = torch.randint(-1, experts + 1, (tokens, k))
    return choices.where(choices != 1, 0)


def _one_by_one(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None) -> Any:
    answers = (x @ w + (0 if bias is None else bias[e]) for e, w in enumerate(weights))
    return sum(y * (choices == e).unsqueeze(2) for e, y in enumerate(answers))


def _by_ends(x: Tensor, weights: Tensor, ends: Tensor) -> Any:
    groups = (torch.arange(len(x), device=x.device).unsqueeze(1) >= ends).sum(1, keepdim=True)
    return _one_by_one(x.unsqueeze(1), groups, weights, None).squeeze(1)


@samples(grouped_matmul, reference=_by_ends)
def _groups(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    rows, inputs, outputs = (1500, 200, 264) if large else (15, 5, 7)
    for flipped, sizes in enumerate([(4, 0, 1, 7), (0, 0, 15, 0)]):
        ends = (torch.tensor(sizes) * (rows // 15)).cumsum(0).int()
        yield Sample(
            randn(dtype, rows, inputs), _weights(dtype, 4, inputs, outputs, flipped > 0), ends
        )


@samples(expert_linear, reference=_one_by_one)
def _layers(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    tokens, inputs, outputs = (301, 128, 136) if large else (9, 8, 5)
    for rows, bias in ((1, None), (3, randn(dtype, 5, outputs))):
        weights = _weights(dtype, 5, inputs, outputs, rows == 1)
        yield Sample(randn(dtype, tokens, rows, inputs), _choices(tokens, 3, 5), weights, bias)


@samples(
    sum_choices,
    reference=lambda answers, choices: torch.einsum(
        "tkd,tk->td", answers, ((choices >= 0) & (choices < 5)).to(answers)
    ),
)
def _sums(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 9, 3, 4), _choices(9, 3, 5), 5)


@samples(expert_mlp)
def _mlps(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    tokens, width, hidden = (501, 136, 192) if large else (9, 8, 6)
    # A rounding can carry a value across a limit, which changes its gradient outright.
    clamped = {"sharpness": 1.702, "limit": 1.0 if dtype == torch.float32 else 7.0, "shift": 1.0}
    forms: list[tuple[str, str | None, dict[str, Any]]] = [
        ("silu", "first", {}),
        ("silu", "even", clamped),
        ("squared_relu", None, {}),
        ("gelu", "second", {}),
    ]
    for activation, gate, options in forms:
        inner, flipped = hidden * (2 if gate else 1), gate in ("first", None)
        up, down = (
            _weights(dtype, 4, width, inner, flipped),
            _weights(dtype, 4, hidden, width, flipped),
        )
        biases = [randn(dtype, 4, n) / 4 if options else None for n in (inner, width)]
        adapts = gate == "second"
        if adapts:
            shapes = (width, 8), (8, inner), (hidden, 8), (8, width)
            options = {"adapters": [_weights(dtype, 4, *shape, False) / 2 for shape in shapes]}
        routed = randn(dtype, tokens, width), _choices(tokens, 2, 4), torch.rand(tokens, 2)
        mask = (
            2 * (randn(dtype, tokens, 2, hidden) > 0).to(dtype) if gate in (None, "even") else None
        )
        sample = Sample(
            *routed, up, biases[0], down, biases[1], activation, gate, mask=mask, **options
        ).frozen(mask)
        yield sample.frozen(up, down) if adapts else sample


@samples(parallel.gather_tokens, reference=lambda x: x)
@samples(parallel.reduce_tokens, reference=lambda terms: terms)
def _on_one_rank(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 4, 3))


@samples(parallel.own_experts, reference=lambda table: table)
def _all_experts(dtype: torch.dtype) -> Iterator[Sample]:
    yield Sample(randn(dtype, 4, 3), 2)


@samples(parallel.own_choices, reference=lambda choices: choices, dtypes=[torch.float32])
def _all_choices() -> Iterator[Sample]:
    yield Sample(_choices(4, 2, 3))
