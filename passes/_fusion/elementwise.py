"""The scales and shifts that models put around a layer, and that a fusion can take in."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    annotate,
    arguments,
    at_least_fp32,
    info,
    is_float,
    is_item,
    is_precision_cast,
    is_random,
    items,
    op_name,
    operand,
    tensor_type,
)
from stepgraph.ops import dropout_mask, named_activation

aten = torch.ops.aten
MUL, ADD = aten.mul.Tensor, aten.add.Tensor


def constant_factor(node: Node) -> tuple[Node, float] | None:
    """x and c, if `node` is x times a number c that is not zero."""
    name = op_name(node.target)
    if node.op != "call_function" or name not in ("mul", "div"):
        return None
    number = node.args[1]
    if not (isinstance(number, int | float) and number and is_float(node.args[0])):
        return None
    if name == "mul":
        return operand(node), number
    return None if arguments(node).get("rounding_mode") else (operand(node), 1 / number)


def activation_name(node: Node) -> str | None:
    """Its key in ACTIVATIONS."""
    if node.target is named_activation:
        return str(arguments(node)["activation"])
    if node.target not in (aten.gelu.default, aten.relu.default, aten.silu.default):
        return None
    return "gelu_tanh" if arguments(node).get("approximate") == "tanh" else op_name(node.target)


def dropout_of(node: Node) -> Node | None:
    """The dropout whose result is `node`, if nothing else reads its result or its mask."""
    source = operand(node) if is_item(node) else None
    if source is None or source.target is not aten.native_dropout.default or not is_random(source):
        return None
    width = tensor_type(node).shape[-1]
    private = len(node.users) == len(source.users) == 1
    return source if private and isinstance(width, int) and width % 8 == 0 else None


def as_mask(draft: Draft, dropout: Node) -> list[Node]:
    """The `mask` and the `keep_scale` with which a fused op can apply it."""
    found = tensor_type(operand(dropout))
    with draft.before(dropout):
        mask = draft.emit_many(
            dropout_mask, list(found.shape), arguments(dropout)["p"], found.dtype
        )
    annotate(operand(mask[0]), site=info(dropout).site)
    return list(mask)


def only_reader(node: Node) -> tuple[Node | None, Node]:
    """The one op that reads `node`, after any casts, and the last of those."""
    while len(node.users) == 1:
        (user,) = node.users
        if not is_precision_cast(user):
            return user, node
        node = user
    return None, node


def past_dropout(node: Node) -> tuple[Node | None, Node]:
    """The dropout that alone reads `node`, if one does, and what comes of it after any casts."""
    reader, last = only_reader(node)
    result = reader and items(reader).get(0)
    return (reader, only_reader(result)[1]) if result and dropout_of(result) else (None, last)


def unwidened(node: Node) -> Node:
    widens = is_precision_cast(node) and tensor_type(node).dtype == torch.float32
    return operand(node) if widens else node


def unwidened_alone(node: Node) -> Node:
    """Only where the wide value has one reader, so that the cast goes with it."""
    return unwidened(node) if len(node.users) == 1 else node


@dataclass(frozen=True)
class Vector:
    """An operand with a value for each channel or for each channel of each sample, along `axis`."""

    node: Node
    of_samples: bool
    axis: int

    @staticmethod
    def beside(x: Node, op: Node, axis: int) -> Vector | None:
        """The other operand of `op`, a plain sum or product that leaves the shape of x as it is."""
        if op.target not in (MUL, ADD) or arguments(op).get("alpha", 1) != 1:
            return None
        other, whole = op.args[op.args[0] is x], tensor_type(x).shape
        if not (isinstance(other, Node) and other is not x and is_float(other) and whole):
            return None
        shape, axis = tensor_type(other).shape, axis % len(whole)
        shape = (1,) * (len(whole) - len(shape)) + shape
        varying = {dim for dim, size in enumerate(shape) if size != 1}
        if tensor_type(op).shape != whole or not varying or not varying <= {0, axis}:
            return None
        of_samples = varying != {axis}
        return None if of_samples and len(whole) < 3 else Vector(other, of_samples, axis)

    def flat(self, draft: Draft, x: Node) -> Node:
        """As `[channels]` or `[samples, channels]` of x."""
        whole, node = tensor_type(x).shape, self.node
        given = tensor_type(node).shape
        shape = [*whole[: self.of_samples], given[self.axis - len(whole)]]
        node = node if list(given) == shape else draft.emit(aten.reshape.default, node, shape)
        if shape[-1] == whole[self.axis]:
            return node
        return draft.emit(aten.expand.default, node, [*shape[:-1], whole[self.axis]])


def combined(draft: Draft, op: object, first: Node | None, second: Node) -> Node:
    """The sum or product of two vectors, in at least fp32; `second` if there is no first."""
    if first is None:
        return second
    return draft.emit(op, draft.cast(first, at_least_fp32(tensor_type(first).dtype)), second)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Affine:
    """The products and sums with vectors that follow a norm, up to `result`."""

    result: Node
    steps: tuple[tuple[object, Vector], ...]

    @staticmethod
    def after(node: Node, axis: int) -> Affine:
        steps: list[tuple[object, Vector]] = []
        while True:
            reader, x = only_reader(node)
            if not (reader and (vector := Vector.beside(x, reader, axis))):
                return Affine(node, tuple(steps))
            steps.append((reader.target, vector))
            node = reader

    def folded(
        self, draft: Draft, weight: Node | None, shift: Node | None
    ) -> tuple[Node | None, Node | None]:
        """One weight and one shift for the norm's own and all the steps."""
        for op, vector in self.steps:
            flat = vector.flat(draft, self.result)
            weight = combined(draft, MUL, weight, flat) if op is MUL else weight
            shift = combined(draft, op, shift, flat) if shift or op is ADD else None
        return weight, shift
