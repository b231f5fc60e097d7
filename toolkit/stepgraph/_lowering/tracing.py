"""Expands each op of a schedule into the low-level ops of its forward and of its backward.

An op is traced once for each signature, and that trace is then copied, so a model's repeated
layers cost one layer. What the backward reads of the forward are ordinary values of the graph.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from stepgraph._compat.faults.batch_norm import TRAINING_NORMS
from stepgraph._compat.faults.interpolation import interpolate_as_in_eager, is_interpolation
from stepgraph._compat.tracing import Recording, record
from stepgraph._ir.builtin import grad
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.evaluation import call, resolve
from stepgraph._ir.nodes import (
    Info,
    Role,
    describe,
    given_again,
    grad_parts,
    info,
    is_item,
    item_index,
    operand,
    value_type,
)
from stepgraph._ir.op import Op, op_name
from stepgraph._ir.symbolic import SYMBOLIC
from stepgraph._ir.tape import Tape

from .gathers import plan_gathers, start_gather
from .graph import LoweredGraph, Origin, typed
from .schedule import Schedule
from .values import StridedType, base, named_arguments, signature, strided_type, with_aliases

aten = torch.ops.aten
_IDENTITIES = (aten.detach.default, aten.alias.default)  # autograd's, wherever it saves a tensor
# A kernel may give other strides than its fake has, which a strict view would not fit.
_STRICT_VIEWS = (aten.view.default, aten._unsafe_view.default)
# Split into their reductions and the elementwise rest, so that only the former need be saved.
_SPLIT: list[Any] = [aten._softmax, aten._log_softmax]
_SPLIT += [aten.native_layer_norm, aten.native_group_norm, *TRAINING_NORMS]
_SPLIT += [aten.native_batch_norm_backward]  # whose CPU kernel would not take their fp32 statistics
_ASSIGNMENT, _GATHER = Origin("assign"), Origin("gather")


@dataclass(frozen=True)
class _Trace:
    """One direction of one op. Its nodes belong to the recording, and are copied from there."""

    inputs: list[Node]
    nodes: list[Node]
    results: Any  # a node, or a sequence of nodes and Nones
    kernel: str = ""
    tape: Tape | None = None


def trace(graph: LoweredGraph, schedule: Schedule, inputs: Mapping[str, StridedType]) -> None:
    """Fill the empty `graph`. Nothing communicates or changes state: all tensors are fake."""
    mode, symbols = graph.fakes.world.mode, list(graph.fakes.symbols.values())
    record(lambda recording: _Tracer(graph, schedule, recording).run(inputs), mode, symbols, _SPLIT)
    graph.prune()


class _Tracer:
    def __init__(self, graph: LoweredGraph, schedule: Schedule, recording: Recording) -> None:
        self._lowered, self._schedule, self._recording = graph, schedule, recording
        self._graph, self._fakes = graph.graph, graph.fakes
        self._grads = {grad_parts(node)[0]: node for node in schedule.nodes if node.target is grad}
        self._traces: dict[Hashable, _Trace] = {}
        self._values: dict[Node, Any] = {}  # for each node of the program, those of this graph
        # For each forward op that has a `grad` to come: its trace, and the copies of its nodes.
        self._pending: dict[Node, tuple[_Trace, dict[Node, Any]]] = {}

    def run(self, types: Mapping[str, StridedType]) -> None:
        schedule, values = self._schedule, self._values
        inputs = {name: self._placeholder(name, type) for name, type in types.items()}
        values.update({node: inputs[name] for node, name in schedule.inputs.items()})
        wanted = set(schedule.results)
        results = {node: self._owned(node) for node in schedule.inputs if node in wanted}
        gathers = plan_gathers(schedule, self._lowered.context)
        for node in schedule.nodes:
            for unit, reader in gathers.get(node, ()):
                about = dataclasses.replace(info(reader), name="")
                start = self._emit(about, start_gather, inputs[unit.buffer], *unit)
                start.meta["origin"] = _GATHER
            values[node] = self._lower(node)
            if node in wanted:
                results[node] = self._owned(node)
        for write in schedule.writes:
            value, state = results[write.value], inputs[write.name]
            about = dataclasses.replace(info(value), name="")
            if write.guarded and schedule.skipped:
                otherwise = results[write.otherwise] if write.otherwise else state
                skipped = results[schedule.skipped]
                value = self._emit(about, aten.where.self, skipped, otherwise, value)
            self._emit(about, aten.copy_.default, state, value)
        output = self._graph.output([results[node] for node in schedule.fetches.values()])
        typed(output, None).meta["info"] = Info(Role.UPDATE)

    def _placeholder(self, name: str, type: StridedType) -> Node:
        node = self._graph.placeholder(f"input{len(self._graph.nodes)}")
        node.meta["info"] = Info(name=name)
        return typed(node, type)

    def _owned(self, result: Node) -> Node:
        """A result that is a view of a feed or of state would change when they do."""
        value: Node = self._values[result]
        is_borrowed = base(value).op == "placeholder"
        return self._emit(info(result), aten.clone.default, value) if is_borrowed else value

    def _emit(self, about: Info, target: Any, *args: Any) -> Node:
        node = self._graph.call_function(target, args)
        node.meta.update(info=about, origin=_ASSIGNMENT)
        return self._lowered.retype(node)

    def _lower(self, node: Node) -> Any:
        if node.target is grad:
            return self._backward(node)
        if isinstance(node.target, Op) and node.target.direct:
            return self._direct(node)
        if not is_item(node):
            return _named(self._forward(node), node)
        whole = self._values[operand(node)]
        if isinstance(whole, Node):  # a direct op's
            return _named(self._lowered.result(whole, item_index(node)), node)
        return _named(whole[item_index(node)], node)

    def _direct(self, node: Node) -> Node:
        args, kwargs = map_arg((node.args, node.kwargs), self._values.__getitem__)
        made = self._graph.create_node("call_function", node.target, args, kwargs)
        made.meta.update(info=info(node), origin=Origin(op_name(node.target)))
        made.meta["overwrites"] = self._schedule.overwritten.get(node, ())
        return typed(made, self._fakes.contiguous(value_type(node)))

    def _forward(self, node: Node) -> Any:
        sources = node.all_input_nodes
        wrt = grad_parts(self._grads[node])[2] if node in self._grads else []
        key = signature(node, lambda n: value_type(self._values[n])), *map(sources.index, wrt)
        if key not in self._traces:
            self._traces[key] = self._trace_forward(node, wrt)
        found = self._traces[key]
        copies = {i: self._values[source] for i, source in zip(found.inputs, sources, strict=True)}
        if wrt:
            self._pending[node] = found, copies
        return self._copy(found, copies, node, Origin(op_name(node.target), found.kernel, node))

    def _trace_forward(self, node: Node, wrt: Sequence[Node]) -> _Trace:
        whole = self._lowered.context
        context = dataclasses.replace(whole, dims=self._fakes.world.dims, kernels={})
        fakes = {n: self._fake(self._values[n]) for n in node.all_input_nodes}

        def run(attached: Sequence[Tensor] = ()) -> Any:
            given = fakes | dict(zip(wrt, attached, strict=True))
            if node.target is aten._conj.default:  # a type cannot say that it is yet to be done
                return given[operand(node)].conj_physical()
            if not is_interpolation(node.target):
                return call(node, given.__getitem__, context)
            resolved = resolve(node, given.__getitem__, context)
            return interpolate_as_in_eager(node.target, named_arguments(node, *resolved))

        tape = Tape()
        taped = (lambda: tape.record(run, [fakes[n] for n in wrt])) if wrt else run
        found = self._recorded(taped, list(fakes.values()))
        for name, choice in context.kernels.items():
            known = whole.kernels[name].split(" | ") if name in whole.kernels else []
            whole.kernels[name] = " | ".join(dict.fromkeys([*known, *choice.split(" | ")]))
        kernel = context.kernels.get(op_name(node.target), "")
        return dataclasses.replace(found, kernel=kernel, tape=tape)

    def _backward(self, node: Node) -> Any:
        forward, cotangents, wrt = grad_parts(node)
        earlier, copies = self._pending.pop(forward)
        given = [self._values[cotangent] if cotangent else None for cotangent in cotangents]
        key = id(earlier), *(value and value_type(value) for value in given)
        if key not in self._traces:
            fakes, tape = [value and self._fake(value) for value in given], earlier.tape
            assert tape
            present = [fake for fake in fakes if fake is not None]
            self._traces[key] = self._recorded(lambda: tape.backward(fakes, keep=True), present)
        found, origin = self._traces[key], Origin(f"grad[{op_name(forward.target)}]")
        places = forward.all_input_nodes
        again = {earlier.inputs[places.index(wrt[i])]: n for i, n in given_again(node).items()}
        if again:
            self._read_again(earlier, copies, again, node, origin)
        copies.update(zip(found.inputs, filter(None, given), strict=True))
        return self._copy(found, copies, node, origin)

    def _read_again(
        self,
        forward: _Trace,
        copies: dict[Node, Any],
        again: Mapping[Node, Node],
        node: Node,
        origin: Origin,
    ) -> None:
        """Let the backward read recomputed inputs, and views of those, and not the forward's."""
        for source, recomputed in again.items():
            old, new = strided_type(copies[source]), strided_type(self._values[recomputed])
            dims = self._lowered.context.dims
            if (old.dtype, old.shape_at(dims)) != (
                new.dtype,
                new.shape_at(dims),
            ):  # kernels trust the sizes
                cause = f"{describe(node)} is given a recomputed input of {new}, not of {old}."
                raise StepgraphError(cause, "apply Recompute to the program again")
            copies[source] = self._values[recomputed]
        shown = set().union(*map(with_aliases, again))
        views = [step for step in forward.nodes if step in shown]
        self._copy(_Trace([], views, None), copies, node, origin)

    def _fake(self, value: Node) -> Tensor:
        return self._fakes.tensor(strided_type(value))

    def _recorded(self, function: Callable[[], Any], inputs: Sequence[Tensor]) -> _Trace:
        node_of = self._recording.node_of
        sources = list(map(node_of, inputs))
        with self._recording.collecting() as nodes:
            results = function()
        for node in nodes:
            try:
                node.meta["type"] = self._fakes.type_of(node.meta.get("val"))
            except ValueError:  # a size or a number that depends on data, and stays in the op
                node.meta["type"] = None
        results = map_aggregate(results, lambda x: None if x is None else node_of(x))  # type: ignore[arg-type]
        return _Trace(sources, [node for node in nodes if not self._is_literal(node)], results)

    def _is_literal(self, node: Node) -> bool:
        """Whether it is a number that the sizes determine."""
        value = node.meta.get("val")
        try:
            return isinstance(value, (*SYMBOLIC, int, float)) and self._literal(node) is not None
        except ValueError:
            return False

    def _literal(self, node: Node) -> Any:
        return self._fakes.type_of(node.meta["val"])

    def _copy(self, found: _Trace, copies: dict[Node, Any], node: Node, origin: Origin) -> Any:
        def copy_of(source: Node) -> Any:
            return copies[source] if source in copies else self._literal(source)

        about = dataclasses.replace(info(node), name="")
        for step in found.nodes:
            if step.target in _IDENTITIES:
                copies[step] = copy_of(operand(step))
                continue
            target = aten.reshape.default if step.target in _STRICT_VIEWS else step.target
            args, kwargs = map_arg((step.args, step.kwargs), copy_of)
            made = copies[step] = self._graph.create_node(step.op, target, args, kwargs, "value")
            made.meta.update(info=about, origin=origin)
            if step.op == "get_attr":
                made.meta["constant"] = self._recording.constant(step)
            typed(made, step.meta["type"])
        return map_arg(found.results, copy_of)


def _named(value: Any, node: Node) -> Any:
    """The value takes the name that it has in the program."""
    if isinstance(value, Node) and info(node).name and not info(value).name:
        value.meta["info"] = dataclasses.replace(info(value), name=info(node).name)
    return value
