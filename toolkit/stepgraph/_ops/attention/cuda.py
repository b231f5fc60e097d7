"""The attention kernels of csrc/attention/attention.h, as one differentiable function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.dropout import draw_seed
from stepgraph._ops.kernels import DTYPE_CODES, address, addresses, extension, room, stream

WIDEST = 128  # the kernels hold a head in one or two panels of 64
_TILE = 64  # kAttentionTile in csrc/attention/attention.h
_LEVELS = 2**16
MOST_DROPOUT = 63488 / _LEVELS


def attend(
    sources: Sequence[Tensor],
    included_bias: Tensor | None,
    heads: int,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    """`sources` are query, key and value, or one tensor with all their heads in that order."""
    query, key = sources[0], sources[-1]
    dropped = round(dropout_p * _LEVELS)
    seed = draw_seed(query.device) if dropped else None
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())]
        mask.expand(query.shape[0], heads, query.shape[2], key.shape[2])  # raises unless it fits
        mask = _pack_mask(mask.expand(-1, -1, query.shape[2], key.shape[2]))
    scale = query.shape[3] ** -0.5 if scale is None else scale
    settings = heads, dropped, is_causal, scale
    out: Tensor = _Attend.apply(settings, mask, seed, included_bias, *sources)
    return out


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, *tensors: Any) -> Tensor:
        mask, seed, _, *sources = tensors
        out, log_sums = _forward(sources, mask, seed, *settings)
        ctx.settings = settings
        ctx.save_for_backward(mask, seed, out, log_sums, *sources)
        return out

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (mask, seed, out, log_sums, *sources), summed = ctx.saved_tensors, ctx.needs_input_grad[3]
        partials, *gradients = _backward(
            sources, out, log_sums, cotangent, summed, mask, seed, *ctx.settings
        )
        columns = sources[0].shape[1] * out.shape[3]
        sums = column_sums(partials, columns, out.dtype) if summed else None
        return None, None, None, sums, *gradients


def _tiles(positions: int) -> int:
    """Never a traced tensor's size by itself: a size of 1 costs a compilation of its own."""
    return (positions + _TILE - 1) // _TILE


def _room_for_heads(like: Tensor, heads: int) -> Tensor:
    """With a position's heads side by side, as the linear layers around attention have them."""
    batches, _, positions, width = like.shape
    return like.new_empty((batches, positions, heads, width)).transpose(1, 2)


def _readable(x: Tensor) -> Tensor:
    """The copy engine takes any layout whose rows are dense, distinct and 16-byte aligned."""
    steps = [step for step, size in zip(x.stride()[:3], x.shape[:3], strict=True) if size > 1]
    fits = x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(n and n % 8 == 0 for n in steps)
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _split(sources: Sequence[Tensor], heads: int) -> Sequence[Tensor]:
    if len(sources) == 3:
        return sources
    key_heads = (sources[0].shape[1] - heads) // 2
    return sources[0].split([heads, key_heads, key_heads], 1)


def _describe(*tensors: Tensor) -> list[Any]:
    def steps(x: Tensor) -> list[int]:  # torch leaves that of a lone element arbitrary
        return [x.stride(dim) if x.shape[dim] > 1 else x.shape[3] for dim in range(3)]

    return [extension().Heads(address(x), *steps(x)) for x in tensors]


def _operands(
    sources: Sequence[Tensor],
    out: Tensor,
    log_sums: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    heads: int,
    dropped: int,
    is_causal: bool,
    scale: float,
) -> Any:
    query, key, value = _split(sources, heads)
    return extension().Attention(
        *_describe(query, key, value, out),
        **dict(zip(("batches", "heads", "queries", "width"), query.shape, strict=True)),
        **addresses(mask=mask, seed=seed, log_sums=log_sums),
        key_heads=key.shape[1],
        keys=key.shape[2],
        mask_batches=1 if mask is None else mask.shape[0],
        mask_heads=1 if mask is None else mask.shape[1],
        dtype=DTYPE_CODES[query.dtype],
        scale=scale,
        causal=is_causal,
        dropped=dropped,
    )


@torch.library.custom_op("stepgraph::pack_attention_mask", mutates_args=())
def _pack_mask(mask: Tensor) -> Tensor:
    words, native = _mask_words(mask), extension()
    if words.numel():
        given = native.BooleanMask(address(mask), *mask.shape[:2], *mask.stride())
        native.pack_attention_mask(given, *mask.shape[2:], address(words), stream(mask.device))
    return words


@_pack_mask.register_fake
def _mask_words(mask: Tensor) -> Tensor:
    shape = (*mask.shape[:2], _tiles(mask.shape[2]) * _tiles(mask.shape[3]) * 2 * _TILE)
    return mask.new_empty(shape, dtype=torch.int64)


@torch.library.custom_op("stepgraph::attention_forward", mutates_args=())
def _forward(
    sources: Sequence[Tensor],
    mask: Tensor | None,
    seed: Tensor | None,
    heads: int,
    dropped: int,
    is_causal: bool,
    scale: float,
) -> tuple[Tensor, Tensor]:
    out, log_sums = _forward_results(sources, mask, seed, heads)
    if not all(x.numel() for x in sources):
        return out.zero_(), log_sums
    sources = [_readable(x) for x in sources]
    operands = _operands(sources, out, log_sums, mask, seed, heads, dropped, is_causal, scale)
    extension().attention_forward(operands, stream(out.device))
    return out, log_sums


@_forward.register_fake
def _forward_results(
    sources: Sequence[Tensor], mask: Tensor | None, seed: Tensor | None, heads: int, *_: Any
) -> tuple[Tensor, Tensor]:
    query = sources[0]
    shape = query.shape[0], heads, _tiles(query.shape[2]) * _TILE
    return _room_for_heads(query, heads), query.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("stepgraph::attention_backward", mutates_args=())
def _backward(
    sources: Sequence[Tensor],
    out: Tensor,
    log_sums: Tensor,
    cotangent: Tensor,
    summed: bool,
    mask: Tensor | None,
    seed: Tensor | None,
    heads: int,
    dropped: int,
    is_causal: bool,
    scale: float,
) -> list[Tensor]:
    """If `summed`, a packed gradient's partial column sums; then the gradient of each source."""
    partials, *gradients = results = _backward_results(sources, out, log_sums, cotangent, summed)
    if not all(x.numel() for x in sources):
        return [result.zero_() for result in results]
    out, cotangent, *sources = map(_readable, (out, cotangent, *sources))
    scratch = log_sums.new_empty((3, *log_sums.shape))
    targets = extension().AttentionGradients(
        *_describe(*_split(gradients, heads), cotangent),
        **addresses(scratch=scratch, partials=partials),
    )
    operands = _operands(sources, out, log_sums, mask, seed, heads, dropped, is_causal, scale)
    extension().attention_backward(operands, targets, stream(out.device))
    return results


@_backward.register_fake
def _backward_results(
    sources: Sequence[Tensor],
    out: Tensor,
    log_sums: Tensor,
    cotangent: Tensor,
    summed: bool,
    *_: Any,
) -> list[Tensor]:
    batches, positions, width = out.shape[0], *out.shape[2:]
    shape = (batches * _tiles(positions) * sources[0].shape[1] * width,)
    partials = room(out, summed, shape, torch.float32)
    return [partials, *(_room_for_heads(x, x.shape[1]) for x in sources)]
