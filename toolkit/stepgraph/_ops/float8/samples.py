"""Sample inputs of the float8 layer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.kernels import TRITON_KERNEL
from stepgraph._ops.linear.samples import adapter
from stepgraph._ops.samples import Sample, column_major, randn, samples

from . import float8_linear


def _with_digits(x: Tensor, digits: int) -> Tensor:
    """So many binary digits of each element, with ties to even, whatever its size."""
    fraction, exponent = x.detach().frexp()
    return ((fraction * 2**digits).round() / 2**digits).ldexp(exponent)


def _stock(x: Tensor, weight: Tensor, bias: Tensor | None, a: Any, b: Any, low: Any) -> Tensor:
    left, right = (t + (_with_digits(t, 4) - t.detach()) for t in (x, weight))
    product = left @ right.t()
    if product.requires_grad:
        product.register_hook(lambda cotangent: _with_digits(cotangent, 3))
    y = product + (0 if bias is None else bias)
    return y if b is None else y + (x @ a.t() if low is None else low) @ b.t()


# Not in fp32, since the tensor cores sum float8 products to about 14 bits.
@samples(
    float8_linear, reference=_stock, dtypes=[torch.bfloat16, torch.float16], served_by=TRITON_KERNEL
)
def _ragged_rows_and_adapters(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    rows, inputs, outputs = ([3, 1111], 464, 2128) if large else ([3, 7], 32, 48)
    x, bias = randn(dtype, *rows, inputs) * 3, randn(dtype, outputs)
    weight = randn(dtype, outputs, inputs) * inputs**-0.5
    a, b = adapter(dtype, weight, 5)
    for laid_out in weight, column_major(weight):
        yield Sample(x, laid_out, bias)
        yield Sample(x, laid_out, None, a, b).frozen(laid_out)
    yield Sample(x, weight, None).frozen(x)
    yield Sample(x, weight, bias, None, b, randn(dtype, *rows, 5))
    yield Sample(x[0, :0], weight, bias)
    yield Sample(x * 0, weight, bias)
