"""Which draws give a parameter a gradient. Eager's optimizers leave it alone after the others."""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any

import sympy
import torch
from torch.fx import Node

from stepgraph._ir.body import Table
from stepgraph._ir.nodes import Info, is_float, operand, value_type
from stepgraph._ir.op import arguments, set_argument
from stepgraph._ir.types import TensorType
from stepgraph._ops.custom_gradient import custom_gradient
from stepgraph._rewrite.draft import Draft

aten = torch.ops.aten
_LOGIC = {sympy.And: aten.logical_and.default, sympy.Or: aten.logical_or.default}


def bind_reached(draft: Draft, joins: Collection[Node]) -> None:
    """`joins` are the `where`s that choose between the sides of the model's random branches."""
    flags = dict.fromkeys(operand(node) for node in draft.step.nodes if node in joins)
    symbols = {flag: sympy.Symbol(f"flag{index}") for index, flag in enumerate(flags)}
    reached: dict[Node, Any] = dict.fromkeys(draft.outputs.values(), sympy.true)
    for node in reversed(draft.step.nodes):
        if node not in reached or not _passes_gradient(node):
            continue
        edges = [(source, reached[node]) for source in node.all_input_nodes]
        if node in joins:
            flag = symbols[operand(node)]
            edges = [
                (operand(node, i), reached[node] & side) for i, side in ((1, flag), (2, ~flag))
            ]
        for source, when in edges:
            reached[source] = _either(reached.get(source, when), when)

    @functools.cache
    def emitted(when: Any) -> Node:
        if when.is_Symbol:
            return next(flag for flag, symbol in symbols.items() if symbol == when)
        parts = [emitted(part) for part in when.args]
        if when.func is sympy.Not:
            return draft.emit(aten.logical_not.default, *parts)
        return functools.reduce(functools.partial(draft.emit, _LOGIC[when.func]), parts)

    with draft.emitting(Info()):
        for name, variable in draft.body.parameters().items():
            when = reached.get(draft.placeholder(name), sympy.true)
            if variable.trainable and when.free_symbols:
                draft.table(Table.REACHED)[name] = emitted(when)
        for node in draft.calls(custom_gradient):
            if (when := reached.get(node, sympy.true)).free_symbols:
                _only_if(draft, emitted(when), node)


def _only_if(draft: Draft, flag: Node, node: Node) -> None:
    """A custom backward may add a gradient of its own, which a skipped layer must not give."""
    with draft.before(node):
        pairs = ((x, draft.emit(aten.detach.default, x)) for x in arguments(node)["inputs"])
        set_argument(node, "inputs", [draft.emit(aten.where.self, flag, *pair) for pair in pairs])


def _passes_gradient(node: Node) -> bool:
    found = value_type(node)
    stops = isinstance(found, TensorType) and not (is_float(node) or found.dtype.is_complex)
    return not stops and node.target is not aten.detach.default


@functools.lru_cache(maxsize=1024)
def _either(one: Any, other: Any) -> Any:
    return one if one == other else sympy.simplify_logic(one | other)
