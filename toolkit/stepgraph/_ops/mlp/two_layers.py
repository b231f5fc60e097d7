"""What all implementations of the MLPs share: which tensors are kept, and the outer matmuls."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from stepgraph._ops.linear.layers import Layer, aligned, reads_input

from . import Adapters


@dataclass(frozen=True)
class Middle(ABC):
    """The activation with the matmul before it: the first layer's, or the second's backward."""

    activation: str
    gate: int | None
    on_hopper: ClassVar[bool]

    @abstractmethod
    def forward(self, x: Tensor, low: Any, up: Layer, keeps: bool) -> tuple[Tensor, Tensor]:
        """The hidden activations and, if it `keeps`, what the backward needs."""

    @abstractmethod
    def backward(
        self, cotangent: Tensor, low: Any, back: Layer, kept: Tensor, hidden: bool, sums: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradient of the first layer's result; if asked, the hidden activations once more,
        which only a gate can give, and that gradient's column sums."""


def two_layers(
    middle: Middle,
    x: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    adapters: Adapters,
) -> Tensor:
    layers = *aligned(up, up_bias, *adapters[:2]), *aligned(down, down_bias, *adapters[2:])
    y: Tensor = _TwoLayers.apply(x.reshape(-1, x.shape[-1]), *layers, middle)
    return y.reshape(*x.shape[:-1], down.shape[0])


class _TwoLayers(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *rest: Any) -> Tensor:
        up, down, middle, needs = Layer(*rest[:4]), Layer(*rest[4:8]), rest[8], ctx.needs_input_grad
        deep = any(needs[:5])
        ctx.middle, ctx.again = middle, deep and middle.gate is not None and reads_input(needs[5:])
        hidden, kept = middle.forward(x, up_low := up.low(x), up, deep)
        ctx.save_for_backward(
            x if reads_input(needs[1:]) else None,
            hidden if reads_input(needs[5:]) and not ctx.again else None,
            *(kept if deep else None, up_low, down_low := down.low(hidden), *up, *down),
        )
        return down.apply(hidden, down_low, middle.on_hopper)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, hidden, kept, up_low, down_low, *tensors), needs = (
            ctx.saved_tensors,
            ctx.needs_input_grad,
        )
        up, down, middle = Layer(*tensors[:4]), Layer(*tensors[4:]), ctx.middle
        of_low, of_down_b = down.adapter_gradients(cotangent, down_low, needs[8], middle.on_hopper)
        # First if it can be, so that `inner` is still in the cache for the matmuls that read it.
        if not ctx.again:
            of_down = down.gradients(needs[5:], hidden, cotangent, of_low)
        if kept is None:
            return *[None] * 5, *of_down, of_down_b, None
        inner, hidden, sums = middle.backward(
            cotangent, of_low, down.transposed(), kept, ctx.again, needs[2]
        )
        if ctx.again:
            of_down = down.gradients(needs[5:], hidden, cotangent, of_low)
        of_low, of_b = up.adapter_gradients(inner, up_low, needs[4], middle.on_hopper)
        of_x = up.transposed().apply(inner, of_low, middle.on_hopper) if needs[0] else None
        of_up, _, of_a = up.gradients((needs[1], False, needs[3]), x, inner, of_low)
        return of_x, of_up, sums, of_a, of_b, *of_down, of_down_b, None
