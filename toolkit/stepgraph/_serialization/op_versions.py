"""Records the versions of our ops in a document, and runs the upgraders on those that are old."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from torch.fx.node import map_aggregate

from stepgraph._ir.op import OPS, Op
from stepgraph._ir.records import Ref
from stepgraph._ir.upgraders import UPGRADERS

from .codecs import TEXT, Invalid, integer, mapping, within
from .literals import LITERAL
from .migrations import bodies

_FIELD, _OURS = "op_versions", "stepgraph."
_VERSIONS = mapping(TEXT, integer(1))


def with_op_versions(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 goes without saying."""
    used = {_own_name(node) for body in bodies(document) for node in body["graph"]}
    later = {
        name: op.version for name, op in sorted(OPS.items()) if name in used and op.version > 1
    }
    return {**document, _FIELD: later} if later else document


def upgraded(stored: Any) -> Any:
    """The document with every op at its current version, which it therefore does not state."""
    if not isinstance(stored, dict):
        return stored  # the schema says what is wrong with it
    versions = within(_FIELD, _VERSIONS.read, stored.get(_FIELD, {}))
    for name, version in versions.items():
        if name in OPS and version > OPS[name].version:
            cause = f"it has version {version} of the op {name!r}, which is too new"
            raise Invalid(cause, f"upgrade {OPS[name].library or 'stepgraph'}")
    document = {key: value for key, value in stored.items() if key != _FIELD}
    for key, body in document.items():
        nodes = body.get("graph") if isinstance(body, dict) else None
        if isinstance(nodes, list) and any(_is_old(node, versions) for node in nodes):
            document[key] = {**body, "graph": _upgraded_graph(nodes, versions)}
    return document


def _own_name(node: Any) -> str:
    op = node.get("op") if isinstance(node, dict) else None
    return op.removeprefix(_OURS) if isinstance(op, str) and op.startswith(_OURS) else ""


def _is_old(node: Any, versions: Mapping[str, int]) -> bool:
    name = _own_name(node)
    return (name, versions.get(name, 1)) in UPGRADERS


def _upgraded_graph(nodes: list[Any], versions: Mapping[str, int]) -> list[Any]:
    graph: list[Any] = []
    moved: list[Ref] = []  # where the value of each old node now is

    def add(op: str, version: int, args: Any, kwargs: Any, info: dict[str, Any]) -> Ref:
        if upgrade := UPGRADERS.get((_own_name({"op": op}), version)):
            first = len(graph)

            def emit(target: Any, /, *args: Any, **kwargs: Any) -> Ref:
                called = _stored_name(target)
                at = version + 1 if called == op else getattr(target, "version", 1)
                return add(called, at, args, kwargs, info)

            result: Ref = upgrade(emit, *args, **kwargs)
            for index in range(first, len(graph)):
                if index != result.index:  # a name and a site belong to one node
                    graph[index]["info"] = {k: info[k] for k in info if k not in ("name", "site")}
            return result
        written = {key: LITERAL.write(value) for key, value in kwargs.items()}
        graph.append({"op": op, "args": LITERAL.write(list(args)), "kwargs": written, "info": info})
        return Ref(len(graph) - 1)

    def read(stored: Any) -> Any:
        value = LITERAL.read(stored)
        return map_aggregate(value, lambda x: moved[x.index] if isinstance(x, Ref) else x)

    def carry_over(node: Any) -> Ref:
        try:
            kwargs = {key: read(value) for key, value in node.get("kwargs", {}).items()}
            args = [read(value) for value in node.get("args", [])]
            version = versions.get(_own_name(node), 1)
            return add(node["op"], version, args, kwargs, node.get("info", {}))
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise Invalid(f"a node is malformed ({type(error).__name__}: {error})") from error

    for index, node in enumerate(nodes):
        moved.append(within(index, carry_over, node))
    return graph


def _stored_name(target: Any) -> str:
    if isinstance(target, Op):
        return _OURS + target.name
    return "getitem" if target is operator.getitem else str(target)
