"""Runs a lowered graph with every float in float64, so that a pass's logic shows past rounding."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from stepgraph._compat.inductor import is_generated
from stepgraph._ir.context import Context
from stepgraph._ir.dispatch import apply
from stepgraph._ir.nodes import Role, info, is_item
from stepgraph._ir.op import Op
from stepgraph._ir.types import widened

from .interpreter import GraphInterpreter
from .values import (
    base,
    draws,
    is_alias,
    is_barrier,
    named_arguments,
    producer,
    readers,
    strided_type,
    written_by,
)

aten = torch.ops.aten
_MATMULS = (aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default)
_COPIES = (aten.cat.default, aten.clone.default, aten._to_copy.default)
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

    Its results wait in `calls`, on the host, under those inputs. Two graphs that share `calls` thus
    get the very same results from it, even if it sums in no fixed order.

    State, the results of such kernels, and joins and casts of those stay in their own dtypes until
    they are read, which loses nothing. Fetched gradients are kept in fp32.
    """

    def __init__(self, graph: Graph, calls: dict[Hashable, Any]) -> None:
        super().__init__(graph)
        self._calls = calls
        self._streams: dict[Hashable, torch.Generator] = {}
        self._written = {producer(owner) for node in graph.nodes for owner in written_by(node)}
        fetched = map(base, graph.output_node().all_input_nodes)
        self._gradients = {
            n for n in fetched if _is_finished_gradient(n) and producer(n) not in self._written
        }

    def run(self, inputs: Mapping[str, Tensor], context: Context) -> list[Tensor]:
        self._streams.clear()
        return super().run(inputs, context)

    def call(self, node: Node, args: list[Any], kwargs: Any, context: Context) -> Any:
        value = self._computed(node, args, kwargs, context)
        if node.target in _COPIES and node not in self._written and value.is_floating_point():
            sources = args[0] if node.target is aten.cat.default else args[:1]
            dtype, *others = {x.dtype for x in sources}
            value = _retyped(value, dtype) if dtype.is_floating_point and not others else value
        is_final = (
            node in self._gradients and value.dtype == torch.float64 != strided_type(node).dtype
        )
        return value.float() if is_final else value

    def _computed(self, node: Node, args: list[Any], kwargs: Any, context: Context) -> Any:
        target = node.target
        if target is aten.randint.default:
            return self._integers(*args, **kwargs)
        if is_item(node) or (is_alias(node) and target is not aten.view.dtype):
            return super().call(node, args, kwargs, context)
        if target in _MEANINGS:
            return apply(_MEANINGS[target], named_arguments(node, *_widened(node, args, kwargs)))
        if _has_float64_form(node):
            return _wide(super().call(node, *_widened(node, args, kwargs), context))
        results = self._in_own_precision(node, args, kwargs, context)
        return _wide(results) if node in self._written else results

    def _integers(self, high: int, size: list[int], **options: Any) -> Tensor:
        """On the host, one draw of many equals as many draws of one."""
        stream = self._streams.setdefault(high, torch.Generator().manual_seed(0))
        drawn = torch.randint(high, size, generator=stream, device="cpu")
        return drawn.to(options.get("device"), options.get("dtype"))

    def _in_own_precision(self, node: Node, args: Any, kwargs: Any, context: Context) -> Any:
        written, copies = written_by(node), list[tuple[Tensor, Tensor]]()

        def rounded(source: Node, x: Tensor) -> Tensor:
            is_float = x.is_floating_point() or x.is_complex()
            own = _retyped(x, strided_type(source).dtype) if is_float else x
            if own is not x and base(source) in written:
                copies.append((x, own))
            return own

        args, kwargs = _with_tensors(node, args, kwargs, rounded)
        results = super().call(node, args, kwargs, context)
        for wide, own in copies:
            wide.copy_(own)
        if not (written or draws(node) or is_alias(node) or isinstance(node.target, Op)):
            key = node.target, repr(map_aggregate((args, kwargs), _fingerprint))
            listed = results if isinstance(results, list | tuple) else [results]
            found = [x for x in listed if isinstance(x, Tensor)]
            if key not in self._calls:
                self._calls[key] = [x.to("cpu", copy=True) for x in found]
            else:
                for x, earlier in zip(found, self._calls[key], strict=True):
                    x.copy_(earlier)
        return results


def _is_finished_gradient(node: Node) -> bool:
    roles = {info(reader).role for reader in readers(node)}
    return info(node).role is Role.BACKWARD and roles <= {Role.GRADIENT, Role.UPDATE}


def _has_float64_form(node: Node) -> bool:
    target = node.target
    if is_barrier(node):
        return not isinstance(target, Op)
    if node.op == "get_attr" or target in _MATMULS or is_alias(node):
        return target is not aten.view.dtype
    return is_generated(target) or (bool(written_by(node)) and target.namespace == "aten")  # type: ignore[union-attr]


def _widened(node: Node, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """What it writes stays as it is: that is state, or wide already."""
    written = written_by(node)
    return _with_tensors(
        node,
        *map_aggregate((args, kwargs), widened),
        lambda source, x: x if base(source) in written else _wide(x),
    )


def _with_tensors(
    node: Node, args: Any, kwargs: Any, function: Callable[[Node, Tensor], Tensor]
) -> tuple[Any, Any]:
    """The values of its arguments, with `function` applied to each tensor and its node."""
    given: list[Any] = []
    map_aggregate((node.args, node.kwargs), given.append)
    sources = iter(given)

    def replaced(x: Any) -> Any:
        source = next(sources)
        return function(source, x) if isinstance(x, Tensor) else x

    return map_aggregate((args, kwargs), replaced)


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
