"""Walks an ONNX graph in order: applies the rules, and inlines functions and control flow."""

from __future__ import annotations

import functools
import inspect
import operator
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import torch

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import Info, annotate, info
from stepgraph._onnx.types import ONNX_CODES, from_proto

from . import elementwise, layers, movement, reductions, resize, windows  # noqa: F401  (they fill RULES)
from .recurrent import LONGEST_LOOP
from .table import RULES, Rule
from .values import Builder, Value

aten = torch.ops.aten
# The rules follow the operators' definitions in these opsets.
OLDEST_OPSET, NEWEST_OPSET = 7, 29
MOST_NODES, DEEPEST_NESTING = 200_000, 32


@dataclass(frozen=True)
class _Frame:
    values: MutableMapping[str, Value]
    opset: int
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the function being inlined
    within: tuple[str, ...] = ()  # the nodes whose bodies enclose this one


class _Gated(dict[str, Value]):
    """What one side of an `If` reads from outside. The program computes both sides, and the one
    that is not `taken` may give NaN, so it passes no gradient on."""

    def __init__(self, outer: Mapping[str, Value], taken: Value) -> None:
        self._outer, self._taken = outer, taken

    def __contains__(self, name: object) -> bool:
        return name in self._outer

    def __missing__(self, name: str) -> Value:
        x = self[name] = self._outer[name]
        if x and x.known is None and x.dtype.is_floating_point:
            gated = x.g(aten.where.self, self._taken, x, x.g(aten.detach.default, x))
            self[name] = replace(gated, initial=x.initial)
        return self[name]


def opset_of(holder: Any, otherwise: int = 0) -> int:
    found = (entry.version for entry in holder.opset_import if entry.domain in ("", "ai.onnx"))
    return int(next(found, otherwise))


def has_rule(node: Any, opset: int) -> bool:
    schema = _schema(node.op_type, opset) if node.domain in ("", "ai.onnx") else None
    if schema is None or schema.since_version > NEWEST_OPSET:
        return False
    if opset < OLDEST_OPSET:  # fine, if the operator did not change in between
        return (
            has_rule(node, OLDEST_OPSET)
            and schema.since_version == _schema(node.op_type, OLDEST_OPSET).since_version
        )
    return node.op_type in (*RULES, "If", "Loop", "Scan") or _has_definition(schema)


def _has_definition(schema: Any) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


@functools.lru_cache(maxsize=1024)
def _schema(name: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(name, opset)
    except onnx.defs.SchemaError:
        return None


class Walker:
    def __init__(self, g: Builder, model: Any, file: str) -> None:
        self._g, self._file, self._opset = g, file, opset_of(model)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._visited = 0

    def run(self, nodes: Sequence[Any], values: MutableMapping[str, Value]) -> None:
        """Add the values of the nodes' outputs to `values`."""
        self._nodes(nodes, _Frame(values, self._opset))

    def _nodes(self, nodes: Sequence[Any], frame: _Frame) -> None:
        for node in nodes:
            self._visited += 1
            label = f"{node.op_type} {node.name or next(iter(node.output), '')!r}"
            inner = replace(frame, within=(*frame.within, label))
            try:
                if self._visited > MOST_NODES or len(frame.within) > DEEPEST_NESTING:
                    limits = f"{MOST_NODES} nodes or {DEEPEST_NESTING} levels of nesting"
                    raise NotImplementedError(f"the model has more than {limits}")
                self._node(node, inner)
            except _Refusal:
                raise
            except Exception as error:  # whatever a malformed node provokes in a rule or in torch
                raise _refusal(self._file, inner, error) from error

    def _node(self, node: Any, frame: _Frame) -> None:
        inputs = [_lookup(frame, name) if name else None for name in node.input]
        attributes = {}
        for attribute in node.attribute:
            given = frame.attributes.get(attribute.ref_attr_name, None)
            if given is not None or not attribute.ref_attr_name:
                attributes[attribute.name] = attribute if given is None else given
        if len(frame.within) == 1:
            self._g.info = Info(module=_module(node.name))
        found = self._results(node, inputs, attributes, frame)
        results = [found] if isinstance(found, Value) else list(found)
        if any(node.output[len(results) :]):
            raise NotImplementedError(f"it asks for more than {len(results)} outputs")
        for name, value in zip(node.output, results, strict=False):
            frame.values[name] = value
            if name and len(frame.within) == 1 and value.node and not info(value.node).name:
                annotate(value.node, name=node.op_type.lower())

    def _results(self, node: Any, inputs: list[Any], given: dict[str, Any], frame: _Frame) -> Any:
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._inline(function, inputs, given, frame)
        if not has_rule(node, frame.opset):
            raise NotImplementedError("stepgraph has no rule for this operator")
        schema = _schema(node.op_type, frame.opset)
        if unknown := given.keys() - schema.attributes.keys():
            raise ValueError(f"it has no attribute {min(unknown)!r} in opset {frame.opset}")
        defaults = {
            n: a.default_value for n, a in schema.attributes.items() if a.default_value.type
        }
        control = {"If": self._if, "Loop": self._loop, "Scan": self._scan}.get(node.op_type)
        rule: Any = control or RULES.get(node.op_type)
        options = {name: _plain(attribute) for name, attribute in (defaults | given).items()}
        unknown = _unknown_to(rule, tuple(options)) if rule else []
        changed = [n for n in unknown if n not in defaults or options.pop(n) != _plain(defaults[n])]
        self._g.opset, self._g.outputs = frame.opset, node.output
        if rule and not changed:
            results = rule(frame if control else self._g, *inputs, **options)
            if results is not NotImplemented:
                return results
        if changed and not _has_definition(schema):
            raise NotImplementedError(f"stepgraph does not cover its attribute {changed[0]!r}")
        body = _definition(schema, node, inputs, given, frame.opset)
        return self._inline(body, inputs, defaults | given, frame)

    def _inline(
        self, function: Any, inputs: list[Any], given: dict[str, Any], frame: _Frame
    ) -> Any:
        values: dict[str, Any] = dict.fromkeys(function.input) | dict(
            zip(function.input, inputs, strict=False)
        )
        attributes = {attribute.name: attribute for attribute in function.attribute_proto} | given
        inner = _Frame(values, opset_of(function, frame.opset), attributes, frame.within)
        self._nodes(function.node, inner)
        return [values.get(name) for name in function.output]

    def _subgraph(self, graph: Any, inputs: Sequence[Value], frame: _Frame) -> list[Value]:
        own = {t.name: self._g.constant(from_proto(t)) for t in graph.initializer}
        own |= {formal.name: value for formal, value in zip(graph.input, inputs, strict=True)}
        inner = replace(frame, values=ChainMap(own, frame.values))
        self._nodes(graph.node, inner)
        return [_lookup(inner, output.name) for output in graph.output]

    def _if(self, frame: _Frame, condition: Value, *, then_branch: Any, else_branch: Any) -> Any:
        if condition.known is not None:
            return self._subgraph(then_branch if _is_true(condition) else else_branch, [], frame)
        g, flag, results = self._g, condition.reshape(), []
        flags = flag, g(aten.logical_not.default, flag)
        frames = [replace(frame, values=_Gated(frame.values, taken)) for taken in flags]
        sides = map(self._subgraph, (then_branch, else_branch), ([], []), frames)
        for a, b in zip(*sides, strict=True):
            if a.rank != b.rank or not all(map(g.holds, map(operator.eq, a.shape, b.shape))):
                raise NotImplementedError("the shape of its result depends on data")
            results.append(g(aten.where.self, flag, a, b))
        return results

    def _loop(self, frame: _Frame, trips: Any, going: Any, *state: Value, body: Any) -> Any:
        g, rows = self._g, list[list[Value]]()
        count = g.fixed(trips.number()) if trips else LONGEST_LOOP + 1
        stops, going = going is not None, going or g.constant(torch.tensor(True))
        while len(rows) < count and (not stops or _is_true(going)):
            _check_length(len(rows) + 1)
            index = g.constant(torch.tensor(len(rows)))
            going, *results = self._subgraph(body, [index, going, *state], frame)
            state = tuple(results[: len(state)])
            rows.append(results[len(state) :])
        return [*state, *(g(aten.stack.default, list(c)) for c in zip(*rows, strict=True))]

    def _scan(
        self, frame: _Frame, *inputs: Value, body: Any, num_scan_inputs: int, **layout: Any
    ) -> Any:
        if frame.opset < 9:
            raise NotImplementedError("it is in the batched form of opset 8")

        def laid_out(side: str, values: Sequence[Any]) -> Any:
            axes, backward = (
                layout.get(f"scan_{side}_{name}") or [0] * len(values)
                for name in ("axes", "directions")
            )
            return zip(values, axes, backward, strict=True)

        g, rows = self._g, []
        state, scanned = (
            inputs[:-num_scan_inputs],
            list(laid_out("input", inputs[-num_scan_inputs:])),
        )
        (length,) = {g.fixed(x.shape[axis]) for x, axis, _ in scanned}
        _check_length(length)
        for t in range(length):
            slices = [
                g(aten.select.int, x, axis, -1 - t if back else t) for x, axis, back in scanned
            ]
            results = self._subgraph(body, [*state, *slices], frame)
            state = tuple(results[: len(state)])
            rows.append(results[len(state) :])
        columns = laid_out("output", list(zip(*rows, strict=True)))
        return [
            *state,
            *(g(aten.stack.default, list(c[:: -1 if b else 1]), a) for c, a, b in columns),
        ]


def _check_length(steps: int) -> None:
    if steps > LONGEST_LOOP:
        raise NotImplementedError(f"loops are unrolled, and it has more than {LONGEST_LOOP} steps")


def _is_true(condition: Value) -> bool:
    if condition.known is None:
        raise NotImplementedError(
            "its condition depends on data, and a program's loops are unrolled"
        )
    return bool(condition.number())


def _lookup(frame: _Frame, name: str) -> Value:
    if name not in frame.values:
        raise ValueError(f"it reads {name!r}, which no earlier node gives")
    return frame.values[name]


def _module(name: str) -> str:
    """`encoder.layer.0` for the node `/encoder/layer.0/MatMul`, as PyTorch's exporter names it."""
    return ".".join(name.strip("/").split("/")[:-1])


def _plain(attribute: Any) -> Any:
    def converted(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return from_proto(value)
        return value.decode() if isinstance(value, bytes) else value

    value = onnx.helper.get_attribute_value(attribute)
    return list(map(converted, value)) if isinstance(value, list) else converted(value)


@functools.lru_cache(maxsize=1024)
def _unknown_to(rule: Rule, attributes: tuple[str, ...]) -> list[str]:
    parameters = inspect.signature(rule).parameters.values()
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return []
    known = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
    return [name for name in attributes if name not in known]


def _definition(
    schema: Any, node: Any, inputs: list[Any], given: dict[str, Any], opset: int
) -> Any:
    """The function by which the ONNX standard defines an operator."""

    def nearest(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= opset), default=min(versions))

    if schema.has_function:
        text = schema.get_function_with_opset_version(nearest(schema.function_opset_versions))
        return onnx.FunctionProto.FromString(text)
    call = onnx.helper.make_node(node.op_type, node.input, node.output)
    for name, attribute in given.items():
        call.attribute.append(attribute)
        call.attribute[-1].name = name
    types = [
        onnx.helper.make_tensor_type_proto(
            ONNX_CODES[x.dtype], [n if isinstance(n, int) else None for n in x.shape]
        )
        if x
        else onnx.TypeProto()
        for x in inputs
    ]
    text = schema.get_context_dependent_function_with_opset_version(
        nearest(schema.context_dependent_function_opset_versions),
        call.SerializeToString(),
        [found.SerializeToString() for found in types],
    )
    if not text:
        raise NotImplementedError("ONNX gives no definition of it for these inputs")
    return onnx.FunctionProto.FromString(text)


class _Refusal(StepgraphError):
    """Already says which node is at fault."""


def _refusal(file: str, frame: _Frame, error: Exception) -> StepgraphError:
    path = frame.within if len(frame.within) <= 3 else (frame.within[0], frame.within[-1])
    reason = error.cause if isinstance(error, StepgraphError) else str(error)
    reason = (reason.strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    fix = "check the file with onnx.checker; if it needs certain sizes, give an example"
    if isinstance(error, NotImplementedError):
        fix = "export the model without it, or from PyTorch with sg.export"
    return _Refusal(f"{file}: cannot import {' in '.join(reversed(path))}: {reason}.", fix)
