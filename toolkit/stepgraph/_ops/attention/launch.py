"""What the Hopper kernels and the Triton kernels are both given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from stepgraph._ops.kernels import gpu_properties

from .call import DROPOUT_LEVELS

MUCH_SHARED_MEMORY = 160 << 10  # as in an A100; consumer GPUs have 99 KiB


class Settings(NamedTuple):
    heads: int
    dropped: int  # of every DROPOUT_LEVELS weights
    is_causal: bool
    scale: float
    softcap: float | None
    fill: float | None
    fill_replaces: str
    changed: bool  # whether the statistics have bases: see ScoreChanges in attention.h
    kernels: str  # "hopper", "triton", or "cudnn" for its forward with Triton's backward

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


class Plan(NamedTuple):
    """How a Triton kernel is launched."""

    tiles: int  # that a program owns
    warps: int
    stages: int


def triton_plans(widest: int, changed: bool) -> list[Plan]:
    """Of the forward, the queries' gradient and the keys': the fastest on an H200 that fit."""
    roomy = gpu_properties().shared_memory_per_block_optin >= MUCH_SHARED_MEMORY
    if widest > 128:
        return [Plan(1 if changed else 2, 8, 2), Plan(1, 8, 2), Plan(1, 8, 1)]
    if widest > 64 and roomy and not changed:
        return [Plan(1, 4, 3), Plan(1, 4, 2), Plan(2, 8, 3)]
    return [Plan(1, 4, 3 if widest <= 64 and (roomy or not changed) else 2)] * 3
