"""The attention kernels in a lowered graph."""

from __future__ import annotations

from collections.abc import Hashable

import torch
from torch.fx import Node

from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import signature

from . import tiles as tiles  # it defines the kernel's op


@lowered_pass
class ShareTileMaps(LoweredPass):
    """Map the tiles of a mask once, for all the layers that have that mask."""

    def rewrite(self, graph: LoweredGraph) -> str:
        calls = graph.calls(torch.ops.stepgraph.map_attention_tiles.default)
        first: dict[Hashable, Node] = {}
        for call in calls:
            call.replace_all_uses_with(first.setdefault(_recipe(call), call))
        return f"{len(calls)} attentions share {len(first)} maps" if len(first) < len(calls) else ""


def _recipe(node: Node) -> Hashable:
    """How its op of the program computes it from that op's operands."""
    origin = node.meta["origin"]
    return signature(node, lambda x: _recipe(x) if x.meta.get("origin") is origin else x)
