"""A program as text. Two programs with the same text compute the same thing from the same state."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from .body import ASSIGNMENTS, Body, Table, in_update, table_of
from .builtin import grad
from .errors import listing
from .nodes import grad_parts, info, is_computation, is_item, items, value_type
from .op import op_name
from .state.variables import SKIPPED, Kind, Variable
from .types import dtype_name

_WIDTH = 100


def program_text(body: Body, *, comments: bool = True) -> str:
    printer = _Printer(body, comments)
    checked = [f"# {body.checked}"] if comments and body.checked else []
    if comments and (missing := body.missing()):
        checked.append(f"# without values: {listing(missing, 3)}")
    return "\n".join([*printer.declarations(), *printer.blocks(), *checked])


class Names:
    """Gives each node a name of its own when it is first printed, and spells calls with those."""

    def __init__(self, given: Mapping[str, Node], taken: Iterable[str] = ()) -> None:
        self._names = {node: name for name, node in given.items()}
        self._taken = Counter({*given, *taken})

    def reserve(self, node: Node, name: str) -> None:
        if node not in self._names:
            self._names[node] = self._unique(name)

    def of(self, node: Node) -> str:
        if node not in self._names:
            if isinstance(value_type(node), tuple) and items(node):
                return self.of(items(node)[min(items(node))])
            producer: Any = node.args[0] if is_item(node) else node
            self.reserve(node, info(node).name or op_name(producer.target))
        return self._names[node]

    def typed(self, node: Node) -> str:
        return f"{self.of(node)}: {value_type(node)}"

    def results(self, node: Node) -> str:
        if not isinstance(value_type(node), tuple):
            return self.typed(node)
        picked = items(node)
        count = max(picked, default=0) + 1
        return ", ".join(self.typed(picked[i]) if i in picked else "_" for i in range(count))

    def arguments(self, node: Node, args: Sequence[Any] | None = None) -> str:
        """The node's keywords, after `args` or else its own."""
        keywords = [f"{key}={self.argument(value)}" for key, value in node.kwargs.items()]
        return ", ".join([*map(self.argument, node.args if args is None else args), *keywords])

    def argument(self, argument: Any) -> str:
        if isinstance(argument, Node):
            return self.of(argument)
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self.argument, argument))}]"
        if isinstance(argument, torch.dtype):
            return dtype_name(argument)
        return repr(argument).removeprefix("torch.")

    def bindings(self, values: Mapping[str, Node]) -> list[str]:
        return [n if self.of(v) == n else f"{n} = {self.of(v)}" for n, v in values.items()]

    def _unique(self, name: str) -> str:
        unique = name
        while unique in self._taken:
            unique = f"{name}.{self._taken[name]}"
            self._taken[name] += 1
        self._taken[unique] += 1
        return unique


class _Printer:
    def __init__(self, body: Body, comments: bool) -> None:
        self._body, self._comments = body, comments
        self._names = Names(body.placeholders(), [*body.feeds, *body.variables, *body.buffers])
        for name, node in body.table(Table.OUTPUTS).items():
            self._names.reserve(node, name)

    def declarations(self) -> list[str]:
        body = self._body
        lines = wrapped("feed", [f"{name}: {type}" for name, type in body.feeds.items()])
        lines += wrapped("where", [str(condition) for condition in body.conditions])
        lines += wrapped("mesh", [f"{axis}={size}" for axis, size in body.axes.items()])
        lines += wrapped("memory", [f"{body.budget.nbytes:,} bytes"] if body.budget else [])
        for kind in Kind:
            found = [variable for variable in body.variables.values() if variable.kind is kind]
            lines += wrapped(kind.value, [_declaration(variable) for variable in found])
        for buffer in body.buffers.values():
            sharded = f" {buffer.placements}" if buffer.placements else ""
            encoded = f" as {buffer.encoding}" if buffer.encoding else ""
            first, *rest = buffer.members
            head = f"{buffer.name}: {body.input_type(buffer.name)}{encoded}{sharded} holds {first}"
            lines += wrapped("flat", [head, *rest])
        return lines

    def blocks(self) -> list[str]:
        step: list[str] = []
        update: list[str] = []
        for node in self._body.graph.nodes:
            if is_computation(node):
                (update if in_update(node) else step).append(self._statement(node))
            elif (table := table_of(node)) is Table.CHECKS:
                step.append(f"  check {self._names.argument(node.args[0])}, {node.args[2]!r}")
            elif table is Table.SIZES:
                step.append(f"  size {node.args[2]} >= count({self._names.argument(node.args[0])})")
            elif table in ASSIGNMENTS:
                guard = f" unless {SKIPPED}" if table is Table.UPDATES else ""
                line = f"  {node.args[2]} <- {self._names.argument(node.args[0])}{guard}"
                (step if table is Table.WRITES else update).append(line)
        outputs = self._names.bindings(self._body.table(Table.OUTPUTS))
        if update:
            update.insert(0, f"update every {self._body.every}:")
        return ["step:", *step, *update, *wrapped("fetch", outputs)]

    def _statement(self, node: Node) -> str:
        left = self._names.results(node)
        if node.target is grad:
            forward, cotangents, _ = grad_parts(node)
            given = self._names.arguments(node, cotangents)
            call = f"grad[{self._names.of(forward)}]({given})"
        else:
            call = f"{op_name(node.target)}({self._names.arguments(node)})"
        about = info(node)
        comment = " ".join(filter(None, (about.module, os.path.basename(about.source))))
        return f"  {left} = {call}" + (f"  # {comment}" if comment and self._comments else "")


def _declaration(variable: Variable) -> str:
    words = [f"{variable.name}: {variable.type}"]
    if variable.kind is Kind.PARAMETER and not variable.trainable:
        words.append("frozen")
    if variable.quantization:
        words.append(f"held as {variable.graph_name}")
    if variable.placements:
        words.append(str(variable.placements))
    if variable.order:
        words.append(f"order({','.join(map(str, variable.order))})")
    return " ".join(words)


def wrapped(keyword: str, entries: list[str]) -> list[str]:
    lines: list[str] = []
    for entry in entries:
        if lines and len(lines[-1]) + len(entry) + 2 <= _WIDTH:
            lines[-1] += f", {entry}"
        else:
            lines.append(f"{'' if lines else keyword:<6} {entry}")
    return lines
