"""The scalars that `item` gives, which compute as Python's numbers do and not as tensors.

Each is a bool, an int64 or a float64 tensor, until it meets a tensor of the model's.
"""

from __future__ import annotations

import functools
import operator
from traceback import walk_stack
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from stepgraph._frontend.tracer.branches import on_example, without_value
from stepgraph._frontend.tracer.fakes import as_number, is_number, map_tensors, tensors_in
from stepgraph._frontend.tracer.python.source import file_of, is_users, refusal
from stepgraph._frontend.tracer.python.texts import is_tested
from stepgraph._ir.symbolic import SYMBOLIC

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

_COMPARISONS = "lt", "le", "gt", "ge", "eq", "ne"
_LOGIC = "and", "or", "xor"
_ARITHMETIC = "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift"
_UNARY = "neg", "pos", "abs", "invert"
_TORCHS = {"div": "truediv", "remainder": "mod", "positive": "pos", "bitwise_not": "invert"}
# By the name that a torch function mode sees: the operator, and whether it is reflected.
_OPERATORS = {
    spelled.format(given): (name, spelled.startswith("__r"))
    for spelled in ("__r{}__", "__i{}__", "__{}__", "{}_", "{}")
    for given, name in (
        {name: name for name in (*_COMPARISONS, *_LOGIC, *_ARITHMETIC, *_UNARY)} | _TORCHS
    ).items()
}
_NO_INTEGER = "its result is no longer an integer of 64 bits; make an operand a float, as 2.0"


def of_item(x: Tensor) -> Tensor:
    wide = torch.complex128 if x.is_complex() else torch.float64
    wide = wide if x.is_complex() or x.is_floating_point() else torch.int64
    return as_number(x.detach().reshape(()).to(wide, copy=True))


def operate(recorder: Recorder, method: str, args: Any, kwargs: Any) -> Tensor | None:
    """The result of one of Python's operators on a number; None for any other call."""
    if method == "round" and is_number(x := args[0]):
        result = _nearest(x.double(), kwargs.get("decimals", 0))
        return as_number(result.to(x.dtype if kwargs else torch.int64))
    name, is_reflected = _OPERATORS.get(method, ("", False))
    plain = (is_number(x) or isinstance(x, (int, float, *SYMBOLIC)) for x in args)
    if not (name and len(args) == 2 - (name in _UNARY) and is_number(args[0])):
        return None
    given, function = args[::-1] if is_reflected else args, getattr(operator, f"__{name}__")
    if not all(plain):  # a number's `*=` makes a new value, which may be a whole tensor
        return function(*beside_tensors(given, {})[0]) if isinstance(args[1], Tensor) else None
    operands = list(map(_as_tensor, given))
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in operands))
    if name == "truediv" or (name == "pow" and _is_negative(recorder, given[1])):
        dtype = torch.promote_types(dtype, torch.float64)
    elif name not in _LOGIC:
        dtype = torch.promote_types(dtype, torch.int64)  # True + True is 2
    operands = [x.to(dtype) for x in operands]
    if name in ("floordiv", "mod") and dtype.is_floating_point:
        return as_number(_divided(*operands)[name == "mod"])
    if name in ("mul", "pow", "lshift") and dtype == torch.int64:
        _require_an_integer(recorder, name, *operands)
    # A loop over experts is recognized by its literals, as in `count == 0`.
    pairs = zip(given, operands, strict=True)
    literals = (int, torch.SymInt) if dtype == torch.int64 else ()
    return as_number(function(*(x if type(x) in literals else y for x, y in pairs)))


def beside_tensors(args: Any, kwargs: Any) -> Any:
    """The arguments of a call of torch's, in which a Python float would not widen the result."""
    tensors = tensors_in((args, kwargs))
    if any(x.dtype == torch.float64 and not is_number(x) for x in tensors):
        return args, kwargs

    def narrowed(x: Tensor) -> Tensor:
        return as_number(x.float()) if is_number(x) and x.dtype == torch.float64 else x

    return map_tensors(narrowed, (args, kwargs)) if any(map(is_number, tensors)) else (args, kwargs)


def _as_tensor(number: Any) -> Tensor:
    if isinstance(number, Tensor):
        return number
    if isinstance(number, bool | torch.SymBool):
        return torch.scalar_tensor(number, dtype=torch.bool)
    is_float = isinstance(number, float | torch.SymFloat)
    return torch.scalar_tensor(number, dtype=torch.float64 if is_float else torch.int64)


def _is_negative(recorder: Recorder, exponent: Any) -> bool:
    """A program has one dtype for a power, so `-n` counts even where the example's is 0."""
    if _as_tensor(exponent).dtype != torch.int64:
        return False
    if not isinstance(exponent, Tensor):
        return bool(exponent < 0)
    with recorder.working():
        node = recorder.read(exponent)
        sources = node, *node.all_input_nodes  # as in `-n // 2`
        if any(source.target is torch.ops.aten.neg.default for source in sources):
            return True
        return not without_value(recorder, node) and int(on_example(recorder, node)) < 0


def _require_an_integer(recorder: Recorder, name: str, x: Tensor, y: Tensor) -> None:
    """Python's ints never wrap, and its power with a negative exponent is a float."""
    a, b = x.double(), y.double()
    fits = (a * b if name == "mul" else a**b if name == "pow" else a * 2**b).abs() < 2.0**63
    with recorder.selections.rewriting():
        recorder.selections.require(fits if name == "mul" else fits & (y >= 0), _NO_INTEGER)


def _divided(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """From the exact remainder: `1 // 0.1` is 9, though `1 / 0.1` rounds to 10."""
    rest = torch.fmod(x, y)
    rest = torch.where((rest != 0) & ((rest < 0) != (y < 0)), rest + y, rest)
    return ((x - rest) / y).round(), rest


def rounded(number: Any, ndigits: Any = None) -> Any:
    """`round`"""
    if not is_number(number):
        return round(number, ndigits)
    return torch.round(number, decimals=ndigits) if ndigits is not None else torch.round(number)


def _nearest(x: Tensor, digits: int) -> Tensor:
    """A product may round to a tie that is none: 0.15 is a little less, so Python gives 0.1."""
    if digits <= 0:
        return (x / 10.0**-digits).round() * 10.0**-digits
    scale, high = 10.0**digits, x.float().double()
    scaled = x * scale
    lost = (high * scale - scaled) + (x - high) * scale
    is_false_tie = (scaled - scaled.floor() == 0.5) & (lost != 0)
    return torch.where(is_false_tie, scaled.floor() + (lost > 0), scaled.round()) / scale


def quotient_and_remainder(x: Any, y: Any, /) -> Any:
    """`divmod`"""
    return (x // y, x % y) if is_number(x) or is_number(y) else divmod(x, y)


def refuse_as_key() -> NoReturn:
    raise refusal(
        "looks up a number that comes from data, or its text, and a program has no keys",
        "compare the number with == or `in` a tuple, or index a tensor with it",
    )


def text_in(frame: FrameType) -> str:
    """What a number prints as. It is known only in a run, so nothing may depend on it."""
    asker = next((each for each, _ in walk_stack(frame) if is_users(file_of(each))), frame)
    if is_tested(asker.f_code, asker.f_lasti):
        refuse_as_key()
    return "?"
