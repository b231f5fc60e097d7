"""`modulated_norm` by the kernels of `triton_modulated.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.kernels import TRITON_KERNEL, blocks_to_fill, dense, room, triton_op

from . import modulated_norm
from .cuda import keeps_normal

_WIDEST = 8192  # a block holds a row, and its share of four gradients, in its registers


def _unsupported(residual: Tensor) -> str:
    if not isinstance(width := residual.shape[-1], int):
        return "the width varies"
    return "" if 0 < width <= _WIDEST else f"the width is not between 1 and {_WIDEST}"


@modulated_norm.implementation(TRITON_KERNEL, unsupported=_unsupported)
def _by_kernel(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    branch_eps: float | None,
    eps: float | None,
    rms: bool,
    carried: torch.dtype,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    residual, options = residual.to(carried), (branch_eps, eps, rms)
    total, y = _ModulatedNorm.apply(residual, x, bias, gate, weight, shift, options, dtype)
    return residual if x is None else total, y


class _ModulatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, x: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        *vectors, ctx.options, dtype = rest
        (branch_eps, eps, _), needs = ctx.options, ctx.needs_input_grad
        keeps = any(needs) and eps is not None and keeps_normal(residual.dtype, dtype)
        total, y, statistics, normal = _forward(residual, x, vectors, *ctx.options, dtype, keeps)
        kept = normal if keeps else residual if x is None else total
        ctx.save_for_backward(
            kept if eps is not None or needs[4] else None,
            x if branch_eps is not None or needs[3] else None,
            statistics,
            *vectors,
        )
        ctx.dtypes = residual.dtype, (residual if x is None else x).dtype
        ctx.set_materialize_grads(False)
        return total, y

    @staticmethod
    def backward(ctx: Any, of_total: Tensor | None, of_y: Tensor | None) -> tuple[Any, ...]:
        (total, x, statistics, *vectors), needs = ctx.saved_tensors, ctx.needs_input_grad[:6]
        of_y = torch.zeros_like(of_total) if of_y is None and of_total is not None else of_y
        found = _backward(
            of_y, of_total, total, x, statistics, vectors, needs, *ctx.dtypes, *ctx.options
        )
        gradients = [g if need else None for g, need in zip(found, needs, strict=True)]
        return *gradients[:2], *map(_finished, gradients[2:], vectors), None, None


def _finished(partials: Tensor | None, vector: Tensor) -> Tensor | None:
    if partials is None:
        return None
    if vector.dim() == 1:
        return column_sums(partials, vector.shape[0], vector.dtype)
    return partials.sum(1).to(vector.dtype).reshape(vector.shape)


def _samples(x: Tensor, vectors: Sequence[Tensor | None]) -> Any:
    """How many runs of rows have vectors of their own."""
    return x.shape[0] if any(v is not None and v.dim() > 1 for v in vectors) else 1


def _readable(tensors: Sequence[Tensor | None]) -> list[Any]:
    """A sample's vector is often a slice of a wider one, and is read where it lies."""
    return [t if t is None or t.stride(-1) == 1 else t.contiguous() for t in tensors]


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else dense(tensor) for tensor in tensors]


@triton_op("stepgraph::modulated_norm_forward")
def _forward(
    residual: Tensor,
    x: Tensor | None,
    vectors: Sequence[Tensor | None],
    branch_eps: float | None,
    eps: float | None,
    rms: bool,
    dtype: torch.dtype,
    keeps: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The `vectors` are the bias, the gate, the weight and the shift."""
    from .triton_modulated import forward

    results, samples = _forward_results(residual, x, dtype, keeps), _samples(residual, vectors)
    forward(*_dense(residual, x), _readable(vectors), results, samples, branch_eps, eps, rms)
    return results


@_forward.register_fake
def _forward_results(
    residual: Tensor, x: Tensor | None, *rest: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    *_, dtype, keeps = rest
    return (
        room(residual, x is not None, residual.shape, residual.dtype),
        room(residual, True, residual.shape, dtype),
        room(residual, True, (math.prod(residual.shape[:-1]), 3), torch.float32),
        room(residual, keeps, residual.shape, dtype),
    )


@triton_op("stepgraph::modulated_norm_backward")
def _backward(
    of_y: Tensor,
    of_total: Tensor | None,
    total: Tensor | None,
    x: Tensor | None,
    statistics: Tensor,
    vectors: Sequence[Tensor | None],
    needs: Sequence[bool],
    carried: torch.dtype,
    narrow: torch.dtype,
    branch_eps: float | None,
    eps: float | None,
    rms: bool,
) -> list[Tensor]:
    """The gradients of the residual and of x, and partial sums of those of the vectors.

    `total` is normalized already, unless it has the `carried` dtype.
    """
    from .triton_modulated import backward

    results = _backward_results(
        of_y, of_total, total, x, statistics, vectors, needs, carried, narrow
    )
    tensors, grid = _dense(of_y, of_total, total, x, statistics), _grid(of_y, vectors)
    normalized = total is not None and total.dtype != carried
    backward(tensors, _readable(vectors), results, grid, branch_eps, eps, rms, normalized)
    return results


def _grid(x: Tensor, vectors: Sequence[Tensor | None]) -> tuple[Any, Any]:
    """The samples, and the blocks that share each one's rows."""
    samples, blocks = _samples(x, vectors), blocks_to_fill(x.device, _on_each(x.shape[-1]))
    return samples, torch.sym_max(1, blocks // torch.sym_max(1, samples))


def _on_each(width: int) -> int:
    return 8 if width <= 512 else 4


@_backward.register_fake
def _backward_results(of_y: Tensor, *rest: Any) -> list[Tensor]:
    vectors, needs, carried, narrow = rest[4:8]
    partials = *_grid(of_y, vectors), of_y.shape[-1]
    shapes, dtypes = [*[of_y.shape] * 2, *[partials] * 4], [carried, narrow, *[torch.float32] * 4]
    return [room(of_y, *wanted) for wanted in zip(needs, shapes, dtypes, strict=True)]
