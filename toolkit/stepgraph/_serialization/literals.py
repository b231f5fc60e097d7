"""The arguments of ops, as JSON. What JSON has no form for is an object with one key, its kind."""

from __future__ import annotations

import ast
import math
from typing import Any

import torch

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.records import Ref
from stepgraph._ir.sizes import Size

from .codecs import TEXT, Codec, Invalid, choice, expected, integer, plain, shown

MAX_NESTING = 8
MAX_SIZE_LENGTH = 1000
MAX_SIZE_DEGREE = 64


def _of_torch(what: str, names: str) -> Codec:
    return choice(what, {name: getattr(torch, name) for name in names.split()})


DTYPE = _of_torch(
    "dtype",
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 "
    "complex64 complex128 float8_e4m3fn float8_e5m2",
)
_NOT_FINITE = plain("'inf', '-inf' or 'nan'", lambda x: x in ("inf", "-inf", "nan"))
_FINITE = plain("a finite number", lambda x: type(x) is float and math.isfinite(x))
_INTEGER = integer(-(2**63), 2**64 - 1)
FLOAT = Codec(
    lambda x: float(x) if math.isfinite(x) else repr(float(x)),
    lambda x: float(_NOT_FINITE.read(x)) if type(x) is str else _FINITE.read(x),
)


def _size(text: Any) -> Size:
    """Parsed, never evaluated by Python, and bounded so that its value is quick to work out."""
    if len(TEXT.read(text)) > MAX_SIZE_LENGTH:
        raise Invalid(f"a size is longer than the limit of {MAX_SIZE_LENGTH} characters")
    try:
        degree = _degree(ast.parse(text, mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError, StepgraphError):
        expected("a size", text)
    if degree > MAX_SIZE_DEGREE:
        raise Invalid(f"the size {shown(text)} has more than {MAX_SIZE_DEGREE} factors")
    return Size(text)


def _degree(tree: ast.AST) -> float:
    match tree:
        case ast.BinOp(left, ast.Pow(), ast.Constant(int() | float() as exponent)):
            return _degree(left) * min(max(exponent, 1), MAX_SIZE_DEGREE + 1)
        case ast.BinOp(left, ast.Pow(), right):
            return _degree(left) * 16 + _degree(right)  # sizes refuse any higher exponent
        case ast.BinOp(left, ast.Mult(), right):
            return _degree(left) + _degree(right)
    return max(map(_degree, ast.iter_child_nodes(tree)), default=1)


SIZE = Codec(lambda size: size.text, _size)
DIM = Codec(
    lambda dim: dim.text if isinstance(dim, Size) else integer().write(dim),
    lambda dim: _size(dim) if type(dim) is str else integer().read(dim),
)


def _complex(parts: Any) -> complex:
    if type(parts) is not list or len(parts) != 2:
        expected("a pair of numbers", parts)
    return complex(*map(FLOAT.read, parts))


_FORMATS = "contiguous_format preserve_format channels_last channels_last_3d"
_TAGGED: dict[str, tuple[type, Codec]] = {
    "node": (Ref, Codec(lambda ref: ref.index, lambda index: Ref(integer().read(index)))),
    "size": (Size, SIZE),
    "dtype": (torch.dtype, DTYPE),
    "memory_format": (torch.memory_format, _of_torch("memory format", _FORMATS)),
    "layout": (torch.layout, _of_torch("layout", "strided")),
    "float": (float, FLOAT),
    "complex": (complex, Codec(lambda z: [FLOAT.write(z.real), FLOAT.write(z.imag)], _complex)),
}


def _write(value: Any) -> Any:
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        items = [_write(item) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    for tag, (kind, codec) in _TAGGED.items():
        if isinstance(value, kind):
            return {tag: codec.write(value)}
    raise Invalid(f"the format has no place for an argument of type {type(value).__name__}")


def _read(stored: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise Invalid(f"an argument is nested deeper than the limit of {MAX_NESTING}")
    match stored:
        case None | bool():
            return stored
        case int() | float() | str():
            return {int: _INTEGER, float: _FINITE, str: TEXT}[type(stored)].read(stored)
        case list():
            return [_read(item, depth + 1) for item in stored]
        case {"tuple": list() as items} if len(stored) == 1:
            return tuple(_read(item, depth + 1) for item in items)
        case dict() if len(stored) == 1 and (tag := next(iter(stored))) in _TAGGED:
            return _TAGGED[tag][1].read(stored[tag])
    expected("an argument", stored)


LITERAL = Codec(_write, _read)
