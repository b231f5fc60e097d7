"""Derivatives without formulas: run one op under autograd, and keep its tape for its `grad`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stepgraph._compat.fakes import FakeTensor


class _Attach(torch.autograd.Function):
    """Makes a tensor differentiable without making it a leaf, which the tape would keep alive."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, None]:
        return None, None


def _edge(x: Tensor) -> GradientEdge:
    """Torch keeps a Function's node alive by taking a view, which is slow for a fake. That has no
    memory, and so can do the job itself."""
    if isinstance(x, FakeTensor) and x.grad_fn:
        return GradientEdge(x.grad_fn, x.output_nr, cast(Any, x))
    return get_gradient_edge(x)


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


class Tape:
    """One call of `function` on `inputs`. It holds only what autograd saved for the backward."""

    def __init__(self) -> None:
        self._inputs: list[GradientEdge] = []
        self._outputs: list[GradientEdge | None] = []
        self._zeros: list[Callable[[], Tensor]] = []

    def record(self, function: Callable[[list[Tensor]], Any], inputs: Sequence[Tensor]) -> Any:
        with torch.enable_grad():
            anchor = torch.empty((), requires_grad=True)
            attached = [_Attach.apply(anchor, x) for x in inputs]
            result = function(attached)
            outputs = _as_list(result)
            self._inputs = [_edge(x) for x in attached]
            self._outputs = [
                _edge(y) if y is not None and y.requires_grad else None for y in outputs
            ]
        self._zeros = [_zeros_like(x) for x in inputs]
        detached = [y if y is None else y.detach() for y in outputs]
        return detached if isinstance(result, list | tuple) else detached[0]

    def backward(self, cotangents: Sequence[Tensor | None], *, keep: bool = False) -> list[Tensor]:
        """The inputs' gradients. Without `keep`, it frees what the tape holds."""
        pairs = [
            (edge, cotangent)
            for edge, cotangent in zip(self._outputs, cotangents, strict=True)
            if edge is not None and cotangent is not None
        ]
        edges, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            edges, self._inputs, given, retain_graph=keep, allow_unused=True
        )
        return [zeros() if g is None else g for g, zeros in zip(found, self._zeros, strict=True)]

    def dependencies(self) -> tuple[frozenset[int], ...]:
        """For each output, the positions of the inputs that its gradient reaches."""
        return tuple(self._reached_from(edge) for edge in self._outputs)

    def _reached_from(self, edge: GradientEdge | None) -> frozenset[int]:
        seen: set[Any] = set()
        pending: list[Any] = [edge.node] if edge else []
        while pending:
            function = pending.pop()
            if function is not None and function not in seen:
                seen.add(function)
                pending.extend(following for following, _ in function.next_functions)
        return frozenset(i for i, start in enumerate(self._inputs) if start.node in seen)


def _zeros_like(x: Tensor) -> Callable[[], Tensor]:
    shape, dtype, device = x.shape, x.dtype, x.device
    return lambda: torch.zeros(shape, dtype=dtype, device=device)
