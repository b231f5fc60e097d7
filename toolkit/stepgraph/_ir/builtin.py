"""The few ops that the representation itself knows about."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .context import Context
from .op import op
from .parallel.collectives import all_reduce
from .types import TensorType, at_least_fp32


@op(sharding="x: ... -> ...")
def cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


@op(infer=lambda forward, cotangents, wrt, again=(): tuple(wrt))
def grad(
    forward: Any,
    cotangents: Sequence[Tensor | None],
    wrt: Sequence[Any],
    *,
    again: Sequence[Tensor | None] = (),
) -> Any:
    """The gradients of the inputs `wrt` of the node `forward`, given those of its results.

    It reads the tape that `forward` left, not the values of `forward` or `wrt`. `again` may give,
    for each of `wrt`, an equal value computed later, which the lowered backward reads instead.
    """
    raise NotImplementedError("the interpreter runs grad from the forward op's tape")


@op(infer=lambda value, table, name: None)
def bind(value: Tensor, table: str, name: str) -> None:
    """Hand `value` out of the graph, as the entry `name` of one of the program's Tables."""


torch.fx.node.has_side_effect(bind)


@op()
def keep_finite(new: Tensor, old: Tensor, loss: Tensor) -> Tensor:
    """`new`, but `old` where that is NaN, or infinite in a run whose loss is not finite either."""
    spoiled = new.isnan() | (new.isinf() & ~loss.isfinite().all())
    return torch.where(spoiled, old, new)


def squared_norm(x: Tensor) -> Tensor:
    """In float64, so that the order of the sum, and so the sharding, does not show in fp32."""
    parts = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return parts.to(torch.float64).square().sum()


def is_overflow(norm: Tensor) -> Tensor:
    return ~norm.square().isfinite()


def _scalar_type(tensors: Sequence[TensorType], axes: Any = ()) -> TensorType:
    return TensorType(at_least_fp32(tensors[0].dtype.to_real()), ())


@op(infer=_scalar_type)
def global_norm(context: Context, tensors: Sequence[Tensor], axes: Sequence[Any] = ()) -> Tensor:
    """The L2 norm of all the tensors together. `axes` names the mesh axis that splits each."""
    by_axis: dict[str | None, list[Tensor]] = {}
    for tensor, axis in zip(tensors, axes or [None] * len(tensors), strict=True):
        by_axis.setdefault(axis, []).append(squared_norm(tensor))
    sums = [all_reduce(torch.stack(s).sum(), context.mesh, axis) for axis, s in by_axis.items()]
    return torch.stack(sums).sum().sqrt().to(at_least_fp32(tensors[0].dtype.to_real()))


@op(infer=lambda tensors, axes=(): TensorType(torch.bool, ()))
def any_nonfinite(context: Context, tensors: Sequence[Tensor], axes: Sequence[Any] = ()) -> Tensor:
    """Whether any element is inf or NaN, or so large that its square is, as `v` would become."""
    return is_overflow(global_norm(context, tensors, axes))
