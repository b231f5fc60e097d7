"""Turns the ATen ops that run under it, those of autograd included, into ONNX nodes.

The tensors are fakes that only carry a shape. None aliases another, as in ONNX, so an op that
writes into a tensor just gives it a new Term, and its former views must not be read again.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn.attention import SDPBackend, sdpa_kernel

from stepgraph._compat.dispatch import TorchDispatchMode, outside_current_mode
from stepgraph._compat.fakes import FakeTensor, blank_fake, enable_python_dispatcher
from stepgraph._compat.overloads import is_mutable, overload_name, parameters
from stepgraph._compat.tracing import decomposition_table
from stepgraph._ir.symbolic import FakeWorld, call_on_fakes
from stepgraph._ir.types import TensorType
from stepgraph._onnx.types import ONNX_CODES

from . import recurrent  # noqa: F401  (it fills RULES)
from .decompositions import DECOMPOSITIONS
from .graph import Graph, Term
from .pointwise import RULES

# The result's type covers these, or they mean nothing in ONNX.
_IGNORED = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
_QUERIES = ("sym_", "is_contiguous", "is_same_size", "is_strides_like", "is_non_overlapping")


@dataclass
class _Traced:
    term: Term
    writes: list[Any] = field(default_factory=list)  # to its memory in torch; views share the list
    seen: int = 0  # how many of those its Term accounts for


class Tracer(TorchDispatchMode):
    def __init__(self, g: Graph, world: FakeWorld) -> None:
        super().__init__()
        self._g, self._world = g, world
        self._types: dict[Any, Any] = {}
        self._decomposing: list[Any] = []

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Composite ops must take their portable routes, not those of the CPU's special kernels."""
        had_mkldnn, torch.backends.mkldnn.enabled = torch.backends.mkldnn.enabled, False  # type: ignore[assignment]
        try:
            with self._world.mode, enable_python_dispatcher(), sdpa_kernel(SDPBackend.MATH), self:
                yield
        finally:
            torch.backends.mkldnn.enabled = had_mkldnn

    def tensor(self, term: Term, type: TensorType) -> Tensor:
        """A fake tensor that stands for `term`."""
        if type.dtype not in ONNX_CODES:
            raise NotImplementedError(f"it computes in {type.dtype}")
        fake = blank_fake(self._world.mode, type.shape_at(self._world.dims), type.dtype)
        fake.traced = _Traced(Term(self._g, term.to(type.dtype).name, type.dtype, type.shape))  # type: ignore[attr-defined]
        return fake

    def term(self, tensor: Tensor) -> Term:
        if not isinstance(tensor, FakeTensor):  # torch.tensor(...) in an op's definition
            return self._g.constant(tensor, tensor.dtype)
        traced: _Traced = tensor.traced  # type: ignore[attr-defined]
        if traced.seen != len(traced.writes):
            raise NotImplementedError(f"{traced.writes[-1]} writes into a tensor through a view")
        return traced.term

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if func.namespace == "prim" or name.startswith(_QUERIES):
            return func(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__") and is_mutable(func):
            return self._in_place(func, args, kwargs)
        result = self._lowered(func, args, kwargs)
        if func.is_view and hasattr(args[0], "traced"):
            for view in result if isinstance(result, list | tuple) else [result]:
                view.traced.writes, view.traced.seen = args[0].traced.writes, args[0].traced.seen
        return result

    def whole(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Apply the rule of a composite op, which torch would otherwise take apart first."""
        with outside_current_mode():
            return self._lowered(func, args, kwargs)

    def _lowered(self, func: Any, args: Any, kwargs: Any) -> Any:
        """The op's results: by its rule, or else by our or torch's decomposition of it."""
        name = func.overloadpacket.__name__
        # Rules go by name, so keep from them the overloads that write, or that reinterpret bits.
        plain = not is_mutable(func) and func is not torch.ops.aten.view.dtype
        known = plain and func.namespace in ("aten", "prims")
        keys = (f"{name}.{overload_name(func)}", name) if known else (f"{func.namespace}.{name}",)
        formal = [p for p in parameters(func)[len(args) :] if not p.kwarg_only]
        given = (*args, *(kwargs.get(p.name, p.default_value) for p in formal))
        options = {
            k: v for k, v in kwargs.items() if k not in _IGNORED.union(p.name for p in formal)
        }
        if rule := next((RULES[key] for key in keys if key in RULES), None):
            out = self._result_types(func, args, kwargs)
            operands, settings = map_aggregate((given, options), self._operand)
            terms = rule(self._g, out, *operands, **settings)
            if terms is not NotImplemented:
                many = isinstance(out, tuple)
                return tuple(map(self.tensor, terms, out)) if many else self.tensor(terms, out)
        own = next((DECOMPOSITIONS[key] for key in keys if key in DECOMPOSITIONS), None)
        result = NotImplemented
        if self._decomposing.count(func) < 2:  # torch defines some pairs of ops by each other
            self._decomposing.append(func)
            with self:
                if own:
                    result = own(*given, **options)
                elif func in decomposition_table:
                    result = decomposition_table[func](*args, **kwargs)
                if result is NotImplemented:
                    result = func.decompose(*args, **kwargs)
            self._decomposing.pop()
        if result is NotImplemented:
            culprit = (
                self._decomposing[-1] if func.namespace == "prims" and self._decomposing else func
            )
            raise NotImplementedError(
                f"ONNX has no equivalent of {culprit.overloadpacket.__name__}"
            )
        return self._fresh(result)

    def _fresh(self, result: Any) -> Any:
        """Autograd needs new tensors, even where a decomposition returns its argument."""
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(map(self._fresh, result))
        if not isinstance(result, Tensor):
            return result
        term = self.term(result)
        return self.tensor(term, TensorType(term.dtype, term.shape))

    def _in_place(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        target, name = args[0], func.overloadpacket.__name__[:-1]
        overload = {"bernoulli_.float": "p"}.get(func.__name__, overload_name(func))
        functional: Any = getattr(getattr(torch.ops.aten, name, None), overload, None)
        result = self._lowered(functional, args, kwargs) if functional else None
        if result is None or self.term(result).rank != target.dim() or functional.is_view:
            raise NotImplementedError(f"ONNX has no equivalent of {func.overloadpacket.__name__}")
        target.traced.writes.append(func)
        target.traced.seen = len(target.traced.writes)
        target.traced.term = self.term(result).to(target.dtype)
        return target

    def _operand(self, argument: Any) -> Any:
        return self.term(argument) if isinstance(argument, Tensor) else self._world.freeze(argument)

    def _result_types(self, func: Any, args: Any, kwargs: Any) -> Any:
        def described(argument: Any) -> Any:
            found = self._operand(argument)
            return TensorType(found.dtype, found.shape) if isinstance(found, Term) else found

        key = (func, repr(map_aggregate((args, kwargs), described)))
        if key not in self._types:
            with self._world.assuming_nothing():
                self._types[key] = self._world.freeze(call_on_fakes(func, args, kwargs))
        return self._types[key]
