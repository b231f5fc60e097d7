"""What a node carries besides its op and arguments, and small questions about nodes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._compat.overloads import OpOverload, parameters

from .builtin import bind, cast, grad
from .op import arguments, is_foreign, op_name
from .types import TensorType, ValueType, is_float8

_VALUE_TYPES = ("Tensor", "number", "float", "Optional[number]", "Optional[float]")


class Role(Enum):
    """Where in the training step a node belongs. The first three make up the `step` block."""

    FORWARD = "forward"
    BACKWARD = "backward"
    GRADIENT = "gradient"  # work on the finished gradients that every run does
    UPDATE = "update"  # work that only the last run of a merge window does


@dataclass(frozen=True)
class Info:
    role: Role = Role.FORWARD
    name: str = ""  # for people; need not be unique. A placeholder's is what it reads
    module: str = ""  # the path of the module that ran it
    source: str = ""  # file:line in the user's code
    # The same in a program and in its baseline; seeds random ops and lines values up.
    site: str = ""
    full_precision: bool = False  # the model switched autocast off here
    checkpoint: int | None = None  # which torch.utils.checkpoint region it ran in
    absorbed: tuple[str, ...] = ()  # the modules of the other ops that a fusion made part of it

    @property
    def modules(self) -> tuple[str, ...]:
        return self.module, *self.absorbed


def info(node: Node) -> Info:
    found: Info = node.meta["info"]
    return found


def annotate(node: Node, **changes: Any) -> Node:
    node.meta["info"] = dataclasses.replace(info(node), **changes)
    return node


def value_type(node: Node) -> ValueType:
    found: ValueType = node.meta["type"]
    return found


def absorbing(fused: Node, replaced: Iterable[Node]) -> Node:
    """Later passes, which select by module, must still find each of the ops that it replaces."""
    modules = {module for node in replaced for module in info(node).modules}
    return annotate(fused, absorbed=tuple(sorted(modules - {info(fused).module})))


def tensor_type(node: Node) -> TensorType:
    found = node.meta["type"]
    assert isinstance(found, TensorType), f"{node} is not a single tensor"
    return found


def is_float(node: object) -> bool:
    found = node.meta["type"] if isinstance(node, Node) else None
    return isinstance(found, TensorType) and found.dtype.is_floating_point


def is_precision_cast(node: Node) -> bool:
    """Whether it is a cast between floats that a fusion may skip, as it computes in fp32.

    A cast to or from float8 quantizes, and one up to float64 asks for more than a fusion gives.
    """
    if node.target is not cast or not ("type" in operand(node).meta and is_float(operand(node))):
        return False
    before, after = tensor_type(operand(node)).dtype, node.args[1]
    if not (isinstance(after, torch.dtype) and after.is_floating_point):
        return False
    return not (is_float8(before) or is_float8(after) or before != after == torch.float64)


def is_bind(node: Node) -> bool:
    return node.target is bind


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def is_view(node: Node) -> bool:
    """Whether it is an aten op whose result shares the memory of its first argument."""
    return isinstance(node.target, OpOverload) and bool(node.target.is_view)


def is_computation(node: Node) -> bool:
    """Whether the node is an op that users would count."""
    return node.op == "call_function" and not is_bind(node) and not is_item(node)


def reads_only_type(target: Any) -> bool:
    """Whether the op takes only the shape and dtype of its first argument, as `zeros_like` does."""
    name = op_name(target)
    return (name.endswith("_like") or name.startswith("new_")) and not is_foreign(target)


def passes_gradients(node: Node) -> bool:
    """Whether a gradient of its results can reach its inputs, as far as its kind tells."""
    if is_bind(node) or op_name(node.target) == "detach" or reads_only_type(node.target):
        return False
    found = value_type(node)
    if not isinstance(found, TensorType):
        return found is not None
    return found.dtype.is_floating_point or found.dtype.is_complex


def operand(node: Node, position: int = 0) -> Node:
    """A positional argument that is known to be a node."""
    found = node.args[position]
    assert isinstance(found, Node), f"argument {position} of {node} is not a node"
    return found


def items(node: Node) -> dict[int, Node]:
    """The nodes that pick out the results of an op with several."""
    return {item_index(user): user for user in node.users if is_item(user)}


def item_index(node: Node) -> int:
    index = node.args[1]
    assert isinstance(index, int)
    return index


def grad_parts(node: Node) -> tuple[Node, list[Node | None], list[Node]]:
    """A grad node's forward node, cotangents and differentiated inputs."""
    forward, cotangents, wrt = node.args
    return forward, list(cotangents), list(wrt)  # type: ignore[return-value, arg-type]


def given_again(node: Node) -> dict[int, Node]:
    """The inputs that a grad node hands back to its tape, by their position in `wrt`."""
    again: Any = node.kwargs.get("again", ())
    return {position: value for position, value in enumerate(again) if value is not None}


def value_inputs(node: Node) -> list[Node]:
    """The nodes whose values it reads. A grad only names its forward op and that op's inputs."""
    if node.target is grad:
        return [*filter(None, grad_parts(node)[1]), *given_again(node).values()]
    return node.all_input_nodes


def literals(node: Node) -> list[Any]:
    """Its arguments other than nodes, with lists flattened."""
    leaves: list[Any] = []
    map_aggregate((node.args, node.kwargs), leaves.append)
    return [leaf for leaf in leaves if not isinstance(leaf, Node)]


def number_operands(node: Node) -> list[float]:
    """The numbers that an ATen op computes with, as opposed to its sizes and indices."""
    assert isinstance(node.target, OpOverload)
    given = zip(parameters(node.target), arguments(node).values(), strict=True)
    return [x for of, x in given if isinstance(x, int | float) and str(of.type) in _VALUE_TYPES]


def describe(node: Node) -> str:
    """The node in an error message: `linear in encoder.fc (model.py:7)`."""
    about = node.meta.get("info", Info())
    if node.op == "placeholder":
        return repr(about.name)
    module = f" in {about.module}" if about.module else ""
    return op_name(node.target) + module + (f" ({about.source})" if about.source else "")
