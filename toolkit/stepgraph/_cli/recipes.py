"""Lists of passes as text: `Amp('fp16'), Backward(), Lamb(lr=1e-3)`.

The text is spelled as in Python and parsed, never evaluated. It can make built-in passes and plain
values, and nothing else. Commas between passes are optional, so one pass a line works too.
"""

from __future__ import annotations

import ast
import io
import json
import operator
import re
import tokenize
import warnings
from pathlib import Path
from typing import Any, NoReturn

from stepgraph._ir.errors import StepgraphError
from stepgraph._rewrite.passes import Pass
from stepgraph._serialization.files import first_bytes
from stepgraph.passes._calls import call_form

from . import catalog

MAX_BYTES = 256 << 10
MAX_NESTING = 16

_EXAMPLE = "write passes as in Python: Amp('fp16'), Backward(), Lamb(lr=1e-3)"
_COLORS = re.compile(r"\x1b\[[0-9;]*m")  # left by a copy from a terminal
_MODULES = ("P", "passes", "sg.passes", "stepgraph.passes")
_ARITHMETIC: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
# What word processors, web pages and other systems' editors put in place of plain characters.
_PLAIN = str.maketrans(
    {"\xa0": " ", "\u202f": " ", "\u2212": "-", "\r": "\n"}
    | dict.fromkeys("\u2018\u2019", "'")
    | dict.fromkeys("\u201c\u201d", '"')
    | dict.fromkeys("\ufeff\u200b\x1a", "")
)


def read(path: Path) -> list[Pass]:
    data = first_bytes(path, MAX_BYTES + 1)
    _check_length(len(data), str(path))
    # Bytes of an older encoding do no harm in a comment, and elsewhere match no name.
    return parse(data.decode(json.detect_encoding(data), "replace"), str(path))


def parse(text: str, origin: str) -> list[Pass]:
    """`origin` names the text in messages."""
    _check_length(len(text), origin)
    if "\0" in text:
        raise StepgraphError(f"{origin} is not text.", "save it as UTF-8")
    text = text.encode(errors="replace").decode().replace("\r\n", "\n").translate(_PLAIN)
    recipe = _Recipe(_COLORS.sub("", text), origin)
    if not (found := recipe.passes(recipe.tree())):
        raise StepgraphError(f"{origin} names no pass.", _EXAMPLE)
    return found


def _check_length(length: int, origin: str) -> None:
    if length > MAX_BYTES:
        cause = f"{origin} is longer than the limit for a recipe, {MAX_BYTES >> 10} KiB."
        raise StepgraphError(cause, "choose parameters by patterns, such as '*.bias'")


class _Located(StepgraphError):
    """It already says where in the text the trouble is."""


class _Recipe:
    def __init__(self, text: str, origin: str) -> None:
        self._origin, self._lines = origin, text.split("\n")

    def tree(self) -> ast.expr:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return ast.parse(self._as_list(), mode="eval").body
        except SyntaxError as error:
            self._refuse(error.lineno, f"This cannot be parsed: {error.msg}.", _EXAMPLE)
        except tokenize.TokenError as error:
            reason, (line, _) = error.args
            self._refuse(line, f"This cannot be parsed: {reason.partition(' (')[0]}.", _EXAMPLE)
        except (RecursionError, MemoryError, ValueError):
            self._refuse(None, "This is too long an expression.", _EXAMPLE)

    def _as_list(self) -> str:
        """The text in brackets, where indentation means nothing, with the commas filled in."""
        lines = [f"[{self._lines[0]}", *self._lines[1:], "]"]
        opened: list[tuple[tokenize.TokenInfo, bool]] = []  # each bracket, and if it is a call's
        edits: list[tuple[int, int, int]] = []
        ends_value = False
        for token in tokenize.generate_tokens(io.StringIO("\n".join(lines)).readline):
            if token.type in (tokenize.NL, tokenize.COMMENT):
                continue
            between_passes = not any(is_call for _, is_call in opened)
            if token.start[0] == len(lines):
                if len(opened) > 1:
                    bracket = opened[-1][0]
                    self._refuse(
                        bracket.start[0], f"{bracket.string!r} is never closed.", "close it"
                    )
                break
            if token.string in ("(", "[", "{"):
                opened.append((token, ends_value))
                if len(opened) > MAX_NESTING:
                    cause = f"Brackets are nested deeper than the limit of {MAX_NESTING}."
                    self._refuse(token.start[0], cause, _EXAMPLE)
            elif token.string in (")", "]", "}"):
                if len(opened) == 1:
                    self._refuse(token.start[0], f"{token.string!r} closes nothing.", "remove it")
                opened.pop()
            elif between_passes and token.string == ";":
                edits.append((*token.start, 1))
            elif between_passes and ends_value and (_is_name(token) or token.string == "*"):
                edits.append((*token.start, 0))
            ends_value = token.string in (")", "]") or _is_name(token)
        for row, column, replaced in reversed(edits):
            lines[row - 1] = f"{lines[row - 1][:column]},{lines[row - 1][column + replaced :]}"
        return "\n".join(lines)

    def passes(self, tree: ast.expr) -> list[Pass]:
        match tree:
            case ast.List(items) | ast.Tuple(items):
                return [found for item in items for found in self.passes(item)]
            case ast.Starred(inner):
                return self.passes(inner)
            case ast.Call() | ast.Name() | ast.Attribute():
                made = self._make(tree)
                return made if isinstance(made, list) else [made]
        self._refuse(tree.lineno, "This is not a pass.", _EXAMPLE)

    def _make(self, tree: ast.expr) -> Any:
        call = tree if isinstance(tree, ast.Call) else ast.Call(tree, [], [])
        try:
            maker = catalog.find(name := self._name(call.func))
            arguments, options = list(map(self._value, call.args)), self._options(call)
            try:
                return maker(*arguments, **options)
            except StepgraphError:
                raise
            except (TypeError, ValueError, OverflowError) as error:
                cause = f"{name} cannot be made like this: {error}."
                raise StepgraphError(cause, f"write {call_form(maker)}") from None
        except _Located:
            raise
        except StepgraphError as error:
            self._refuse(tree.lineno, error.cause, error.fix)

    def _name(self, tree: ast.expr) -> str:
        match tree:
            case ast.Name(name):
                return name
            case ast.Attribute(ast.Name() | ast.Attribute(ast.Name()) as module, name):
                if ast.unparse(module) in _MODULES:
                    return name
        self._refuse(tree.lineno, "Only passes can be called.", _EXAMPLE)

    def _options(self, call: ast.Call) -> dict[str, Any]:
        options = {}
        for keyword in call.keywords:
            if keyword.arg is None or keyword.arg in options:
                self._refuse(keyword.lineno, "Each option must be named, and once.", _EXAMPLE)
            options[keyword.arg] = self._value(keyword.value)
        return options

    def _value(self, tree: ast.expr) -> Any:
        match tree:
            case ast.Constant(None | bool() | str() as value):
                return value
            case ast.List(items) | ast.Set(items):
                return list(map(self._value, items))
            case ast.Tuple(items):
                return tuple(map(self._value, items))
            case ast.Dict(keys, values):
                names = [key and self._value(key) for key in keys]
                if all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
                    return dict(zip(names, map(self._value, values), strict=True))
                self._refuse(tree.lineno, "A dict's keys must be different strings.", _EXAMPLE)
            case ast.Call(ast.Name("dict"), []):
                return self._options(tree)
            case ast.Call():
                return self._make(tree)
            case ast.Name(name):
                fix = (
                    f"put text in quotes, and all of --passes in the other kind: \"Pass('{name}')\""
                )
                if name.capitalize() in ("True", "False", "None"):
                    fix = f"write {name.capitalize()}"
                self._refuse(tree.lineno, f"{name} is not a value.", fix)
        return self._number(tree, 0)

    def _number(self, tree: ast.expr, depth: int) -> Any:
        """Such as `2**16` or `1/3`. The bounds keep the arithmetic small."""
        value: Any = None
        match tree:
            case ast.Constant(int() | float() as number):
                value = number
            case ast.UnaryOp(ast.USub() | ast.UAdd() as op, operand) if depth < MAX_NESTING:
                value = self._number(operand, depth + 1) * (-1 if isinstance(op, ast.USub) else 1)
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC and depth < MAX_NESTING:
                a, b = self._number(left, depth + 1), self._number(right, depth + 1)
                try:
                    value = _ARITHMETIC[type(op)](float(a), float(b))
                    value = _ARITHMETIC[type(op)](a, b) if 1 < abs(value) < 2**63 else value
                except ArithmeticError:
                    value = None
        if type(value) not in (int, float) or not abs(value) < (
            2**63 if type(value) is int else 1e308
        ):
            fix = "use finite numbers, strings, True, False, None, lists and dicts"
            self._refuse(tree.lineno, "This is not a value that an option can have.", fix)
        return value

    def _refuse(self, line: int | None, cause: str, fix: str) -> NoReturn:
        if line is None:
            raise _Located(f"{self._origin}: {cause}", fix) from None
        line = max(1, min(line, len(self._lines)))
        where = f"{self._origin}, line {line}" if len(self._lines) > 1 else self._origin
        quoted = "".join(c if c.isprintable() else " " for c in self._lines[line - 1].strip()[:96])
        raise _Located(f"{where}: {cause}\n    {quoted}", fix) from None


def _is_name(token: tokenize.TokenInfo) -> bool:
    return token.type == tokenize.NAME
