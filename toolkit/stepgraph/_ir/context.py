"""What an op may know about the run that it is part of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from .parallel.mesh import DATA, Mesh
from .sizes import Dims
from .state.variables import FlatBuffer, FlatLayout, Piece, Variable


@dataclass(frozen=True)
class Context:
    device: torch.device
    dims: Dims = field(default_factory=dict)
    mesh: Mesh = field(default_factory=Mesh)
    variables: Mapping[str, Variable] = field(default_factory=dict)
    buffers: Mapping[str, FlatBuffer] = field(default_factory=dict)
    # Lives as long as the executor's state, so it may hold tables of pointers into that state.
    scratch: dict[Any, Any] = field(default_factory=dict)
    # For each op's name, the implementations that have served it, and why earlier ones did not.
    kernels: dict[str, str] = field(default_factory=dict)
    # Where only an op's meaning is wanted: to infer its type, or to translate it.
    definitions_only: bool = False
    # Where ops cannot raise for an index out of range: on a GPU, and in compiled code.
    guards_indices: bool = False

    def members(self, buffer: str) -> list[Variable]:
        return [self.variables[name] for name in self.buffers[buffer].members]

    def layout(self, buffer: str, axis: str | None) -> FlatLayout:
        """The buffer cut along `axis`. It is padded alike for any axis within the data ranks."""
        key = ("layout", buffer, axis)
        if key not in self.scratch:
            counts = [member.type.numel() for member in self.members(buffer)]
            ranks = self.mesh.size(axis), self.mesh.size(DATA)
            self.scratch[key] = FlatLayout(counts, *ranks, self.buffers[buffer].whole)
        layout: FlatLayout = self.scratch[key]
        return layout

    def pieces(self, buffer: str, axis: str | None) -> list[Piece]:
        """What this rank holds of the buffer cut along `axis`."""
        key = ("pieces", buffer, axis)
        if key not in self.scratch:
            self.scratch[key] = self.layout(buffer, axis).pieces(self.mesh.rank(axis))
        pieces: list[Piece] = self.scratch[key]
        return pieces
