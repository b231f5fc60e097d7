"""A linear layer whose three matmuls take float8 operands.

Each operand has one scale, a power of two that follows from its largest magnitude in this run. Such
a scale changes no digit, and decides only which elements underflow. So it hardly matters which
rows or which layers share a scale, and passes may merge layers or leave tokens out.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._compat.fakes import statically_known_true
from stepgraph._ir.op import op
from stepgraph._ops.linear import adapter_flops, check_adapted

VALUES, GRADIENTS = torch.float8_e4m3fn, torch.float8_e5m2
MULTIPLE = 16  # of the widths that tensor cores take in float8
_EXPONENT_BITS = 0x7F800000


def largest_of(x: Tensor) -> Tensor:
    """The largest magnitude, in fp32."""
    return x.abs().amax().float() if not statically_known_true(x.numel() == 0) else x.sum().float()


def scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """What puts `largest` into the upper half of the dtype's range. It is inf if that is not
    finite, and so makes NaN of every product."""
    bits = (largest * (2 / torch.finfo(dtype).max)).view(torch.int32) & _EXPONENT_BITS
    return bits.view(torch.float32).clamp(min=torch.finfo(torch.float32).tiny)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x with the digits that float8 keeps. Like Amp, it leaves float64 exact."""
    if x.dtype == torch.float64:
        return x.clone()
    scale = scale_for(largest_of(x), dtype)
    return ((x.float() / scale).to(dtype).float() * scale).to(x.dtype)


class _Round(torch.autograd.Function):
    """Rounds a value, or else its gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gradient: bool) -> Tensor:
        ctx.gradient = gradient
        return x.clone() if gradient else rounded(x, VALUES)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return rounded(cotangent, GRADIENTS) if ctx.gradient else cotangent, None


def _check(x: Tensor, weight: Tensor, a: Tensor | None, b: Tensor | None, low: Any) -> None:
    if b is not None:
        check_adapted(x, weight, a, b, low)
    elif weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or not a is low is None:
        raise ValueError("its operands do not fit together")


@op(
    precision="half",
    sharding="x: ... _, weight: n _, bias: n, b: n _, low: ... _ -> ... n",
    flops=lambda x, weight, a, b: adapter_flops(x, weight, a, b),
    check=_check,
)
def float8_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    a: Tensor | None = None,
    b: Tensor | None = None,
    low: Tensor | None = None,
) -> Tensor:
    """linear(x, weight, bias), with x and the weight rounded to E4M3 and the cotangent to E5M2.

    It may have an adapter, as `adapted_linear` does. That and the bias meet no rounded value.
    """
    y: Tensor = _Round.apply(F.linear(_Round.apply(x, False), _Round.apply(weight, False)), True)
    y = y if bias is None else y + bias
    if b is None:
        return y
    return y + F.linear(F.linear(x, a) if low is None else low, b)  # type: ignore[arg-type]
