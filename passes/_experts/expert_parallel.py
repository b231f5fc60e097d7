from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import torch
from torch.fx import Node

from stepgraph.ir import (
    EXPERT,
    Draft,
    Kind,
    OnRank,
    Pass,
    Phase,
    Shard,
    StepgraphError,
    ancestors,
    annotate,
    describe,
    info,
    is_bind,
    is_random,
    items,
    operand,
    reachable,
    tensor_type,
)
from stepgraph.ops import (
    fused_moe_combine,
    leave_region,
    moe_combine,
    moe_dispatch,
    return_tokens,
    send_tokens,
)
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import check_count, check_not_quantized

from .expert_batches import Peers, form_of, operands_of

aten = torch.ops.aten


@explaining_calls
@dataclass(frozen=True)
class ExpertParallel(Pass):
    """Deal the experts of every `sg.nn.MoE` layer out to groups of `size` data ranks.

    Expert e lives on rank e % size of each group, with its gradient and optimizer state. Tokens
    travel there and back by all-to-all. State keeps its names, and reads whole on every rank.
    """

    size: int

    phase: ClassVar[Phase] = Phase.FORWARD
    provides: ClassVar[str] = "an expert axis"

    def __post_init__(self) -> None:
        check_count(self, "size")

    def rewrite(self, draft: Draft) -> None:
        if self.size == 1:
            return
        draft.prune()
        if draft.calls(fused_moe_combine):
            cause = "It cannot deal out the experts that FuseMoe has batched."
            raise StepgraphError(cause, "move ExpertParallel before FuseMoe")
        layers = list(draft.calls(moe_combine))
        if not layers:
            return
        check_not_quantized("ExpertParallel", draft.body)
        draft.body.axes[EXPERT] = self.size
        state = [
            names for layer in layers for names in _Layer(draft, layer, self.size).distribute()
        ]
        draft.prune()
        for names in state:
            _deal_out(draft, names)
        draft.note(f"{len(layers)} layers, with {len({*state})} tensors of experts on each rank")


class _Layer:
    """The graph keeps one copy of the ops for each expert. Those of a run of `size` experts then
    all read the first one's state, which is another expert's on each rank, and each takes the
    tokens of one rank. So no op sees another shape, or other rows beside its own, than before."""

    def __init__(self, draft: Draft, combine: Node, size: int) -> None:
        self._draft, self._combine, self._size = draft, combine, size
        self._name = repr(info(combine).module) if info(combine).module else "the layer"
        experts = tensor_type(operand(combine)).shape[0]
        if not isinstance(experts, int) or experts % size:
            raise StepgraphError(
                f"The {experts} experts of {self._name} do not divide among {size} ranks.",
                f"use a size that divides {experts}",
            )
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
            cause = f"It cannot deal out the experts of {self._name}, which TensorParallel has cut."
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
                self._check_common(first)
                return []
            own = {node in self._inside for node in peers}
            if distinct < self._size or len(own) > 1 or len(set(map(self._form, peers))) > 1:
                self._refuse(f"{describe(first)} is unlike {describe(peers[-1])} or those between")
            if first in self._inputs.values() or (own == {False} and _draws(first)):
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
            return form_of(node)[:3]
        variable = self._draft.body.variables.get(info(node).name)
        if not variable or variable.placements.find(Shard) or variable.kind is Kind.CONSTANT:
            self._refuse(f"{describe(node)} is not a whole parameter or buffer")
        return variable.kind, variable.type, variable.trainable, variable.order

    def _check_common(self, node: Node) -> None:
        """An expert's rank computes it on behalf of the others, so it must be the same on all."""
        body = self._draft.body
        varying = {*body.feeds, *body.assigned()}
        for source in ancestors([node]):
            self._common.add(source)
            if _draws(source) or (source.op == "placeholder" and info(source).name in varying):
                self._refuse(f"they read {describe(source)}, which differs between ranks")

    def _check_private(self, found: list[Peers]) -> None:
        """Any other reader of an expert's state would get another expert's on most ranks."""
        assigned = self._draft.body.assigned()
        own = {node for peers in found for node in peers}
        for node in own - self._inside:
            is_shared = node in self._common or any(user not in own for user in node.users)
            if is_shared or info(node).name in assigned:
                self._refuse(f"{describe(node)} is also used outside them, or by a second call")

    def _refuse(self, reason: str) -> NoReturn:
        raise StepgraphError(
            f"The experts of {self._name} cannot be dealt out: {reason}.",
            "use experts of one form that read only their tokens and their own whole parameters",
        )


def _draws(node: Node) -> bool:
    return node.op == "call_function" and is_random(node)


def _deal_out(draft: Draft, names: tuple[str, ...]) -> None:
    """Put each of these tensors on its rank, with the parameter that it copies and all copies."""
    variables = draft.body.variables
    sources = tuple(variables[name].source or name for name in names)
    copies = zip(*(sorted(draft.copies(name)) for name in sources), strict=True)
    for group in (sources, *copies):
        for rank, name in enumerate(group):
            placements, placed = variables[name].placements, OnRank(group, rank)
            if placements.get(EXPERT, placed) != placed:
                cause = f"{name!r} belongs to experts that would live on different ranks."
                raise StepgraphError(cause, "give each expert its own parameters")
            variables[name] = dataclasses.replace(
                variables[name], placements=placements | {EXPERT: placed}
            )
