"""Arithmetic on small arrays of sizes, so that Shape, Gather and Concat chains leave no nodes.

Such an array is a NumPy array of objects: ints, and torch's symbolic ints and booleans.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy
import torch
from torch.fx.node import map_aggregate

from stepgraph._ir.builtin import cast
from stepgraph._ir.op import op_name

Sizes = numpy.ndarray[Any, Any]
Holds = Callable[[Any], bool]  # decides a question about sizes, and records the answer

# Ops that only move the elements of their first argument about.
_MOVES = {"cat", "expand", "flip", "gather", "index_select", "permute", "repeat", "reshape"}
_MOVES |= {"select", "slice", "squeeze", "unsqueeze"}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "rsub": lambda a, b: b - a, "mul": operator.mul,
    "neg": operator.neg, "abs": abs, "maximum": torch.sym_max, "minimum": torch.sym_min,
    "floor": operator.pos, "ceil": operator.pos, "remainder": operator.mod,
}  # fmt: skip
_QUESTIONS = ("eq", "ne", "lt", "le", "gt", "ge")
_REDUCTIONS = {"prod": operator.mul, "sum": operator.add}


def array_of(items: Sequence[Any], shape: Sequence[int]) -> Sizes:
    array = numpy.empty(len(items), dtype=object)
    for index, item in enumerate(items):
        array[index] = item
    return array.reshape(shape)


def fold(op: Any, args: Any, kwargs: Any, holds: Holds) -> Sizes | None:
    """What `op` gives for arrays of sizes and constant tensors; None if that needs real tensors."""
    name = op_name(op)
    if name in _MOVES:
        return _moved(op, args)
    if name in _REDUCTIONS and args[0].ndim == 1:
        total = functools.reduce(_REDUCTIONS[name], args[0])
        return array_of([total], [1] if args[2] else [])
    if op is cast:
        # Sizes are exact in these; a narrower type may round them or wrap them around.
        exact = args[1] in (torch.int32, torch.int64, torch.float32, torch.float64)
        return args[0] if exact else None
    function = _elementwise(name, kwargs, holds)
    operands = [_whole_numbers(argument) for argument in args] if function else []
    if function is None or any(operand is None for operand in operands):
        return None
    shape = numpy.broadcast_shapes(*(operand.shape for operand in operands))
    columns = [numpy.broadcast_to(operand, shape).flat for operand in operands]
    return array_of([function(*row) for row in zip(*columns, strict=True)], shape)


def _elementwise(name: str, kwargs: Any, holds: Holds) -> Callable[..., Any] | None:
    def truncated(a: Any, b: Any) -> Any:
        return a // b if holds(a >= 0) == holds(b > 0) else -(-a // b)

    if name == "div" and kwargs == {"rounding_mode": "trunc"}:
        return truncated
    if kwargs:
        return None
    if name == "fmod":
        return lambda a, b: a - truncated(a, b) * b
    if name == "where":
        return lambda condition, a, b: a if condition else b
    if name in _QUESTIONS:
        return lambda a, b: getattr(operator, name)(a, b)
    return _ARITHMETIC.get(name)


def _whole_numbers(argument: Any) -> Any:
    """The argument as an array, unless it has fractions, which Python would round otherwise."""
    if isinstance(argument, numpy.ndarray):
        return argument
    tensor = isinstance(argument, torch.Tensor)
    items = argument.reshape(-1).tolist() if tensor else [argument]
    if any(isinstance(item, float) and not item.is_integer() for item in items):
        return None
    whole = [int(item) if isinstance(item, float) else item for item in items]
    return array_of(whole, argument.shape if tensor else [])


def _moved(op: Any, args: Any) -> Sizes | None:
    """Run the op on the elements' positions, and look them up."""
    pool: list[Any] = []
    rest: list[Any] = []
    map_aggregate(args[1:], rest.append)
    if any(isinstance(argument, numpy.ndarray | torch.SymInt) for argument in rest):
        return None

    def positions(part: Any) -> torch.Tensor:
        start = len(pool)
        pool.extend(part.reshape(-1).tolist())
        return torch.arange(start, len(pool)).reshape(part.shape)

    moved = op(map_aggregate(args[0], positions), *args[1:])
    return array_of([pool[position] for position in moved.reshape(-1).tolist()], moved.shape)
