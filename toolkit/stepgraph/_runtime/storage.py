"""One executor's state as it lies in memory, and its translation to whole, logical tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import EXPERT
from stepgraph._ir.parallel.placement import REPLICATED, FlatShard, OnRank, Shard
from stepgraph._ir.state.encodings import ENCODINGS, Packed, unpacked
from stepgraph._ir.state.variables import (
    FlatBuffer,
    Kind,
    Piece,
    copy_name,
    flatten,
    sizes_of,
    unflatten,
)
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.float8.copies import copies_by_source, write_copy
from stepgraph._ops.optim.shards import own_shard
from stepgraph._ops.parallel.varying import bound_placements

from .state_guard import StateGuard


class Storage:
    """Tensors here are never replaced, only written, so kernels and CUDA graphs can point at them.

    A logical tensor is *whole*. Under a Shard a rank has a *part* of it, and under a FlatShard a
    *piece* of that part. Under OnRank one rank *holds* it, by the name that the graph knows. The
    members of an encoded buffer have no tensors of their own, and their pieces are `Packed`.
    """

    def __init__(
        self, body: Body, context: Context, given: Mapping[str, Tensor] | None = None
    ) -> None:
        """`given` is memory that exists already, for some of the variables and flat buffers."""
        context = dataclasses.replace(context, variables=body.variables, buffers=body.buffers)
        self.variables, self.context = body.variables, context
        self.tensors = dict(given or {})  # by the names that placeholders read
        self.guard = StateGuard(self.tensors, context)
        self.placements = bound_placements(body, context.mesh)
        self._stream: torch.cuda.Stream | None = None  # where the tensors were last used
        self.follow_stream()
        self._pieces: dict[str, tuple[FlatBuffer, Piece | None]] = {}
        self._copies: dict[str, list[str]] = {}
        self._float8_copies = copies_by_source(body)
        for buffer in body.buffers.values():
            self._allocate_flat(buffer)
        for name, variable in body.variables.items():
            if name not in self.tensors and name not in self._pieces and variable.in_graph:
                self.tensors[name] = unflatten(
                    self._zeros(variable.type.numel(), variable.type.dtype), variable
                )
            if variable.kind is Kind.COPY and variable.source:
                self._copies.setdefault(variable.source, []).append(name)

    @property
    def nbytes(self) -> int:
        return sum(sizes_of(self.tensors, self.context.buffers).values())

    def follow_stream(self) -> None:
        """Make the current CUDA stream wait for the one that last used the tensors."""
        if self.context.device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(self.context.device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)

    def is_sharded(self, name: str) -> bool:
        """Whether reading it needs other ranks."""
        axes = self.variables[name].split_axis, self.placements[name].axis_of(FlatShard)
        return any(self.context.mesh.size(axis) > 1 for axis in axes)

    def holds(self, name: str) -> bool:
        placed, axis = self.placements[name].find(OnRank), self.variables[name].split_axis
        return not placed or placed.rank == self.context.mesh.rank(axis)

    def piece(self, name: str) -> tuple[int, Tensor | Packed]:
        """What this rank holds of its part, flat and in stored order: its start, and a view."""
        start, piece = self._stored(self.variables[name].graph_name)
        return (start, piece) if self.holds(name) else (0, piece[:0])

    def _stored(self, name: str) -> tuple[int, Tensor | Packed]:
        if name not in self._pieces:
            return 0, flatten(self.tensors[name], self.variables[name].order)
        buffer, piece = self._pieces[name]
        piece = piece or Piece(0, 0, 0, 0)
        flat = self._packed(buffer) if buffer.encoding else self.tensors[buffer.name]
        return piece.start, flat[piece.offset : piece.offset + piece.count]

    def _packed(self, buffer: FlatBuffer) -> Packed:
        name, axis, encoding = buffer.name, buffer.shard_axis, str(buffer.encoding)
        half, size = ENCODINGS[encoding].half, self.context.layout(name, axis).shard_size
        whole = self.tensors[copy_name(name, half)] if half else None
        copy = None if whole is None else own_shard(self.context, name, axis, whole)
        return Packed.over(self.tensors[name], encoding, size, copy)

    def read(self, name: str) -> Tensor:
        """A copy of the whole tensor. Collective if it is sharded."""
        variable, mesh = self.variables[name], self.context.mesh
        stored = variable.graph_name
        if layout := variable.quantization:
            return layout.in_runs(layout.dequantize, self.read(stored))
        if stored in self._pieces:
            start, piece = self._stored(stored)
            flat = self._zeros(variable.type.numel(), variable.type.dtype)
            flat[start : start + len(piece)] = unpacked(piece)
            axis = self.placements[name].axis_of(FlatShard)
            # As bytes, which keeps every bit of every dtype: -0.0 + 0.0 is 0.0.
            flat = collectives.all_reduce(flat.view(torch.uint8), mesh, axis).view(flat.dtype)
            part = unflatten(flat, variable)
        else:
            part = self.tensors[stored]
        return self.whole_of(name, part).clone(memory_format=torch.contiguous_format)

    def write(self, name: str, whole: Tensor) -> None:
        """Assign this rank's share of the whole tensor, and of its copies in other dtypes.

        It reads only that share, which matters where `whole` is a mapped file.
        """
        if not self.holds(name):
            return
        if layout := self.variables[name].quantization:
            whole = layout.quantize(whole.to(self.context.device))
        name = self.variables[name].graph_name
        variable = self.variables[name]
        device, dtype = self.context.device, variable.type.dtype
        if whole.dim() == 0 and whole.is_cpu:
            # A copy would wait for the device, and a schedule assigns `@lr` before every step.
            whole = torch.full((), whole.to(dtype).item(), dtype=dtype, device=device)
        part = self.part_of(name, whole)
        targets = [name, *self._copies.get(name, ())]
        if len(targets) > 1 and not self._pieces.keys() >= set(targets):
            part = part.to(device, dtype)
        for target in targets:
            if target in self._pieces:
                start, piece = self._stored(target)
                own = _stretch(part, self.variables[target].order, start, len(piece))
                piece.copy_(own.to(device, dtype))
            else:
                self.tensors[target].copy_(part)
            for sources in self._float8_copies.get(target, ()):
                write_copy(self.tensors, sources)

    def part_of(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that is split as `name` is, such as its gradient."""
        placements, mesh = self.placements.get(name, REPLICATED), self.context.mesh
        shard, axis = placements.find(Shard), placements.axis_of(Shard)
        return shard.part(whole, mesh.rank(axis), mesh.size(axis)) if shard else whole

    def whole_of(self, name: str, part: Tensor) -> Tensor:
        """The inverse of `part_of`. Collective if `name` is split."""
        for axis, placement in self.placements.get(name, REPLICATED).items():
            if isinstance(placement, Shard | OnRank):
                parts = collectives.all_gather(part, self.context.mesh, axis)
                part = placement.whole(parts)
        return part

    def whole_gradient(self, name: str, part: Tensor) -> Tensor:
        """Like `whole_of`. An expert's is a sum over its group of ranks, and becomes the mean."""
        whole = self.whole_of(name, part)
        if self.placements.get(name, REPLICATED).axis_of(Shard, OnRank) == EXPERT:
            return whole.to(at_least_fp32(whole.dtype)) / self.context.mesh.size(EXPERT)
        return whole

    def _allocate_flat(self, buffer: FlatBuffer) -> None:
        layout = self.context.layout(buffer.name, buffer.shard_axis)
        size, dtype = layout.shard_size, buffer.dtype
        if buffer.encoding:
            size, dtype = ENCODINGS[buffer.encoding].nbytes(size, beside_copy=True), torch.uint8
        if buffer.name not in self.tensors:
            self.tensors[buffer.name] = self._zeros(size, dtype)
        flat = self.tensors[buffer.name]
        pieces = {
            piece.member: piece for piece in self.context.pieces(buffer.name, buffer.shard_axis)
        }
        for index, name in enumerate(buffer.members):
            if layout.shards > 1 or buffer.encoding:
                self._pieces[name] = (buffer, pieces.get(index))
            else:
                stored = flat[layout.offsets[index] :][: layout.counts[index]]
                self.tensors[name] = unflatten(stored, self.variables[name])

    def _zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(count, dtype=dtype, device=self.context.device)


def _stretch(part: Tensor, order: Sequence[int] | None, start: int, count: int) -> Tensor:
    """Some of its elements, in stored order. It reads only the rows that they lie in."""
    rows = torch.atleast_1d(part.permute(*order) if order else part)
    width = rows.shape[1:].numel() or 1
    return rows[start // width : -(-(start + count) // width)].flatten()[start % width :][:count]


def state_layouts(body: Body, context: Context) -> dict[str, Tensor]:
    """The state as it would lie in memory, on the meta device."""
    return Storage(body, dataclasses.replace(context, device=torch.device("meta"))).tensors
