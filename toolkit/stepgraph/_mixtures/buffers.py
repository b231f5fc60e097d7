"""The experts of `sg.nn.MoE`, each of which gets one matrix of a buffer."""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph._ops.moe import moe_combine, moe_dispatch
from stepgraph._ops.moe.expert_parallel import return_tokens, send_tokens
from stepgraph.ir import EXPERT, Draft, arguments, operand, tensor_type

from .plans import Key, Step
from .rows import Rows
from .values import Peers, Unrecognized, Values, cut_of, shape_of

aten = torch.ops.aten


def regroup_buffers(draft: Draft) -> dict[Node, str]:
    """Give these layers the common form. Returns why, for each that keeps its buffer."""
    if not (combines := draft.calls(moe_combine)):
        return {}
    values, reasons = Values(draft), {}
    for combine in combines:
        try:
            _Buffer(values, combine).rewrite()
        except Unrecognized as reason:
            reasons[combine] = str(reason)
    draft.prune()
    return reasons


class _Buffer(Rows):
    """If the buffer has come from other ranks, each of its rows counts as a token with one choice.
    Otherwise the experts read the tokens themselves, and the buffer is never made."""

    def __init__(self, values: Values, combine: Node) -> None:
        self._combine, self._is_sent = combine, operand(combine).target is return_tokens
        self._stack = operand(operand(combine)) if self._is_sent else operand(combine)
        if self._stack.target is not aten.stack.default or arguments(self._stack)["dim"] != 0:
            raise Unrecognized("another pass has changed how its experts give their answers")
        # Each rank's tokens for one expert have ops of their own, which read the same weights.
        self._run = values.draft.body.axes[EXPERT] if self._is_sent else 1
        self._answers = tuple(arguments(self._stack)["tensors"])
        k = 1 if self._is_sent else shape_of(operand(combine, 2))[1]
        assert isinstance(k, int)
        super().__init__(values, shape_of(self._stack)[1:2], k, len(self._answers) // self._run)

    def rewrite(self) -> None:
        self.plan(Key(self._answers))
        if not self.multiplies and not self._is_sent:
            raise Unrecognized("its experts have no linear layers of their own")
        end, (matrices, capacity, _) = (
            self._stack if self._is_sent else self._combine,
            shape_of(self._stack),
        )
        with self.draft.before(end):
            if self._is_sent:
                numbers = self.emit(
                    aten.floor_divide.default, self.emit(aten.arange.default, matrices), self._run
                )
                numbers = self.emit(
                    aten.expand.default, self.values.reshaped(numbers, [-1, 1]), [-1, capacity]
                )
                self.choices = self.values.reshaped(numbers, [-1, 1])
                total = self.values.reshaped(self.total(self.build()), shape_of(end))
            else:
                self.choices = self.emit(aten.floor_divide.default, operand(end, 2), capacity)
                scores = self.emit(aten.unsqueeze.default, operand(end, 1), 2)
                total = self.total(self.emit(aten.mul.Tensor, self.build(), scores))
            total = self.draft.cast(total, tensor_type(end).dtype)
        self.replace(end, total)

    def stacked(self, peers: Peers) -> Node:
        return self.values.stacked(peers[:: self._run])

    def source(self, key: Key) -> Step | None:
        cuts = [cut_of(node) for node in key.nodes]
        buffer = cuts[0][0] if cuts[0] else key.nodes[0]
        if cuts != [(buffer, 0, number) for number in range(len(cuts))]:
            return None
        if buffer.target is send_tokens and self._is_sent:
            return self.of_tokens(buffer, shape_of(buffer)[2])
        is_own = buffer.target is moe_dispatch and buffer.args[1] is self._combine.args[2]
        return self.of_tokens(operand(buffer), shape_of(buffer)[2]) if is_own else None
