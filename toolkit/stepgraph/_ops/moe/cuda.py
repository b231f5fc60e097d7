"""The fused ops by the kernels of csrc/moe, which never wait for the host."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.kernels import (
    DTYPE_CODES,
    address,
    dense,
    extension,
    room,
    stream,
)

from .fused_moe import (
    fused_moe_combine,
    fused_moe_dispatch,
    fused_moe_route,
    fused_moe_route_dispatch,
)


@fused_moe_route.implementation(unsupported=lambda logits: _emptiness(logits))
def _route_alone(logits: Tensor, capacity: int, k: int, renormalize: str, aux: str) -> Any:
    nothing = logits.new_empty((logits.shape[0], 0))
    return _Route.apply(nothing, logits.float(), capacity, k, renormalize, aux)[:4]


@fused_moe_route_dispatch.implementation(unsupported=lambda logits, x: _emptiness(logits, x))
def _route_and_dispatch(
    logits: Tensor, x: Tensor, capacity: int, k: int, renormalize: str, aux: str
) -> Any:
    return _Route.apply(x, logits.float(), capacity, k, renormalize, aux)


@fused_moe_dispatch.implementation(unsupported=lambda x: _emptiness(x))
def _dispatch(x: Tensor, rows: Tensor, load: Tensor, capacity: int) -> Any:
    return _Dispatch.apply(x, rows, load, capacity)


@fused_moe_combine.implementation(unsupported=lambda buffer, rows: _emptiness(buffer, rows))
def _combine(buffer: Tensor, weights: Tensor, rows: Tensor, load: Tensor) -> Any:
    return _Combine.apply(buffer, weights.float(), rows, load)


def _emptiness(*tensors: Tensor) -> str:
    sizes = (size for tensor in tensors for size in tensor.shape if isinstance(size, int))
    return "" if all(sizes) else "its input is empty"


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, logits: Tensor, capacity: int, k: int, renormalize: str, aux: str
    ) -> tuple[Tensor, ...]:
        results = _route(x, logits, capacity, k, renormalize, k if aux == "all" else 1)
        weights, chosen, rows, slopes, buffer, load, loss = results
        ctx.save_for_backward(logits, weights, chosen, rows, slopes)
        ctx.renormalize = renormalize
        ctx.set_materialize_grads(False)  # or autograd fills zeros for the rows and the load
        return weights, rows, load, loss, buffer

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        logits, weights, *tables = ctx.saved_tensors
        dweights, _, _, daux, dbuffer = cotangents
        moves = dbuffer is not None and ctx.needs_input_grad[0]
        dx, dlogits = _route_backward(
            [logits, weights, *tables],
            torch.zeros_like(weights) if dweights is None else dweights,
            logits.new_zeros(()) if daux is None else daux,
            dbuffer if moves else logits.new_empty((logits.shape[1], 1, 0)),
            ctx.renormalize,
        )
        return dx if moves else None, dlogits, None, None, None, None


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, load: Tensor, capacity: int) -> Any:
        ctx.save_for_backward(rows)
        return _scatter(x, rows, load, None, None, capacity)[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return _gather(cotangent, *ctx.saved_tensors, None), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, buffer: Tensor, weights: Tensor, rows: Tensor, load: Tensor) -> Any:
        ctx.save_for_backward(rows, load, weights, buffer)
        return _gather(buffer, rows, weights)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        rows, load, weights, buffer = ctx.saved_tensors
        return *_scatter(cotangent, rows, load, weights, buffer, buffer.shape[1]), None, None


def _dense(*tensors: Tensor | None) -> list[Tensor | None]:
    """Keep the list until the launch: a copy's memory must not be handed out again before."""
    return [None if tensor is None else dense(tensor) for tensor in tensors]


def _tables(tensors: Any, renormalize: str) -> Any:
    return extension().Route(*map(address, tensors), getattr(extension().Renormalize, renormalize))


@torch.library.custom_op("stepgraph::moe_route", mutates_args=())
def _route(
    x: Tensor, logits: Tensor, capacity: int, k: int, renormalize: str, counted: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    x, logits, results = dense(x), dense(logits), _route_results(x, logits, capacity, k)
    shape = extension().Routing(*logits.shape, k, capacity)
    scratch = logits.new_empty(extension().moe_route_scratch(shape))
    extension().moe_route(
        shape,
        _tables((logits, *results[:4]), renormalize),
        *(counted, x.shape[1], DTYPE_CODES[x.dtype]),
        *map(address, (x, *results[4:], scratch)),
        stream(logits.device),
    )
    return results


def _route_results(
    x: Tensor, logits: Tensor, capacity: int, k: int, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The tables of `Route` in csrc/moe/moe.h; then the buffer, the load and the auxiliary loss."""
    tokens, experts = logits.shape
    return (
        logits.new_empty((tokens, k)),
        logits.new_empty((tokens, k), dtype=torch.int32),
        logits.new_empty((tokens, k), dtype=torch.int64),
        logits.new_empty(experts),
        x.new_empty((experts, capacity, x.shape[1])),
        logits.new_empty(experts, dtype=torch.int64),
        logits.new_empty(()),
    )


@torch.library.custom_op("stepgraph::moe_route_backward", mutates_args=())
def _route_backward(
    route: list[Tensor], dweights: Tensor, daux: Tensor, dbuffer: Tensor, renormalize: str
) -> tuple[Tensor, Tensor]:
    (tokens, k), (experts, capacity, width) = dweights.shape, dbuffer.shape
    tables, cotangents = _dense(*route), _dense(dweights, daux, dbuffer)
    dx, dlogits = _route_backward_results(route, dweights, daux, dbuffer, renormalize)
    extension().moe_route_backward(
        extension().Routing(tokens, experts, k, capacity),
        _tables(tables, renormalize),
        *(width, DTYPE_CODES[dx.dtype], *map(address, (*cotangents, dlogits, dx))),
        stream(dx.device),
    )
    return dx, dlogits


def _route_backward_results(
    route: list[Tensor], dweights: Tensor, daux: Tensor, dbuffer: Tensor, renormalize: str
) -> tuple[Tensor, Tensor]:
    logits = route[0]
    return dbuffer.new_empty((logits.shape[0], dbuffer.shape[2])), logits.new_empty(logits.shape)


@torch.library.custom_op("stepgraph::moe_scatter", mutates_args=())
def _scatter(
    x: Tensor,
    rows: Tensor,
    load: Tensor,
    weights: Tensor | None,
    other: Tensor | None,
    capacity: int,
) -> tuple[Tensor, Tensor]:
    tensors = _dense(x, rows, load, weights, other)
    results = _scatter_results(x, rows, load, weights, other, capacity)
    extension().moe_scatter(
        extension().Routing(len(rows), len(load), rows.shape[1], capacity),
        *(x.shape[1], DTYPE_CODES[x.dtype], *map(address, (*tensors, *results)), stream(x.device)),
    )
    return results


def _scatter_results(
    x: Tensor, rows: Tensor, load: Tensor, weights: Any, other: Any, capacity: int
) -> tuple[Tensor, Tensor]:
    buffer = x.new_empty((load.shape[0], capacity, x.shape[1]))
    return buffer, room(x, other is not None, rows.shape, torch.float32)


@torch.library.custom_op("stepgraph::moe_gather", mutates_args=())
def _gather(buffer: Tensor, rows: Tensor, weights: Tensor | None) -> Tensor:
    experts, capacity, width = buffer.shape
    tensors, tokens = _dense(buffer, rows, weights), buffer.new_empty((len(rows), width))
    extension().moe_gather(
        extension().Routing(len(rows), experts, rows.shape[1], capacity),
        *(width, DTYPE_CODES[buffer.dtype], *map(address, (*tensors, tokens))),
        stream(buffer.device),
    )
    return tokens


_route.register_fake(_route_results)
_route_backward.register_fake(_route_backward_results)
_scatter.register_fake(_scatter_results)
_gather.register_fake(lambda buffer, rows, _: buffer.new_empty((rows.shape[0], buffer.shape[2])))
