"""The float8 copies of trained weights, which each update writes and each run reads.

A copy is a layer's weight by rows, by columns, and their scale. It belongs to one executor, and not
to the program: which weights are merged, whole and on this rank is known only by then.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import ASSIGNMENTS, Body, Table
from stepgraph._ir.builtin import bind
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import Info, Role, info, operand, tensor_type
from stepgraph._ir.op import Op, arguments
from stepgraph._ir.state.variables import FlatBuffer, Kind, Variable, unflatten
from stepgraph._ir.types import HALF_DTYPES, TensorType
from stepgraph._lowering.registry import MeshPass, mesh_pass

from . import MULTIPLE, VALUES, float8_linear, largest_of, scale_for

aten = torch.ops.aten
_CODES, _SCALES = "@float8", "@float8_scales"  # the flat buffers
Sources = Sequence[str]  # half-precision copies, whose rows follow each other


# These two are not registered, since no program or file holds them.
@Op
def linear_of_copy(
    x: Tensor, weight: Tensor, bias: Any, a: Any, b: Any, low: Any, copy: Sequence[Tensor]
) -> Tensor:
    """`float8_linear` with the values of the copy. The gradient is still the weight's."""
    values = (copy[0].float() * copy[2]).to(weight.dtype)
    y: Tensor = float8_linear.definition(x, weight - weight.detach() + values, bias, a, b, low)
    return y


@functools.partial(Op, direct=True, infer=lambda flats, **_: tuple(flats[:2]))
def write_copies(
    context: Context, flats: Sequence[Tensor], *, buffers: Sequence[str], of: Sequence[Sources]
) -> tuple[Tensor, ...]:
    """The first two of the flat buffers get the copies of the weights in the others."""
    members = {
        member.name: unflatten(flat[offset:][: member.type.numel()], member)
        for flat, name in zip(flats, buffers, strict=True)
        for member, offset in zip(
            context.members(name), context.layout(name, None).offsets, strict=False
        )
    }
    for sources in of:
        write_copy(members, sources)
    return tuple(flats[:2])


def write_copy(state: Mapping[str, Tensor], sources: Sources) -> None:
    weight = _joined([state[name] for name in sources])
    rows, columns, scale = (state[name] for name in _names(sources))
    if weight.is_cuda:
        from .cuda import Source
        from .triton_casts import launch

        launch(Source(weight), rows, columns, scale)
    else:
        scale.copy_(scale_for(largest_of(weight), VALUES))
        columns.copy_(rows.copy_(weight.float() / scale).t())


def copies_by_source(body: Body) -> dict[str, list[Sources]]:
    """What to write anew when something other than the update assigns a weight."""
    found: dict[str, list[Sources]] = {}
    for node in body.graph.find_nodes(op="call_function", target=write_copies):
        for sources in arguments(node)["of"]:
            for name in sources:
                found.setdefault(name, []).append(sources)
    return found


@mesh_pass
class KeepFloat8Copies(MeshPass):
    """The update casts the trained weights of float8 layers, in place of each run casting twice.

    That takes two bytes for each parameter, so sharded weights and memory budgets go without.
    """

    after = ("GatherWholeTensors", "BroadcastDraws", "BroadcastWholeGradients")

    def rewrite(self, body: Body, context: Context) -> str:
        homes, updates = body.homes(), body.table(Table.UPDATES)
        updated = {name for name, at in homes.items() if at.name in updates and not at.shard_axis}
        # What another pass assigns lands in its buffer only after all ops have run.
        updated -= {name for table in ASSIGNMENTS for name in body.binds(table)}
        calls = body.graph.find_nodes(op="call_function", target=float8_linear)
        layers = {node: found for node in calls if (found := _sources(node, body, updated))}
        if body.budget or not layers:
            return ""
        copies = {sources: _declare(body, sources) for sources in dict.fromkeys(layers.values())}
        for node, sources in layers.items():
            rows, columns, scale = copies[sources]
            copy = [columns, rows, scale] if _is_transposed(node) else [rows, columns, scale]
            node.args, node.kwargs = (*arguments(node).values(), copy), {}
            node.target = linear_of_copy
        names = list(map(_names, copies))
        codes = tuple(name for each in names for name in each[:2])
        body.buffers[_CODES] = FlatBuffer(_CODES, VALUES, codes)
        body.buffers[_SCALES] = FlatBuffer(_SCALES, torch.float32, tuple(x[2] for x in names))
        read = dict.fromkeys(homes[name].name for sources in copies for name in sources)
        flats = [_input(body, _CODES), _input(body, _SCALES), *(updates[name] for name in read)]
        write = body.graph.call_function(
            write_copies, (flats,), {"buffers": [_CODES, _SCALES, *read], "of": list(copies)}
        )
        write.meta.update(info=Info(Role.UPDATE), type=tuple(map(tensor_type, flats[:2])))
        for index, name in enumerate((_CODES, _SCALES)):
            value = body.graph.call_function(operator.getitem, (write, index))
            assigned = body.graph.call_function(bind, (value, Table.UPDATES.value, name))
            value.meta.update(info=Info(Role.UPDATE, name=name), type=body.input_type(name))
            assigned.meta.update(info=Info(Role.UPDATE), type=None)
        return f"{len(copies)} weights"


def _is_transposed(layer: Node) -> bool:
    return operand(layer, 1).target is aten.t.default


def _sources(layer: Node, body: Body, updated: set[str]) -> tuple[str, ...]:
    """Empty unless the weight is made of such copies alone, in a size that tensor cores take."""
    weight = operand(operand(layer, 1)) if _is_transposed(layer) else operand(layer, 1)
    parts, dim = arguments(weight).values() if weight.target is aten.cat.default else ([weight], 0)
    names = tuple(info(part).name for part in parts if part.op == "placeholder")
    if dim or len(names) != len(parts) or not updated.issuperset(names):
        return ()
    type, variables = tensor_type(weight), [body.variables[name] for name in names]
    are_plain = all(v.kind is Kind.COPY and not v.order for v in variables)
    fits = type.dtype in HALF_DTYPES and not any(size % MULTIPLE for size in type.shape_at({}))
    return names if are_plain and fits else ()


def _names(sources: Sources) -> tuple[str, str, str]:
    name = "+".join(sources)
    return f"{name}@rows", f"{name}@columns", f"{name}@scale"


def _declare(body: Body, sources: Sources) -> list[Node]:
    shapes = [body.variables[name].type.shape_at({}) for name in sources]
    shape = sum(rows for rows, _ in shapes), shapes[0][1]
    types = (VALUES, shape), (VALUES, shape[::-1]), (torch.float32, ())
    for name, type in zip(_names(sources), types, strict=True):
        body.variables[name] = Variable(name, TensorType(*type), Kind.COPY)
    return [_input(body, name) for name in _names(sources)]


def _input(body: Body, name: str) -> Node:
    with body.graph.inserting_before():
        node = body.graph.placeholder(name)
    node.meta.update(info=Info(name=name), type=body.input_type(name))
    return node


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """A view, if they lie end to end in their flat buffer."""
    first, count = parts[0], sum(map(len, parts))
    is_one = len({part.untyped_storage().data_ptr() for part in parts}) == 1
    if is_one and all(a.data_ptr() + a.nbytes == b.data_ptr() for a, b in pairwise(parts)):
        return first.as_strided((count, first.shape[1]), first.stride())
    return torch.cat(list(parts))
