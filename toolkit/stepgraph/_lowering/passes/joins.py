from __future__ import annotations

import itertools
import typing

import torch
from torch.fx import Node

from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import (
    byte_text,
    readers,
    stretch,
    strided_type,
    with_aliases,
    written_by,
)

aten = torch.ops.aten


@lowered_pass
class ReadJoinsInPlace(LoweredPass):
    """Make a view of weights that are concatenated and already lie end to end, such as those of Q,
    K and V. That saves a copy in each step, and its memory until the backward."""

    def rewrite(self, graph: LoweredGraph) -> str:
        places, output = graph.places, graph.graph.output_node()
        count = nbytes = 0
        for join in graph.calls(aten.cat.default):
            parts = typing.cast(list[Node], join.args[0])
            if join.args[1:] not in ((), (0,)) or join.kwargs or not places.keys() >= set(parts):
                continue
            (flat, start), counts = places[parts[0]], [strided_type(p).numel() for p in parts]
            *offsets, _ = itertools.accumulate(counts, initial=start)
            if [places[part] for part in parts] != [(flat, offset) for offset in offsets]:
                continue
            # Unlike a copy, a view changes with the state.
            assigned = any(part in written_by(user) for part in parts for user in part.users)
            update = min((n for n in flat.users if n.target is not stretch), default=output)
            # `as_strided` counts from the start of the memory.
            is_strided = any(view.target is aten.as_strided.default for view in with_aliases(join))
            is_only_read = all(r < update and not written_by(r) for r in readers(join))
            if is_only_read and not (assigned or is_strided):
                view = graph.emit(join, stretch, flat, start, list(strided_type(join).shape))
                join.replace_all_uses_with(view)
                count, nbytes = count + 1, nbytes + graph.nbytes(view)
        return f"{count} joined weights of {byte_text(nbytes)} are not copied" if count else ""
