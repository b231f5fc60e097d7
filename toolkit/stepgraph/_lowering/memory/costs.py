"""How long the ops of a lowered graph take, by the rates of an H100. Only the ratios matter."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import torch
from torch.fx import Node
from torch.utils.flop_counter import flop_registry

from stepgraph._ir.dispatch import apply
from stepgraph._ir.nodes import items
from stepgraph._ir.op import Op, op_name
from stepgraph._lowering.graph import LoweredGraph, Origin
from stepgraph._lowering.values import base, is_kernel_of_ours, is_tensor, signature, strided_type

from . import on_meta

_BYTES_A_SECOND, _LAUNCH = 2.8e12, 2e-6
_FLOPS_A_SECOND = {1: 1100e12, 2: 650e12, 4: 50e12, 8: 50e12}  # by the operands' width in bytes
_ATTENTION_SHARE = 0.6  # of a matmul's rate


def seconds(
    graph: LoweredGraph, ops: Sequence[Node], inlined: Collection[Node]
) -> dict[Node, float]:
    """Each op is bound by its products or by its traffic. `inlined` values are never written."""
    traffic, counted = dict[Node, int](), dict[Hashable, int]()
    flops, of_origin = dict[Node, float](), defaultdict[Origin, list[Node]](list)
    for op in ops:
        values = {op, *items(op).values(), *op.all_input_nodes}
        traffic[op] = sum(graph.nbytes(value) for value in values if base(value) not in inlined)
        if (key := signature(op)) not in counted:
            counted[key] = _flops(graph, op)
        flops[op] = counted[key]
        of_origin[op.meta["origin"]].append(op)
    # An op's `flops` that torch cannot count lie in its own kernels, about as their traffic does.
    for origin, members in of_origin.items():
        kernels = [op for op in members if is_kernel_of_ours(op) and traffic[op] and not flops[op]]
        rest = _declared_flops(graph, origin) - sum(flops[op] for op in members) if kernels else 0
        for op in kernels if rest > 0 else ():
            flops[op] = rest * traffic[op] / sum(traffic[kernel] for kernel in kernels)
    return {
        op: max(flops[op] / _rate(op), traffic[op] / _BYTES_A_SECOND)
        + _LAUNCH * (op not in inlined)
        for op in ops
    }


def _flops(graph: LoweredGraph, op: Node) -> int:
    if not (formula := flop_registry.get(getattr(op.target, "overloadpacket", None))):
        return 0
    args, kwargs, result = on_meta((op.args, op.kwargs, op), graph.context.dims)
    return int(formula(*args, **kwargs, out_val=result))


def _declared_flops(graph: LoweredGraph, origin: Origin) -> int:
    if not (origin.node and isinstance(op := origin.node.target, Op) and op.flops):
        return 0
    args, kwargs = on_meta((origin.node.args, origin.node.kwargs), graph.context.dims)
    return int(apply(op.flops, op.bind(graph.context, *args, **kwargs)))


def _rate(op: Node) -> float:
    dtypes = (strided_type(node).dtype for node in op.all_input_nodes if is_tensor(node))
    narrowest = min((d for d in dtypes if d.is_floating_point), key=_width, default=torch.float32)
    share = _ATTENTION_SHARE if "attention" in op_name(op.target) else 1
    return share * _FLOPS_A_SECOND[narrowest.itemsize]


def _width(dtype: torch.dtype) -> int:
    return dtype.itemsize
