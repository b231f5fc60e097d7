"""The part of a Draft that declares what a program reads: its feeds, constants and state."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch.fx import Node

from stepgraph._compat.graphs import is_erased
from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, suggest
from stepgraph._ir.nodes import (
    Info,
)
from stepgraph._ir.parallel.placement import OnRank, Shard
from stepgraph._ir.state.variables import Kind, Variable
from stepgraph._ir.types import HALF_DTYPES, TensorType


class Declarations:
    def __init__(self, body: Body) -> None:
        self._data, self._placeholders = body, body.placeholders()
        self._copies: dict[str, list[str]] = {}
        for variable in self.body.variables.values():
            if variable.kind is Kind.COPY and variable.source:
                self._copies.setdefault(variable.source, []).append(variable.name)

    @property
    def body(self) -> Body:
        """All that the program consists of: its graph, feeds, variables, sizes and history."""
        return self._data

    def placeholder(self, name: str) -> Node:
        """A feed, or state as it is when a run starts, whatever has been assigned to it since."""
        if name not in self._placeholders or is_erased(self._placeholders[name]):
            type = self.body.input_type(name) or self.variable(name).type
            node = self._placeholders[name] = self.body.graph.placeholder(name)
            node.meta.update(info=Info(name=name, site=name), type=type)
        return self._placeholders[name]

    def add_feed(self, name: str, type: TensorType) -> Node:
        """Declare something that every run must be given. Only a defining pass may."""
        self.body.feeds[name] = type
        return self.placeholder(name)

    def constant(self, value: torch.Tensor) -> Node:
        """A node that always holds what `value` holds now."""
        taken = self.body.variables
        name = next(n for i in range(len(taken) + 1) if (n := f"@constant{i}") not in taken)
        self.declare(Variable(name, TensorType.of(value), Kind.CONSTANT))
        with torch.inference_mode(False):
            self.body.values[name] = value.detach().to("cpu", copy=True)
        return self.placeholder(name)

    def variable(self, name: str) -> Variable:
        """The declaration of a parameter, a buffer or other state."""
        if name not in self.body.variables:
            raise StepgraphError(
                f"The program has no state named {name!r}.", suggest(name, self.body.variables)
            )
        return self.body.variables[name]

    def variable_like(self, model: str, name: str, kind: Kind, **fields: Any) -> Variable:
        """A variable to `declare`, with the type, the layout and the ranks of `model`."""
        like = self.variable(model)
        placements = like.placements.only(Shard, OnRank)
        if placed := placements.find(OnRank):
            if not like.in_graph or model not in name:
                raise StepgraphError(
                    f"{name!r} cannot be kept for every expert, as state like {model!r} must be.",
                    f"make it like {like.graph_name!r}, with a name that contains that one",
                )
            names = tuple(name.replace(model, each, 1) for each in placed.names)
            placements |= {str(like.split_axis): OnRank(names, 0)}
        return Variable(name, like.type, kind, placements=placements, order=like.order, **fields)

    def declare(self, variable: Variable) -> None:
        """Add a variable of any kind. `add_state` is the short form for plain state."""
        if "@" not in variable.name or self.body.input_type(variable.name):
            raise StepgraphError(
                f"New state cannot be named {variable.name!r}.",
                "choose a name that is not in use and contains '@', such as 'weight@average'",
            )
        self.body.variables[variable.name] = variable
        if (placed := variable.placements.find(OnRank)) and variable.in_graph:
            sources = self.body.logical_names([variable.source] if variable.source else [])
            for rank, name in enumerate(placed.names[1:], 1):
                at = variable.placements | {str(variable.split_axis): OnRank(placed.names, rank)}
                source = sources[rank] if sources else None
                self.declare(dataclasses.replace(variable, name=name, source=source, placements=at))

    def update_variable(self, name: str, **changes: Any) -> None:
        """Change fields of a variable's declaration."""
        for each in self.body.logical_names([name]):
            self.body.variables[each] = dataclasses.replace(self.variable(each), **changes)
        if name in self._placeholders:
            self._placeholders[name].meta["type"] = self.body.variables[name].type

    def copies(self, name: str) -> list[str]:
        """The names of the variables that `copy_in` has made of `name`."""
        return list(self._copies.get(name, ()))

    def half_copy(self, name: str) -> Variable | None:
        """The copy of `name` in fp16 or bf16, if it has one."""
        copies = map(self.variable, self.copies(name))
        return next((copy for copy in copies if copy.type.dtype in HALF_DTYPES), None)
