"""The altered forms of a program that a comparison runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._ir.body import Body, Table, table_of
from stepgraph._ir.builtin import cast
from stepgraph._ir.draft import Draft
from stepgraph._ir.nodes import Info, Role, info, is_bind, is_float, tensor_type
from stepgraph._ir.op import dropout_argument, is_random, set_argument
from stepgraph._ir.types import TensorType, at_least_fp32
from stepgraph._ir.verifier import verified
from stepgraph._ops.precision import saturating_cast

RAW, GIVEN, DRAW = "@raw", "@given", "@draw"


def showing_gradients(body: Body) -> Body:
    """`NAME@raw` fetches each gradient as the backward leaves it, loss scale included."""
    draft = Draft(body)
    for name, node in draft._tables[Table.RAW].items():
        draft.outputs[name + RAW] = node
    return verified(draft._body)


def given_gradients(body: Body, names: Collection[str]) -> Body:
    """Everything after the backward reads the feeds `NAME@given` instead of its own gradients.

    Adaptive optimizers blow the rounding noise of a near-zero gradient up to a full-size update,
    so updates can only be compared when they start from the very same gradients.
    """
    draft = Draft(body)
    by_node: dict[Node, Node] = {}
    for name, node in draft._tables[Table.RAW].items():
        if name in names:
            found = tensor_type(node)
            by_node[node] = draft._add_feed(name + GIVEN, found._with(at_least_fp32(found.dtype)))
    for node, given in by_node.items():
        for user in list(node.users):
            later = info(user).role in (Role.GRADIENT, Role.UPDATE)
            if later or table_of(user) is Table.GRADIENTS:
                user.replace_input_with(node, given)
    return verified(draft._body)


def in_float64(body: Body) -> Body:
    """Every float is a float64, so that casts change nothing."""
    draft = Draft(body)
    wide = draft._body

    def widened(argument: Any) -> Any:
        is_float_dtype = isinstance(argument, torch.dtype) and argument.is_floating_point
        return torch.float64 if is_float_dtype else argument

    def retyped(type: TensorType) -> TensorType:
        return type._with(widened(type.dtype))

    wide.feeds = {name: retyped(type) for name, type in wide.feeds.items()}
    for name, variable in wide.variables.items():
        draft._change(name, type=retyped(variable.type), model_dtype=None)
    for name, buffer in wide.buffers.items():
        wide.buffers[name] = dataclasses.replace(buffer, dtype=torch.float64)
    for node in list(draft.step.nodes):
        if node.op == "placeholder":
            node.meta["type"] = wide.input_type(info(node).name)
            continue
        node.target = cast if node.target is saturating_cast else node.target
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), widened)
        node.meta["type"] = wide.inference.type_of(node)
        if is_float(node) and tensor_type(node).dtype != torch.float64:  # such as int / int
            with draft.before(node):
                node.replace_all_uses_with(
                    new := draft.emit(cast, node, torch.float64), lambda u: u is not new
                )
    return verified(wide)


def random_nodes(body: Body) -> list[Node]:
    return [node for node in body.graph.nodes if not is_bind(node) and is_random(node)]


def without_randomness(body: Body) -> tuple[Body, Mapping[str, Node]]:
    """Dropout is off, and other draws are feeds: kernels and dtypes each draw in their own way.

    Also returns the node that each new feed stands for.
    """
    draft, draws = Draft(body), {}
    for original, node in zip(random_nodes(body), random_nodes(draft._body), strict=True):
        if name := dropout_argument(node):
            set_argument(node, name, 0.0)
        elif isinstance(node.meta["type"], TensorType):
            feed = f"{DRAW}{info(node).site}"
            draws[feed] = original
            with draft._emitting(Info()):
                node.replace_all_uses_with(draft._add_feed(feed, tensor_type(node)))
    draft.prune()
    return verified(draft._body), draws
