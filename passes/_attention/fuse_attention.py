from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.fx import Node

from stepgraph._ir.body import Phase
from stepgraph._ir.nodes import absorbing, tensor_type
from stepgraph._ir.op import arguments
from stepgraph._ir.ordering import reachable
from stepgraph._ops.attention import attention_obstacle, fused_attention, packed_attention
from stepgraph._ops.rotary import rotary
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass
from stepgraph.passes._calls import explaining_calls

from .heads import Projection, projection_of, unrepeated

aten = torch.ops.aten
# Where cuDNN draws level on an H100: see _why_slower.
_LONGEST_WIDE, _LONGEST_WIDE_CAUSAL = 1024, 16384
_MOST_QUERIES_FOR_A_KEY, _KEYS_THAT_FILL_THE_GPU = 2048, 2**15


@explaining_calls
@dataclass(frozen=True)
class FuseAttention(Pass):
    """Give half-precision `scaled_dot_product_attention` to our own kernels.

    Where query, key and value come from one `split_linear`, straight or through a rotary embedding,
    they stay in its one matrix, and so do their gradients. So it goes after Amp and FuseLinears.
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
    heads = _shared_heads(draft, given)
    options = [given[name] for name in ("attn_mask", "dropout_p", "is_causal", "scale")]
    projection = projection_of(node, heads)
    repeats = reachable(_heads(given), lambda n: () if n in heads else n.all_input_nodes) - {*heads}
    with draft.before(node):
        if projection:
            counts = [tensor_type(part).shape[1] for part in heads[:2]]
            packed = _packed(draft, projection, counts)
            fused = draft.emit(packed_attention, *packed, *counts, *options)
        else:
            heads = [draft._cast(part, tensor_type(node).dtype) for part in heads]
            fused = draft.emit(fused_attention, *heads, *options)
    draft.replace(node, absorbing(fused, repeats))
    return bool(projection)


def _shared_heads(draft: Draft, given: dict[str, Any]) -> list[Node]:
    """Query, key and value, without the copies that a model makes for grouped heads."""
    query, *repeated = heads = _heads(given)
    key, value = map(unrepeated, repeated)
    alike = tensor_type(key).shape == tensor_type(value).shape
    if not (alike and isinstance(tensor_type(key).shape[1], int)):
        return heads
    sizes = (tensor_type(x)._at(draft._body.dims) for x in (query, key))
    return heads if _why_slower(given, *sizes) else [query, key, value]


def _packed(draft: Draft, projection: Projection, counts: list[Any]) -> tuple[Node, Node | None]:
    """The first two operands of packed_attention."""
    x, weight, bias, _ = arguments(projection.node).values()
    with draft.before(projection.node):
        if not projection.angles:
            constant = bias and draft.emit(aten.detach.default, bias)
            return draft.emit(aten.linear.default, x, weight, constant), bias
        packed = draft.emit(aten.linear.default, x, weight, bias)
    shape = (1, 1, *tensor_type(projection.angles[0]).shape)
    angles = (
        draft.emit(aten.reshape.default, a, [shape[-4], *shape[-2:]]) for a in projection.angles
    )
    return absorbing(draft.emit(rotary, packed, *angles, sum(counts)), projection.between), None
