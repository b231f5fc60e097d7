"""Runs ops on tensors without data, and remembers the answers (private torch APIs).

All fakes are on the CPU, whatever the model is told: a program names no device.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

from stepgraph._compat.dispatch import takes
from stepgraph._ir.symbolic import SYMBOLIC, call_on_fakes

from .source import current_line

CPU = torch.device("cpu")
NEEDS_DATA = (DataDependentOutputException, DynamicOutputShapeException)


class _Shapes(ShapeEnv):
    def __init__(self) -> None:
        super().__init__(
            duck_shape=False, allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.fixed_at: dict[Any, str] = {}

    def _set_replacement(self, a: Any, tgt: Any, msg: str) -> None:
        if tgt.is_number:
            self.fixed_at.setdefault(a, current_line())
        super()._set_replacement(a, tgt, msg)


@dataclass(frozen=True)
class Result:
    """One tensor that an op returns."""

    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    shares: int | None = None  # the tensor argument whose memory it shares
    is_argument: bool = False  # it is that very argument


class Fakes:
    def __init__(self) -> None:
        self.shapes = _Shapes()
        self._mode = FakeTensorMode(shape_env=self.shapes)
        self.guards_of_ops: list[Any] = []  # those that torch's shape rules have added
        self._known: dict[Hashable, Any] = {}
        self._keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )

    def size(self, name: str, hint: int) -> Any:
        symbol = self.shapes.create_symbol(hint, ConstantSource(name), DimDynamic.DYNAMIC)
        return self.shapes.create_symintnode(symbol, hint=hint)

    def tensor(
        self, dtype: torch.dtype, shape: Sequence[Any], strides: Sequence[Any] | None = None
    ) -> Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            meta = torch.empty_strided(
                shape, _dense(shape) if strides is None else strides, dtype=dtype, device="meta"
            )
        fake = FakeTensor(self._mode, meta, CPU)
        torch._C._set_throw_on_mutable_data_ptr(fake)  # an extension would write to address 0
        return fake

    def like(self, tensor: Tensor) -> Tensor:
        return self.tensor(tensor.dtype, tensor.shape, tensor.stride())

    def give_layout(self, tensor: Tensor, like: Tensor) -> None:
        """Change a fake's shape and strides in place."""
        requires_grad, tensor.requires_grad = tensor.requires_grad, False
        with self.faking():
            tensor.as_strided_(like.shape, like.stride())
        tensor.requires_grad = requires_grad

    def run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What the op returns, with a Result for each tensor. Repeated layers cost a lookup."""
        key = (op, _key((args, tuple(kwargs.items()))))
        if key not in self._known:
            # Each argument gets memory of its own, so that a result shows whose it shares.
            args, kwargs = map_tensors(self.like, (args, kwargs))
            given = tensors_in((args, kwargs))
            if takes(op, "device"):
                kwargs["device"] = CPU
            known = len(self.shapes.guards)
            with self.faking():
                results = call_on_fakes(op, args, kwargs)
            self.guards_of_ops += (guard.expr for guard in self.shapes.guards[known:])
            self._known[key] = map_tensors(lambda x: _result(x, given), results)
        return self._known[key]

    @contextmanager
    def faking(self) -> Iterator[None]:
        """Step out of the trace, to run ops on fakes without recording them."""
        with self.for_real(), self._mode, enable_python_dispatcher():
            yield

    @contextmanager
    def for_real(self) -> Iterator[None]:
        """Step out of the trace, to work on tensors that have data."""
        with (
            _disable_current_modes(),
            torch._C._ForceDispatchKeyGuard(*self._keys),
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
        ):
            yield


def whole_ops() -> Any:
    """Turn autograd off: it would break `linear` or `layer_norm` up before a mode sees them."""
    keys = DispatchKeySet(DispatchKey.AutogradFunctionality)
    for key in ("AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        keys = keys.add(getattr(DispatchKey, key))
    return torch._C._ExcludeDispatchKeyGuard(keys)


def is_fake(value: object) -> bool:
    return isinstance(value, FakeTensor)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, value)
    return found


def symbolic_sizes_in(value: Any, depth: int = 3) -> list[Any]:
    """The dynamic sizes in a Python value, and in the shapes of its tensors."""
    if isinstance(value, SYMBOLIC):
        return [value] if value.node.expr.free_symbols else []
    if isinstance(value, Tensor):
        parts: Any = value.shape
    elif isinstance(value, list | tuple):
        parts = value
    else:
        parts = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    return [size for part in parts for size in symbolic_sizes_in(part, depth - 1)] if depth else []


def spelling(size: Any) -> Any:
    """A size in a form that can be hashed and compared without assuming anything of it."""
    if not isinstance(size, SYMBOLIC):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_Integer else expression


def same_shape(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return list(map(spelling, a)) == list(map(spelling, b))


def _dense(shape: Sequence[Any]) -> list[Any]:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * size
    return strides[::-1]


def _key(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dtype, tuple(map(spelling, value.shape)), tuple(map(spelling, value.stride()))
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    return type(value), spelling(value)


def _result(tensor: Tensor, given: list[Tensor]) -> Result:
    if tensor.layout is not torch.strided or tensor.is_quantized:
        raise TypeError("a program holds only dense tensors, not sparse or quantized ones")
    memories = [x.untyped_storage()._cdata for x in given]
    memory = tensor.untyped_storage()._cdata
    shares = memories.index(memory) if memory in memories else None
    is_argument = shares is not None and given[shares] is tensor
    return Result(tensor.dtype, tuple(tensor.shape), tensor.stride(), shares, is_argument)
