"""The bridge between our Sizes and torch's symbolic integers and fake tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch.overrides import TorchFunctionMode

from stepgraph._compat import fakes

from .context import Context
from .errors import StepgraphError
from .evaluation import call_op
from .sizes import Size, evaluate
from .types import TensorType

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_INFIX = {
    "FloorDiv": "//", "CleanDiv": "//", "Mod": "%", "PythonMod": "%",
    "IntTrueDiv": "/", "FloatTrueDiv": "/", "Pow": "**", "FloatPow": "**", "PowByNatural": "**",
}  # fmt: skip
_CALLS = {
    "Max": "max", "Min": "min", "Abs": "abs", "ToFloat": "float", "TruncToInt": "int",
    "CeilToInt": "ceil", "ceiling": "ceil", "FloorToInt": "floor", "floor": "floor",
    "RoundToInt": "round", "OpaqueUnaryFn_sqrt": "sqrt",
}  # fmt: skip


def to_size(expression: Any, names: Mapping[Any, str | int]) -> Any:
    """A sympy expression as a plain number or a Size. `names` names or fixes its symbols."""
    renamed = sympy.sympify(expression).xreplace(
        {
            symbol: sympy.Symbol(name, integer=True, positive=True)
            if isinstance(name, str)
            else sympy.Integer(name)
            for symbol, name in names.items()
        }
    )
    size = Size(_text(renamed))
    return size if renamed.free_symbols else size.evaluate({})


def _text(expression: Any) -> str:
    kind = type(expression).__name__
    if expression.is_Symbol or expression.is_Integer or kind in ("BooleanTrue", "BooleanFalse"):
        return str(expression)
    if expression.is_Rational:
        return f"({expression})"
    if expression.is_Float:
        return repr(float(expression))
    if expression.is_Add:
        return " + ".join(map(_text, expression.as_ordered_terms())).replace("+ -", "- ")
    if expression.is_Mul:
        return "*".join(map(_operand, expression.args))
    if expression.is_Relational:
        return f"{_text(expression.lhs)} {expression.rel_op} {_text(expression.rhs)}"
    if kind in _INFIX:
        return _INFIX[kind].join(map(_operand, expression.args))
    if kind in _CALLS:
        return f"{_CALLS[kind]}({', '.join(map(_text, expression.args))})"
    if kind in ("And", "Or"):
        return f" {kind.lower()} ".join(map(_operand, expression.args))
    if kind == "Not":
        return f"not {_operand(expression.args[0])}"
    if kind in ("Identity", "TruncToFloat") and expression.args[0].is_integer:
        return _text(expression.args[0])
    raise StepgraphError(
        f"The size {expression} cannot be written in a program.",
        "fix the dimension that it depends on, by leaving it out of dynamic=",
    )


def _operand(expression: Any) -> str:
    return _text(expression) if expression.is_Atom else f"({_text(expression)})"


_RECURRENT = {
    getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}


def call_on_fakes(op: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
    """Results of the right types. torch would unroll a recurrent op, and so fix its length."""
    if op is torch.ops.aten.max_pool1d.default:  # so would this op
        return torch.ops.aten.max_pool1d_with_indices(*args, **kwargs)[0]
    if op not in _RECURRENT:
        return op(*args, **kwargs)
    x, time = args[0], int(args[8])  # the last argument is batch_first
    states, *last = call_op(op, (x.narrow(time, 0, 1), *args[1:]), {}, Context(x.device))
    return states.expand(*x.shape[:2], -1).contiguous(), *last


class _Shortcuts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_on_fakes(func, args, kwargs or {})


class FakeWorld:
    """Tensors without data, whose sizes are symbols named after a program's dimensions."""

    def __init__(self, dims: Mapping[str, int], symbols: Collection[str]) -> None:
        self.mode = fakes.new_fake_mode()
        self.dims: dict[str, Any] = dict(dims)
        self._names: dict[Any, str | int] = {}
        for name, example in dims.items():
            if name in symbols and example > 1:  # torch treats sizes 0 and 1 as constants
                self.dims[name] = fakes.new_symbol(self.mode, f"dim_{name}", example)
                self._names[fakes.expression_of(self.dims[name])] = name

    @contextmanager
    def assuming_nothing(self) -> Iterator[None]:
        """Run fake ops whose questions about sizes get the example's answer, and are forgotten."""
        with fakes.fake_dispatch(self.mode), fakes.without_guards(self.mode), _Shortcuts():
            yield

    def tensor(self, type: TensorType, device: torch.device | str = "cpu") -> torch.Tensor:
        shape = [evaluate(dim, self.dims) for dim in type.shape]
        with self.mode:
            return torch.empty(shape, dtype=type.dtype, device=device)

    def like(self, real: torch.Tensor) -> torch.Tensor:
        with self.mode:
            return torch.empty_strided(
                real.shape, real.stride(), dtype=real.dtype, device=real.device
            )

    def freeze(self, value: Any) -> Any:
        """The type of a fake value: a TensorType, a tuple of them, or a number."""
        if isinstance(value, torch.Tensor):
            return TensorType(value.dtype, tuple(self.freeze(dim) for dim in value.shape))
        if isinstance(value, SYMBOLIC):
            expression = fakes.expression_of(value)
            if not expression.free_symbols <= self._names.keys():
                raise ValueError("its size depends on the data, and a program's sizes are static")
            return to_size(expression, self._names)
        if isinstance(value, list | tuple):
            return tuple(self.freeze(item) for item in value)
        return value

    def assumptions(self) -> list[Size]:
        """What the code traced or compiled so far takes for granted about the sizes."""
        guards = [to_size(guard, self._names) for guard in fakes.guards_of(self.mode)]
        at_least_two = [Size(f"{name} >= 2") for name in self._names.values()]
        return at_least_two + [guard for guard in dict.fromkeys(guards) if isinstance(guard, Size)]
