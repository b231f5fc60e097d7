"""Products over groups of rows whose sizes are data, in plain torch."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula


def is_kept(choices: Tensor, experts: int) -> Tensor:
    return (choices >= 0) & (choices < experts)


def sort_choices(choices: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Where each expert's rows end, and the choice of each row. The dropped ones come last."""
    narrow = torch.uint8 if experts < 256 else torch.int32  # a radix sort takes a pass a byte
    keys, order = (
        choices.where(is_kept(choices, experts), experts).flatten().to(narrow).sort(stable=True)
    )
    numbers = torch.arange(experts, device=choices.device).to(narrow)
    return torch.searchsorted(keys, numbers, right=True), order


class _Blocks:
    """Each group fills whole blocks of the mean group's size, so there are two blocks a group at
    most. That takes twice the work, but reads nothing into Python."""

    def __init__(self, ends: Tensor, rows: int) -> None:
        groups, ends = ends.shape[0], ends.long()
        size, starts = rows // groups + 1, torch.cat([ends.new_zeros(1), ends[:-1]])
        counts = (ends - starts + size - 1) // size
        firsts = counts.cumsum(0) - counts
        blocks, numbers, within = (
            torch.arange(n, device=ends.device) for n in (2 * groups, rows, size)
        )

        self.owners = owners = (blocks.unsqueeze(1) >= firsts).sum(1) - 1
        sources = (starts[owners] + (blocks - firsts[owners]) * size).unsqueeze(1) + within
        self._sources = sources.where(sources < ends[owners].unsqueeze(1), rows)
        group, self._inside = (numbers.unsqueeze(1) >= starts).sum(1) - 1, numbers < ends[-1]
        self._places = (firsts[group] * size + numbers - starts[group]).where(self._inside, 0)

    def of(self, x: Tensor) -> Tensor:
        return torch.cat([x, x.new_zeros(1, x.shape[1])])[self._sources]

    def rows(self, blocks: Tensor) -> Tensor:
        return blocks.flatten(0, 1)[self._places].where(self._inside.unsqueeze(1), 0)


def by_blocks(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """`by_groups`, for where the host must not wait for `ends`."""
    blocks = _Blocks(ends, x.shape[0])
    return blocks.rows(blocks.of(x) @ weights[blocks.owners])


def within_blocks(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """`_within_groups` likewise."""
    blocks = _Blocks(ends, a.shape[0])
    owns = blocks.owners == torch.arange(ends.shape[0], device=a.device).unsqueeze(1)
    sums = owns.to(a.dtype) @ (blocks.of(a).mT @ blocks.of(b)).flatten(1)
    return sums.unflatten(1, (a.shape[1], b.shape[1]))


def _runs(ends: Tensor) -> Iterator[tuple[int, slice]]:
    stops = ends.tolist()
    return enumerate(map(slice, [0, *stops], stops))


@torch.library.custom_op("stepgraph::by_groups", mutates_args=())
def by_groups(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    y = x.new_zeros(x.shape[0], weights.shape[2])
    for group, rows in _runs(ends):
        torch.mm(x[rows], weights[group], out=y[rows])
    return y


@torch.library.custom_op("stepgraph::within_groups", mutates_args=())
def _within_groups(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """a^T b over each group's rows."""
    sums = a.new_empty(ends.shape[0], a.shape[1], b.shape[1])
    for group, rows in _runs(ends):
        torch.mm(a[rows].t(), b[rows], out=sums[group])
    return sums


def is_transposed(weights: Tensor) -> bool:
    """A gradient that lies as its weights do reaches their parameter without a copy."""
    return weights.stride(1) == 1 and weights.stride(2) != 1


def _keep(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _by_groups_backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weights, ends = ctx.saved_tensors
    dx = by_groups(dy, weights.mT, ends) if ctx.needs_input_grad[0] else None
    if not ctx.needs_input_grad[1]:
        return dx, None, None
    if is_transposed(weights):
        return dx, _within_groups(dy, x, ends).mT, None
    return dx, _within_groups(x, dy, ends), None


def _within_groups_backward(ctx: Any, dsums: Tensor) -> tuple[Tensor | None, ...]:
    a, b, ends = ctx.saved_tensors
    return by_groups(b, dsums.mT, ends), by_groups(a, dsums, ends), None


by_groups.register_fake(lambda x, weights, _: x.new_empty(x.shape[0], weights.shape[2]))
by_groups.register_autograd(_by_groups_backward, setup_context=_keep)
_within_groups.register_fake(lambda a, b, ends: a.new_empty(ends.shape[0], a.shape[1], b.shape[1]))
_within_groups.register_autograd(_within_groups_backward, setup_context=_keep)
register_flop_formula([torch.ops.stepgraph.by_groups, torch.ops.stepgraph.within_groups])(
    lambda a, b, *_, **__: 2 * a[0] * a[1] * b[-1]
)
