"""Keeps NaN out of the gradients where a mask selects nothing.

Such a selection has no first row to copy, so its ops run on a row that the model has left out. That
row may be NaN, or give NaN in a logarithm or a quotient, and a cotangent of 0 does not hide that.
So values pass a gate, which gives ones and takes no gradient if there are no rows.

The ops from a selection's first layer to its last stay as they are, since a gate would hide their
weights from the passes. They then work on ones.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from stepgraph._frontend.tracer.fakes import Result, spelling
from stepgraph._frontend.tracer.recording import facts, result_of
from stepgraph._frontend.tracer.tracing import Trace
from stepgraph._ir.op import op_name
from stepgraph._ir.ordering import descendants, reachable
from stepgraph._rewrite.draft import Draft

aten = torch.ops.aten
_LAYERS = re.compile(r"linear|embedding|addmm|matmul|mm|conv(_transpose)?\dd")
# These are finite wherever their operands are, and so are their derivatives.
_TAME = frozenset(
    ["index", "index_select", "select", "slice", "getitem", "reshape", "unsqueeze", "squeeze", "t",
     "transpose", "permute", "expand", "contiguous", "clone", "cast", "detach", "where", "add",
     "sub", "mul", "neg", "relu", "gelu", "silu", "tanh", "sigmoid", "dropout", "layer_norm",
     "rms_norm", "cross_entropy"]
)  # fmt: skip


def gate(draft: Draft, trace: Trace, nodes: Mapping[Node, Node]) -> None:
    """`nodes` maps the trace to the draft.

    A loop over experts that has become a mixture has no selections left.
    """
    counts, alive = trace.counts, set(draft.step.nodes)
    weights = (node for node in trace.state if facts(node).flows)
    activations = reachable(weights, lambda n: [u for u in n.users if facts(u).flows])
    traced = {node for node, made in nodes.items() if made in alive}
    gates: dict[tuple[Node, Node], Node] = {}  # by the selection and the value
    reads: dict[tuple[Node, Node], Node] = {}  # what a reader now has in a value's place
    for positions in [node for node in counts if {node, counts[node]} <= traced]:
        for reader, x in _edges(positions, traced, activations):
            value = reads.get((reader, x), nodes[x])
            if (positions, value) not in gates:
                with draft.before(nodes[reader]):
                    has_rows = draft.emit(aten.gt.Scalar, nodes[counts[positions]], 0)
                    gates[positions, value] = draft.emit(aten.where.ScalarOther, has_rows, value, 1)
            reads[reader, x] = gates[positions, value]
            nodes[reader].replace_input_with(value, reads[reader, x])


def _edges(positions: Node, traced: set[Node], activations: set[Node]) -> list[tuple[Node, Node]]:
    """The readers that need a gate, each with the value that it reads."""
    size = spelling(result_of(positions).shape[0])
    rows = reachable([positions], lambda n: [u for u in n.users if u in traced and _has(u, size)])
    if not any(facts(node).flows for node in rows):
        return []
    layers = [node for node in rows if _LAYERS.fullmatch(op_name(node.target))]
    inner = reachable(layers, lambda n: [u for u in n.users if u in rows])
    inner &= reachable(layers, lambda n: [x for x in n.all_input_nodes if x in rows])
    outer, later = rows - inner, descendants([positions])
    in_order = sorted(rows, key=lambda node: facts(node).position)
    edges = [(node, x) for node in in_order for x in node.all_input_nodes if _is_float(x)]
    # An activation's NaN is eager's too. Data may be missing, and a mean of no rows is NaN.
    finite = rows | (activations - later)
    is_tame = all(
        op_name(node.target) in _TAME and x in finite for node, x in edges if node in outer
    )
    return [
        (node, x)
        for node, x in edges
        if (x in later and x not in rows) or (not is_tame and (node in outer) != (x in outer))
    ]


def _has(node: Node, size: Any) -> bool:
    """Whether it is empty if that size is 0."""
    found = facts(node).result
    results = [x for x in (found if isinstance(found, list | tuple) else [found]) if x]
    sizes = (spelling(n) for result in results for n in result.shape)
    return any(not isinstance(n, int) and n.xreplace({size: 0}) == 0 for n in sizes)


def _is_float(node: Node) -> bool:
    return isinstance(found := facts(node).result, Result) and found.dtype.is_floating_point
