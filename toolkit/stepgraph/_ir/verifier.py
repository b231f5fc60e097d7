"""Turns an edited graph back into a valid program body, or says what is wrong with it."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from stepgraph._compat.graphs import is_erased
from stepgraph._compat.overloads import OpOverload, is_mutable

from .body import ASSIGNMENTS, Body, Table, in_update, table_of
from .builtin import grad
from .errors import StepgraphError, a_kind, listing
from .nodes import (
    Info,
    Role,
    annotate,
    describe,
    grad_parts,
    info,
    is_bind,
    is_computation,
    literals,
    operand,
    tensor_type,
    value_type,
)
from .op import is_op, is_random
from .ordering import ancestors, inputs_first
from .sizes import Size
from .state.variables import Kind
from .types import TensorType, ValueType

_Types = Mapping[str, TensorType]
_LITERALS = (int, float, str, type(None), torch.dtype, torch.memory_format, torch.layout, Size)


class Snapshot:
    """A valid graph, to tell later what has been done to it. Every edit of a node gives it new
    tuples of arguments, or a new info or type."""

    def __init__(self, body: Body) -> None:
        self._inference = body.inference
        self._states = {node: _state(node) for node in body.graph.nodes}

    def edited(self, body: Body) -> list[Node]:
        states = self._states if body.inference is self._inference else {}
        return [
            node
            for node in body.graph.nodes
            if node not in states or any(map(operator.is_not, states[node], _state(node)))
        ]

    def has_same_calls(self, body: Body) -> bool:
        if len(self._states) != len(body.graph.nodes):
            return False
        now = dict(zip(self._states, body.graph.nodes, strict=True))
        calls: Any = ((state[:3], _state(now[node])[:3]) for node, state in self._states.items())
        return all(old == new or map_arg(old, now.__getitem__) == new for old, new in calls)


def _state(node: Node) -> tuple[Any, ...]:
    return node.target, node.args, node.kwargs, node.meta.get("info"), node.meta.get("type")


def verified(edited: Body, *, in_place: bool = False, since: Snapshot | None = None) -> Body:
    """A sorted, typed and checked copy: inputs, the step block, the update block, the binds.

    One that nothing else holds can be `in_place`. With a snapshot of that very graph, a call is
    checked again only if it or one of its inputs has changed `since`.
    """
    nodes = list(edited.graph.nodes)
    changed = dict.fromkeys(since.edited(edited) if since and in_place else nodes)
    for node in changed:
        _check_form(node)
    _fill_in_infos(
        edited, inputs_first(changed, lambda n: filter(changed.__contains__, n.all_input_nodes))
    )
    nodes.sort(key=lambda node: (node.op != "placeholder", is_bind(node), in_update(node)))
    order = [node for node in inputs_first(nodes) if node.users or node.op != "placeholder"]
    body = _reordered(edited, order) if in_place else edited.copy(order)
    inference, homes = body.inference, body.homes()
    due = set(changed).union(*(n.users for n in changed)) if in_place else set(body.graph.nodes)
    for node in body.graph.nodes:
        if node.op == "placeholder":
            found: ValueType = _input_type(body, node, homes)
        elif node in due or is_bind(node):  # a bind must also fit the body's variables
            found = inference.type_of(node)
        else:
            continue
        if found != node.meta.get("type", ()):
            due.update(node.users)
        node.meta["type"] = found
        _check_block(node)
        if node.target is grad:
            _check_grad(body, node)
        elif is_bind(node):
            _check_bind(body, node)
    return body


def _reordered(body: Body, order: list[Node]) -> Body:
    """Keeps only the nodes in `order`."""
    graph, kept = body.graph, set(order)
    for node in graph.find_nodes(op="placeholder"):
        if node not in kept:
            graph.erase_node(node)
    if order != (present := list(graph.nodes)):
        end = present[-1].next  # the nodes form a ring
        for node in order:
            end.prepend(node)
    graph.inserting_after(None)  # new nodes go to the end, wherever a pass has left that
    return body.around(graph)


def check_same_interface(feeds: _Types, old: _Types, after: Body) -> None:
    """An optimizing pass may change how results are computed, not which there are."""
    new = after.table(Table.OUTPUTS)
    changed = [name for name in old if name not in new] + [
        f"{name} ({old[name]} became {tensor_type(new[name])})"
        for name in old
        if name in new and not _same(after, old[name], tensor_type(new[name]))
    ]
    if changed or feeds != after.feeds:
        raise StepgraphError(
            f"It is an optimizing pass, but it changed {listing(changed or ['the feeds'])}.",
            "keep the feeds and outputs, or set `defining = True` in the pass",
        )


def _same(body: Body, a: Any, b: Any) -> bool:
    """Equal types. Sizes can be spelled in several ways, so they are compared on the example."""
    tensors = isinstance(a, TensorType) and isinstance(b, TensorType)
    return tensors and (
        a == b or (a.dtype == b.dtype and a.shape_at(body.dims) == b.shape_at(body.dims))
    )


def _check_form(node: Node) -> None:
    if node.op == "placeholder" and "info" in node.meta:
        return
    if node.op != "call_function" or not is_op(node.target):
        raise StepgraphError(
            f"The graph holds a {node.op} of {node.target!r}, which is not an op.",
            "call ATen overloads, such as torch.ops.aten.mul.Tensor; read state with draft.read",
        )
    if isinstance(node.target, OpOverload) and is_mutable(node.target):
        raise StepgraphError(
            f"{describe(node)} writes into its argument, but a program's ops are functional.",
            "use the form of the op that returns a new tensor, and draft.assign to change state",
        )

    def check_argument(argument: Any) -> Any:
        if isinstance(argument, Node):
            if argument.graph is not node.graph or is_erased(argument):
                raise StepgraphError(
                    f"{describe(node)} reads a node that is not in the graph.",
                    "use only nodes of this draft, and keep none between calls of rewrite",
                )
        elif not isinstance(argument, _LITERALS):
            raise StepgraphError(
                f"{describe(node)} has {a_kind(argument)} as an argument.",
                "pass nodes and plain literals; hold a tensor with draft.add_state, and leave "
                "out devices, which the executor supplies",
            )
        return argument

    map_aggregate((node.args, node.kwargs), check_argument)


def _fill_in_infos(body: Body, order: list[Node]) -> None:
    """Nodes made with torch.fx belong where their readers do; new nodes get a site."""
    for node in reversed(order):
        if is_bind(node):
            node.meta["info"] = Info()
        elif "info" not in node.meta:
            node.meta["info"] = dataclasses.replace(_nearest_info(node), name="", site="")
    defining = sum(applied.defining for applied in body.history)
    latest_defines = not body.history or body.history[-1].defining
    # Only defining passes also run on the baseline, so only their sites can match across the two.
    prefix = f"{defining}" if latest_defines else f"{defining}+{len(body.history)}"
    fresh = (node for node in order if not is_bind(node) and not info(node).site)
    for count, node in enumerate(fresh):
        annotate(node, site=f"{prefix}:{count}")


def _nearest_info(node: Node) -> Info:
    readers = [info(user) for user in node.users if not is_bind(user)]
    if readers:
        return min(readers, key=lambda found: list(Role).index(found.role))
    tables = {table_of(user) for user in node.users}
    if tables and tables <= {Table.GRADIENTS, Table.SIGNALS, Table.UPDATES, Table.ALWAYS}:
        return Info(Role.UPDATE)
    known = [info(n) for n in node.all_input_nodes if "info" in n.meta]
    return max(known, key=lambda found: list(Role).index(found.role), default=Info())


def _input_type(body: Body, node: Node, homes: dict[str, Any]) -> TensorType:
    name = info(node).name
    found = body.input_type(name)
    if found is None:
        raise StepgraphError(f"The graph reads {name!r}, which is not declared.", "declare it")
    _check_in_graph(body, name)
    if name in homes and homes[name].encoding:
        cause = f"A pass reads {name!r}, which FuseOptimizer has packed into fewer bits."
        raise StepgraphError(cause, "move the pass before FuseOptimizer")
    is_gathered = name in homes and body.variables[name].kind in (Kind.PARAMETER, Kind.COPY)
    if name in homes and homes[name].shard_axis and not is_gathered:
        raise StepgraphError(
            f"A pass reads {name!r}, but each rank holds only a shard of it.",
            "use FuseOptimizer(shard=False)",
        )
    return found


def _check_in_graph(body: Body, name: str) -> None:
    if name in body.variables and not body.variables[name].in_graph:
        raise StepgraphError(
            f"An op uses {name!r}, which ExpertParallel has put on one rank.",
            f"use {body.variables[name].graph_name!r}, which stands for each rank's own expert",
        )


def _check_block(node: Node) -> None:
    every_run = table_of(node) in (Table.OUTPUTS, Table.CHECKS, Table.WRITES, Table.RAW)
    if every_run or not (is_bind(node) or in_update(node)):
        for argument in node.all_input_nodes:
            if in_update(argument):
                reader = repr(node.args[2]) if is_bind(node) else describe(node)
                raise StepgraphError(
                    f"{reader} is computed on every run, but reads {describe(argument)}, which "
                    "belongs to the update.",
                    "emit that op inside `with draft.before(node)` of a forward node, or keep "
                    "its value in state with draft.add_state and draft.assign",
                )


def _check_grad(body: Body, node: Node) -> None:
    forward, cotangents, wrt = grad_parts(node)
    results = value_type(forward)
    results = results if isinstance(results, tuple) else (results,)
    fits = (
        forward.op == "call_function"
        and sum(u.target is grad and u.args[0] is forward for u in forward.users) == 1
        and set(wrt) <= set(forward.all_input_nodes)
        and len(cotangents) == len(results)
        and all(
            cotangent is None or _same(body, value_type(cotangent), result)
            for cotangent, result in zip(cotangents, results, strict=True)
        )
    )
    if not fits:
        raise StepgraphError(
            f"{describe(forward)} no longer has the inputs and results that its backward is for.",
            "move the pass before Backward, which then differentiates the rewritten ops",
        )


def _is_countable(body: Body, flags: Node) -> bool:
    found, counted = tensor_type(flags), body.binds(Table.SIZES).keys()
    ops = [node for node in ancestors([flags]) if is_computation(node)]
    sizes = [x for node in ops for x in literals(node) if isinstance(x, Size)]
    circular = any(size.names & counted for size in sizes)
    is_vector = found.dtype == torch.bool and len(found.shape) == 1
    return is_vector and not circular and not any(map(is_random, ops))


def _check_bind(body: Body, node: Node) -> None:
    table, name, found = table_of(node), str(node.args[2]), value_type(operand(node))
    if not isinstance(found, TensorType):
        raise StepgraphError(
            f"{name!r} is given all the results of {describe(operand(node))}.",
            "pick one of them, as draft.emit_many does",
        )
    in_forward = info(operand(node)).role is Role.FORWARD
    if table is Table.CHECKS and not (in_forward and found == TensorType(torch.bool, ())):
        raise StepgraphError(
            f"The check {name!r} reads {describe(operand(node))}, not a flag of the forward.",
            "emit booleans inside `with draft.before(node)` of a forward node, for draft.check",
        )
    if table is Table.SIZES and not (name in body.dims and _is_countable(body, operand(node))):
        raise StepgraphError(
            f"The size {name!r} counts {describe(operand(node))}, which is not known before a run.",
            "declare it in the body's dims, and count a vector of booleans that needs no draws",
        )
    if table in (*ASSIGNMENTS, Table.GRADIENTS):
        _check_in_graph(body, name)
        expected = None if name in body.feeds else body.input_type(name)
        if not _same(body, found, expected):
            what = "gradient" if table is Table.GRADIENTS else "new value"
            raise StepgraphError(
                f"The {what} of {name!r} is {found}, but the state is {expected or 'unknown'}.",
                "cast or reshape the value to match",
            )
