"""The fused, sharded form of an update rule that has no kernel: its formula, on one bucket.

An elementwise formula runs on the rank's shard as it lies. Any other needs whole tensors. Its
bucket then holds tensors of one shape, each on one rank, and it runs on those as a batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat.tracing import make_fx
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.op import op
from stepgraph._ir.state.variables import ALIGNMENT, Variable, flatten, unflatten
from stepgraph._ops.orthogonalize import orthogonalize
from stepgraph._ops.steps import Steps, check_steps, run_steps

from .bucket import Bucket
from .flat import flat_shard
from .segments import FLOATS
from .shards import own_shard, share_weights, state_of


def _types(gradient: Any, master: Any, moments: Any, copy: Any, *args: Any, **options: Any) -> Any:
    check_steps(options["steps"])
    return tuple(state_of([master], [moments], [copy]))


@op(direct=True, infer=_types)
def flat_update(
    context: Context,
    gradient: Bucket,
    master: Tensor,
    moments: Sequence[Tensor],
    copy: Tensor | None,
    factor: Tensor | None,
    skipped: Tensor,
    scalars: Sequence[Tensor],
    *,
    steps: Steps,
    results: Sequence[str],
    buffer: str,
    shard: str | None,
    after: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """Unless `skipped`, update this rank's shard along `shard` in place; then share the weights.

    The steps take `gradient * factor`, the master, the moments and the scalars, of which a vector
    has one for each parameter. `results` are the registers of the new master and moments. `buffer`
    names the masters'. It returns the state that it was given.
    """
    state = master, moments, copy
    return _update(
        context, gradient, *state, factor, skipped, scalars, steps, results, buffer, shard
    )


@flat_update.implementation("compiled formula", dtypes=FLOATS)
def _compiled(
    context: Context,
    gradient: Bucket,
    master: Tensor,
    moments: Sequence[Tensor],
    copy: Tensor | None,
    factor: Tensor | None,
    skipped: Tensor,
    scalars: Sequence[Tensor],
    steps: Steps,
    results: Sequence[str],
    buffer: str,
    shard: str | None,
) -> tuple[Tensor, ...]:
    operands = gradient, master, moments, copy, factor, skipped, scalars
    return _update(context, *operands, steps, results, buffer, shard, _run_compiled)


@dataclass(frozen=True)
class _Formula:
    """The update of rows of state. A row is a whole tensor if there is one to shape it `like`."""

    context: Context
    steps: Steps
    results: Sequence[str]
    like: Variable | None

    def __call__(
        self,
        gradient: Tensor,
        state: list[Tensor],
        copies: list[Tensor],
        factors: list[Tensor],
        scalars: list[Tensor],
        skipped: Tensor,
        filled: Tensor,
    ) -> None:
        """`filled` says how much of each row is not padding."""
        gradient = gradient.to(state[0].dtype)
        for factor in factors:
            gradient = gradient * factor.to(gradient.dtype)
        own = [0 if scalar.dim() else None for scalar in scalars]
        if self.like or 0 in own:
            dims = (own if 0 in own else None, *[0] * (1 + len(state)))
            new = torch.vmap(self._on_row, dims)(scalars, gradient, *state)
        else:
            new = run_steps(self.steps, [gradient, *state, *scalars], self.results, self.context)
        kept = skipped
        if not self.like:  # whole tensors come without their padding
            kept = kept | (torch.arange(gradient.shape[1], device=gradient.device) >= filled)
        values = [torch.where(kept, a, b.to(a.dtype)) for a, b in zip(state, new, strict=True)]
        for target, value in zip((*state, *copies), (*values, values[0]), strict=False):
            target.copy_(value)

    def _on_row(self, scalars: list[Tensor], *rows: Tensor) -> list[Tensor]:
        tensors = [unflatten(row, self.like) for row in rows] if self.like else rows
        new = run_steps(self.steps, [*tensors, *scalars], self.results, self.context, _call_batched)
        return [flatten(tensor, self.like.order) for tensor in new] if self.like else list(new)


def _call_batched(target: Any, args: Any, kwargs: Any, context: Context) -> Any:
    if target is not orthogonalize:
        return call_op(target, args, kwargs, context)
    _, x, *options = target.bind(None, *args, **kwargs).values()
    return _OnStack.apply(x, lambda stack: target.run(context, stack, *options))


class _OnStack(torch.autograd.Function):
    """Under vmap, it hands the whole batch to a function that takes stacks."""

    @staticmethod
    def forward(x: Tensor, function: Any) -> Tensor:
        return function(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """It is never differentiated."""

    @staticmethod
    def vmap(info: Any, in_dims: Any, x: Tensor, function: Any) -> tuple[Tensor, int]:
        return function(x.movedim(in_dims[0], 0)), 0


def _update(
    context: Context,
    gradient: Bucket,
    master: Tensor,
    moments: Sequence[Tensor],
    copy: Tensor | None,
    factor: Tensor | None,
    skipped: Tensor,
    scalars: Sequence[Tensor],
    steps: Steps,
    results: Sequence[str],
    buffer: str,
    shard: str | None,
    run: Callable[..., None] = _Formula.__call__,
) -> tuple[Tensor, ...]:
    pieces, like = context.pieces(buffer, shard), context.members(buffer)[0]
    whole, width = context.buffers[buffer].whole, context.layout(buffer, shard).unit

    def rows(flat: Tensor) -> Tensor:
        found = own_shard(context, buffer, shard, flat).view(-1, width)
        return found[: len(pieces), : like.type.numel()] if whole else found

    spans = gradient.spans(context, shard)  # every rank waits for the transfer
    if pieces:
        if whole and not isinstance(gradient.data, Tensor):
            gradients = torch.stack([span.tensor() for span in spans])
        else:
            gradients = rows(flat_shard(context, gradient, shard))
        state = [rows(flat) for flat in (master, *moments)]
        copies = [] if copy is None else [rows(copy)]
        factors = [x for x in (gradient.times(factor),) if x is not None]
        filled = _filled(context, buffer, shard)[: len(gradients)]
        if any(scalar.dim() for scalar in scalars):
            owners = _owners(context, buffer, shard)[: len(gradients)]
            scalars = [x.index_select(0, owners) if x.dim() else x for x in scalars]
        formula = _Formula(context, steps, results, like if whole else None)
        run(formula, gradients, state, copies, factors, list(scalars), skipped, filled)
    share_weights(context, [buffer], [shard], [master], [copy])
    return tuple(state_of([master], [moments], [copy]))


def _filled(context: Context, buffer: str, shard: str | None) -> Tensor:
    """For each row of this rank's shard, how many of its elements are not padding."""
    key = ("filled", buffer, shard)
    if key not in context.scratch:
        layout = context.layout(buffer, shard)
        counts = torch.zeros(layout.shard_size // layout.unit, 1, dtype=torch.int64)
        for piece in context.pieces(buffer, shard):
            left = torch.arange(piece.count, 0, -layout.unit).clamp(max=layout.unit)
            counts[piece.offset // layout.unit :][: len(left), 0] = left
        narrow = torch.int8 if layout.unit == ALIGNMENT else torch.int64
        context.scratch[key] = counts.to(context.device, narrow)
    return context.scratch[key]


def _owners(context: Context, buffer: str, shard: str | None) -> Tensor:
    """For each row of this rank's shard, the member that it belongs to."""
    key = ("owners", buffer, shard)
    if key not in context.scratch:
        layout = context.layout(buffer, shard)
        owners = torch.zeros(layout.shard_size // layout.unit, dtype=torch.int32)
        for piece in context.pieces(buffer, shard):
            owners[piece.offset // layout.unit :] = piece.member
        context.scratch[key] = owners.to(context.device)
    return context.scratch[key]


def _run_compiled(formula: _Formula, gradient: Tensor, *others: Any) -> None:
    """Buckets that differ only in their length share the code of an elementwise formula."""
    like, dtypes = formula.like, [[(x.dtype, x.dim()) for x in group] for group in others[:4]]
    sizes = like and (like.type, like.order, gradient.shape, gradient.stride())
    key = repr(("formula", formula.steps, formula.results, gradient.dtype, dtypes, sizes))
    scratch = formula.context.scratch
    if key not in scratch:
        trace = make_fx(lambda *args: formula(*args), tracing_mode="fake" if like else "symbolic")
        scratch[key] = torch.compile(trace(gradient, *others), fullgraph=True)
    scratch[key](gradient, *others)
