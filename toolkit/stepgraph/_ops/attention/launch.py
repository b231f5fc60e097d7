"""What the Hopper kernels and the Triton kernels are both given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from .call import DROPOUT_LEVELS


class Settings(NamedTuple):
    heads: int
    dropped: int  # of every DROPOUT_LEVELS weights
    is_causal: bool
    scale: float
    softcap: float | None
    fill: float | None
    fill_replaces: str
    changed: bool  # whether the statistics have bases: see ScoreChanges in attention.h
    hopper: bool

    def replaces(self, part: str) -> bool:
        return self.fill is None or self.fill_replaces in (part, "both")

    @property
    def keep_scale(self) -> float:
        return DROPOUT_LEVELS / (DROPOUT_LEVELS - self.dropped)


class Operands(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    out: Tensor
    statistics: Tensor  # fp32 [log sums, bases][batch][head][queries, in whole tiles]
    tiles: Tensor | None
    terms: Sequence[Tensor]  # ranges and labels, or nothing
    bias: Tensor | None  # of 4 dimensions, in fp32 or the heads' dtype
    sinks: Tensor | None
    seed: Tensor | None
    settings: Settings


class Gradients(NamedTuple):
    query: Tensor
    key: Tensor  # this and the next have `splits` heads for each of theirs
    value: Tensor
    out: Tensor  # given
    splits: int
    partials: Tensor | None
    of_bias: bool  # whether the backward is to return the bias's
