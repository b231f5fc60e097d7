"""What the names in a run's `fetch` stand for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from stepgraph._ir.body import Body, Table
from stepgraph._ir.errors import StepgraphError, suggest
from stepgraph._ir.state.variables import Kind, gradient_name
from stepgraph._rewrite.program import Program

from .module_outputs import names_a_module
from .scope import Scope
from .storage import Storage


class Request(NamedTuple):
    sources: dict[str, str]  # by the caller's name: the output or the report
    outputs: list[str]  # those of the sources that the graph computes
    modules: list[str]  # the names of modules, and of their gradients


class Fetches:
    def __init__(self, program: Program, placed: Body, storage: Storage, scope: Scope) -> None:
        self._baseline, self._body = program._baseline, placed
        self._storage, self._scope = storage, scope
        self._reports = {n: None for n, v in placed.variables.items() if v.kind is Kind.REPORT}
        # The graph's output for each that can be fetched; they differ for an expert's gradient.
        self._outputs = {name: name for name in program._body.table(Table.OUTPUTS)}
        for name in placed.table(Table.RAW):
            if gradient_name(name) in self._outputs:
                fetched = map(gradient_name, placed.logical_names([name]))
                self._outputs |= dict.fromkeys(fetched, gradient_name(name))
        self._default = self.request(program._body.default_fetch())

    def request(self, fetch: Any) -> Request:
        if fetch is None:
            return self._default
        names = _listed_names(fetch)
        modules = [n for n in names if n not in self._outputs and names_a_module(self._baseline, n)]
        sources = {name: self._source(name) for name in names if name not in modules}
        return Request(sources, [s for s in sources.values() if s in self._outputs], modules)

    def in_graph(self, outputs: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted({self._outputs[name] for name in outputs}))

    def value(self, source: str, results: Mapping[str, Tensor]) -> Tensor:
        if source not in self._outputs:
            return self._storage.read(source)
        value = results[self._outputs[source]]
        parameter, _, suffix = source.rpartition("@")
        return self._storage.whole_gradient(parameter, value) if suffix == "GRAD" else value

    def _source(self, name: str) -> str:
        if name in self._outputs or name in self._reports:
            return name
        parameter, _, suffix = name.rpartition("@")
        parameter = self._scope._aliases.get(parameter, parameter)
        if suffix == "GRAD" and f"{parameter}@GRAD" in self._outputs:
            return f"{parameter}@GRAD"
        if suffix == "GRAD" and self._body.input_type(parameter):
            raise StepgraphError(
                f"{parameter!r} has no gradient in this program.",
                "apply Backward, with a feed named in its inputs=; "
                "frozen and unused parameters get none",
            )
        fix = (
            f"read exe.scope[{name!r}]"
            if name in self._body.variables
            else suggest(name, [*self._outputs, *self._reports, *self._body.modules])
        )
        raise StepgraphError(f"{name!r} cannot be fetched.", fix)


def _listed_names(fetch: Any) -> list[str]:
    names = list(fetch) if isinstance(fetch, Iterable) and not isinstance(fetch, str) else [fetch]
    if odd := [type(name).__name__ for name in names if not isinstance(name, str)]:
        raise StepgraphError(f"fetch takes names, and got a {odd[0]}.", 'pass a list, as ["loss"]')
    return names
