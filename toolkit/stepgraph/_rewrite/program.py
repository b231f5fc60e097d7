"""The immutable program that users hold."""

from __future__ import annotations

import copy
import dataclasses
import difflib
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Protocol

import torch

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.nodes import is_computation, tensor_type
from stepgraph._ir.op import short_name
from stepgraph._ir.printer import program_text
from stepgraph._ir.progress import progress
from stepgraph._ir.remarks import explanation
from stepgraph._ir.state import extra_state
from stepgraph._ir.state.host_random import random_state, set_random_state
from stepgraph._ir.state.initializers import Initializer, lack_of_values
from stepgraph._ir.state.variables import Kind
from stepgraph._ir.types import TensorType

from . import initial_state
from .layers import layer_remarks
from .passes import Pass, check_pipeline, run_pass


@dataclasses.dataclass(frozen=True)
class Lineage:
    """How a program was made in this process, so that a comparison can replay part of it."""

    origin: Program
    passes: tuple[Pass, ...]


class ExportedModel(Protocol):
    """The model that a program was exported from in this process."""

    def check_unchanged(self, sizes: Callable[[], Mapping[str, int]]) -> None:
        """Raise if something that the program has frozen has changed, for a run of these sizes."""

    def extra_state(self) -> dict[str, Any]: ...


class Program:
    """A static program and its initial state. It is immutable, and names no device or rank count.

    Get one from `sg.export`, `sg.from_onnx` or `sg.load`, and others from it with `apply`.

    Example:
        >>> step = forward.apply(P.Backward(), P.Sgd(0.1))
        >>> step.op_counts()["sgd"], list(step.outputs)
        (4, ['loss'])
    """

    def __init__(
        self,
        body: Body,
        baseline: Body | None = None,
        lineage: Lineage | None = None,
        model: ExportedModel | None = None,
    ) -> None:
        self._body = body
        self._baseline = baseline or body
        self._lineage = lineage
        self._model = model

    @property
    def feeds(self) -> Mapping[str, TensorType]:
        """What `run` must be given."""
        return MappingProxyType(self._body.feeds)

    @property
    def outputs(self) -> Mapping[str, TensorType]:
        """What the model returns. `run` can also fetch gradients and reports, named with `@`."""
        return {name: tensor_type(node) for name, node in self._body.model_outputs().items()}

    @property
    def parameters(self) -> Mapping[str, TensorType]:
        """The model's parameters, whole and in the model's dtypes; tied ones appear once."""
        return {
            name: TensorType(variable.model_dtype or variable.type.dtype, variable.whole_shape)
            for name, variable in self._body.variables.items()
            if variable.kind is Kind.PARAMETER
        }

    @property
    def history(self) -> tuple[str, ...]:
        """A line for each pass applied: its name and options, and what it did."""
        return tuple(map(str, self._body.history))

    def op_counts(self) -> Counter[str]:
        nodes = filter(is_computation, self._body.graph.nodes)
        return Counter(short_name(node.target) for node in nodes)

    def explain(self) -> str:
        """Each attention, norm, MLP, loss and expert layer, with its module and source line, and
        what fused it or why nothing did. Repeated blocks are listed once."""
        return explanation(layer_remarks(self._body))

    def apply(self, *passes: Pass, show: Literal["program", "diff"] | None = None) -> Program:
        """A new, verified program: this one after each of the passes in turn.

        `show` prints the "program" after each pass, or the "diff" that the pass made.
        """
        if show not in (None, "program", "diff"):
            raise StepgraphError(f"apply cannot show {show!r}.", "pass 'program' or 'diff'")
        check_pipeline(self._body.history, passes)
        body, baseline = self._body, self._baseline
        names = [f"applying {type(given).__name__}" for given in passes]
        with progress("applying passes", len(passes), at_once=bool(show)) as update:
            for position, given in enumerate(passes):
                update(description=names[position], completed=position)
                rest = passes[position + 1 :]
                drawn = torch.get_rng_state(), random_state()
                still_needed = body is self._body or (body is baseline and not given.defining)
                rewritten = run_pass(body, given, rest, spent=not (still_needed or show))
                if show:
                    text = program_text(rewritten) if show == "program" else _diff(body, rewritten)
                    print(f"=== {rewritten.history[-1]}\n{text}".rstrip(), flush=True)
                if given.defining and baseline is body:
                    baseline = rewritten
                elif given.defining:
                    torch.set_rng_state(drawn[0])  # random initial state must be the same in both
                    set_random_state(drawn[1])
                    baseline = run_pass(baseline, given, rest, spent=baseline is not self._baseline)
                body = rewritten
        lineage = self._lineage or Lineage(self, ())
        as_applied = tuple(map(copy.copy, passes))  # the caller may go on to change their options
        lineage = Lineage(lineage.origin, lineage.passes + as_applied)
        return Program(body, baseline, lineage, self._model)

    def diff(self, other: Program) -> str:
        """The unified diff from this program's text to `other`'s; empty if they read the same."""
        if not isinstance(other, Program):
            cause = f"diff takes a Program, not {a_kind(other)}."
            raise StepgraphError(cause, "pass one, such as program.baseline()")
        return _diff(self._body, other._body)

    def baseline(self) -> Program:
        """This program without its optimizing passes."""
        lineage = self._lineage and Lineage(
            self._lineage.origin.baseline(), tuple(p for p in self._lineage.passes if p.defining)
        )
        return Program(self._baseline, lineage=lineage, model=self._model)

    def with_state(
        self,
        state_dict: Mapping[str, torch.Tensor] | str | os.PathLike[str] | Callable[..., Any],
        *,
        strict: bool = True,
    ) -> Program:
        """This program with other initial values, from one of three sources.

        A mapping has tensors by name; names that are left out keep their values. A path names a
        .safetensors file or a `save_pretrained` folder, which must have all of the model's
        state_dict unless `strict` is false. A function is called as `function(name, shape, dtype)`
        for each tensor of the state_dict, and returns its value, or None to keep it.

        Files are read, and the function is called, when an executor starts, one tensor at a time.
        """
        body = self._baseline
        if isinstance(state_dict, Mapping):
            return self._with_values(initial_state.from_mapping(body, state_dict))
        if isinstance(state_dict, str | os.PathLike):
            path = Path(state_dict)
            return self._with_values(initial_state.from_files(body, path, strict=strict))
        if callable(state_dict) and not isinstance(state_dict, torch.nn.Module):
            return self._with_values(initial_state.from_function(body, state_dict))
        raise StepgraphError(
            "with_state takes a mapping of names to tensors, a path or a function, not "
            f"{a_kind(state_dict)}.",
            "pass model.state_dict()",
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the program, its baseline and its initial state to a file that `sg.load` reads.

        What has no value is stored without one.
        """
        from stepgraph._serialization.program_file import save_program

        body = self._baseline
        codes = {name: found for name in body.variables if (found := body.initial_codes(name))}
        save_program(self._with_values(codes)._with_what_is_named(but=codes), path)

    def __str__(self) -> str:
        return program_text(self._body)

    def __repr__(self) -> str:
        passes = ", ".join(applied.name for applied in self._body.history) or "no passes"
        counts = f"{self.op_counts().total()} ops, {len(self.parameters)} parameters"
        return f"<Program: {counts}; {passes}>"

    def __getstate__(self) -> dict[str, object]:
        # The lineage holds users' passes, which another process may not be able to import.
        return {**vars(self), "_lineage": None, "_model": None}

    def _extra_state(self) -> dict[str, Any]:
        """The entries of the model's state_dict that are not variables."""
        if self._model:
            return self._model.extra_state()
        return extra_state.decoded(self._body.extra_state)

    def _materialized(self) -> Program:
        """This program holding all its values, for what needs them all at once."""
        if missing := self._baseline.missing():
            raise lack_of_values(list(missing.values()))
        return self._with_what_is_named()

    def _with_what_is_named(self, but: Collection[str] = ()) -> Program:
        """This program holding the values of its files and functions."""
        body = self._baseline
        # Each is copied before the next is made: a function may return the same memory again.
        found = ((name, body.initial_value(name)) for name in body.initializers if name not in but)
        values = {name: value.clone() for name, value in found if value is not None}
        return self._with_values(values) if values else self

    def _with_values(self, values: Mapping[str, torch.Tensor | Initializer]) -> Program:
        def changed(body: Body) -> Body:
            merged = {**body.values, **body.initializers, **values}.items()
            return dataclasses.replace(
                body,
                values={name: x for name, x in merged if isinstance(x, torch.Tensor)},
                initializers={name: x for name, x in merged if not isinstance(x, torch.Tensor)},
            )

        body = changed(self._body)
        baseline = body if self._baseline is self._body else changed(self._baseline)
        lineage = self._lineage and Lineage(
            self._lineage.origin._with_values(values), self._lineage.passes
        )
        return Program(body, baseline, lineage, self._model)


def _diff(before: Body, after: Body) -> str:
    old, new = (program_text(body).splitlines() for body in (before, after))
    return "\n".join(difflib.unified_diff(old, new, "before", "after", n=2, lineterm=""))
