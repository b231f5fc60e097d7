"""Keeps transient values off autograd's tapes, as ForgetTransients does in a lowered graph."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node

from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call
from stepgraph._ir.op import Op, is_repeatable

Recipe = Callable[[], Tensor]


def transient_values(nodes: Iterable[Node]) -> set[Node]:
    """The results of transient ops, and what is made of those alone."""
    found = set[Node]()
    for node in nodes:
        is_derived = node.all_input_nodes and found.issuperset(node.all_input_nodes)
        is_transient = isinstance(node.target, Op) and node.target.transient
        if is_transient or (is_derived and is_repeatable(node)):
            found.add(node)
    return found


def recipe_for(
    node: Node, values: Mapping[Node, Any], recipes: Mapping[Node, Recipe], context: Context
) -> Recipe:
    kept = {source: values[source] for source in node.all_input_nodes if source not in recipes}
    return lambda: call(node, lambda n: kept[n] if n in kept else recipes[n](), context)


def saving_recipes(
    node: Node, values: Mapping[Node, Any], recipes: Mapping[Node, Recipe]
) -> AbstractContextManager[None]:
    """Where the node's op saves a transient input, or a view of one, it gets the recipe instead."""
    inputs = (n for n in node.all_input_nodes if n in recipes and isinstance(values.get(n), Tensor))
    by_address = {values[n].untyped_storage().data_ptr(): recipes[n] for n in inputs}

    def pack(x: Tensor) -> Recipe:
        if not (recipe := by_address.get(x.untyped_storage().data_ptr())):
            return x.detach().detach
        layout = x.shape, x.stride(), x.storage_offset()
        return lambda: recipe().as_strided(*layout)

    return saved_tensors_hooks(pack, lambda recipe: recipe()) if by_address else nullcontext()
