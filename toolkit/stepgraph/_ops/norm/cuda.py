"""`add_norm` by the kernels of csrc/norm."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.kernels import (
    DTYPE_CODES,
    address,
    addresses,
    dense,
    extension,
    matrix_of,
    room,
    stream,
    unsupported_width,
)

from . import add_norm, carried_dtype

_WIDEST, _WIDEST_PLAIN = 6144, 8192  # kMostThreads and kMostPlainThreads of add_norm.cu, times 8


def _narrow_dtype(
    residual: Tensor, x: Tensor | None, bias: Tensor | None, dtypes: list[torch.dtype]
) -> torch.dtype:
    """The kernels work in fp32 and in one other dtype."""
    given = [t.dtype for t in (x, bias) if t is not None]
    return next((d for d in (*given, *dtypes, residual.dtype) if d != torch.float32), torch.float32)


def _unsupported(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    shift: Tensor | None,
    rms: bool,
    dtypes: list[torch.dtype],
) -> str:
    narrow, width = _narrow_dtype(residual, x, bias, dtypes), residual.shape[-1]
    branch_fits = all(t is None or t.dtype == narrow for t in (x, bias))
    if not (branch_fits and {residual.dtype, *dtypes} <= {narrow, torch.float32}):
        return "its dtypes are mixed"
    is_plain = rms and bias is mask is shift is None and torch.float32 not in dtypes
    widest = _WIDEST_PLAIN if is_plain else _WIDEST
    return unsupported_width(width) or (f"the width is over {widest}" if width > widest else "")


@add_norm.implementation(unsupported=_unsupported)
def _by_kernel(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    keep_scale: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    *,
    eps: float,
    rms: bool,
    dtypes: list[torch.dtype],
) -> tuple[Tensor, ...]:
    _check_shapes(residual, x, bias, mask, keep_scale, weight, shift)
    narrow, carried = _narrow_dtype(residual, x, bias, dtypes), carried_dtype(residual, x)
    weight, shift, keep_scale = (t if t is None else t.float() for t in (weight, shift, keep_scale))
    wanted = torch.float32 in dtypes, narrow in dtypes and narrow != torch.float32
    operands = (residual.to(carried), x, bias, mask, keep_scale, weight, shift)
    total, wide, half = _AddNorm.apply(*operands, eps, rms, narrow, *wanted)
    total = residual if x is None else total
    return total, *(wide if dtype == torch.float32 else half for dtype in dtypes)


def _check_shapes(residual: Tensor, *others: Tensor | None) -> None:
    """The kernels trust these, and a program may come from a file."""
    shape, row = tuple(residual.shape), (residual.shape[-1],)
    expected = (shape, row, (*shape[:-1], row[0] // 8), (), row, row)
    fits = all(t is None or tuple(t.shape) == s for t, s in zip(others, expected, strict=True))
    mask, keep_scale = others[2:4]
    if not fits or (mask is not None and (keep_scale is None or mask.dtype != torch.uint8)):
        raise ValueError("its operands do not fit together")


def keeps_normal(carried: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether the backward reads the normalized sum in the result's precision, and not the sum.

    That moves as many bytes, and keeps half as many. It rounds as the cotangent beside it does.
    """
    return narrow.itemsize < carried.itemsize


class _AddNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        residual, x, _, mask, keep_scale, weight, _, _, ctx.rms, ctx.narrow, wide, _ = arguments
        keeps = any(ctx.needs_input_grad) and not wide and keeps_normal(residual.dtype, ctx.narrow)
        results = _forward(*arguments, keeps, None, 0, None, None, None)
        (total, y_wide, y_half, statistics, _, normal), ctx.carried = results, residual.dtype
        ctx.drops = mask is not None
        kept = normal if keeps else residual if x is None else total
        ctx.save_for_backward(kept, statistics, mask, keep_scale, weight)
        ctx.set_materialize_grads(False)
        return total, y_wide, y_half

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        needs = [ctx.needs_input_grad[i] for i in (0, 1, 2, 5, 6)]
        saved = ctx.saved_tensors
        alike = needs[0] and needs[1] and not ctx.drops and ctx.carried == ctx.narrow
        written = [needs[0], needs[1] and not alike, *needs[2:]]
        found = _backward(*saved, *cotangents, ctx.rms, ctx.carried, ctx.narrow, written)
        residual, x, *partials = (g if n else None for g, n in zip(found, written, strict=True))
        bias, weight, shift = (
            None if rows is None else column_sums(rows, rows.shape[1], dtype)
            for rows, dtype in zip(
                partials, (ctx.narrow, torch.float32, torch.float32), strict=True
            )
        )
        return residual, residual if alike else x, bias, None, None, weight, shift, *[None] * 5


def _dense(*tensors: Tensor | None) -> list[Any]:
    return [tensor if tensor is None else dense(tensor) for tensor in tensors]


@torch.library.custom_op("stepgraph::add_norm_forward", mutates_args=())
def _forward(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    keep_scale: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    rms: bool,
    narrow: torch.dtype,
    wide: bool,
    half: bool,
    keeps: bool,
    seed: Tensor | None,
    threshold: int,
    earlier_statistics: Tensor | None,
    earlier_weight: Tensor | None,
    earlier_shift: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """lowering.py sets the last five arguments: NormNeighbours of csrc/norm/norm.h."""
    results = _rooms(residual, x, narrow, wide, half, keeps, seed)
    total, y_wide, y_narrow, statistics, drawn, normal = results
    residual, x, bias, mask, weight, shift = _dense(
        residual, x, bias, mask if seed is None else drawn, weight, shift
    )
    earlier = _dense(earlier_statistics, earlier_weight, earlier_shift)
    neighbours = extension().NormNeighbours(address(seed), threshold, *map(address, earlier))
    operands = extension().AddNorm(
        **addresses(x=x, bias=bias, mask=mask, keep_scale=keep_scale, residual=residual),
        **addresses(weight=weight, shift=shift, statistics=statistics),
        **addresses(sum=total, y_wide=y_wide, y_narrow=y_narrow, normal=normal),
        narrow=DTYPE_CODES[narrow],
        carried=DTYPE_CODES[residual.dtype],
        rms=rms,
    )
    extension().add_norm_forward(
        operands, neighbours, matrix_of(residual), eps, stream(residual.device)
    )
    return results


@_forward.register_fake
def _forward_results(residual: Tensor, x: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
    *_, narrow, wide, half, keeps, seed, _threshold, _statistics, _weight, _shift = rest
    return _rooms(residual, x, narrow, wide, half, keeps, seed)


def _rooms(
    residual: Tensor,
    x: Tensor | None,
    narrow: torch.dtype,
    wide: bool,
    half: bool,
    keeps: bool,
    seed: Any,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    *rows, width = residual.shape
    return (
        room(residual, x is not None, residual.shape, residual.dtype),
        room(residual, wide, residual.shape, torch.float32),
        room(residual, half, residual.shape, narrow),
        room(residual, True, (*rows, 2), torch.float32),
        room(residual, seed is not None, (*rows, width // 8), torch.uint8),
        room(residual, keeps, residual.shape, narrow),
    )


@torch.library.custom_op("stepgraph::add_norm_backward", mutates_args=())
def _backward(
    kept: Tensor,
    statistics: Tensor,
    mask: Tensor | None,
    keep_scale: Tensor | None,
    weight: Tensor | None,
    d_total: Tensor | None,
    d_wide: Tensor | None,
    d_half: Tensor | None,
    rms: bool,
    carried: torch.dtype,
    narrow: torch.dtype,
    needs: list[bool],
) -> list[Tensor]:
    """`kept` is the sum if it has the `carried` dtype, and otherwise the normalized sum."""
    results = _backward_results(kept, carried, narrow, needs)
    kept, mask, weight, d_total, d_wide, d_half = _dense(
        kept, mask, weight, d_total, d_wide, d_half
    )
    native = extension()
    operands = native.AddNorm(
        **{"sum" if kept.dtype == carried else "normal": address(kept)},
        **addresses(statistics=statistics, mask=mask, keep_scale=keep_scale, weight=weight),
        narrow=DTYPE_CODES[narrow],
        carried=DTYPE_CODES[carried],
        rms=rms,
    )
    gradients = native.AddNorm(
        **addresses(sum=d_total, y_wide=d_wide, y_narrow=d_half),
        **addresses(
            **dict(zip(("residual", "x", "bias", "weight", "shift"), results, strict=True))
        ),
    )
    native.add_norm_backward(operands, gradients, matrix_of(kept), stream(kept.device))
    return results


@_backward.register_fake
def _backward_results(kept: Tensor, *rest: Any) -> list[Tensor]:
    *_, carried, narrow, needs = rest
    partials = extension().most_partial_rows(), kept.shape[-1]
    shapes = kept.shape, kept.shape, partials, partials, partials
    dtypes = carried, narrow, *[torch.float32] * 3
    return [room(kept, *wanted) for wanted in zip(needs, shapes, dtypes, strict=True)]
