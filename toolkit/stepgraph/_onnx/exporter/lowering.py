"""One run of a program as a pure function in an ONNX graph: from feeds and state to new state."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from stepgraph._ir.body import ASSIGNMENTS, Body, Table
from stepgraph._ir.builtin import grad
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.evaluation import call_op, plain_torch, resolve
from stepgraph._ir.nodes import Role, describe, grad_parts, info, tensor_type
from stepgraph._ir.op import Op
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.symbolic import FakeWorld
from stepgraph._ir.tape import Tape
from stepgraph._ir.types import TensorType
from stepgraph._lowering.schedule import Blocks, Schedule
from stepgraph._onnx.types import ONNX_CODES
from stepgraph._rewrite.patterns import Pattern

from .decompositions import max_pool1d
from .graph import Graph, Term
from .pointwise import where
from .tracer import Tracer

aten = torch.ops.aten
_CPU = torch.device("cpu")
# torch would take these apart first: products into two dimensions, which hides their pattern from
# runtimes, and recurrent layers into steps.
_WHOLE = {aten.linear.default, aten.matmul.default, aten.lstm.input, aten.gru.input}
_WHOLE |= {aten.rnn_tanh.input, aten.rnn_relu.input, aten.one_hot.default}
_X = Pattern.any("x")
_IMPORTED_GELU = _X * 0.5 * Pattern("erfc", _X * -math.sqrt(0.5))


@dataclass(frozen=True)
class Lowered:
    fetches: dict[str, Term]
    after_step: dict[str, Term]  # the state that the step block assigns
    after_run: dict[str, Term]  # the state that the whole schedule assigns
    assumptions: list[Size]  # what the lowering takes for granted, beyond the program's conditions
    lookups: list[Node]  # the node that each of the graph's `bad_indices` belongs to


def check_expressible(body: Body) -> None:
    if split := [axis for axis, size in body.axes.items() if size > 1]:
        raise StepgraphError(
            f"ONNX has no collectives, but the program is split along its {listing(split)} axis.",
            "use program.baseline(), which is the same program for one device",
        )
    if narrow := [p.name for p in body.history if p.name in ("Float8", "QuantizeFrozen")]:
        raise StepgraphError(
            f"ONNX has no ops for the formats that {narrow[0]} gives a layer's operands.",
            f"write the program without {narrow[0]}; with_state gives it the trained weights",
        )
    updates = (node for node in body.graph.nodes if info(node).role is Role.UPDATE)
    if width := next(filter(None, (node.kwargs.get("state") for node in updates)), None):
        cause = f"ONNX has no ops for the formats of an optimizer's state={width!r}."
        raise StepgraphError(cause, "write the program with state='fp32'")
    types = {**body.feeds, **{name: variable.type for name, variable in body.variables.items()}}
    if odd := [f"{name} ({type})" for name, type in types.items() if type.dtype not in ONNX_CODES]:
        cause = f"ONNX cannot compute with {listing(odd)}."
        raise StepgraphError(cause, "use real floating-point, integer or boolean tensors")


def lower(
    g: Graph, body: Body, schedule: Schedule, dims: Mapping[str, int], read: Callable[[str], Term]
) -> Lowered:
    """`read` gives a feed or a variable. Sizes stay dynamic; `dims` answer questions about them."""
    limits = body.size_limits() if dims else {}  # a graph has no host to count its padding
    world = FakeWorld(dims, symbols=dims.keys() - limits.keys())
    world.dims |= {name: evaluate(limit, world.dims) for name, limit in limits.items()}
    tracer = Tracer(g, world)
    context = Context(
        _CPU, world.dims, variables=body.variables, buffers=body.buffers, definitions_only=True
    )
    evaluator = _Evaluator(schedule, tracer, context)

    def stand_in(name: str) -> Any:
        if name in body.buffers:
            return [stand_in(member) for member in body.buffers[name].members]
        term = read(name)
        return tracer.tensor(term, TensorType(term.dtype, term.shape))

    values = {node: stand_in(name) for node, name in schedule.inputs.items()}
    lookups: list[Node] = []
    with plain_torch(_CPU), torch.device(_CPU), tracer.tracing():
        for node in schedule.nodes:
            g.label = "/".join(["", *filter(None, info(node).module.split("."))]) or "@"
            try:
                values[node] = evaluator.evaluate(node, values)
            except StepgraphError:
                raise
            except Exception as error:  # torch's decompositions refuse in many ways
                raise _refusal(node, error) from error
            lookups += [node] * (len(g.bad_indices) - len(lookups))
    g.label = "@"

    def assigned(tables: Collection[Table], buffers_only: bool) -> dict[str, Term]:
        found: dict[str, Term] = {}
        for name, node in (entry for table in tables for entry in body.table(table).items()):
            if name in body.buffers:
                terms = map(tracer.term, values[node])
                found.update(zip(body.buffers[name].members, terms, strict=True))
            elif not buffers_only:
                found[name] = tracer.term(values[node])
        return found

    tables = {Blocks.STEP: ASSIGNMENTS[:1], Blocks.UPDATE: ASSIGNMENTS[1:]}
    state = assigned(tables.get(schedule.blocks, ASSIGNMENTS), buffers_only=True)
    for write in schedule.writes:
        new = tracer.term(values[write.value])
        if write.guarded and schedule.skipped:
            old = tracer.term(values[write.otherwise]) if write.otherwise else state.get(write.name)
            new = choose(tracer.term(values[schedule.skipped]), old or read(write.name), new)
        state[write.name] = new
    return Lowered(
        {name: tracer.term(values[node]) for name, node in schedule.fetches.items()},
        {} if schedule.blocks is Blocks.UPDATE else assigned([Table.WRITES], buffers_only=False),
        state,
        # Inequalities only choose between equivalent ways, or repeat the program's conditions.
        [found for found in world.assumptions() if " == " in found.text]
        + [Size(f"{name} == 1") for name, size in dims.items() if size == 1],  # traced as constants
        lookups,
    )


def choose(condition: Term, a: Term, b: Term) -> Term:
    chosen: Term = where(a.g, TensorType(a.dtype, ()), condition, a, b)
    return chosen.to(a.dtype)


class _Evaluator:
    """The reference interpreter's work on a node, less its care for memory: tapes keep all."""

    def __init__(self, schedule: Schedule, tracer: Tracer, context: Context) -> None:
        self._tracer, self._context = tracer, context
        backward = (grad_parts(node) for node in schedule.nodes if node.target is grad)
        self._tapes = {forward: (Tape(), wrt) for forward, _, wrt in backward}

    def evaluate(self, node: Node, values: Mapping[Node, Any]) -> Any:
        target, context = node.target, self._context
        if target is grad:
            forward, cotangents, _ = grad_parts(node)
            return self._tapes[forward][0].backward([values[c] if c else None for c in cotangents])
        if node in self._tapes:
            tape, wrt = self._tapes[node]

            def run(attached: list[torch.Tensor]) -> Any:
                given = dict(zip(wrt, attached, strict=True))
                return self._call(node, lambda n: given[n] if n in given else values[n])

            return tape.record(run, [values[n] for n in wrt])
        if isinstance(target, Op) and target.direct:
            if target.unfused is None:
                raise NotImplementedError("it works on device memory or talks to other ranks")
            args, kwargs = resolve(node, values.__getitem__, context)
            return target.unfused(context, *args, **kwargs)
        if target is aten.mul.Tensor and (found := _IMPORTED_GELU.match(node)):
            return aten.gelu(values[found["x"]].to(tensor_type(node).dtype))
        return self._call(node, values.__getitem__, whole=target in _WHOLE)

    def _call(self, node: Node, value_of: Callable[[Node], Any], whole: bool = False) -> Any:
        target = max_pool1d if node.target is aten.max_pool1d.default else node.target
        args, kwargs = resolve(node, value_of, self._context)
        if whole:
            result = self._tracer.whole(target, args, kwargs)
        else:
            result = call_op(target, args, kwargs, self._context)
        if target is aten.lstm.input:  # torch 2.11's decomposition adds a dimension to the states
            return result[0], *map(torch.Tensor.reshape_as, result[1:], args[1])
        return result


def _refusal(node: Node, error: Exception) -> StepgraphError:
    what = (
        f"The gradient of {describe(grad_parts(node)[0])}"
        if node.target is grad
        else describe(node)
    )
    reason = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return StepgraphError(
        f"{what} cannot be written in ONNX: {reason}.",
        "write that part of the model with other ops, or keep the program as an .sgp file",
    )
