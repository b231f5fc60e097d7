"""Moves tokens between their places in a padded batch and the slots of a shorter, packed one.

The tokens of a tensor lie along its dimensions `dims`, and are numbered in the order of those. In
the packed tensor the last of them holds the slots, and the others have a size of 1.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.op import op
from stepgraph._ir.sizes import Dim
from stepgraph._ir.types import TensorType


def _slot_types(live: TensorType, capacity: Dim) -> tuple[TensorType, TensorType]:
    return TensorType(torch.int64, (capacity,)), live.with_dtype(torch.int64)


@op(infer=_slot_types)
def token_slots(live: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    """The token in each of `capacity` slots, and the slot of each token, or -1 if it has none.

    The `live` tokens get slots, and the first of the others fill the rest, so that every slot holds
    real values. Tokens keep their order. Slots beyond the last token are empty, and have -1.
    """
    kept = live | ((~live).cumsum(0) <= capacity - live.sum())
    counts = kept.cumsum(0)
    slots = torch.where(kept & (counts <= capacity), counts - 1, -1)
    return tokens_in(slots, capacity), slots


def tokens_in(slots: Tensor, capacity: int) -> Tensor:
    numbers = torch.arange(slots.shape[0], device=slots.device)
    return numbers.new_full((capacity + 1,), -1).scatter(0, slots + 1, numbers)[1:].clone()


@op()
def pack_tokens(x: Tensor, dims: Sequence[int], tokens: Tensor, slots: Tensor) -> Tensor:
    """The tokens that have slots. `tokens` and `slots` come from `token_slots`.

    An empty slot gets the first token's values, detached.
    """
    return moved(x, dims, [*[1] * (len(dims) - 1), tokens.shape[0]], tokens, slots, zeros=False)


@op()
def unpack_tokens(
    x: Tensor, dims: Sequence[int], tokens: Tensor, slots: Tensor, sizes: Sequence[int], zeros: bool
) -> Tensor:
    """The padded tensor, with `sizes` along `dims`.

    Tokens without a slot get `zeros`, or else the first slot's values, detached. Those stay finite
    in whatever the model goes on to do, as zeros might not in a logarithm or a division.
    """
    return moved(x, dims, sizes, slots, tokens, zeros=zeros)


@op(sharding="x: ... -> ...")
def every_token(x: Tensor) -> Tensor:
    """`x` itself. A run that needs this op gives every token a slot."""
    return x.view_as(x)


def moved(
    x: Tensor, dims: Sequence[int], sizes: Sequence[int], source: Tensor, back: Tensor, zeros: bool
) -> Tensor:
    """Token i of the result is token `source[i]` of x. `back` is the inverse."""
    front = list(range(len(dims)))
    rows = x.movedim(list(dims), front).flatten(0, front[-1])
    counts = source.shape[0], back.shape[0]
    if not (all(isinstance(count, int) for count in counts) and counts[0] == counts[1]):
        rows = _Gather.apply(rows, source, back, zeros)
    return rows.unflatten(0, list(sizes)).movedim(front, list(dims))


def _gathered(rows: Tensor, source: Tensor, zeros: bool) -> Tensor:
    found = rows.index_select(0, source.clamp_min(0))
    return found.masked_fill((source < 0).view(-1, *[1] * (rows.dim() - 1)), 0) if zeros else found


class _Gather(torch.autograd.Function):
    """Each row goes to one place, so the backward is a gather too, with no atomic sums."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, source: Tensor, back: Tensor, zeros: bool) -> Tensor:
        ctx.save_for_backward(back)
        return _gathered(rows, source, zeros)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _gathered(cotangent, ctx.saved_tensors[0], zeros=True), None, None, None
