"""The grouped matmuls on a GPU. They never wait for the host.

Triton's kernels serve every GPU. On Hopper, those of csrc/experts take over the launches of
`expert_mlp` that they have a form for.

`expert_mlp` keeps only its input and the first layer's result, as SonicMoE does (arXiv 2512.14080).
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ops.kernels import HOPPER_KERNEL, TRITON_KERNEL, dense, room, triton_op

from . import Adapters, Middle, expert_linear, expert_mlp, grouped_matmul, hopper
from .groups import is_kept, is_transposed, sort_choices

SCORE_PART = 64  # a score's gradient is left in one part for so many hidden columns


class _Rows(NamedTuple):
    """A matrix with the rows of all groups. Row r lies at order[r] // share, or at r for 0."""

    matrix: Tensor
    share: int = 0


class _Groups(NamedTuple):
    on_hopper: bool
    ends: Tensor
    order: Tensor | None = None

    def operands(
        self, x: _Rows, weights: Tensor, bias: Any = None, a: Any = None, b: Any = None
    ) -> _Operands:
        """What a kernel takes to compute x @ (weights + a @ b) + bias."""
        low = None if b is None else _multiply(*self.operands(x, a), False, False)
        return _Operands(
            [x.matrix, weights, bias, low, b, self.ends, self.order], x.share, self.on_hopper
        )

    def outer(self, a: _Rows, b: _Rows) -> Tensor:
        sums: Tensor = _outer(
            a.matrix, b.matrix, self.ends, self.order, a.share, b.share, self.on_hopper
        )
        return sums

    def gradient(self, x: _Rows, dy: _Rows, weights: Tensor) -> Tensor:
        return self.outer(dy, x).mT if is_transposed(weights) else self.outer(x, dy)

    def sums(self, dy: _Rows) -> Tensor:
        count = (dy.matrix if self.order is None else self.order).shape[0]
        return self.outer(_Rows(dy.matrix.new_ones(count, 1)), dy).squeeze(1)


class _Operands(NamedTuple):
    tensors: list[Any]  # x, weights, bias, low, b, ends, order
    share: int
    on_hopper: bool

    @property
    def low(self) -> _Rows:
        return _Rows(self.tensors[3])


@grouped_matmul.implementation(TRITON_KERNEL)
def _grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Any:
    return _Linear.apply(x, weights, None, ends, None, 0)


@expert_linear.implementation(TRITON_KERNEL)
def _expert_linear(x: Tensor, choices: Tensor, weights: Tensor, bias: Tensor | None) -> Any:
    ends, order = sort_choices(choices, weights.shape[0])
    y = _Linear.apply(x.flatten(0, 1), weights, bias, ends, order, choices.shape[1] // x.shape[1])
    return y.unflatten(0, choices.shape)


class _Linear(torch.autograd.Function):
    """With a `share`, the result has a row for each choice; without, the rows keep their order."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, bias: Any, ends: Tensor, order: Any, share: int
    ) -> Any:
        ctx.save_for_backward(x, weights, ends, order)
        ctx.share, groups = share, _Groups(False, ends, order)
        return _multiply(*groups.operands(_Rows(x, share), weights, bias), share > 0, True)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights, *tables), share, needs = ctx.saved_tensors, ctx.share, ctx.needs_input_grad
        groups, dy, dx = _Groups(False, *tables), _Rows(cotangent, min(share, 1)), None
        if needs[0]:
            dx = _multiply(*groups.operands(dy, weights.mT), share > 0, True)
            dx = dx.unflatten(0, (-1, share)).sum(1) if share > 1 else dx
        dweights = groups.gradient(_Rows(x, share), dy, weights) if needs[1] else None
        return dx, dweights, groups.sums(dy) if needs[2] else None, None, None, None


@expert_mlp.implementation(TRITON_KERNEL)
def _expert_mlp(
    x: Tensor,
    choices: Tensor,
    scores: Tensor,
    up: Tensor,
    up_bias: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    activation: str,
    gate: str | None,
    sharpness: float,
    limit: float | None,
    shift: float,
    adapters: Adapters,
    mask: Tensor | None,
    on_hopper: bool = False,
) -> Any:
    middle = Middle(activation, gate, sharpness, limit, shift)
    operands = x, scores.float(), up, up_bias, down, *adapters
    y = _Mlp.apply(on_hopper, middle, choices, None if mask is None else mask.detach(), *operands)
    if down_bias is None:
        return y
    chosen = choices.unsqueeze(2) == torch.arange(up.shape[0], device=x.device)
    return torch.addmm(y, scores.unsqueeze(2).where(chosen, 0).sum(1).to(y.dtype), down_bias)


@expert_mlp.implementation(HOPPER_KERNEL, unsupported=hopper.unsupported, priority=1)
def _expert_mlp_on_hopper(context: Context, **arguments: Any) -> Any:
    return _expert_mlp(**arguments, on_hopper=True)


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, on_hopper: bool, middle: Middle, choices: Tensor, mask: Any, *operands: Any
    ) -> Any:
        x, scores, up, up_bias, down, a1, b1, a2, b2 = operands
        groups = _Groups(on_hopper, *sort_choices(choices, up.shape[0]))
        first = groups.operands(_Rows(x, choices.shape[1]), up, up_bias, a1, b1)
        hidden, z = _activate(*first, *middle, mask, any(ctx.needs_input_grad))
        answers = _multiply(*groups.operands(_Rows(hidden), down, None, a2, b2), True, False)
        ctx.save_for_backward(*groups[1:], choices, mask, z, first.low.matrix, *operands)
        ctx.on_hopper, ctx.middle = on_hopper, middle
        return _combine(answers, choices, scores, up.shape[0])

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        ends, order, choices, mask, z, low, *operands = ctx.saved_tensors
        x, scores, up, _, down, a1, b1, a2, b2 = operands
        groups, experts, k = _Groups(ctx.on_hopper, ends, order), up.shape[0], choices.shape[1]
        tokens, dy, needs = _Rows(x, k), _Rows(cotangent, k), ctx.needs_input_grad[4:]

        def backwards(dy: _Rows, weights: Tensor, a: Any, b: Any) -> _Operands:
            return groups.operands(dy, weights.mT, None, *(() if b is None else (b.mT, a.mT)))

        second, with_hidden = backwards(dy, down, a2, b2), needs[4] or needs[7] or needs[8]
        dz, hidden, parts = _differentiate(*second, *ctx.middle, mask, z, scores, with_hidden)
        dz, hidden = _Rows(dz), _Rows(hidden)  # the latter times the scores
        first = backwards(dz, up, a1, b1)
        gradients: tuple[Callable[[], Tensor], ...] = (
            lambda: _combine(_multiply(*first, True, False), choices, None, experts),
            lambda: parts.sum(1).view(choices.shape).where(is_kept(choices, experts), 0),
            lambda: groups.gradient(tokens, dz, up),
            lambda: groups.sums(dz),
            lambda: groups.gradient(hidden, dy, down),
            lambda: groups.gradient(tokens, first.low, a1),
            lambda: groups.gradient(_Rows(low), dz, b1),
            lambda: groups.gradient(hidden, second.low, a2),
            lambda: groups.gradient(groups.operands(hidden, down, None, a2, b2).low, dy, b2),
        )
        wanted = zip(gradients, needs, strict=True)
        return *(None,) * 4, *(gradient() if need else None for gradient, need in wanted)


def _triton() -> Any:
    from . import triton_grouped

    return triton_grouped


def _rows_of(tensors: list[Any], width: int) -> Tensor:
    x, *_, order = tensors
    rows: Tensor = x.new_empty((x if order is None else order).shape[0], width)
    return rows


@torch.library.custom_op("stepgraph::grouped_multiply", mutates_args=())
def _multiply(
    tensors: list[Tensor | None], share: int, on_hopper: bool, scatters: bool, fills: bool
) -> Tensor:
    """It `scatters` each row to its choice's place, and `fills` those of no group with zeros."""
    y = _multiply_result(tensors)
    if on_hopper and not fills and y.shape[1] >= hopper.NARROWEST:
        hopper.multiply(tensors, share, y, scatters)
    else:
        _triton().multiply(tensors, share, y, scatters, fills)
    return y


@_multiply.register_fake
def _multiply_result(tensors: list[Any], *_: Any) -> Tensor:
    return _rows_of(tensors, tensors[1].shape[2])


@torch.library.custom_op("stepgraph::grouped_activate", mutates_args=())
def _activate(
    tensors: list[Tensor | None],
    share: int,
    on_hopper: bool,
    activation: str,
    gate: str | None,
    sharpness: float,
    limit: float | None,
    shift: float,
    mask: Tensor | None,
    keeps: bool,
) -> tuple[Tensor, Tensor]:
    """The hidden rows, and the layer's own result."""
    middle = Middle(activation, gate, sharpness, limit, shift)
    hidden, z = _activate_results(tensors, share, on_hopper, *middle, keeps)
    if on_hopper and hopper.has_epilogues(middle, mask, hidden.shape[1]):
        hopper.activate_rows(tensors, share, middle, hidden, z)
    else:
        _triton().activate_rows(tensors, share, middle, mask, hidden, z)
    return hidden, z


@_activate.register_fake
def _activate_results(tensors: list[Any], *rest: Any) -> tuple[Tensor, Tensor]:
    width, gate, keeps = tensors[1].shape[2], rest[3], rest[-1]
    hidden = _rows_of(tensors, width // 2 if gate else width)
    return hidden, room(hidden, keeps, (hidden.shape[0], width), hidden.dtype)


@torch.library.custom_op("stepgraph::grouped_differentiate", mutates_args=())
def _differentiate(
    tensors: list[Tensor | None],
    share: int,
    on_hopper: bool,
    activation: str,
    gate: str | None,
    sharpness: float,
    limit: float | None,
    shift: float,
    mask: Tensor | None,
    z: Tensor,
    scores: Tensor,
    with_hidden: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of z, the hidden rows times their scores, and the parts of the scores'."""
    middle = Middle(activation, gate, sharpness, limit, shift)
    results = _differentiate_results(tensors, z, scores, with_hidden)
    if on_hopper and hopper.has_epilogues(middle, mask, z.shape[1] // 2):
        hopper.differentiate_rows(tensors, share, middle, z, dense(scores), *results)
    else:
        _triton().differentiate_rows(tensors, share, middle, mask, z, dense(scores), *results)
    return results


@_differentiate.register_fake
def _differentiate_results(tensors: list[Any], *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    (*_, z, _, with_hidden), width = rest, tensors[1].shape[2]
    return (
        z.new_empty(z.shape),
        room(z, with_hidden, (z.shape[0], width), z.dtype),
        z.new_empty((z.shape[0], -(-width // SCORE_PART)), dtype=torch.float32),
    )


@torch.library.custom_op("stepgraph::grouped_outer", mutates_args=())
def _outer(
    a: Tensor,
    b: Tensor,
    ends: Tensor,
    order: Tensor | None,
    a_share: int,
    b_share: int,
    on_hopper: bool,
) -> Tensor:
    """a^T b over each group's rows."""
    sums = _outer_result(a, b, ends)
    kernels: Any = hopper if on_hopper and min(sums.shape[1:]) >= hopper.NARROWEST else _triton()
    kernels.outer(dense(a), dense(b), dense(ends), order, (a_share, b_share), sums)
    return sums


@_outer.register_fake
def _outer_result(a: Tensor, b: Tensor, ends: Tensor, *_: Any) -> Tensor:
    return a.new_empty(ends.shape[0], a.shape[1], b.shape[1])


@triton_op("stepgraph::combine_choices")
def _combine(rows: Tensor, choices: Tensor, scores: Tensor | None, experts: int) -> Tensor:
    y = _combine_result(rows, choices)
    _triton().combine(rows, dense(choices), None if scores is None else dense(scores), experts, y)
    return y


@_combine.register_fake
def _combine_result(rows: Tensor, choices: Tensor, *_: Any) -> Tensor:
    return rows.new_empty(choices.shape[0], rows.shape[1])
