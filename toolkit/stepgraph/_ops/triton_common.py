"""What the Triton kernels share."""

# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor


def present(tensor: Tensor | None) -> Tensor | None:
    """A kernel is compiled without the code for an argument that is None."""
    return tensor if tensor is not None and tensor.numel() else None


@triton.jit
def activate(x, KIND: tl.constexpr):
    """One of `ACTIVATIONS`, or none, and its derivative, in fp32."""
    if KIND == "relu":
        value, slope = tl.where(x < 0, 0.0, x), tl.where(x > 0, 1.0, 0.0)
    elif KIND == "squared_relu":
        positive = tl.where(x < 0, 0.0, x)
        value, slope = positive * positive, 2 * positive
    elif KIND == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * below, below + 0.3989422804014327 * x * tl.exp(-0.5 * x * x)
    elif KIND == "gelu_tanh":  # 0.5 * (1 + tanh(u)) is sigmoid(2u)
        gate = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        steepness = 1.5957691216057308 + 0.21406444881780073 * x * x
        value, slope = x * gate, gate + x * gate * (1 - gate) * steepness
    elif KIND == "quick_gelu":
        gate = tl.sigmoid(1.702 * x)
        value, slope = x * gate, gate + x * gate * (1 - gate) * 1.702
    elif KIND == "silu":
        gate = tl.sigmoid(x)
        value, slope = x * gate, gate + x * gate * (1 - gate)
    else:
        value, slope = x, tl.full(x.shape, 1, tl.float32)
    return value, slope
