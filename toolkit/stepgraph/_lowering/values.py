"""The values of a lowered graph: how each lies in memory, and which of them share it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._compat.inductor import is_generated
from stepgraph._compat.overloads import is_torch_op, returns_alias, written_arguments
from stepgraph._ir.nodes import is_item, operand, value_type
from stepgraph._ir.op import Op, arguments, op_name
from stepgraph._ir.ordering import reachable
from stepgraph._ir.parallel.streams import SWITCH
from stepgraph._ir.sizes import Dim, Dims, evaluate
from stepgraph._ir.types import TensorType

aten = torch.ops.aten
# Elementwise ops that torch does not tag as such.
_UNTAGGED = ("_to_copy", "masked_fill", "full", "arange", "scalar_tensor", "where")
EXCHANGE = torch.ops.stepgraph.exchange.default


@dataclass(frozen=True, repr=False)
class StridedType(TensorType):
    """A type with the layout that lowering has found for it. Sizes are literals here too."""

    strides: tuple[Dim, ...]
    offset: Dim
    device: torch.device

    def nbytes(self, dims: Dims) -> int:
        return math.prod(self.shape_at(dims)) * self.dtype.itemsize

    def is_contiguous(self, dims: Dims) -> bool:
        expected = 1
        for size, stride in zip(self.shape_at(dims)[::-1], self.strides[::-1], strict=True):
            if size != 1 and evaluate(stride, dims) != expected:
                return False
            expected *= size
        return True


def byte_text(count: int) -> str:
    return f"{count:,} bytes" if count < 2**20 else f"{count / 2**20:,.1f} MiB"


def strided_type(node: Node) -> StridedType:
    found = value_type(node)
    assert isinstance(found, StridedType), f"{node} is not a single tensor"
    return found


def is_tensor(node: Node) -> bool:
    return isinstance(value_type(node), StridedType)


def stretch(flat: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    """A view of a 1-D tensor. Compiled code is handed it, so blocks that differ only in `start`
    still share their code."""
    return flat[start : start + math.prod(shape)].view(shape)


def boundary() -> None:
    """Compiled code ends here, and other code begins."""


def is_barrier(node: Node) -> bool:
    """Whether it runs by itself, between compiled segments, in its place and even if unread."""
    return isinstance(node.target, Op) or node.target in (EXCHANGE, SWITCH, boundary)


def is_alias(node: Node) -> bool:
    """Whether it computes nothing, and only shows the memory of its first argument."""
    if is_item(node):
        return is_alias(operand(node))
    return node.target is stretch or _is_view(node.target)


@functools.cache
def _is_view(target: Any) -> bool:
    return is_torch_op(target) and returns_alias(target) and not written_arguments(target)


def base(node: Node) -> Node:
    """The value that owns this one's memory."""
    while is_alias(node) or (node.op == "call_function" and _returns_written(node.target)):
        node = operand(node)
    return node


@functools.cache
def _returns_written(target: Any) -> bool:
    return is_torch_op(target) and returns_alias(target) and written_arguments(target) == ("self",)


def written_by(node: Node) -> list[Node]:
    """The owners of the memory that an op of torch's dispatcher writes in place."""
    names = written_arguments(node.target) if is_torch_op(node.target) else ()
    found: list[Node] = []
    if names:
        given = arguments(node)
        map_arg([given[name] for name in names], found.append)
    return [base(each) for each in found]


def with_aliases(node: Node) -> set[Node]:
    """It, and the views of it."""

    def views(of: Node) -> Iterable[Node]:
        return (user for user in of.users if is_alias(user) and user.args[0] is of)

    return reachable([node], views)


def readers(node: Node) -> set[Node]:
    """The ops that read its memory, as it is or through views."""
    return {user for alias in with_aliases(node) for user in alias.users if not is_alias(user)}


def sole_source(node: Node) -> list[Node]:
    """From `node` back through views to what they show; empty if any has a second reader."""
    path = [node]
    while is_alias(path[-1]):
        path.append(operand(path[-1]))
    return path if all(len(step.users) == 1 for step in path) else []


def producer(node: Node) -> Node:
    """The call that gives this value, alone or among its results."""
    while is_item(node):
        node = operand(node)
    return node


def draws(node: Node) -> bool:
    return is_torch_op(node.target) and torch.Tag.nondeterministic_seeded in node.target.tags


def is_elementwise(node: Node) -> bool:
    """Whether it is as good as free in a generated kernel, and gives the same result each time."""
    op = node.target
    if not is_generated(op) or draws(node) or written_by(node):
        return False
    is_tagged = is_torch_op(op) and torch.Tag.pointwise in op.tags
    tensors = (node, *node.all_input_nodes)
    return (is_tagged or op_name(op) in _UNTAGGED) and all(map(is_tensor, tensors))


def is_kernel_of_ours(node: Node) -> bool:
    """Whether it launches one, as a direct op or through torch's dispatcher."""
    return isinstance(node.target, Op) or getattr(node.target, "namespace", "") == "stepgraph"


def named_arguments(node: Node, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The values of a call's arguments by name, in order, defaults included."""
    declared = arguments(node)
    return declared | dict(zip(declared, args, strict=False)) | dict(kwargs)


def spelling(node: Node, number_of: Callable[[Node], int]) -> Hashable:
    """The call without its inputs' identities. It is text, since 1, 1.0 and True are equal,
    and each input is a range in it, which no literal is.
    """
    return node.target, repr(map_arg((node.args, node.kwargs), lambda n: range(number_of(n))))


def signature(node: Node, type_of: Callable[[Node], Any] = value_type) -> Hashable:
    """Calls of one signature do the same to their inputs."""
    inputs = {source: number for number, source in enumerate(node.all_input_nodes)}
    return spelling(node, inputs.__getitem__), *map(type_of, inputs)
