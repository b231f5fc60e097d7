"""The altered forms of a program that a comparison runs."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._ir.body import Body, Table, table_of
from stepgraph._ir.builtin import cast
from stepgraph._ir.nodes import Role, info, is_float, operand, tensor_type
from stepgraph._ir.types import TensorType, at_least_fp32, widened
from stepgraph._ir.verifier import verified
from stepgraph._ops.precision import saturating_cast
from stepgraph._rewrite.draft import Draft

RAW, GIVEN, POISON = "@raw", "@given", "@poison"


def leading(body: Body, victim: str | None) -> Body:
    """`NAME@raw` fetches each gradient as the backward leaves it, loss scale included.

    The feed `@poison` is added to the gradient of `victim`, so that a NaN there forces a skip.
    """
    draft = Draft(body)
    raw = draft.table(Table.RAW)
    if victim:
        clean = raw[victim]
        poison = draft.add_feed(POISON, TensorType(tensor_type(clean).dtype, ()))
        with draft.emitting(Role.BACKWARD):
            poisoned = draft.emit(torch.ops.aten.add.Tensor, clean, poison)
        _reroute(clean, poisoned, Table.RAW, Table.GRADIENTS)
    return _showing_gradients(draft)


def following(body: Body, unshown: Collection[str], *, widening: bool = True) -> Body:
    """Likewise shows its gradients, but all later work reads the feeds `NAME@given` instead.

    Adaptive optimizers blow the rounding noise of a near-zero gradient up to a full-size update,
    so updates can only be compared when they start from the very same gradients. With
    `widening`, those are at least fp32, so that they can be another program's.
    """
    draft = Draft(body)
    for name in unshown:
        draft.table(Table.RAW).pop(name, None)
    for name, node in draft.table(Table.RAW).items():
        found = tensor_type(node)
        dtype = at_least_fp32(found.dtype) if widening else found.dtype
        given = draft.add_feed(name + GIVEN, found.with_dtype(dtype))
        _reroute(node, given, Table.GRADIENTS)
    return _showing_gradients(draft)


def choose_victim(baseline: Body, spared: Collection[str] = ()) -> str | None:
    """The smallest parameter whose gradient is its own, and not also another's."""
    raw = baseline.table(Table.RAW)
    uses = Counter(raw.values())
    sizes = {n: v.type.numel() for n, v in baseline.parameters().items() if uses[raw.get(n)] == 1}  # type: ignore[index]
    return min(
        (name for name in sizes if sizes[name] and name not in spared),
        key=sizes.__getitem__,
        default=None,
    )


def _reroute(old: Node, new: Node, *tables: Table) -> None:
    for user in list(old.users):
        if table_of(user) in tables or info(user).role in (Role.GRADIENT, Role.UPDATE):
            user.replace_input_with(old, new)


def _showing_gradients(draft: Draft) -> Body:
    if budget := draft.body.budget:  # that takes memory which the program itself does not
        draft.body.budget = dataclasses.replace(budget, binding=False)
    for name, node in draft.table(Table.RAW).items():
        draft.outputs[name + RAW] = node
    return verified(draft.body)


def in_float64(body: Body) -> Body:
    """Every float is a float64, so that casts change nothing."""
    draft = Draft(body)
    wide = draft.body

    def retyped(type: TensorType) -> TensorType:
        return type.with_dtype(widened(type.dtype))

    views = draft.step.find_nodes(op="call_function", target=torch.ops.aten.view.dtype)
    reinterpreted = {node: tensor_type(operand(node)).dtype for node in views}
    wide.feeds = {name: retyped(type) for name, type in wide.feeds.items()}
    for name, variable in wide.variables.items():
        draft.update_variable(name, type=retyped(variable.type), model_dtype=None)
    for name, buffer in wide.buffers.items():
        wide.buffers[name] = dataclasses.replace(buffer, dtype=widened(buffer.dtype), encoding=None)
    for node in list(draft.step.nodes):
        if node.op == "placeholder":
            node.meta["type"] = wide.input_type(info(node).name)
            continue
        node.target = cast if node.target is saturating_cast else node.target
        if node in reinterpreted:  # it reads bits, so both widths must stay
            with draft.before(node):
                node.update_arg(0, draft.cast(operand(node), reinterpreted[node]))
        else:
            node.args, node.kwargs = map_aggregate((node.args, node.kwargs), widened)
        node.meta["type"] = wide.inference.type_of(node)
        if is_float(node) and tensor_type(node).dtype != torch.float64:  # such as int / int
            readers = list(node.users)
            with draft.before(node):
                wide_value = draft.emit(cast, node, torch.float64)
            for reader in readers:
                reader.replace_input_with(node, wide_value)
    return verified(wide)
