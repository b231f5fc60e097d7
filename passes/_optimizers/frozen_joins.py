"""Lays frozen weights that a fusion joins end to end, so that their `cat` can be a view."""

from __future__ import annotations

import torch

from stepgraph.ir import Draft, FlatBuffer, Kind, OnRank, arguments, info


def pack_frozen_joins(draft: Draft) -> None:
    """Trained weights already lie so, in their buckets."""
    body = draft.body
    taken = {name for buffer in body.buffers.values() for name in buffer.members}
    for index, join in enumerate(draft.calls(torch.ops.aten.cat.default)):
        parts, dim = arguments(join).values()
        names = [info(part).name for part in parts if part.op == "placeholder"]
        variables = [body.variables[n] for n in dict.fromkeys(names) if n in body.variables]
        if dim != 0 or len(variables) != len(parts) or not taken.isdisjoint(names):
            continue
        owners = [
            body.variables[v.source] if v.kind is Kind.COPY and v.source else v for v in variables
        ]
        frozen = all(owner.kind is Kind.PARAMETER and not owner.trainable for owner in owners)
        everywhere = not any(variable.placements.find(OnRank) for variable in variables)
        if frozen and everywhere and len(dtypes := {v.type.dtype for v in variables}) == 1:
            buffer = FlatBuffer(f"@frozen{index}", dtypes.pop(), tuple(names))
            body.buffers[buffer.name] = buffer
            taken.update(names)
