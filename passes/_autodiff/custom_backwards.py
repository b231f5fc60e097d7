"""Custom backwards that are not linear in the gradients that they are given.

One may add a gradient of its own, as a router's balance loss does, or clip the one that it gets.
Multiplying the seed of the backward then no longer multiplies the result, so its steps are edited.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from stepgraph.ir import arguments, at_least_fp32, set_argument, tensor_type

# Linear in all their tensors together, and in one of their arguments while the others are fixed.
_SUMS = frozenset({"add", "sub", "cat", "stack"})
_PRODUCTS = frozenset({"bmm", "einsum", "matmul", "mm", "mul", "mv", "outer", "where"})
_LINEAR_IN_THE_FIRST = frozenset({
    "alias", "cast", "chunk", "clone", "contiguous", "cumsum", "detach", "div", "expand", "flatten",
    "flip", "gather", "getitem", "index", "index_select", "masked_fill", "mean", "narrow", "neg",
    "permute", "reshape", "select", "slice", "split", "split_with_sizes", "squeeze", "sum", "t",
    "transpose", "unbind", "unsqueeze",
})  # fmt: skip
_FIXED, _ZERO, _LINEAR, _OTHER = "fixed", "zero", "linear", "other"


def scale_with(node: Node, loss_scale: Node) -> None:
    """Make a `custom_gradient` give `loss_scale * backward(gradients / loss_scale)`."""
    backward = _Backward(node, also_saved=[loss_scale])
    scale = f"%{len(backward.saved) - 1}"

    def wide(register: str, like: Node) -> str:
        return backward.add("cast", register, at_least_fp32(tensor_type(like).dtype))

    backward.amend(
        lambda given, value: backward.add("div.Tensor", wide(given, value), scale),
        lambda old, new, input: backward.add("mul.Tensor", wide(new, input), scale),
    )


def drop_own_gradient(node: Node) -> None:
    """Make a `custom_gradient` give `backward(gradients) - backward(0)`."""
    backward = _Backward(node)
    backward.amend(
        lambda given, value: backward.add("zeros_like.default", given),
        lambda old, new, input: backward.add("sub.Tensor", old, new),
    )


class _Backward:
    """The steps of a `custom_gradient`, open for more. _ops/steps.py explains their form."""

    def __init__(self, node: Node, also_saved: Sequence[Node] = ()) -> None:
        given = arguments(node)
        first = len(given["saved"])

        def moved(register: str) -> str:
            number = int(register[1:])
            return f"%{number + len(also_saved) * (number >= first)}"

        self._node, self._values, self._inputs = node, given["values"], given["inputs"]
        self.saved = [*given["saved"], *also_saved]
        self._steps, self._gradients = _renamed([given["steps"], given["gradients"]], moved)

    def add(self, name: str, *args: Any) -> str:
        self._steps.append([name, list(args), []])
        return self._last()

    def amend(
        self, given: Callable[[str, Node], str], result: Callable[[str, str, Node], str]
    ) -> None:
        """Run the steps a second time, on `given(cotangent, value)`, and make each gradient that
        is not linear `result(old, new, input)`."""
        kinds, steps, first = self._kinds(), list(self._steps), len(self.saved)
        wanted = [i for i, g in enumerate(self._gradients) if kinds[g] not in (_LINEAR, _ZERO)]
        if not wanted:
            return
        again = {f"%{i}": given(f"%{i}", value) for i, value in enumerate(self._values, first)}
        for number, step in enumerate(steps, first + len(self._values)):
            self._steps.append(_renamed(step, lambda register: again.get(register, register)))
            again[f"%{number}"] = self._last()
        for index in wanted:
            old = self._gradients[index]
            self._gradients[index] = result(old, again.get(old, old), self._inputs[index])
        set_argument(self._node, "saved", self.saved)
        set_argument(self._node, "steps", self._steps)
        set_argument(self._node, "gradients", self._gradients)

    def _last(self) -> str:
        return f"%{len(self.saved) + len(self._values) + len(self._steps) - 1}"

    def _kinds(self) -> dict[str, str]:
        """How each register depends on the cotangents."""
        start = [_FIXED] * len(self.saved) + [_LINEAR] * len(self._values)
        kinds = {f"%{number}": kind for number, kind in enumerate(start)}
        for name, args, keywords in self._steps:
            kinds[f"%{len(kinds)}"] = _kind(name.partition(".")[0], args, keywords, kinds)
        return kinds


def _kind(name: str, args: list[Any], keywords: list[Any], kinds: dict[str, str]) -> str:
    def of(argument: Any) -> str:
        return kinds.get(argument, _FIXED) if isinstance(argument, str) else _literal(argument)

    if "zeros" in name:
        return _ZERO
    if name.endswith("_like") or name.startswith("new_"):
        return _FIXED
    used: list[str] = []
    _renamed([args, keywords], lambda register: used.append(kinds[register]))
    if _OTHER in used or _LINEAR not in used:
        return _OTHER if _OTHER in used else _FIXED
    if name in _SUMS or name == "where":
        terms = args[0] if name in ("cat", "stack") else args[1:] if name == "where" else args[:2]
        linear = {*map(of, terms)} <= {_LINEAR, _ZERO}
    elif name in _PRODUCTS:
        linear = used.count(_LINEAR) == 1
    else:
        fills = name == "masked_fill" and of(args[2]) != _ZERO
        rounds = (name == "div" and keywords) or (name == "cast" and not _is_wide(args[1]))
        known = name in _LINEAR_IN_THE_FIRST or name.endswith("_backward")
        linear = known and of(args[0]) == _LINEAR and used.count(_LINEAR) == 1
        linear = linear and not (fills or rounds)
    return _LINEAR if linear else _OTHER


def _literal(value: Any) -> str:
    return _ZERO if value == 0 else _FIXED


def _is_wide(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _renamed(argument: Any, rename: Callable[[str], Any]) -> Any:
    if isinstance(argument, list | tuple):
        return [_renamed(item, rename) for item in argument]
    return rename(argument) if isinstance(argument, str) and argument.startswith("%") else argument
