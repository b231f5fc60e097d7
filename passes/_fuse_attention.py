from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph._ir.body import Phase
from stepgraph._ir.draft import Draft
from stepgraph._ir.nodes import is_item, item_index, operand, tensor_type
from stepgraph._ir.op import arguments
from stepgraph._ir.passes import Pass
from stepgraph._ops.attention import attention_obstacle, fused_attention, packed_attention
from stepgraph._ops.linear import split_linear

aten = torch.ops.aten
# Where cuDNN draws level on an H100: see _why_slower.
_LONGEST_WIDE, _LONGEST_WIDE_CAUSAL = 1024, 16384
_MOST_QUERIES_FOR_A_KEY, _KEYS_THAT_FILL_THE_GPU = 2048, 2**15


@dataclass(frozen=True)
class FuseAttention(Pass):
    """Give half-precision `scaled_dot_product_attention` to our own kernels.

    Where query, key and value come straight from one `split_linear`, they stay in its one matrix,
    and so do their gradients. So it goes after Amp and FuseLinears.
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        target = aten.scaled_dot_product_attention.default
        fused, packed, obstacles = 0, 0, set()
        for node in draft.step.find_nodes(op="call_function", target=target):
            if obstacle := _obstacle(draft, arguments(node)):
                obstacles.add(obstacle)
            else:
                fused, packed = fused + 1, packed + _fuse(draft, node)
        if fused:
            draft.prune()
            draft.note(f"{fused} attentions, {packed} of them packed")
        for obstacle in sorted(obstacles):
            draft.note(f"attention is left to torch where {obstacle}")


def _heads(given: dict[str, Any]) -> list[Node]:
    return [given[name] for name in ("query", "key", "value")]


def _obstacle(draft: Draft, given: dict[str, Any]) -> str:
    mask = given["attn_mask"] and tensor_type(given["attn_mask"])
    heads = [tensor_type(x) for x in _heads(given)]
    obstacle = attention_obstacle(heads, mask, given["dropout_p"], given["scale"])
    return obstacle or _why_slower(given, *(x._at(draft._body.dims) for x in heads[:2]))


def _why_slower(given: dict[str, Any], query: Sequence[int], key: Sequence[int]) -> str:
    """Why torch would be faster at the example's sizes; empty if it would not."""
    (batches, heads, queries, width), (_, key_heads, keys, _) = query, key
    # One block sums a tile of keys' gradients over all the heads that share them.
    crowded = heads > key_heads and heads // key_heads * queries > _MOST_QUERIES_FOR_A_KEY
    if crowded and batches * key_heads * keys < _KEYS_THAT_FILL_THE_GPU:
        return "many heads share few keys"
    # Our backward has two more products. They tell where products are nearly all of the work.
    plain = not (given["attn_mask"] or given["dropout_p"])
    longest = _LONGEST_WIDE_CAUSAL if given["is_causal"] else _LONGEST_WIDE
    return "wide heads have long rows" if plain and width > 64 and keys > longest else ""


def _fuse(draft: Draft, node: Node) -> bool:
    """Returns whether it took in the projection."""
    given = arguments(node)
    heads = _heads(given)
    options = [given[name] for name in ("attn_mask", "dropout_p", "is_causal", "scale")]
    projection = _projection_of(heads)
    if projection:
        x, weight, bias, _ = arguments(projection).values()
        with draft.before(projection):
            constant = bias and draft.emit(aten.detach.default, bias)
            packed = draft.emit(aten.linear.default, x, weight, constant)
        counts = [tensor_type(part).shape[1] for part in heads[:2]]
    with draft.before(node):
        if projection:
            draft.replace(node, draft.emit(packed_attention, packed, bias, *counts, *options))
        else:
            draft.replace(node, draft.emit(fused_attention, *heads, *options))
    return bool(projection)


def _projection_of(heads: list[Node]) -> Node | None:
    """The split_linear whose three results, in order, are these heads and go nowhere else."""
    parts = [part for part in map(_cut_into_heads, heads) if part and is_item(part)]
    if [item_index(part) for part in parts] != [0, 1, 2]:
        return None
    source = operand(parts[0])
    if source.target is not split_linear or set(source.users) != set(parts):
        return None
    return source if len(arguments(source)["widths"]) == 3 else None


def _cut_into_heads(node: Node) -> Node | None:
    """x, if `node` is `x.reshape(batch, positions, heads, width).transpose(1, 2)` and alone."""
    if not _swaps_middle(node) or operand(node).target is not aten.reshape.default:
        return None
    cut = operand(node)
    x = operand(cut)
    alone = all(len(n.users) == 1 for n in (node, cut, x))
    return x if alone and tensor_type(x).shape[:-1] == tensor_type(cut).shape[:2] else None


def _swaps_middle(node: Node) -> bool:
    if node.target is aten.transpose.int:
        return {arguments(node)[name] % 4 for name in ("dim0", "dim1")} == {1, 2}
    if node.target is aten.permute.default:
        return [dim % 4 for dim in arguments(node)["dims"]] == [0, 2, 1, 3]
    return False
