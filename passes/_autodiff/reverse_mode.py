"""Reverse-mode differentiation: a `grad` op for each forward op, from the last to the first."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Draft,
    Role,
    ancestors,
    annotate,
    arguments,
    descendants,
    gradient_name,
    info,
    is_item,
    is_random,
    item_index,
    items,
    operand,
)
from stepgraph.ops import custom_gradient, grad, replay_dropout

from .custom_backwards import drop_own_gradient
from .gradient_paths import gradient_paths, results
from .means import Edge

aten = torch.ops.aten

# What to pass on in place of the gradient that comes back along an edge; None for nothing.
Hook = Callable[[Edge, Node], Node | None]


def differentiate(
    draft: Draft, starts: set[Node], seeds: Mapping[Node, Node], hook: Hook = lambda edge, g: g
) -> dict[Node, Node]:
    """The gradient of every value between `starts` and the values whose gradients are `seeds`."""
    reaches, cotangents = gradient_paths(draft, starts, seeds), dict(seeds)
    for node in reversed(reaches):
        given = [cotangents.get(result) if result else None for result in results(node)]
        wrt = list({n: None for g, to in zip(given, reaches[node], strict=True) if g for n in to})
        if not wrt:
            continue
        with draft.emitting(dataclasses.replace(info(node), role=Role.BACKWARD, name="", site="")):
            for value, whole in zip(wrt, draft.emit_many(grad, node, given, wrt), strict=True):
                if part := hook((node, value), whole):
                    accumulate(draft, cotangents, value, part)
    return cotangents


def accumulate(draft: Draft, cotangents: dict[Node, Node], value: Node, part: Node) -> None:
    name = gradient_name(info(value).name) if info(value).name else ""
    if value in cotangents:
        part = draft.emit(aten.add.Tensor, cotangents[value], annotate(part, name=name))
    cotangents[value] = annotate(part, name=name)


def computed_again(
    draft: Draft, starts: set[Node], values: Collection[Node], mark: str
) -> dict[Node, Node]:
    """Copies of the ops from `starts` to `values`, for another backward: a tape is played once.

    Dropout keeps its masks. An op that draws inside draws anew, which leaves the gradient unbiased.
    """
    needed, copies = (ancestors(values) & descendants(starts)) - starts, dict[Node, Node]()
    for node in [node for node in draft.step.nodes if node in needed and not _is_dropout(node)]:
        target: Any = node.target
        args, kwargs = node.args, node.kwargs
        if is_item(node) and _is_dropout(dropout := operand(node)):
            if item_index(node) == 1:
                continue
            with draft.before(node):
                mask = items(dropout).get(1) or draft.results(dropout)[1]
            target, args = replay_dropout, (operand(dropout), mask, arguments(dropout)["p"])
        args, kwargs = map_arg((args, kwargs), lambda n: copies.get(n, n))
        with draft.emitting(dataclasses.replace(info(node), site=f"{info(node).site} {mark}")):
            copies[node] = draft.emit(target, *args, **kwargs)
        if target is custom_gradient and _is_differentiated(draft, node):
            drop_own_gradient(copies[node])
    return copies


def _is_dropout(node: Node) -> bool:
    return node.target is aten.native_dropout.default and is_random(node)


def _is_differentiated(draft: Draft, node: Node) -> bool:
    """Whether an earlier backward has gone through `node` or another copy of it."""
    sites = (info(operand(backward)).site for backward in draft.calls(grad))
    return any(f"{site} ".startswith(f"{info(node).site} ") for site in sites)
