"""`sg.to_onnx`: a program, a whole training step included, as a file of standard ONNX operators."""

from __future__ import annotations

import functools
import json
import os
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.nodes import tensor_type
from stepgraph._ir.sizes import Size
from stepgraph._ir.state.variables import Kind, Variable, round_up
from stepgraph._ir.types import TensorType
from stepgraph._lowering.schedule import Blocks, make_schedule
from stepgraph._rewrite.program import Program
from stepgraph._serialization.files import as_path, check_writable, replacing

from .exporter.graph import Graph, Term
from .exporter.lowering import check_expressible, choose, lower
from .types import BUFFER, CONSTANT, FROZEN, ROLES, TRAINED, raw_bytes, require

NEXT, MERGED_RUNS = "@next", "@merged_runs"
_MOST_INLINE = 2**31 - 2**27  # bytes of weights; protobuf ends at 2 GB, nodes included
_PAGE = 4096


def to_onnx(
    program: Program, path: str | os.PathLike[str], *, fetch: Sequence[str] | None = None
) -> None:
    """Write one run of a program as an ONNX file, with its backward and update if it has them.

    Feeds are the file's inputs. State that runs change is an input too, which defaults to its
    initial value; the output `NAME@next` is what to pass as `NAME` in the next run.

    Args:
        program: Any program but a tensor-parallel, float8 or quantized one.
        path: Where to write it. Above 2 GB the weights go to `PATH.data`.
        fetch: The outputs; by default the model's, and the gradients if there is no optimizer.

    Example:
        >>> sg.to_onnx(forward.apply(P.Backward(), P.Sgd(0.1)), "step.onnx")
    """
    require("onnx")
    if not isinstance(program, Program):
        cause = f"to_onnx writes a Program, not a {type(program).__name__}."
        raise StepgraphError(cause, "make one with sg.export(model, inputs)")
    check_writable(as_path(path))
    check_expressible(program._body)
    body = program._materialized()._body
    _write(_graph_of(body, _output_names(body, fetch)), as_path(path))


def _output_names(body: Body, fetch: Sequence[str] | None) -> list[str]:
    known = list(body.table(Table.OUTPUTS))
    if fetch is None:
        return list(body.model_outputs()) if body.trains() else known
    names = [fetch] if isinstance(fetch, str) else list(fetch)
    for name in names:
        if name not in known:
            raise StepgraphError(f"The program has no output {name!r}.", suggest(name, known))
    if not names and not body.assigned():
        raise StepgraphError("fetch is empty, so the file would compute nothing.", "name an output")
    return list(dict.fromkeys(names))


def _graph_of(body: Body, fetch: list[str]) -> Graph:
    g, assigned = Graph(), body.assigned()
    terms = {name: g.input(name, type) for name, type in body.feeds.items()}
    for name, variable in body.variables.items():
        if variable.kind is Kind.CONSTANT and not _is_large(body.values[name]):
            terms[name] = g.constant(body.values[name], variable.type.dtype)
        elif variable.kind is not Kind.COPY:
            varies, value = name in assigned or variable.kind is Kind.STATE, _initial(body, name)
            terms[name] = g.input(name, variable.type, value) if varies else g.weight(name, value)

    def read(name: str) -> Term:
        copy = body.variables.get(name)
        return terms[name] if name in terms else terms[copy.source].to(copy.type.dtype)  # type: ignore

    schedule = make_schedule(body, Blocks.BOTH, fetch, overlap=False)
    lowered = lower(g, body, schedule, body.dims, read)
    state = {name: lowered.after_run[name] for name in terms if name in lowered.after_run}
    if body.every > 1:  # a graph has no host to count the runs of a merge
        runs = g.input(MERGED_RUNS, TensorType(torch.int64, ()), torch.tensor(0, device="cpu")) + 1
        due = g("GreaterOrEqual", runs, body.every)
        state = {
            n: choose(due, new, lowered.after_step.get(n, terms[n])) for n, new in state.items()
        }
        state[MERGED_RUNS] = g("Where", due, 0, runs)
    outputs = {n: (term, tensor_type(schedule.fetches[n])) for n, term in lowered.fetches.items()}
    outputs |= {name + NEXT: (term, g.inputs[name]) for name, term in state.items()}
    if narrower := [found for found in lowered.assumptions if found not in body.conditions]:
        message = f"The ONNX file takes only sizes with {listing(narrower)}, as the example has."
        warnings.warn(message, stacklevel=3)
    conditions = [*body.conditions, *narrower]
    for position, (name, (term, type)) in enumerate(outputs.items()):
        if name in terms and term.name != name:
            cause = f"{name!r} names both an output and a feed or a weight, which ONNX forbids."
            raise StepgraphError(cause, "return that output under another name")
        guards = position == 0 and name not in terms
        g.output(name, functools.reduce(_guarded, conditions, term) if guards else term, type)
    g.prune()
    stored = (variable for name, variable in body.variables.items() if name in g.initializers)
    g.metadata[ROLES] = json.dumps({variable.name: _role(variable) for variable in stored})
    return g


def _role(variable: Variable) -> str:
    if variable.kind is Kind.PARAMETER:
        return TRAINED if variable.trainable else FROZEN
    return BUFFER if variable.keys else CONSTANT


def _guarded(term: Term, condition: Size) -> Term:
    """`term`, after a lookup that fails, and so names the condition, for sizes that break it."""
    g = term.g
    broken = g("Not", g.term(condition, torch.bool)).to(torch.int64)
    g.label = f"@sizes must have {condition}".replace("//", " div ").replace("/", " over ")
    zero = g("Gather", g.term([0], torch.int64), broken)
    g.label = "@"
    return g("Reshape", term, g("Shape", term) + zero, allowzero=1)


def _is_large(tensor: Tensor) -> bool:
    return tensor.nbytes > 1 << 20


def _initial(body: Body, name: str) -> Tensor:
    variable = body.variables[name]
    if name in body.values:
        return body.values[name].to(variable.type.dtype)
    if variable.source:
        return _initial(body, variable.source).to(variable.type.dtype)
    fill = torch.tensor(variable.fill, dtype=torch.float64, device="cpu")
    return fill.to(variable.type.dtype).expand(variable.whole_shape)


def _write(g: Graph, path: Path) -> None:
    """Replace the file, and its data file if it needs one, once both are complete."""
    stored: dict[str, Any] = {}
    with ExitStack() as files:
        model = files.enter_context(replacing(path))
        if sum(tensor.nbytes for tensor in g.initializers.values()) > _MOST_INLINE:
            data = path.with_name(path.name + ".data")
            with files.enter_context(replacing(data)).open("wb") as file:
                for name, tensor in g.initializers.items():
                    if tensor.nbytes >= _PAGE:
                        offset = file.seek(round_up(file.tell(), _PAGE))
                        length = file.write(raw_bytes(tensor))
                        stored[name] = {"location": data.name, "offset": offset, "length": length}
        model.write_bytes(g.model(stored).SerializeToString())
