"""What a value is computed from: only what the feeds decide can be counted before a run."""

from __future__ import annotations

from typing import NamedTuple

from torch.fx import Node

from stepgraph.ir import (
    Body,
    Kind,
    Op,
    info,
    inputs_first,
    is_float,
    is_foreign,
    is_random,
    is_view,
    op_name,
)

# What the host and a GPU do alike with floats. Arithmetic may round differently on the two.
_EXACT = (
    *("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isfinite", "logical_not"),
    *("where", "masked_fill"),
    *("clone", "contiguous", "reshape", "pad", "cat", "stack", "index", "gather", "repeat"),
)


class Origin(NamedTuple):
    given: bool  # no weight, draw or changing state has a say in it
    known: bool  # it is given, and every device computes the same bits for it
    fed: bool  # the values of a feed have a say in it


class Origins(dict[Node, Origin]):
    def __init__(self, body: Body) -> None:
        self._body, self._assigned = body, body.assigned()

    def __missing__(self, root: Node) -> Origin:
        for node in inputs_first([root], lambda n: [x for x in n.all_input_nodes if x not in self]):
            self[node] = self._of_input(node) if node.op == "placeholder" else self._of_op(node)
        return self[root]

    def _of_input(self, node: Node) -> Origin:
        body, name = self._body, info(node).name
        if name in body.feeds:
            return Origin(given=True, known=True, fed=True)
        is_fixed = name in body.variables and name not in self._assigned
        given = is_fixed and body.variables[name].kind in (Kind.CONSTANT, Kind.BUFFER)
        return Origin(given, given, fed=False)

    def _of_op(self, node: Node) -> Origin:
        name, inputs = op_name(node.target), [self[x] for x in node.all_input_nodes]
        needs_a_run = is_random(node) or (isinstance(node.target, Op) and node.target.takes_context)
        given = all(x.given for x in inputs) and not needs_a_run
        moves = name in _EXACT or is_view(node) or (name == "cast" and not is_float(node))
        exact = moves or not any(map(is_float, node.all_input_nodes))
        known = given and exact and all(x.known for x in inputs) and not is_foreign(node.target)
        return Origin(given, known, any(x.fed for x in inputs))
