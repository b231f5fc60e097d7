"""Finds the few values that a tensor can hold, whatever the feeds: a mask has two."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Context,
    Draft,
    Kind,
    Size,
    TensorType,
    arguments,
    call_op,
    info,
    is_float,
    is_float8,
    is_repeatable,
    literals,
    op_name,
    operand,
    tensor_type,
    value_type,
)
from stepgraph.ops import cast, saturating_cast

aten = torch.ops.aten
_MOST_VALUES = 4
COPIES = {"cast", "saturating_cast", "clone", "contiguous", "detach", "alias"}
FILLS = re.compile(r"(new_)?(ones|zeros|full)(_like)?|scalar_tensor")
_UNTAGGED = {*COPIES, "__and__", "__or__", "__xor__", "where", "masked_fill", "rsub"}
_MOVES = {"reshape", "view", "expand", "repeat", "unsqueeze", "squeeze", "slice", "select", "index"}
_MOVES |= {"permute", "transpose", "t", "flip", "roll"}


def called(node: Node) -> str:
    """The name of its op. A feed may have any name, and so has none here."""
    return op_name(node.target) if node.op == "call_function" else ""


def is_elementwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.target, "tags", ()) or called(node) in _UNTAGGED


def unrounded(node: Node) -> Node:
    """Before the casts by which Amp keeps a mask finite, and those that lose nothing."""
    while node.target in (cast, saturating_cast) and is_float(operand(node)):
        before, after = tensor_type(operand(node)).dtype, tensor_type(node).dtype
        if node.target is cast and torch.promote_types(before, after) != after:
            break
        node = operand(node)
    return node


class Values:
    def __init__(self, draft: Draft) -> None:
        self._draft = draft
        self._known: dict[Node, frozenset[Any] | None] = {}

    def of(self, node: Node, depth: int = 64) -> frozenset[Any] | None:
        """None if they are many, or unknown. What lies deeper is taken to be no part of a mask."""
        if node not in self._known and depth and isinstance(value_type(node), TensorType):
            found = self._derive(node, depth - 1)
            if not found or len(found) > _MOST_VALUES or any(map(math.isnan, found)):
                found = frozenset({False, True}) if tensor_type(node).dtype == torch.bool else None
            self._known[node] = found
        return self._known.get(node)

    def constant(self, x: Any) -> float | None:
        """The one value of a literal or a node, if it has but one."""
        values = self.of(x) if isinstance(x, Node) else {x} if isinstance(x, int | float) else None
        return float(*values) if values and len(values) == 1 else None

    def result(self, node: Node, inputs: Mapping[Node, Any]) -> Any:
        """Of an elementwise op. The op itself rounds and promotes, so a scalar must stay one."""

        def tensor(x: Node) -> torch.Tensor:
            type = tensor_type(x)
            return torch.tensor([inputs[x]] if type.shape else inputs[x], dtype=type.dtype)

        args, kwargs = map_arg((node.args, node.kwargs), tensor)
        try:
            return call_op(node.target, args, kwargs, Context(torch.device("cpu"))).item()
        except RuntimeError:  # such as a division by a 0 that the model never meets
            return math.nan

    def is_among(self, node: Node, wanted: frozenset[Any]) -> Node:
        """Emits the test."""
        if tensor_type(node).dtype == torch.bool and wanted == {True}:
            return node
        emit, others = self._draft.emit, (self.of(node) or frozenset()) - wanted
        if len(others) == 1 and 0 in others:
            return emit(cast, node, torch.bool)
        if wanted == {0}:
            return emit(aten.logical_not.default, node)
        tests = [emit(aten.eq.Scalar, node, value) for value in sorted(wanted)]
        return functools.reduce(functools.partial(emit, aten.logical_or.default), tests)

    def _derive(self, node: Node, depth: int) -> frozenset[Any] | None:
        body, name = self._draft.body, op_name(node.target)
        dtype = tensor_type(node).dtype
        if dtype.is_complex or is_float8(dtype):
            return None
        if node.op == "placeholder":
            variable = body.variables.get(info(node).name)
            if not variable or variable.kind is not Kind.CONSTANT:  # users can assign a buffer
                return None
            return frozenset(body.values[variable.name].unique()[: _MOST_VALUES + 1].tolist())
        if FILLS.fullmatch(name):
            given = arguments(node)
            value = given.get("fill_value", given.get("s", int("ones" in name)))
            known = isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**53)
            return (
                frozenset({torch.tensor(value, dtype=torch.float64).to(dtype).item()})
                if known
                else None
            )
        if name in _MOVES or name in ("tril", "triu"):
            values = self.of(operand(node), depth)
            return values and (values if name in _MOVES else values | {0})
        if not (is_elementwise(node) and is_repeatable(node)) or any(
            isinstance(x, Size) for x in literals(node)
        ):
            return None
        inputs, choices = node.all_input_nodes, []
        for x in inputs:
            if not (values := self.of(x, depth)):
                return None
            choices.append(values)
        cases = itertools.product(*choices)
        return frozenset(self.result(node, dict(zip(inputs, case, strict=True))) for case in cases)
