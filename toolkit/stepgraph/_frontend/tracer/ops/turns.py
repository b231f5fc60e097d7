"""Loops that concatenate all experts' indices and answers, and then put them back at once.

Ops on such a concatenation are done on each turn's part instead, up to the put. The loop then looks
like one that puts back as it goes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._frontend.tracer.fakes import map_tensors, spelling, tensors_in
from stepgraph._frontend.tracer.recording import result_of
from stepgraph._ir.op import op_name
from stepgraph._ir.symbolic import SYMBOLIC

from . import across_rows, idle_experts, padded_ops

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

    from .selections import Selections


class Turns:
    """Call its methods while `rows` rewrites."""

    def __init__(self, recorder: Recorder, rows: Selections) -> None:
        self._recorder, self._rows = recorder, rows
        self._parts: dict[Node, list[Tensor]] = {}

    def joined(self, parts: Sequence[Tensor]) -> Tensor | None:
        """Their concatenation, if each has the rows of one expert."""
        masks = (self._rows.mask_of(part.shape[0]) for part in parts)
        if not all(mask and idle_experts.is_turn(mask) for mask in masks):
            return None
        whole: Tensor = across_rows.RULES["cat"](self._rows, None, {"tensors": parts, "dim": 0})
        read, fresh = self._recorder.read, self._recorder.fresh  # the model may write the parts
        self._parts[read(whole)] = [
            fresh(result_of(read(x)), read(x), x.requires_grad) for x in parts
        ]
        return whole

    def by_parts(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        name, literals = op_name(op), list[Any]()
        map_aggregate((args, kwargs), literals.append)
        is_row_wise = (
            torch.Tag.pointwise in getattr(op, "tags", ())
            or name == "cast"
            or (name == "unsqueeze" and args[1] not in (0, -args[0].dim() - 1))
            or (name == "index" and args[1][0] is not None and not self._rows.involves(args[0]))
        )
        if not is_row_wise or any(isinstance(x, SYMBOLIC) for x in literals):
            return None
        turns = self._apart((args, kwargs))
        return self.joined([op(*own, **named) for own, named in turns]) if turns else None

    def put_apart(self, x: Tensor, indices: Any, rows: Tensor, adds: bool) -> Tensor | None:
        turns = self._apart((list(indices), rows))
        for own, part in turns:
            x = padded_ops.put_rows(self._rows, x, own, part, adds)
        return x if turns else None

    def _apart(self, arguments: Any) -> list[Any]:
        """The arguments for each turn; none unless all chosen rows come in the same parts."""
        chosen = filter(self._rows.involves, tensors_in(arguments) if self._parts else ())
        parts = {id(x): self._parts.get(self._recorder.read(x), []) for x in chosen}
        sizes = {tuple(spelling(part.shape[0]) for part in own) for own in parts.values()}

        def of_turn(turn: int) -> Any:
            return map_tensors(lambda x: parts[id(x)][turn] if id(x) in parts else x, arguments)

        return list(map(of_turn, range(len(sizes.pop())))) if len(sizes) == 1 else []
