"""Whether a text that the model builds decides anything. No hook sees a `str` being compared."""

from __future__ import annotations

import ast
import functools
import inspect
import textwrap
from types import CodeType

_MAKERS = ("str", "repr", "format")
_ASKERS = ("get", "pop", "index", "getattr", "hasattr", "startswith", "endswith")


@functools.cache
def is_tested(code: CodeType, line: int) -> bool:
    """Whether the function compares or looks up a text from that line, or a name that holds it."""
    try:
        lines, first = inspect.getsourcelines(code)
        nodes = list(ast.walk(ast.parse(textwrap.dedent("".join(lines)))))
    except (OSError, SyntaxError):  # typed at a prompt, or a lambda within a longer expression
        return False
    made = (n for n in nodes if isinstance(n, ast.JoinedStr | ast.Call))
    here = (n for n in made if n.lineno <= line - first + 1 <= (n.end_lineno or 0))
    texts = {n for n in here if isinstance(n, ast.JoinedStr) or _called(n) in _MAKERS}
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
