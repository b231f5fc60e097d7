"""Turns a Python function of tensors into nodes, by running it on tensors that hold no data.

It runs in inference mode, where torch hands over its high-level ops (`linear`, `layer_norm`) whole.
Those are what export gives, and what Amp and the fusions look for.
"""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

from stepgraph._compat.dispatch import TorchDispatchMode, outside_current_mode, tree_map
from stepgraph._compat.overloads import is_mutable, result_count
from stepgraph._compat.tracing import inside_function_forward, outside_function_forward
from stepgraph._ir.builtin import cast
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.nodes import is_float, tensor_type, value_type
from stepgraph._ir.op import Op, call_whole, op_name
from stepgraph._ir.sizes import Size
from stepgraph._ir.symbolic import SYMBOLIC, FakeWorld
from stepgraph._ir.types import TensorType

if TYPE_CHECKING:
    from .draft import Draft

aten = torch.ops.aten
_PLACEMENT = ("device", "pin_memory", "layout", "non_blocking")
_READS_DATA = ("item", "_local_scalar_dense", "is_nonzero", "equal", "allclose")
_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))


def trace(
    draft: Draft, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Node | list[Node]:
    """Emit the ops that `function` runs, and return the nodes of its results."""
    dims, name = draft.body.dims, getattr(function, "__name__", repr(function))
    world = FakeWorld(dims, symbols=dims)
    given = {*world.assumptions(), *draft.body.conditions}
    recorder = _Recorder(draft, world)
    try:
        with (
            torch.inference_mode(),
            torch.enable_grad(),  # these two only show where the function turns them off
            outside_function_forward(),
            torch.autocast("cpu", enabled=False),
        ):
            args, kwargs = tree_map(recorder.stand_in, (tuple(args), dict(kwargs)))
            with recorder, _KeepingKernels(recorder):
                result = function(*args, **kwargs)
    except StepgraphError as error:
        raise StepgraphError(f"In {name}{_where(error)}, {error.cause}", error.fix) from None
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        reason = str(error).strip().partition("\n")[0]
        fix = "pass a function that works on tensors of the arguments' types"
        raise StepgraphError(f"{name}{_where(error)} failed: {reason}", fix) from error
    if assumed := [size for size in world.assumptions() if size not in given]:
        raise StepgraphError(
            f"{name} holds only if {assumed[0]}, but that size can change from run to run.",
            "compute with dynamic sizes, but do not branch on them or call int() or len()",
        )
    results = result if isinstance(result, list | tuple) else [result]
    if not all(isinstance(found, Tensor) for found in results):
        cause = f"{name} returns {a_kind(result)} that is not all tensors."
        raise StepgraphError(cause, "return a tensor, or a tuple of them")
    nodes = [recorder.literal(found) for found in results]
    return nodes if results is result else nodes[0]


def _where(error: Exception) -> str:
    frames = [
        f
        for f in traceback.extract_tb(error.__traceback__)
        if not f.filename.startswith(_LIBRARIES)
    ]
    return f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""


class _KeepingKernels(TorchFunctionMode):
    """A built-in op that has kernels is emitted as itself, and not as its definition."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is call_whole and args[0].implementations and not args[0].library:
            with outside_current_mode():
                return self._recorder.record(args[0], args[1:], kwargs)
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Emits a node for each op, and answers with a tensor of that node's type."""

    def __init__(self, draft: Draft, world: FakeWorld) -> None:
        super().__init__()
        self._draft, self._world = draft, world
        self._nodes: dict[int, tuple[Tensor, Node]] = {}  # holds the tensor, so that its id stays

    def stand_in(self, argument: Any) -> Any:
        if isinstance(argument, Size):
            return argument.evaluate(self._world.dims)
        if not isinstance(argument, Node):
            return argument
        if not isinstance(found := self._draft.type_of(argument), TensorType):
            cause = f"{op_name(argument.target)} has several results, and is not a tensor."
            raise StepgraphError(cause, "pass one of them, as draft.emit_many gives them")
        with self._world.assuming_nothing():
            tensor = self._world.tensor(found)
        self._nodes[id(tensor)] = tensor, argument
        return tensor

    def literal(self, argument: Any) -> Any:
        """What stands for `argument` in the graph. A tensor from outside becomes a constant."""
        if isinstance(argument, Tensor):
            if id(argument) not in self._nodes:
                self._nodes[id(argument)] = argument, self._draft.constant(argument)
            return self._nodes[id(argument)][1]
        return self._world.freeze(argument) if isinstance(argument, SYMBOLIC) else argument

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim" or op_name(func).startswith(
            "sym_"
        ):  # asks for a device or size
            return func(*args, **(kwargs or {}))
        if func is aten.detach_.default and self.literal(args[0]).op == "placeholder":
            return args[0]  # the last step of torch.tensor(...)
        if is_mutable(func):
            raise StepgraphError(
                f"{op_name(func)} writes into a tensor, but a program's ops are functional.",
                "write `x = x + y` for `x += y` or `x.add_(y)`, and keep state with draft.assign",
            )
        if op_name(func) in _READS_DATA:
            raise StepgraphError(
                "Python reads a tensor's value, which is only known when the program runs.",
                "keep it a tensor, and use torch.where in place of `if`",
            )
        return self.record(func, args, kwargs)

    def record(self, func: Any, args: Any, kwargs: Any) -> Any:
        args = tree_map(self.literal, args)
        kwargs = {
            k: tree_map(self.literal, v) for k, v in (kwargs or {}).items() if k not in _PLACEMENT
        }
        if not torch.is_grad_enabled() and not self._draft.has_gradients:
            args, kwargs = self._without_gradients(args, kwargs)
        node = self._emit(func, args, kwargs)
        if not isinstance(value_type(node), tuple):
            return self.stand_in(node)
        parts = [self.stand_in(part) for part in self._draft.results(node)]
        return tuple(parts) if isinstance(func, Op) or result_count(func) > 1 else parts

    def _without_gradients(self, args: Any, kwargs: Any) -> Any:
        """The arguments of an op under `no_grad`, in a forward that is yet to be differentiated."""
        if inside_function_forward():
            raise StepgraphError(
                "draft.emit would keep an autograd.Function's forward, and not its own backward.",
                "call the forward's ops; for a straight-through gradient, x + (f(x) - x).detach()",
            )
        return map_arg(
            (args, kwargs), lambda n: self._draft.emit(aten.detach.default, n) if is_float(n) else n
        )

    def _emit(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Node:
        """In the forms that export gives: a program has no devices and no strides."""
        name = op_name(func)
        if name == "lift_fresh":
            constant: Node = args[0]
            return constant
        if func in (aten.view.default, aten._unsafe_view.default):
            return self._draft.emit(aten.reshape.default, *args)
        if name in ("to", "_to_copy", "type_as"):
            dtypes = (x for x in (*args, *kwargs.values()) if isinstance(x, torch.dtype))
            like = [x for x in args if isinstance(x, Node)][-1]
            return self._draft.emit(cast, args[0], next(dtypes, tensor_type(like).dtype))
        return self._draft.emit(func, *args, **kwargs)
