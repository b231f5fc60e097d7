"""Python's arithmetic on the scalars that `item` gives, where torch's would differ."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepgraph._frontend.tracer.branches import on_example, without_value
from stepgraph._frontend.tracer.fakes import as_number, is_number

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

_NO_INTEGER = "a power of two integers is no longer one of 64 bits; make its base a float, as 2.0"


def power(recorder: Recorder, base: Any, exponent: Any) -> Tensor:
    """Of two ints, Python's is a float if the exponent is negative, and torch's is then 0."""
    operands = [_as_tensor(base), _as_tensor(exponent)]
    wide = torch.pow(*(x.double() for x in operands))
    if any(x.is_floating_point() for x in operands) or _is_negative(recorder, exponent):
        is_double = any(is_number(x) and x.dtype == torch.float64 for x in (base, exponent))
        return as_number(wide if is_double else wide.float())
    with recorder.selections.rewriting():
        recorder.selections.require((operands[1] >= 0) & (wide.abs() < 2.0**63), _NO_INTEGER)
    return as_number(torch.pow(*operands))


def _as_tensor(number: Any) -> Tensor:
    if isinstance(number, Tensor):
        return number
    is_float = isinstance(number, float | torch.SymFloat)
    return torch.scalar_tensor(number, dtype=torch.float64 if is_float else torch.int64)


def _is_negative(recorder: Recorder, exponent: Any) -> bool:
    """A program has one dtype for it, so `-n` counts as negative even where the example's is 0."""
    if not isinstance(exponent, Tensor):
        return bool(exponent < 0)
    with recorder.working():
        node = recorder.read(exponent)
        if node.target is torch.ops.aten.neg.default or without_value(recorder, node):
            return node.target is torch.ops.aten.neg.default
        return int(on_example(recorder, node)) < 0


def rounded(number: Any, ndigits: Any = None) -> Any:
    """`round`"""
    if not is_number(number):
        return round(number, ndigits)
    result = number.double().round(decimals=ndigits or 0)
    return as_number(result.long() if ndigits is None else result.to(number.dtype))


def quotient_and_remainder(x: Any, y: Any, /) -> Any:
    """`divmod`"""
    return (x // y, x % y) if is_number(x) or is_number(y) else divmod(x, y)
