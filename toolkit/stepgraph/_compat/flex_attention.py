"""Makes `flex_attention` run as ordinary ops. It is a higher-order op, which holds functions.

Models bind the public functions by name, so it is their private parts that are replaced.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as flex
from torch.overrides import TorchFunctionMode

from .patches import Patches

_WHOLE = flex._LARGE_SPARSE_BLOCK_SIZE  # the size of a block that stands for all of a mask


def spell_out(patches: Patches) -> None:
    def options(_: Any, q: Any, k: Any, v: Any, lse: bool, given: Any, more: Any = None) -> Any:
        return {"BACKEND": "AUTO", "statistics": lse or (more is not None and any(more))}

    patches.set(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    patches.wrap(flex, "_validate_device", lambda *_: None)  # it has no backward on the CPU
    patches.wrap(flex, "_enforce_mem_layouts", lambda _, *heads: heads)
    patches.wrap(flex, "_apply_kernel_options", options)
    patches.wrap(flex, "setup_compilation_env", lambda _: contextlib.nullcontext())
    patches.wrap(flex, "flex_attention_hop", lambda _, *given: _attend(*given))


def leave_out_blocks(patches: Patches) -> None:
    """For a trace. The blocks of `create_block_mask` add nothing, and would fix the sizes."""

    def of_one_block(_: Any, blocks: Any, mask_mod: Any, lengths: Any, *sizes: int) -> Any:
        count = torch.ones(1, 1, 1, dtype=torch.int32)
        fields: Any = lengths, count, count[None] - 1, *[None] * 6, (_WHOLE, _WHOLE), mask_mod
        return flex.BlockMask(*fields)

    patches.wrap(flex, "create_mask", lambda *_: None)
    patches.wrap(flex, "_convert_mask_to_block_mask", lambda *_, **options: (None, None))
    patches.wrap(flex, "_create_sparse_block_from_block_mask", of_one_block)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: tuple[Any, ...],
    scale: float,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log sum and largest score as exponents of 2."""
    sizes = *query.shape[:3], key.shape[2]
    at = [
        torch.arange(size, device=query.device).reshape(-1, *[1] * (3 - dim))
        for dim, size in enumerate(sizes)
    ]
    allowed = _allowed(block_mask, at)
    if query.shape[1] != key.shape[1]:
        key, value = (x.repeat_interleave(query.shape[1] // key.shape[1], 1) for x in (key, value))
    unread = query.new_empty(0)
    if score_mod is flex._identity and not options["statistics"]:
        out = F.scaled_dot_product_attention(query, key, value, allowed, scale=scale)
        return out, unread, unread
    scores = (query @ key.transpose(2, 3)).to(torch.promote_types(query.dtype, torch.float32))
    with _IndexingByGrids():
        scores = score_mod(scores * scale, *at)
    if allowed is None:
        weights = scores.softmax(-1)
    else:
        scores = torch.where(allowed, scores, -math.inf)
        weights = torch.where(allowed, scores.softmax(-1), 0)
    out = weights.to(value.dtype) @ value
    if not options["statistics"]:
        return out, unread, unread
    return out, scores.logsumexp(-1) / math.log(2), scores.amax(-1).detach() / math.log(2)


def _allowed(block_mask: tuple[Any, ...], at: list[Tensor]) -> Tensor | None:
    """As the compiled kernel: whole blocks, and what the function allows of the partial ones."""
    partial, full, (rows, columns, mask_mod) = block_mask[2:4], block_mask[4:6], block_mask[-3:]
    if rows == _WHOLE and mask_mod is flex.noop_mask:
        return None
    with _IndexingByGrids():
        allowed: Tensor = mask_mod(*at)

    def listed(counts: Tensor, indices: Tensor) -> Tensor:
        valid = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
        blocks = counts.new_zeros(*counts.shape, (at[3].shape[0] + columns - 1) // columns)
        blocks = blocks.scatter_add(-1, (indices * valid).long(), valid.to(counts.dtype)) > 0
        return blocks[..., at[2] // rows, at[3] // columns]

    if rows != _WHOLE:
        allowed = allowed & listed(*partial)
        allowed = allowed if full[0] is None else allowed | listed(*full)
    return allowed.reshape((1, 1, 1, 1, *allowed.shape)[-4:])


class _IndexingByGrids(TorchFunctionMode):
    """The functions are written for one score, and get grids of all. Only `x[i][j]` minds."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            return _Indexed(args[0], ())[args[1]]
        return func(*args, **(kwargs or {}))


class _Indexed:
    def __init__(self, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self._tensor, self._indices = tensor, indices

    def __getitem__(self, more: Any) -> Any:
        indices = (*self._indices, *(more if isinstance(more, tuple) else (more,)))
        by_grids = any(isinstance(index, Tensor) for index in indices)
        if by_grids and len(indices) < self._tensor.dim():
            return _Indexed(self._tensor, indices)
        if not by_grids:
            return self._tensor[indices]
        grids = [torch.as_tensor(index, device=self._tensor.device) for index in indices]
        return torch.ops.aten.index(self._tensor, grids)
