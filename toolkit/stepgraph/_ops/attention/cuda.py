"""Attention on a GPU, as one differentiable function: by the Hopper kernels, or by Triton's."""

from __future__ import annotations

import importlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat.cudnn_attention import attend_with_log_sums
from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.dropout import draw_seed
from stepgraph._ops.kernels import extension, room

from . import hopper
from .call import DROPOUT_LEVELS, Call
from .launch import Gradients, Operands, Settings, triton_plans
from .rows import by_rows, fills_rows
from .tiles import TILE, map_of, tile_count

# Below so many blocks, the longest of them keeps the rest of the GPU waiting.
_ENOUGH_BLOCKS, _LONG_BLOCK = 512, 32


def attend(call: Call, kernels: str) -> Tensor:
    """By the `kernels` of Settings."""
    if fills_rows(call):  # rows begin at a tile's edge, and short ones have a kernel of their own
        return by_rows(call, lambda rows: attend(rows, kernels))
    sources, sinks, on_hopper = call.sources, call.sinks, kernels == "hopper"
    bias = call.bias if on_hopper else call.repeated_bias()
    if len(sources) == 1:
        sources = [sources[0].unflatten(2, (call.heads + 2 * call.key_heads, -1)).transpose(1, 2)]
    query, value = sources[0], sources[-1]
    dropped, widest = round(call.dropout_p * DROPOUT_LEVELS), max(query.shape[3], value.shape[3])
    changed = call.changes_scores or (on_hopper and dropped > 0 and widest > 128)
    mask: Sequence[Tensor | None] = (None, None, None)
    if call.is_masked or call.finite_fill is not None or not on_hopper:
        if on_hopper:
            owned = extension().attention_tiles_of_blocks(widest, changed)
        else:
            owned = [plan.tiles for plan in triton_plans(widest, changed)]
        mask = map_of(call, query.shape[2], value.shape[2], owned)
    if bias is not None:
        bias = bias[(None,) * (4 - bias.dim())]
        bias = bias if bias.dtype == query.dtype else bias.float()
    settings = Settings(
        call.heads,
        dropped,
        call.is_causal,
        query.shape[3] ** -0.5 if call.scale is None else call.scale,
        call.softcap,
        call.finite_fill,
        call.fill_replaces,
        changed,
        kernels,
    )
    seed = draw_seed(query.device) if dropped else None
    sinks = None if sinks is None else sinks.float()
    out: Tensor = _Attend.apply(settings, call.included_bias, bias, sinks, seed, *mask, *sources)
    return out


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Settings, included_bias: Any, *tensors: Any) -> Tensor:
        others, sources = tensors[:6], tensors[6:]
        out, statistics = _forward(list(sources), *others, *settings)
        ctx.settings = settings
        ctx.save_for_backward(out, statistics, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        out, statistics, *tensors = ctx.saved_tensors
        others, sources = tensors[:6], tensors[6:]
        _, summed, biased, sunk, *_ = ctx.needs_input_grad
        partials, of_bias, *gradients = _backward(
            sources, out, statistics, cotangent, summed, biased, *others, *ctx.settings
        )
        columns = sources[0].shape[1] * out.shape[3]
        return (
            None,
            column_sums(partials, columns, out.dtype) if summed else None,
            of_bias if biased else None,
            _gradient_of_sinks(others[1], out, statistics, cotangent) if sunk else None,
            *(None,) * 4,
            *gradients,
        )


def _gradient_of_sinks(sinks: Tensor, out: Tensor, statistics: Tensor, cotangent: Tensor) -> Tensor:
    log_sums, bases = statistics.narrow(3, 0, out.shape[2])
    weights = ((sinks[:, None] - bases) * math.log2(math.e) - log_sums).exp2()
    return -(weights * (out.float() * cotangent).sum(3)).sum((0, 2))


def _room_for_heads(like: Tensor, heads: int, width: int) -> Tensor:
    """With a position's heads side by side, as the linear layers around attention have them."""
    return like.new_empty((like.shape[0], like.shape[2], heads, width)).transpose(1, 2)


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


def _operands(sources: Sequence[Tensor], out: Tensor, statistics: Tensor, *rest: Any) -> Operands:
    (bias, sinks, seed, tiles, *terms), settings = rest[:6], Settings(*rest[6:])
    query, key, value = _split([_readable(x) for x in sources], settings.heads)
    terms = [x.contiguous() for x in terms if x is not None]
    sinks = None if sinks is None else sinks.contiguous()
    return Operands(query, key, value, out, statistics, tiles, terms, bias, sinks, seed, settings)


def _kernels(settings: Settings) -> Any:
    if settings.kernels == "hopper":
        return hopper
    return importlib.import_module(".triton_kernels", __package__)


_SHARED_ARGUMENTS = (
    "Tensor? bias, Tensor? sinks, Tensor? seed, Tensor? tiles, Tensor? ranges, Tensor? labels, "
    "int heads, int dropped, bool is_causal, float scale, float? softcap, float? fill, "
    "str fill_replaces, bool changed, str kernels"
)


@torch.library.custom_op(
    "stepgraph::attention_forward",
    mutates_args=(),
    schema=f"(Tensor[] sources, {_SHARED_ARGUMENTS}) -> (Tensor, Tensor)",
)
def _forward(sources: Sequence[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    out, statistics = _forward_results(sources, *rest)
    if not all(x.numel() for x in sources):
        return out.zero_(), statistics.fill_(torch.inf)
    given = _operands(sources, out, statistics, *rest)
    if given.settings.kernels != "cudnn":
        _kernels(given.settings).forward(given)
        return out, statistics
    found, log_sums = attend_with_log_sums(
        *given[:3], given.settings.is_causal, given.settings.scale
    )
    queries = out.shape[2]
    torch.mul(log_sums, math.log2(math.e), out=statistics[0, :, :, :queries])
    statistics[0, :, :, queries:] = torch.inf
    return found if found.stride() == out.stride() else out.copy_(found), statistics


@_forward.register_fake
def _forward_results(sources: Sequence[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    query, heads = sources[0], Settings(*rest[6:]).heads
    shape = 2, query.shape[0], heads, tile_count(query.shape[2]) * TILE
    out = _room_for_heads(query, heads, sources[-1].shape[3])
    return out, query.new_empty(shape, dtype=torch.float32)


def _splits(given: Operands) -> int:
    """Into how many blocks the heads that share a tile of keys are dealt, for its gradients."""
    (batches, key_heads, keys, width), (_, heads, queries, _) = given.key.shape, given.query.shape
    sharing, blocks = heads // key_heads, batches * key_heads * tile_count(keys)
    if given.tiles is not None and given.tiles.shape[1] > 1:
        return sharing
    enough = _ENOUGH_BLOCKS // 2 if width > 128 else _ENOUGH_BLOCKS  # half as many run at once
    for splits in range(1, sharing):
        short = sharing // splits * tile_count(queries) <= _LONG_BLOCK
        if sharing % splits == 0 and (short or blocks * splits >= enough):
            return splits
    return sharing


@torch.library.custom_op(
    "stepgraph::attention_backward",
    mutates_args=(),
    schema="(Tensor[] sources, Tensor out, Tensor statistics, Tensor cotangent, bool summed, "
    f"bool biased, {_SHARED_ARGUMENTS}) -> Tensor[]",
)
def _backward(
    sources: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    cotangent: Tensor,
    summed: bool,
    biased: bool,
    *rest: Any,
) -> list[Tensor]:
    """A packed gradient's partial column sums, the bias's gradient, and that of each source."""
    results = _backward_results(sources, out, statistics, cotangent, summed, biased, *rest)
    if not all(x.numel() for x in sources):
        return [result.zero_() for result in results]
    partials, of_bias, *gradients = results
    given = _operands(sources, _readable(out), statistics, *rest)
    (of_query, *wholes), splits = _split(gradients, given.settings.heads), _splits(given)
    parts = wholes
    if splits > 1:
        parts = [_room_for_heads(x, x.shape[1] * splits, x.shape[3]) for x in wholes]
    kernel_sums = summed and splits == 1 and given.settings.kernels == "hopper"
    of_key, of_value = parts
    targets = Gradients(
        of_query,
        of_key,
        of_value,
        _readable(cotangent),
        splits,
        partials if kernel_sums else None,
        biased,
    )
    of_scores = _kernels(given.settings).backward(given, targets)
    if splits > 1:
        for whole, part in zip(wholes, parts, strict=True):
            torch.sum(part.unflatten(1, (-1, splits)), 2, out=whole)
    if summed and not kernel_sums:
        sums = gradients[0].sum((0, 2), dtype=torch.float32).flatten()
        partials.zero_()[: len(sums)] = sums
    if biased:
        torch.mul(of_scores.sum_to_size(of_bias.shape), given.settings.keep_scale, out=of_bias)
    return results


@_backward.register_fake
def _backward_results(
    sources: Sequence[Tensor],
    out: Tensor,
    statistics: Tensor,
    cotangent: Tensor,
    summed: bool,
    biased: bool,
    bias: Tensor | None,
    *_: Any,
) -> list[Tensor]:
    batches, positions, width = out.shape[0], *out.shape[2:]
    shape = (batches * tile_count(positions) * sources[0].shape[1] * width,)
    like = out if bias is None else bias
    return [
        room(out, summed, shape, torch.float32),
        room(like, biased, like.shape, like.dtype),
        *(_room_for_heads(x, x.shape[1], x.shape[3]) for x in sources),
    ]
