"""The map of a mask's tiles, which csrc/attention/attention_mask.cuh describes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.kernels import address, addresses, extension, stream

from .call import FORBIDDING, Call

TILE = 64  # kAttentionTile in csrc/attention/attention.h
_SLOTS = 16
_UNDERFLOW = 104  # e to the minus this is 0 in fp32


def tile_count(positions: int) -> int:
    """Never a traced tensor's size by itself: a size of 1 costs a compilation of its own."""
    return (positions + TILE - 1) // TILE


def map_of(
    call: Call, queries: int, keys: int, owned: Sequence[int]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The map, `[batch or 1, heads or 1, words]`, and the ranges and labels that go with it.

    `owned` is the number of tiles of a block in each of the three kernels.
    """
    mask, ranges, labels, device = call.mask, call.ranges, call.labels, call.sources[0].device
    if mask is not None:
        mask = mask[(None,) * (4 - mask.dim())].expand(-1, -1, queries, keys)
    elif ranges is None:  # made from no layer's tensor, so that all layers share the map
        ranges = torch.zeros((1, 1, 2, 1, 1, queries), dtype=torch.int64, device=device)
        labels = torch.zeros((1, 1, 1, 1, keys), dtype=torch.int64, device=device)
    fill = call.finite_fill
    visit_all = None if fill is None else _may_outweigh(call, fill)
    tiles = _map(mask, ranges, labels, visit_all, call.is_causal, fill is not None, list(owned))
    return tiles, ranges, labels


def _may_outweigh(call: Call, fill: float) -> Tensor | None:
    """Whether scores can differ so much that a forbidden key keeps some weight. None is no.

    They cannot if each product and each bias is within a quarter of the fill, less the exponent at
    which fp32 underflows. A product is at most the larger square of its factors' norms.
    """
    limit, (query, key, _) = (-fill - _UNDERFLOW) / 4, call.parts()
    sizes = [] if call.bias is None else [call.bias.detach().float().abs()]
    if fill > FORBIDDING and not (call.softcap and call.softcap <= limit):
        scale = query.shape[3] ** -0.5 if call.scale is None else call.scale
        sizes += [x.detach().float().square().sum(3) * scale for x in (query, key)]
    within = [(size <= limit).all() for size in sizes]
    return ~functools.reduce(torch.logical_and, within) if within else None


def _sizes(queries: int, keys: int, dense: bool) -> dict[str, int]:
    """Of one matrix's part of each array of an AttentionMask, in words."""
    rows, columns = tile_count(queries), tile_count(keys)
    return {
        "stored": rows * slot_count(keys, dense) * 2 * TILE,
        "shared": rows * columns,
        "visits": 3 * rows * columns,
        "turns": 6 * (rows + columns),
        "codes": (rows * columns + 7) // 8,
    }


def slot_count(keys: int, dense: bool) -> int:
    return tile_count(keys) if dense else _SLOTS


def arrays_of(tiles: Tensor, queries: int, keys: int, dense: bool) -> dict[str, Tensor]:
    sizes, matrices = _sizes(queries, keys, dense), tiles.shape[:2].numel()
    return dict(
        zip(sizes, tiles.view(-1).split([matrices * n for n in sizes.values()]), strict=True)
    )


def describe_mask(
    tiles: Tensor | None, terms: Sequence[Tensor], queries: int, keys: int, is_causal: bool
) -> Any:
    """An AttentionMask. `terms` are contiguous ranges and labels, or nothing."""
    ranges, labels = terms or (None, None)
    batches, heads = (1, 1) if tiles is None else tiles.shape[:2]
    arrays, start = {}, address(tiles)
    for name, words in _sizes(queries, keys, not terms).items():
        arrays[name] = start
        start = start and start + batches * heads * words * torch.int64.itemsize
    return extension().AttentionMask(
        batches,
        heads,
        queries,
        keys,
        causal=is_causal,
        alternatives=0 if labels is None else labels.shape[0],
        terms=0 if labels is None else labels.shape[1],
        slots=slot_count(keys, not terms),
        **addresses(ranges=ranges, labels=labels),
        **arrays,
    )


@torch.library.custom_op("stepgraph::map_attention_tiles", mutates_args=())
def _map(
    mask: Tensor | None,
    ranges: Tensor | None,
    labels: Tensor | None,
    visit_all: Tensor | None,
    is_causal: bool,
    visit_empty_rows: bool,
    owned: Sequence[int],
) -> Tensor:
    tiles, native = _room_for_map(mask, ranges, labels), extension()
    *matrices, queries, keys = _shape(mask, ranges, labels)
    if all((*matrices, queries, keys)):
        terms = [x.contiguous() for x in (ranges, labels) if x is not None]
        native.map_attention_tiles(
            describe_mask(tiles, terms, queries, keys, is_causal),
            native.DenseMask(address(mask), *((0,) * 4 if mask is None else mask.stride())),
            owned,
            visit_empty_rows,
            address(visit_all),
            stream(tiles.device),
        )
    return tiles


def _shape(mask: Any, ranges: Any, labels: Any) -> tuple[int, ...]:
    return (*ranges.shape[3:], labels.shape[4]) if mask is None else tuple(mask.shape)


@_map.register_fake
def _room_for_map(mask: Any, ranges: Any, labels: Any, *_: Any) -> Tensor:
    batches, heads, queries, keys = _shape(mask, ranges, labels)
    words = sum(_sizes(queries, keys, mask is not None).values())
    like: Tensor = labels if mask is None else mask
    return like.new_empty((batches, heads, words), dtype=torch.int64)
