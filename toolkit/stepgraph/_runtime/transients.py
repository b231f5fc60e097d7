"""Keeps values off autograd's tapes that can be had again: transient ones, as ForgetTransients does
in a lowered graph, and those that Recompute hands to an op which cannot itself run again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import Node

from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import given_again, grad_parts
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


def recomputed_inputs(backward: Node, values: Mapping[Node, Any]) -> dict[Node, Recipe]:
    """For the inputs that this `grad` is given again: memory that is laid out as theirs is now."""
    if not (again := given_again(backward)):
        return {}
    forward, _, wrt = grad_parts(backward)
    lent = {wrt[position]: node for position, node in again.items()}
    sharing: dict[int, list[Node]] = {}
    for source in forward.all_input_nodes:
        sharing.setdefault(values[source].untyped_storage().data_ptr(), []).append(source)
    recipes: dict[Node, Recipe] = {}
    for sources in (group for group in sharing.values() if lent.keys() >= set(group)):
        first = values[sources[0]]
        layouts = {lent[source]: _layout(values[source]) for source in sources}
        size = first.untyped_storage().nbytes() // first.element_size()
        recipes |= dict.fromkeys(sources, functools.partial(_laid_out, values, layouts, size))
    return recipes


def _laid_out(values: Mapping[Node, Any], layouts: Mapping[Node, Any], size: int) -> Tensor:
    first: Tensor = values[next(iter(layouts))]
    memories = {values[node].untyped_storage().data_ptr() for node in layouts}
    if len(memories) == 1 and all(_layout(values[node]) == was for node, was in layouts.items()):
        return first
    memory = first.new_empty(size)
    for node, (shape, strides, offset) in layouts.items():
        once = tuple(slice(None if stride else 1) for stride in strides)  # it may be broadcast
        memory.as_strided(shape, strides, offset)[once].copy_(values[node][once])
    return memory


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.storage_offset()


def saving_recipes(
    node: Node, values: Mapping[Node, Any], recipes: Mapping[Node, Recipe]
) -> AbstractContextManager[None]:
    """Where the node's op saves a transient input, or a view of one, it gets the recipe instead."""
    inputs = (n for n in node.all_input_nodes if n in recipes and isinstance(values.get(n), Tensor))
    by_address = {values[n].untyped_storage().data_ptr(): recipes[n] for n in inputs}

    def pack(x: Tensor) -> Recipe:
        if not (recipe := by_address.get(x.untyped_storage().data_ptr())):
            return x.detach().detach
        layout = _layout(x)
        return lambda: recipe().as_strided(*layout)

    return saved_tensors_hooks(pack, lambda recipe: recipe()) if by_address else nullcontext()
