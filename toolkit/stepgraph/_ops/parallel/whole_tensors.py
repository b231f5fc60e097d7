"""Keeps users' gradient and optimizer passes right where a rank has only a part of a tensor.

Such a pass is written for whole tensors. Elementwise ops need nothing. A reduction to a scalar,
such as a norm, and a draw are given the whole. What else would mix a tensor's parts is refused.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node

from stepgraph._compat.overloads import is_torch_op
from stepgraph._ir.body import ASSIGNMENTS, Body, Table
from stepgraph._ir.builtin import any_nonfinite, global_norm
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import Role, describe, info, is_bind, tensor_type, value_type
from stepgraph._ir.op import Op, arguments, is_random, op_name
from stepgraph._ir.ordering import descendants, reachable
from stepgraph._ir.parallel.mesh import EXPERT, TENSOR
from stepgraph._ir.parallel.placement import Shard
from stepgraph._ir.state.variables import Variable
from stepgraph._ir.types import TensorType
from stepgraph._lowering.registry import MeshPass, mesh_pass
from stepgraph._ops.optim import flat

from .tensor_parallel import join_parts, take_part

_ELEMENTWISE = """_to_copy alias clone contiguous copy detach empty_like fill full_like masked_fill
    ones_like where zeros_like""".split()  # noqa: SIM905  (those that torch does not tag as such)
_FIXES = {
    TENSOR: "leave that tensor whole with TensorParallel's skip=",
    EXPERT: "leave ExpertParallel out",
}


@mesh_pass
class GatherWholeTensors(MeshPass):
    """Join the parts of a tensor for each reduction or draw after the backward."""

    def rewrite(self, body: Body, context: Context) -> str:
        axes = [axis for axis in _FIXES if axis in body.axes]
        if not (axes and body.trains()):
            return ""
        joined = sum(_Cuts(body, axis).follow() for axis in axes)
        for axis in axes:
            _check_destinations(body, axis)
        return f"{joined} tensors" if joined else ""


class _Cuts:
    """Follows the split tensors through the ops after the backward."""

    def __init__(self, body: Body, axis: str) -> None:
        self._graph, self._axis = body.graph, axis
        # The variable that each part comes from.
        self._origins = {n: v for n, v in _sources(body, axis) if v.placements.find(Shard)}
        self._moved: set[Node] = set()  # parts whose cut no longer lies as their variable's does
        self._joined = 0
        self._drawn = descendants(n for n in body.graph.nodes if _is_late(n) and is_random(n))

    def follow(self) -> int:
        """Returns how many tensors it has joined."""
        for node in list(filter(_carries_parts, self._graph.nodes)):
            if parts := [source for source in node.all_input_nodes if source in self._origins]:
                self._visit(node, parts)
        return self._joined

    def _visit(self, node: Node, parts: list[Node]) -> None:
        variable, target = self._origins[parts[0]], node.target
        split, found = variable.placements.find(Shard), value_type(node)
        assert split
        rank = len(found.shape) if isinstance(found, TensorType) else None
        in_place = self._moved.isdisjoint(parts)
        if not is_torch_op(target) or self._is_elementwise(node):
            in_place &= rank in (None, len(variable.whole_shape))
        elif in_place and split.dim == 0 and _works_on_each_matrix(node, parts):
            pass
        elif target.is_view:
            in_place &= found == value_type(parts[0]) and op_name(target) in ("reshape", "view")
        elif in_place and rank == 0:
            self._join(node, parts)
            return
        elif in_place and is_random(node) and found == value_type(parts[0]):
            node = self._draw_whole(node, parts, variable)
        elif in_place and _works_beside(node, split.dim):
            in_place = rank == len(variable.whole_shape)
        else:
            raise _refusal(f"{describe(node)} would work on only a part of", variable, self._axis)
        self._origins[node] = variable
        if not in_place:
            self._moved.add(node)

    def _is_elementwise(self, node: Node) -> bool:
        tags = getattr(node.target, "tags", ())
        # A draw of the part's shape would be the same on every rank.
        draws = (n for n in node.all_input_nodes if n in self._drawn and n not in self._origins)
        if is_random(node) or any(tensor_type(draw).shape for draw in draws):
            return False
        return torch.Tag.pointwise in tags or op_name(node.target) in _ELEMENTWISE

    def _join(self, reader: Node, parts: list[Node]) -> None:
        for part in parts:
            variable = self._origins[part]
            split, shape = variable.placements.find(Shard), list(tensor_type(part).shape)
            assert split and split.length is not None
            shape[split.dim] = split.length
            with self._graph.inserting_before(reader):
                cut = split.dim, split.block, split.length, split.sections
                whole = self._emit(join_parts, part, *cut, self._axis)
            whole.meta.update(reader.meta, type=TensorType(tensor_type(part).dtype, tuple(shape)))
            reader.replace_input_with(part, whole)
            self._joined += 1

    def _draw_whole(self, draw: Node, parts: list[Node], variable: Variable) -> Node:
        split = variable.placements.find(Shard)
        assert split
        self._join(draw, parts)
        with self._graph.inserting_after(draw):
            part = self._emit(take_part, draw, split.dim, split.block, split.sections, self._axis)
        part.meta.update(draw.meta)
        draw.replace_all_uses_with(part, lambda user: user is not part)
        draw.meta["type"] = value_type(draw.all_input_nodes[0])
        return part

    def _emit(self, target: Op, *args: Any) -> Node:
        return self._graph.call_function(target, args)


def _works_beside(node: Node, cut: int) -> bool:
    """Whether the op reads one tensor, along named dimensions other than the cut one."""
    dims, (source, *others) = arguments(node).get("dim"), node.all_input_nodes
    named = [dims] if isinstance(dims, int) else dims or [cut]
    return not others and all(dim % len(tensor_type(source).shape) != cut for dim in named)


def _works_on_each_matrix(node: Node, parts: list[Node]) -> bool:
    """Of stacks, such as those of experts."""
    name = op_name(node.target)
    if parts != node.all_input_nodes or any(len(tensor_type(x).shape) != 3 for x in parts):
        return False
    swaps = name == "transpose" and {dim % 3 for dim in list(arguments(node).values())[1:]} == {
        1,
        2,
    }
    return swaps or name in ("mT", "bmm", "baddbmm", "matmul")


def _check_destinations(body: Body, axis: str) -> None:
    """What differs along `axis` must not reach state that is meant to be the same along it."""
    stored = [pair for table in ASSIGNMENTS for pair in body.table(table).items()]
    for pack in body.graph.find_nodes(op="call_function", target=flat.pack):
        members = body.buffers[arguments(pack)["buffer"]].members
        stored += zip(members, arguments(pack)["gradients"], strict=True)
    whole = {
        value: name
        for name, value in stored
        if name in body.variables and body.variables[name].split_axis != axis
    }

    def readers(node: Node) -> Iterator[Node]:
        return (u for u in node.users if _carries_parts(u) and u.target is not join_parts)

    seen: set[Node] = set()
    for source, variable in _sources(body, axis):
        reached = reachable([source], lambda node: (u for u in readers(node) if u not in seen))
        seen.update(reached)
        if name := next((whole[node] for node in reached if node in whole), None):
            what = f"{name!r} would be computed from each rank's own share of"
            raise _refusal(what, variable, axis)


def _sources(body: Body, axis: str) -> Iterator[tuple[Node, Variable]]:
    """The state and gradients that are split along `axis`."""
    named = [*body.placeholders().items(), *body.table(Table.RAW).items()]
    for node in body.graph.find_nodes(op="call_function", target=flat.member):
        given = arguments(node)
        named.append((body.buffers[given["buffer"]].members[given["index"]], node))
    for name, node in named:
        if name in body.variables and body.variables[name].split_axis == axis:
            yield node, body.variables[name]


def _is_late(node: Node) -> bool:
    is_op = node.op == "call_function" and not is_bind(node)
    return is_op and info(node).role in (Role.GRADIENT, Role.UPDATE)


def _carries_parts(node: Node) -> bool:
    """Our norms, and our ops on flat buffers, know how their arguments are split."""
    is_direct = isinstance(node.target, Op) and node.target.direct
    return _is_late(node) and not is_direct and node.target not in (global_norm, any_nonfinite)


def _refusal(what: str, variable: Variable, axis: str) -> StepgraphError:
    return StepgraphError(
        f"In a pass after the backward, {what} {variable.name!r}, which is split over the {axis} "
        "ranks.",
        f"{_FIXES[axis]}, or change the pass to treat each tensor by itself, with elementwise ops, "
        "draws like it, and reductions of all of it",
    )
