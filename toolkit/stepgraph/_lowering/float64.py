"""Runs a lowered graph with every float in float64, so that a pass's logic shows past rounding."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.context import Context
from stepgraph._ir.dispatch import apply
from stepgraph._ir.nodes import is_item
from stepgraph._ir.types import widened

from .interpreter import GraphInterpreter
from .values import (
    base,
    draws,
    is_alias,
    is_barrier,
    is_tensor,
    named_arguments,
    strided_type,
    written_by,
)

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MEANINGS: dict[Any, Callable[..., Any]] = {}
_F = TypeVar("_F", bound=Callable[..., Any])


def meaning(kernel: Any) -> Callable[[_F], _F]:
    """Decorator: what a kernel computes, in plain torch and in the dtype of its tensors.

    The function gets those of the kernel's arguments that it names.
    """
    return lambda function: _MEANINGS.setdefault(kernel, function)  # type: ignore[return-value]


class Float64Interpreter(GraphInterpreter):
    """A kernel without a meaning runs as it is, on its inputs rounded to its own dtypes.

    Its results are kept in `calls`, by those inputs. Two graphs that share `calls` thus get the
    very same results from it, even if it sums in no fixed order.
    """

    def __init__(self, graph: Graph, calls: dict[Hashable, Any]) -> None:
        super().__init__(graph)
        self._calls = calls
        self._streams: dict[Hashable, torch.Generator] = {}

    def run(self, inputs: Mapping[str, Tensor], context: Context) -> list[Tensor]:
        self._streams.clear()
        return super().run(inputs, context)

    def call(self, node: Node, args: list[Any], kwargs: Any, context: Context) -> Any:
        target = node.target
        if target is aten.randint.default:
            return self._integers(*args, **kwargs)
        if is_item(node) or is_barrier(node):
            return super().call(node, args, kwargs, context)
        if target in _MEANINGS:
            return apply(_MEANINGS[target], named_arguments(node, *_wide((args, kwargs))))
        if _has_float64_form(node):
            return _wide(super().call(node, _wide(args), _wide(kwargs), context))
        return _wide(self._in_own_precision(node, args, kwargs, context))

    def _integers(self, high: int, size: list[int], **options: Any) -> Tensor:
        """On the host, one draw of many equals as many draws of one."""
        stream = self._streams.setdefault(high, torch.Generator().manual_seed(0))
        drawn = torch.randint(high, size, generator=stream, device="cpu")
        return drawn.to(options.get("device"), options.get("dtype"))

    def _in_own_precision(self, node: Node, args: Any, kwargs: Any, context: Context) -> Any:
        sources: list[Node] = []
        map_arg((node.args, node.kwargs), sources.append)
        sources = list(filter(is_tensor, sources))
        dtypes = (strided_type(source).dtype for source in sources)
        pairs: list[tuple[Tensor, Tensor]] = []

        def rounded(x: Any) -> Any:
            if isinstance(x, Tensor):
                pairs.append((x, _retyped(x, next(dtypes))))
            return pairs[-1][1] if isinstance(x, Tensor) else x

        args, kwargs = map_aggregate((args, kwargs), rounded)
        results = super().call(node, args, kwargs, context)
        if written := written_by(node):
            for source, (wide, own) in zip(sources, pairs, strict=True):
                if base(source) in written:
                    wide.copy_(own)
        elif not draws(node):
            key = node.target, repr(map_aggregate((args, kwargs), _fingerprint))
            results = self._calls.setdefault(key, results)
        return map_aggregate(results, _unshared)


def _has_float64_form(node: Node) -> bool:
    target = node.target
    if node.op == "get_attr" or target in _MATMULS or is_alias(node):
        return target is not aten.view.dtype
    return is_generated(target) or (bool(written_by(node)) and target.namespace == "aten")  # type: ignore[union-attr]


def _unshared(x: Any) -> Any:
    """A later op may write it in place. Widening copies the other tensors."""
    return x.clone() if isinstance(x, Tensor) and widened(x.dtype) == x.dtype else x


def _wide(values: Any) -> Any:
    def wide(x: Any) -> Any:
        return _retyped(x, widened(x.dtype)) if isinstance(x, Tensor) else widened(x)

    return map_aggregate(values, wide)


def _retyped(x: Tensor, dtype: torch.dtype) -> Tensor:
    """With the same strides, which a kernel may need, even if they leave gaps or overlap."""
    if x.dtype == dtype or not x.numel():
        return x.to(dtype)
    span = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.as_strided([span], [1]).to(dtype).as_strided(x.shape, x.stride())


def _fingerprint(x: Any) -> Any:
    """Equal for equal bits, and almost surely not for others."""
    if not isinstance(x, Tensor):
        return x
    parts = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    bits = parts.flatten().contiguous().view(_BITS[parts.element_size()]).to(torch.int64)
    weights = torch.arange(len(bits), device=bits.device) * 0x9E3779B97F4A7C1
    return x.shape, int((bits * ((weights ^ weights >> 29) | 1)).sum())
