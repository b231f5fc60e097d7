"""ExpertParallel for `sg.nn.MoE`, whose capacity bounds what an all-to-all must carry."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Kind,
    Shard,
    StepgraphError,
    annotate,
    describe,
    info,
    is_bind,
    items,
    operand,
    reachable,
    tensor_type,
)
from stepgraph.ops import (
    form_of,
    leave_region,
    moe_dispatch,
    operands_of,
    return_tokens,
    send_tokens,
)

from .dealing import check_divides, check_same_on_ranks, draws, name_of, refuse

aten = torch.ops.aten
Peers = tuple[Node, ...]  # the nodes at one place in each expert


class BufferLayer:
    """The graph keeps one copy of the ops for each expert. Those of a run of `size` experts then
    all read the first one's state, which is another expert's on each rank, and each takes the
    tokens of one rank. So no op sees another shape, or other rows beside its own, than before."""

    def __init__(self, draft: Draft, combine: Node, size: int) -> None:
        self._draft, self._combine, self._size = draft, combine, size
        check_divides(combine, tensor_type(operand(combine)).shape[0], size)
        self._stack = operand(combine)
        buffers = [user for user in operand(combine, 2).users if user.target is moe_dispatch]
        cuts = [cut for buffer in buffers for cut in buffer.users]
        is_stack = self._stack.target is aten.stack.default
        if not is_stack or [cut.target for cut in cuts] != [aten.unbind.int]:
            self._refuse("another pass has changed how they get or give their tokens")
        self._cut = cuts[0]
        self._common: set[Node] = set()  # what all the experts of some run read alike
        self._inputs = items(self._cut)
        self._inside = reachable(
            self._inputs.values(), lambda node: (u for u in node.users if u is not self._stack)
        )
        if any(node.target is leave_region for node in self._inside):
            cause = f"TensorParallel has cut the experts of {name_of(combine)}."
            raise StepgraphError(cause, "move ExpertParallel before TensorParallel")
        if any(is_bind(node) or node.target is moe_dispatch for node in self._inside):
            self._refuse("they write state, hand a value out, or hold a mixture themselves")

    def distribute(self) -> list[tuple[str, ...]]:
        """Returns the names of the tensors that take one another's place on the ranks."""
        answers = operands_of(self._stack)
        runs = range(0, len(answers), self._size)
        found = [p for at in runs for p in self._match(tuple(answers[at : at + self._size]), at)]
        self._check_private(found)
        for first, *others in (peers for peers in found if peers[0] in self._inside):
            pairs = zip(operands_of(first), *map(operands_of, others), strict=True)
            for new, *olds in (column for column in pairs if column[0] not in self._inside):
                for node, old in zip(others, olds, strict=True):
                    node.replace_input_with(old, new)
        for node in self._inside:  # they no longer hold the baseline's values
            annotate(node, site="")
        for reader, exchange in ((self._cut, send_tokens), (self._combine, return_tokens)):
            with self._draft.before(reader):
                reader.update_arg(0, self._draft.emit(exchange, operand(reader)))
        state = [peers for peers in found if peers[0].op == "placeholder"]
        return [tuple(info(node).name for node in peers) for peers in state]

    def _match(self, answers: Peers, start: int) -> list[Peers]:
        """The nodes at each place in these experts, other than those that they have in common."""
        inputs = tuple(self._inputs.get(start + rank) for rank in range(self._size))

        def below(peers: Peers) -> list[Peers]:
            if peers == inputs:
                return []
            first, distinct = peers[0], len(set(peers))
            if distinct == 1 and first not in self._inside:
                self._common |= check_same_on_ranks(self._draft, self._combine, first)
                return []
            own = {node in self._inside for node in peers}
            if distinct < self._size or len(own) > 1 or len(set(map(self._form, peers))) > 1:
                self._refuse(f"{describe(first)} is unlike {describe(peers[-1])} or those between")
            if first in self._inputs.values() or (own == {False} and draws(first)):
                self._refuse(f"{describe(first)} is not computed from one expert's tokens")
            return list(zip(*map(operands_of, peers), strict=True))

        found, pending = {answers: None}, [answers]
        while pending:
            new = [peers for peers in dict.fromkeys(below(pending.pop())) if peers not in found]
            found.update(dict.fromkeys(new))
            pending += new
        matched = [peers for peers in found if len(set(peers)) > 1 and peers != inputs]
        if len({node for peers in matched for node in peers}) < len(matched) * self._size:
            self._refuse("they reuse their values or weights in different ways")
        return matched

    def _form(self, node: Node) -> Any:
        if node.op != "placeholder":
            return form_of(node), info(node).full_precision
        variable = self._draft.body.variables.get(info(node).name)
        if not variable or variable.placements.find(Shard) or variable.kind is Kind.CONSTANT:
            self._refuse(f"{describe(node)} is not a whole parameter or buffer")
        return variable.kind, variable.type, variable.trainable, variable.order

    def _check_private(self, found: list[Peers]) -> None:
        """Any other reader of an expert's state would get another expert's on most ranks."""
        assigned = self._draft.body.assigned()
        own = {node for peers in found for node in peers}
        for node in own - self._inside:
            is_shared = node in self._common or any(user not in own for user in node.users)
            if is_shared or info(node).name in assigned:
                self._refuse(f"{describe(node)} is also used outside them, or by a second call")

    def _refuse(self, reason: str) -> NoReturn:
        refuse(self._combine, reason)
