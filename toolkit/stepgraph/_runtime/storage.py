"""One executor's state as it lies in memory, and its translation to whole, logical tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from stepgraph._ir import collectives
from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.mesh import EXPERT
from stepgraph._ir.types import at_least_fp32
from stepgraph._ir.variables import FlatBuffer, Kind, Piece, Variable, flatten, unflatten

from .distributed.replicas import per_rank_state
from .state_guard import StateGuard


class Storage:
    """Tensors here are never replaced, only written, so kernels and CUDA graphs can point at them.

    A logical tensor is *whole*. Along a model axis a rank has a *part* of it (Variable.split), and
    in a sharded flat buffer a *piece* of that part. An expert's tensor (Variable.seat) is whole on
    the rank that *holds* it, where it lies under its host's name.
    """

    def __init__(self, body: Body, context: Context) -> None:
        self.variables, self.context = body.variables, context
        self.tensors: dict[str, Tensor] = {}  # by the names that placeholders read
        self.guard = StateGuard(self.tensors, context)
        self.per_rank = per_rank_state(body) if context.mesh.world_size > 1 else set()
        self._stream: torch.cuda.Stream | None = None  # where the tensors were last used
        self.follow_stream()
        self._pieces: dict[str, tuple[FlatBuffer, Piece | None]] = {}
        self._copies: dict[str, list[str]] = {}
        for buffer in body.buffers.values():
            self._allocate_flat(buffer)
        for name, variable in body.variables.items():
            if name not in self.tensors and name not in self._pieces and not variable.is_guest:
                self.tensors[name] = unflatten(
                    self._zeros(variable.type.numel(), variable.type.dtype), variable
                )
            if variable.kind is Kind.COPY and variable.source:
                self._copies.setdefault(variable.source, []).append(name)

    def follow_stream(self) -> None:
        """Make the current CUDA stream wait for the one that last used the tensors."""
        if self.context.device.type == "cuda":
            last, self._stream = self._stream, torch.cuda.current_stream(self.context.device)
            if last is not None and last != self._stream:
                self._stream.wait_stream(last)

    def is_sharded(self, name: str) -> bool:
        """Whether reading it needs other ranks."""
        return name in self._pieces or self.context.mesh.size(self.variables[name].split_axis) > 1

    def holds(self, name: str) -> bool:
        seat = self.variables[name].seat
        return not seat or seat.rank == self.context.mesh.rank(EXPERT)

    def piece(self, name: str) -> tuple[int, Tensor]:
        """What this rank holds of its part, flat and in stored order: its start, and a view."""
        start, piece = self._stored(self.variables[name].host)
        return (start, piece) if self.holds(name) else (0, piece[:0])

    def _stored(self, name: str) -> tuple[int, Tensor]:
        if name not in self._pieces:
            return 0, flatten(self.tensors[name], self.variables[name].order)
        buffer, piece = self._pieces[name]
        piece = piece or Piece(0, 0, 0, 0)
        return piece.start, self.tensors[buffer.name][piece.offset : piece.offset + piece.count]

    def read(self, name: str) -> Tensor:
        """A copy of the whole tensor. Collective if it is sharded."""
        variable, mesh = self.variables[name], self.context.mesh
        host = variable.host
        if host in self._pieces:
            start, piece = self._stored(host)
            flat = self._zeros(variable.type.numel(), piece.dtype)
            flat[start : start + len(piece)] = piece
            part = unflatten(
                collectives.all_reduce(flat, mesh, self._pieces[host][0].axis), variable
            )
        else:
            part = self.tensors[host]
        return self.whole_of(name, part).clone(memory_format=torch.contiguous_format)

    def write(self, name: str, whole: Tensor) -> None:
        """Assign this rank's share of the whole tensor, and of its copies in other dtypes.

        It reads only that share, which matters where `whole` is a mapped file.
        """
        if not self.holds(name):
            return
        name = self.variables[name].host
        variable = self.variables[name]
        device, dtype = self.context.device, variable.type.dtype
        if whole.dim() == 0 and whole.is_cpu:
            # A copy would wait for the device, and a schedule assigns `@lr` before every step.
            whole = torch.full((), whole.to(dtype).item(), dtype=dtype, device=device)
        part = self.part_of(name, whole)
        if name in self._copies:
            part = part.to(device, dtype)
        if name in self._pieces:
            start, piece = self._stored(name)
            piece.copy_(flatten(part, variable.order)[start : start + len(piece)])
        else:
            self.tensors[name].copy_(part)
        for copy in self._copies.get(name, ()):
            self.tensors[copy].copy_(part)

    def part_of(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that is split as `name` is, such as its gradient."""
        variable, mesh = self.variables.get(name), self.context.mesh
        if not (variable and variable.split):
            return whole
        axis = variable.split.axis
        return cut_part(whole, variable, mesh.size(axis), mesh.rank(axis))

    def whole_of(self, name: str, part: Tensor) -> Tensor:
        """The inverse of `part_of`. Collective if `name` is split."""
        variable = self.variables.get(name)
        if variable and variable.seat:
            return collectives.all_gather(part, self.context.mesh, EXPERT)[variable.seat.rank]
        if not (variable and variable.split):
            return part
        return join_parts(
            collectives.all_gather(part, self.context.mesh, variable.split.axis), variable
        )

    def whole_gradient(self, name: str, part: Tensor) -> Tensor:
        """Like `whole_of`. An expert's is a sum over its group of ranks, and becomes the mean."""
        whole = self.whole_of(name, part)
        is_seated = name in self.variables and self.variables[name].seat
        return (
            whole.to(at_least_fp32(whole.dtype)) / self.context.mesh.size(EXPERT)
            if is_seated
            else whole
        )

    def _allocate_flat(self, buffer: FlatBuffer) -> None:
        layout = self.context.layout(buffer.name, buffer.axis)
        flat = self.tensors[buffer.name] = self._zeros(layout.shard_size, buffer.dtype)
        pieces = {piece.member: piece for piece in self.context.pieces(buffer.name, buffer.axis)}
        for index, name in enumerate(buffer.members):
            if layout.shards > 1:
                self._pieces[name] = (buffer, pieces.get(index))
            else:
                stored = flat[layout.offsets[index] :][: layout.counts[index]]
                self.tensors[name] = unflatten(stored, self.variables[name])

    def _zeros(self, count: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(count, dtype=dtype, device=self.context.device)


def cut_part(whole: Tensor, variable: Variable, ranks: int, rank: int) -> Tensor:
    """One rank's part of a split variable. It reads no other element of `whole`."""
    assert variable.split
    dim, block, length = variable.split.dim, variable.split.block, variable.split.length
    rounds, rest = divmod(length, ranks * block)
    dealt = whole.narrow(dim, 0, length - rest).unflatten(dim, (rounds, ranks, block))
    start, stop = (min(length - rest + n * block, length) for n in (rank, rank + 1))
    blocks = dealt.select(dim + 1, rank).flatten(dim, dim + 1)
    padding = list(whole.shape)
    padding[dim] = variable.type.shape_at({})[dim] - rounds * block - (stop - start)
    return torch.cat(
        [blocks, whole.narrow(dim, start, stop - start), whole.new_zeros(padding)], dim
    )


def join_parts(parts: Tensor, variable: Variable) -> Tensor:
    """The whole of which `parts` stacks every rank's `cut_part`."""
    assert variable.split
    dim, block = variable.split.dim, variable.split.block
    joined = parts.unflatten(dim + 1, (-1, block)).movedim(0, dim + 1).flatten(dim, dim + 2)
    return joined.narrow(dim, 0, variable.split.length)
