"""Carries out a sharding plan: local sizes, split variables, and the ops at the borders."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    TENSOR,
    Dim,
    Draft,
    Shard,
    Size,
    TensorType,
    annotate,
    arguments,
    info,
    is_item,
    is_random,
    items,
    op_name,
    operand,
    set_argument,
    tensor_type,
)
from stepgraph.ops import (
    enter_region,
    fused_moe_route,
    fused_moe_route_dispatch,
    join_parts,
    leave_region,
    moe_route,
    sharded_attention,
    sharded_cross_entropy,
    sharded_dropout,
    sharded_embedding,
    take_part,
)

from .layouts import shape_of, slice_start
from .sharding_plan import Plan

aten = torch.ops.aten


def apply_plan(plan: Plan, draft: Draft) -> None:
    draft.body.axes[TENSOR] = plan.partitioner.ranks
    rewrite = _Rewrite(plan, draft)
    for node in list(draft.step.nodes):
        rewrite.visit(node)
    for node in list(draft.step.nodes):
        if node.target in (moe_route, fused_moe_route, fused_moe_route_dispatch):
            _route_alike(node, draft, plan.partitioner.ranks)
    draft.prune()


def _route_alike(route: Node, draft: Draft, ranks: int) -> None:
    """Give all ranks the very same logits, each column from one of them.

    Ranks may round differently. One token sent elsewhere would shift every later row of an expert,
    and the ranks would then add up terms of different tokens.
    """
    experts = shape_of(operand(route))[1]
    assert isinstance(experts, int)
    cut = 1, -(-experts // ranks)
    with draft.before(route):
        part = draft.emit(take_part, operand(route), *cut)
        route.update_arg(0, draft.emit(join_parts, part, *cut, experts))


class _Rewrite:
    """Walks the graph in order. Nodes are edited in place, so that the plan still names them."""

    def __init__(self, plan: Plan, draft: Draft) -> None:
        self._plan, self._draft, self._partitioner = plan, draft, plan.partitioner
        self._differentiable = plan.differentiable()
        self._whole = {node: shape_of(node) for node in draft.step.nodes}
        self._starts = {
            node: slice_start(node)
            for node, layout in plan.layouts.items()
            if op_name(node.target) in ("slice", "narrow") and _works_along(node, layout)
            if shape_of(node) != shape_of(operand(node))
        }
        self._pieces = {node: node.meta["type"] for node in plan.layouts}
        self._moved: dict[Node, Node] = {}  # values that another node gives from now on
        self._borders: dict[tuple[Any, ...], Node] = {}

    def visit(self, node: Node) -> None:
        plan, layout = self._plan, self._plan.layouts.get(node)
        if node.op == "placeholder":
            if layout:
                self._split_variable(info(node).name, layout)
            return
        if node in self._moved:
            return
        given = {source: self._input(node, source) for source in node.all_input_nodes}
        original = arguments(node) if node in plan.needs and not is_item(node) else {}
        node.args, node.kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        if node not in plan.needs:
            return
        if not layout:
            self._end_region(node, original)
        elif not is_item(node) and is_random(node):
            self._draw_apart(node, layout)
        else:
            annotate(node, site="")  # it no longer has the value of the baseline's op
            if not is_item(node):
                self._use_local_sizes(node, layout, original)
            self._draft.retype(node)

    def _split_variable(self, name: str, layout: Shard) -> None:
        draft = self._draft
        parameter = draft.variable(name).source or name
        for each in (parameter, *draft.copies(parameter)):
            variable = draft.variable(each)
            shard = dataclasses.replace(layout, length=variable.whole_shape[layout.dim])
            shape = tuple(self._local(variable.whole_shape, layout))
            part = TensorType(variable.type.dtype, shape)
            draft.update_variable(each, placements=variable.placements | {TENSOR: shard}, type=part)

    def _local(self, shape: Any, layout: Shard) -> list[Dim]:
        sizes = list(shape)
        sizes[layout.dim] = self._partitioner.local(sizes[layout.dim], layout.block)
        return sizes

    def _input(self, reader: Node, source: Node) -> Node:
        """`source` in the form that `reader` needs."""
        plan = self._plan
        held, wanted = plan.layouts.get(source), plan.needs.get(reader, {}).get(source)
        value = self._moved.get(source, source)
        if held and held == wanted:
            return value
        if held:
            length = self._whole[source][held.dim]
            cut = held.dim, held.block, length, *filter(None, [held.sections])
            value = self._border(reader, join_parts, value, *cut)
        if wanted:
            own = wanted.dim, wanted.block, *filter(None, [wanted.sections])
            return self._border(reader, take_part, value, *own)
        if reader in plan.layouts and source in self._differentiable:
            return self._border(reader, enter_region, value)
        return value

    def _border(self, reader: Node, *call: Any) -> Node:
        """Readers share it, so that query, key and value cost one all-reduce between them."""
        if call not in self._borders:
            with self._draft.before(reader):
                self._borders[call] = self._draft.emit(*call)
        return self._borders[call]

    def _become(self, node: Node, target: Any, *args: Any) -> None:
        node.target, node.args, node.kwargs = target, args, {}
        self._draft.retype(node)

    def _end_region(self, node: Node, original: dict[str, Any]) -> None:
        given, bias = arguments(node), None
        if node in self._plan.losses:
            logits = original["self"]
            length = self._whole[logits][self._plan.layouts[logits].dim]
            self._become(node, sharded_cross_entropy, *given.values(), length)
            return
        if node in self._plan.lookups:
            lookup = (given[name] for name in ("weight", "indices", "padding_idx"))
            self._become(node, sharded_embedding, *lookup, self._whole[original["weight"]][0])
        elif node not in self._plan.projections:  # a sum or a mean
            self._draft.retype(node)
        elif node.target is aten.addmm.default:
            bias = given["self"]
            self._become(node, aten.mm.default, given["mat1"], given["mat2"])
        else:
            bias = given.get("bias")
            self._become(node, node.target, *list(given.values())[:2])
        with self._draft.step.inserting_after(node), self._draft.emitting(info(node)):
            self._moved[node] = self._draft.emit(leave_region, node, *filter(None, [bias]))
        if op_name(node.target) == "mean":  # of the ranks' means
            total, ranks = self._moved[node], self._partitioner.ranks
            with self._draft.step.inserting_after(total), self._draft.emitting(info(node)):
                self._moved[node] = self._draft.emit(aten.div.Tensor, total, ranks)
                annotate(total, name="", site="")
        annotate(node, name=f"{info(node).name}@term" if info(node).name else "", site="")

    def _draw_apart(self, node: Node, layout: Shard) -> None:
        given, picked = arguments(node), items(node)
        if op_name(node.target) == "dropout":
            call = [sharded_dropout, given["input"], given["p"]]
        else:
            call = [sharded_attention, *given.values()]
        self._become(node, *call, layout.dim, layout.block)
        self._moved |= dict.fromkeys(picked.values(), node)

    def _use_local_sizes(self, node: Node, layout: Shard, original: dict[str, Any]) -> None:
        name, whole = op_name(node.target), self._whole[node]
        if name in ("squeeze", "unflatten"):  # a part's size may be 1, and must not be squeezed
            self._become(node, aten.reshape.default, operand(node), self._local(whole, layout))
        elif sizes := next((key for key in ("size", "shape") if key in original), None):
            if original[sizes][layout.dim] != -1:
                given = list(original[sizes])
                given[layout.dim] = self._local(whole, layout)[layout.dim]
                set_argument(node, sizes, given)
        elif name in ("slice", "narrow") and _works_along(node, layout):
            start = self._partitioner.local(self._starts.get(node, 0), layout.block)
            end = _sum(start, self._local(whole, layout)[layout.dim])
            self._become(node, aten.slice.Tensor, operand(node), layout.dim, start, end)
        elif name in ("split", "split_with_sizes", "chunk") and _works_along(node, layout):
            pieces = [self._local(piece.shape, layout)[layout.dim] for piece in self._pieces[node]]
            pieces = list(layout.sections or pieces)
            self._become(node, aten.split_with_sizes.default, operand(node), pieces, layout.dim)


def _works_along(node: Node, layout: Shard) -> bool:
    return bool(arguments(node)["dim"] % len(tensor_type(operand(node)).shape) == layout.dim)


def _sum(a: Dim, b: Dim) -> Dim:
    return a + b if isinstance(a, int) and isinstance(b, int) else Size(f"({a}) + ({b})")
