"""Types of nodes, found by running their ops on fake tensors.

Answers are remembered by op and argument types, so a model's repeated layers cost one layer, and
checking a whole graph again after a pass costs a dictionary lookup a node.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._compat.fakes import quiet_failures, stop_caching

from .context import Context
from .dispatch import apply
from .errors import StepgraphError
from .evaluation import call, plain_torch
from .nodes import describe, is_item, item_index, operand, tensor_type, value_type
from .op import Op
from .parallel.mesh import TENSOR, Mesh
from .sizes import Dim, Size
from .symbolic import FakeWorld
from .tape import Tape
from .types import TensorType, ValueType

_CPU = torch.device("cpu")


class Inference:
    """Answers for programs with the given example sizes and mesh axes."""

    def __init__(self, dims: Mapping[str, int], axes: Mapping[str, int]) -> None:
        self._world = FakeWorld(dims, symbols=dims)
        stop_caching(self._world.mode)
        ranks = max([1, *(n for axis, n in axes.items() if axis != TENSOR)]) * axes.get(TENSOR, 1)
        mesh = Mesh(axes, ranks, groups={axis: axis for axis in Mesh(axes).axes})
        self._context = Context(_CPU, self._world.dims, mesh, definitions_only=True)
        # Where gradients go does not depend on sizes, and numbers are several times faster.
        self._example = FakeWorld(dims, symbols=())
        self._example_context = dataclasses.replace(self._context, dims=dims)
        self._known: dict[Hashable, Any] = {}

    @staticmethod
    def of(dims: Mapping[str, int], axes: Mapping[str, int]) -> Inference:
        return _shared(tuple(dims.items()), tuple(axes.items()))

    def type_of(self, node: Node) -> ValueType:
        """The type of a call's result, from the types of its inputs."""
        if is_item(node):
            whole = value_type(operand(node))
            if not isinstance(whole, tuple):
                raise _ill_typed(node, TypeError("only an op with several results has items"))
            return whole[item_index(node)]
        if isinstance(node.target, Op) and node.target.infer:
            typed: Any = value_type  # fx believes that it maps nodes only to arguments
            args, kwargs = map_arg((node.args, node.kwargs), typed)
            if node.target.check:
                try:
                    apply(node.target.check, node.target.bind(self._context, *args, **kwargs))
                except (TypeError, ValueError) as error:
                    raise _ill_typed(node, error) from error
            inferred: ValueType = node.target.infer(*args, **kwargs)
            return inferred
        key = _key(node)
        if key not in self._known:
            with _faking(self._world, node):
                found = self._world.freeze(call(node, self._fake, self._context))
                parts = found if isinstance(found, tuple) else (found,)
                if not all(isinstance(part, TensorType | None) for part in parts):
                    raise TypeError("it gives a Python value, and a program's values are tensors")
            self._known[key] = found
        known: ValueType = self._known[key]
        return known

    def dependencies(self, node: Node, wrt: Sequence[Node]) -> tuple[frozenset[int], ...]:
        """For each result of `node`, the positions in `wrt` that its gradient reaches."""
        key = node.target, _key_without_sizes(node, wrt)
        if key not in self._known:
            fakes = {n: self._example.tensor(tensor_type(n)) for n in node.all_input_nodes}

            def run(attached: list[torch.Tensor]) -> Any:
                given = fakes | dict(zip(wrt, attached, strict=True))
                return call(node, given.__getitem__, self._example_context)

            tape = Tape()
            with _faking(self._example, node):
                tape.record(run, [fakes[n] for n in wrt])
            self._known[key] = tape.dependencies()
        known: tuple[frozenset[int], ...] = self._known[key]
        return known

    def simplify(self, text: str) -> Dim:
        """The size that `text` spells, in the form that inferred types use."""
        with self._world.assuming_nothing():
            size: Dim = self._world.freeze(Size(text).evaluate(self._world.dims))
        return size

    def _fake(self, node: Node) -> torch.Tensor:
        return self._world.tensor(tensor_type(node))


@contextmanager
def _faking(world: FakeWorld, node: Node) -> Iterator[None]:
    try:
        with quiet_failures(), plain_torch(_CPU), world.assuming_nothing():
            yield
    except StepgraphError:
        raise
    except Exception as error:
        raise _ill_typed(node, error) from error


@functools.lru_cache(maxsize=8)
def _shared(dims: tuple[tuple[str, int], ...], axes: tuple[tuple[str, int], ...]) -> Inference:
    return Inference(dict(dims), dict(axes))


def _key(node: Node) -> Hashable:
    return node.target, _key_of((node.args, node.kwargs), value_type)


def _key_without_sizes(node: Node, wrt: Sequence[Node]) -> Hashable:
    """Those of tensors, and the lists of numbers that are shapes or dimensions to an ATen op."""

    def kind(of: Node) -> Any:
        found: Any = value_type(of)
        parts = found if isinstance(found, tuple) else (found,)
        place = wrt.index(of) if of in wrt else None
        return place, *(part and (part.dtype, len(part.shape)) for part in parts)

    def is_sizes(x: Any) -> bool:
        return isinstance(x, list | tuple) and all(type(item) in (int, Size) for item in x)

    is_atens = getattr(node.target, "namespace", "") == "aten"
    args = [len(x) if is_atens and is_sizes(x) else x for x in list[Any](node.args)]
    return _key_of((args, node.kwargs, node), kind)


def _key_of(argument: Any, of_node: Any) -> Any:
    if isinstance(argument, Node):
        return of_node(argument)
    if isinstance(argument, list | tuple):
        return tuple(_key_of(item, of_node) for item in argument)
    if isinstance(argument, dict):
        return tuple((name, _key_of(item, of_node)) for name, item in argument.items())
    return type(argument), argument  # 1, 1.0 and True are equal, but promote differently


def _ill_typed(node: Node, error: Exception) -> StepgraphError:
    types = ", ".join(map(str, map_arg(node.args, lambda n: n.meta.get("type"))))
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0]
    return StepgraphError(
        f"{describe(node)} cannot take ({types}): {reason}",
        "give the op arguments of the dtypes and shapes that it expects",
    )
