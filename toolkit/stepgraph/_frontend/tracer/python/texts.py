"""Whether a text that the model builds decides anything. No hook sees a `str` being compared."""

from __future__ import annotations

import ast
import functools
import inspect
from types import CodeType
from typing import Any

_SCOPES = (ast.FunctionDef, ast.Lambda)
_MAKERS = ("str", "repr", "format")
_ASKERS = ("get", "pop", "index", "getattr", "hasattr", "startswith", "endswith")


@functools.cache
def is_tested(code: CodeType, offset: int) -> bool:
    """Whether the function compares or looks up the text that it builds at this instruction, or a
    name that holds it."""
    try:
        module = ast.parse("".join(inspect.findsource(code)[0]))
    except (OSError, SyntaxError):  # it was typed at a prompt, or its file has changed
        return False
    line, end_line, column, end_column = (n or 0 for n in list(code.co_positions())[offset // 2])
    start, end = (line, column), (end_line, end_column)

    def is_around(node: Any) -> bool:
        first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
        return bool(first <= start and end <= last)

    scopes = [n for n in ast.walk(module) if isinstance(n, _SCOPES) and is_around(n)]
    nodes = list(ast.walk(scopes[-1] if scopes else module))
    made = (n for n in nodes if isinstance(n, ast.JoinedStr) or _called(n) in _MAKERS)
    texts = set(filter(is_around, made))
    assigned = (n for n in nodes if isinstance(n, ast.Assign) and n.value in texts)
    names = {target.id for n in assigned for target in n.targets if isinstance(target, ast.Name)}
    asked = (part for node in nodes for operand in _asked(node) for part in ast.walk(operand))
    return any(x in texts or (isinstance(x, ast.Name) and x.id in names) for x in asked)


def _called(call: ast.AST) -> str:
    function = getattr(call, "func", None)
    return str(getattr(function, "id", "") or getattr(function, "attr", ""))


def _asked(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.Compare):
        return [node.left, *node.comparators]
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Load):
        return [node.slice]
    if isinstance(node, ast.Call) and _called(node) in _ASKERS:
        return [node.func, *node.args[: 2 if isinstance(node.func, ast.Name) else 1]]
    return []
