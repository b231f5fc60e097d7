"""Finds, for FuseOptimizer, how the optimizer updates each parameter."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Draft,
    Kind,
    Shard,
    Table,
    arguments,
    describe,
    in_update,
    info,
    inputs_first,
    is_bind,
    items,
    op_name,
    operand,
    tensor_type,
    value_type,
)
from stepgraph.ops import FUSED, Rule, step_name

from .optimizer import AN_OPTIMIZER
from .own_counts import is_own

_RULES: dict[Any, Rule] = {rule.op: rule for rule in FUSED}
# Elementwise, though torch does not tag them so.
_ELEMENTWISE = frozenset({
    "alias", "cast", "clip", "clone", "detach", "full_like", "masked_fill", "ones_like", "rsub",
    "square", "where", "zeros_like",
})  # fmt: skip


class UnfusableError(Exception):
    """Says why the updates must stay as they are."""


@dataclass(frozen=True)
class Formula:
    """An update in ATen ops, as the arguments of `flat_update`."""

    scalars: tuple[Node, ...]
    steps: list[Any]
    results: list[str]
    elementwise: bool


@dataclass(frozen=True)
class Update:
    gradient: Node
    state: list[Node]  # the parameter, and then its moments
    results: list[Node]  # their new values
    nodes: set[Node]  # the ops between
    how: Node | Formula  # the op, if it has a kernel
    reached: Node | None = None  # without this flag, that op's results are dropped

    @property
    def rule(self) -> Rule | None:
        return _RULES[self.how.target] if isinstance(self.how, Node) else None

    @property
    def suffixes(self) -> tuple[str, ...]:
        """What the names of its state add to the parameter's."""
        return tuple(info(n).name.removeprefix(info(self.state[0]).name) for n in self.state)

    @property
    def width(self) -> str:
        """The `state` that its results are rounded to."""
        return str(self.how.kwargs.get("state", "fp32")) if isinstance(self.how, Node) else "fp32"

    @property
    def kind(self) -> Hashable:
        """Equal for the updates that one fused op can do together."""
        if isinstance(how := self.how, Formula):
            scalars = tuple(operand(x) if is_own(x) else x for x in how.scalars)
            return self.suffixes, scalars, repr((how.steps, how.results))
        shared = "lr", *_RULES[how.target].flags
        return self.suffixes, how.target, self.width, *(arguments(how)[name] for name in shared)


def find_updates(draft: Draft) -> dict[str, Update]:
    """The update of each trained parameter, if an Optimizer has made them."""
    calls = {info(items(node)[0]).name: node for op in _RULES for node in draft.calls(op)}
    if not (calls or any(applied.provides == AN_OPTIMIZER for applied in draft.body.history)):
        return {}
    trained = [name for name in draft.body.parameters() if name in draft.table(Table.GRADIENTS)]
    if complex_ones := [name for name in trained if draft.variable(name).type.dtype.is_complex]:
        raise UnfusableError(f"{complex_ones[0]} is complex")
    return {
        n: _from_op(draft, n, calls[n]) if n in calls else _from_graph(draft, n) for n in trained
    }


def _from_op(draft: Draft, name: str, node: Node) -> Update:
    state = [operand(node, 1), *arguments(node)["moments"]]
    if any(old.op != "placeholder" for old in state):
        raise UnfusableError(f"{name} is assigned before its update, which is in place when fused")
    results = [items(node)[position] for position in range(len(state))]
    if not is_own(arguments(node)["step"]):
        return Update(operand(node), state, results, {node}, node)
    chosen = [user for result in results for user in result.users]
    reached = operand(chosen[0])
    if [user.args for user in chosen] != [(reached, *x) for x in zip(results, state, strict=True)]:
        raise UnfusableError(f"another op reads a value within the update of {name}")
    return Update(operand(node), state, chosen, {node, *chosen}, node, reached)


def _from_graph(draft: Draft, name: str) -> Update:
    """The ops from the parameter's gradient and state to their new values."""
    assigned, gradient = draft.table(Table.UPDATES), draft.gradients[name]
    if name not in assigned:
        raise UnfusableError(f"{name} is not updated")

    def is_given(node: Node) -> bool:
        return node is gradient or is_own(node) or not in_update(node)

    def sources(node: Node) -> list[Node]:
        return [] if is_given(node) else node.all_input_nodes

    def is_moment(node: Node) -> bool:
        own = node.op == "placeholder" and info(node).name.startswith(f"{name}@")
        variable = draft.body.variables.get(info(node).name) if own else None
        alike = variable and variable.type == tensor_type(gradient) and variable.name in assigned
        return bool(variable and alike and variable.kind is Kind.STATE)

    state = [draft.placeholder(name)]
    while True:  # one moment may be computed from another
        results = [assigned[info(node).name] for node in state]
        nodes = inputs_first(results, sources)
        if not (more := [node for node in nodes if is_moment(node) and node not in state]):
            break
        state += more
    inputs = [gradient, *state]
    own = [node for node in nodes if node not in inputs and not is_given(node)]
    scalars = [node for node in nodes if node not in inputs and node not in own]
    for node in scalars:
        if tensor_type(node).shape or info(node).name in draft.parameters:
            raise UnfusableError(f"the update of {name} reads {describe(node)}")
    for node in own:
        if step_name(node.target) is None:
            raise UnfusableError(f"the update of {name} has {describe(node)}")
    formula = _formula(inputs, scalars, own, results)
    cut = draft.variable(name).placements.find(Shard)
    if cut and not formula.elementwise and (cut.dim or not all(map(_keeps_matrices_apart, own))):
        raise UnfusableError(f"the update of {name} needs all of it, but it is cut across ranks")
    return Update(gradient, state, results, _private(name, inputs, own, results), formula)


def _keeps_matrices_apart(node: Node) -> bool:
    """Whether it treats each matrix of a stack by itself, as Muon does a layer's experts."""
    shapes = [getattr(value_type(n), "shape", None) for n in (node, *node.all_input_nodes)]
    if shapes[0] == ():
        return not any(shapes)
    named = [dims for key, dims in arguments(node).items() if key.startswith("dim")]
    dims = [d for each in named for d in (each if isinstance(each, list | tuple) else [each])]
    is_stacked = None not in shapes and len({(len(s), s[0]) for s in shapes if s}) == 1
    return is_stacked and len(shapes[0] or ()) == 3 and all(d in (1, 2, -1, -2) for d in dims)


def _formula(
    tensors: list[Node], scalars: list[Node], own: list[Node], results: list[Node]
) -> Formula:
    registers = {node: f"%{index}" for index, node in enumerate([*tensors, *scalars, *own])}
    steps, shaped, elementwise = [], set(tensors), True
    for node in own:
        keywords = list(map(list, node.kwargs.items()))
        args = map_arg((list(node.args), keywords), registers.get)
        steps.append([step_name(node.target), *args])
        if not shaped.isdisjoint(node.all_input_nodes):
            tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
            elementwise &= tagged or op_name(node.target) in _ELEMENTWISE
            others = (n for n in node.all_input_nodes if n not in shaped)
            elementwise = elementwise and not any(tensor_type(n).shape for n in others)
            shaped.add(node)
    elementwise &= shaped.issuperset(results)
    return Formula(tuple(scalars), steps, [registers[node] for node in results], elementwise)


def _private(name: str, inputs: list[Node], own: list[Node], results: list[Node]) -> set[Node]:
    """The ops on the parameter's tensors. Other passes may read only their results."""
    private = set(inputs)
    for node in own:
        private |= set() if private.isdisjoint(node.all_input_nodes) else {node}
    private -= set(inputs)
    for node in private.difference(results):
        if any(is_bind(user) or user not in private for user in node.users):
            raise UnfusableError(f"another op reads a value within the update of {name}")
    return private
