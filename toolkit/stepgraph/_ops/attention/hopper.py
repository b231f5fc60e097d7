"""Launches the kernels of csrc/attention."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ops.kernels import DTYPE_CODES, address, addresses, extension, stream

from .launch import Gradients, Operands
from .tiles import TILE, describe_mask, tile_count

# A tile's rows are (warp, half, row) and its columns (sixteen, eight, thread, pair). A thread finds
# its elements side by side in the order (sixteen, warp, row, thread, eight, half, pair).
_ROWS, _COLUMNS = (4, 2, 8), (4, 2, 4, 2)
_TO_THREADS = (0, 1, 2, 6, 7, 3, 5, 9, 8, 4, 10)
# Keys for each 64 columns of a head. On fewer, the backward with seven matmuls is as fast.
SHORTEST_FOR_RELAY = 1024
_LARGEST_RELAY = 256 << 20  # bytes; a step that would need more is short of memory as it is


def forward(given: Operands) -> None:
    bias = None if given.bias is None else _in_tiles(given.bias)
    extension().attention_forward(_describe(given, bias), stream(given.out.device))


def backward(given: Operands, gradients: Gradients) -> Tensor | None:
    bias = transposed = of_bias = None
    if given.bias is not None:
        bias, transposed = _in_tiles(given.bias), _in_tiles(given.bias.mT).transpose(2, 3)
    if gradients.of_bias:
        counts = [tile_count(x.shape[2]) for x in (given.query, given.key)]
        of_bias = given.out.new_empty((*given.query.shape[:2], *counts, TILE * TILE))
    scratch = given.statistics.new_empty((2, *given.statistics.shape))
    words = relay_words(given)
    relay = scratch.new_empty(words) if words else None
    targets = extension().AttentionGradients(
        *map(_describe_heads, gradients[:4]),
        **addresses(scratch=scratch, relay=relay, partials=gradients.partials, bias=of_bias),
        splits=gradients.splits,
        transposed_bias=_describe_bias(transposed),
    )
    extension().attention_backward(_describe(given, bias), targets, stream(given.out.device))
    return None if of_bias is None else _from_tiles(of_bias, given)


def relay_words(given: Operands) -> int:
    """The room in which the backward with five matmuls sums dq; none if another is to serve."""
    settings, widest = given.settings, max(given.query.shape[3], given.value.shape[3])
    is_plain = settings.kernels == "hopper" and given.tiles is None and not settings.changed
    if not is_plain or widest > (64 if settings.dropped else 128):
        return 0
    if given.key.shape[2] < SHORTEST_FOR_RELAY * tile_count(widest):
        return 0
    panels = given.statistics[0].numel() // TILE * tile_count(widest)
    return panels * (TILE * TILE + 1) + 1 if 4 * panels * TILE * TILE <= _LARGEST_RELAY else 0


def _in_tiles(bias: Tensor) -> Tensor:
    """`[batch, head, tile of rows, tile of columns, elements]`, each as broadcast as it was."""
    bias = bias.expand(-1, -1, *(TILE if size == 1 else size for size in bias.shape[2:]))
    batches, heads, rows, columns = bias.shape
    if rows % TILE or columns % TILE:
        bias = F.pad(bias, (0, -columns % TILE, 0, -rows % TILE))
    cut = bias.reshape(batches, heads, tile_count(rows), *_ROWS, tile_count(columns), *_COLUMNS)
    return cut.permute(_TO_THREADS).contiguous().flatten(4)


def _from_tiles(gradient: Tensor, given: Operands) -> Tensor:
    """`[batch, head, query, key]`, with the bias's batch."""
    assert given.bias is not None
    if len(gradient) != len(given.bias):
        gradient = gradient.unflatten(0, (-1, len(given.bias))).sum(0, dtype=torch.float32)
    batches, heads, rows, columns, _ = gradient.shape
    shape = (batches, heads, rows, *_ROWS, columns, *_COLUMNS)
    cut = gradient.view([shape[dim] for dim in _TO_THREADS])
    whole = cut.permute([_TO_THREADS.index(dim) for dim in range(len(shape))])
    whole = whole.reshape(batches, heads, rows * TILE, columns * TILE)
    return whole[:, :, : given.query.shape[2], : given.key.shape[2]]


def _describe_bias(tiles: Tensor | None) -> Any:
    if tiles is None:
        return extension().BiasTiles(0, False, 1, 0, 0, 0, 0)
    steps = [tiles.stride(dim) // TILE**2 if tiles.shape[dim] > 1 else 0 for dim in range(4)]
    return extension().BiasTiles(address(tiles), tiles.dtype == torch.float32, len(tiles), *steps)


def _describe_heads(x: Tensor) -> Any:
    # Torch leaves the stride of a lone element arbitrary.
    steps = [x.stride(dim) if x.shape[dim] > 1 else x.shape[3] for dim in range(3)]
    return extension().Heads(address(x), *steps)


def _describe(given: Operands, bias: Tensor | None) -> Any:
    query, key, value, settings = given.query, given.key, given.value, given.settings
    changes = extension().ScoreChanges(
        any=settings.changed,
        bias=_describe_bias(bias),
        cap=settings.softcap or 0,
        fill=-torch.inf if settings.fill is None else settings.fill,
        fill_replaces_product=settings.replaces("product"),
        fill_replaces_bias=settings.replaces("bias"),
        sinks=address(given.sinks),
    )
    mask = describe_mask(given.tiles, given.terms, query.shape[2], key.shape[2], settings.is_causal)
    return extension().Attention(
        *map(_describe_heads, given[:4]),
        **dict(zip(("batches", "heads", "queries", "width"), query.shape, strict=True)),
        **addresses(seed=given.seed, log_sums=given.statistics[0], bases=given.statistics[1]),
        key_heads=key.shape[1],
        keys=key.shape[2],
        value_width=value.shape[3],
        dtype=DTYPE_CODES[query.dtype],
        scale=settings.scale,
        mask=mask,
        changes=changes,
        dropped=settings.dropped,
    )
