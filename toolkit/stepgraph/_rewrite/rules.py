"""The driver of local rewrites: it offers each matching node to a rule, and applies the answer."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.fx import Node

from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.nodes import is_bind
from stepgraph._ir.op import is_op, op_name

from .patterns import Match, Pattern

if TYPE_CHECKING:
    from .draft import Draft

# Called as `rule(draft, node, **parts)`; see Draft.apply_rule.
Rule = Callable[..., Node | bool | str | None]


@dataclass
class Outcome:
    """What a rule did: how many nodes it rewrote, and its reason for each that it declined."""

    rewritten: int = 0
    declined: dict[Node, str] = field(default_factory=dict)


def drive(draft: Draft, root: Any, rule: Rule, reverse: bool, layer: str) -> Outcome:
    match, outcome, nodes = _matcher(root), Outcome(), list(draft.step.nodes)
    for node in reversed(nodes) if reverse else nodes:
        # Each is matched in its turn, since earlier rewrites may have changed or orphaned it.
        if node.op != "call_function" or not node.users or is_bind(node):
            continue
        if (parts := match(node)) is None:
            continue
        draft._emitted.clear()
        with draft.before(node):
            answer = rule(draft, node, **parts)
        if isinstance(answer, Node) and answer is not node:
            draft.replace(node, answer)
        elif not isinstance(answer, Node | bool | str | None):
            raise StepgraphError(
                f"The rule {getattr(rule, '__name__', rule)} returned {a_kind(answer)}.",
                "return the new node, True after replacing nodes yourself, or None to leave it",
            )
        if isinstance(answer, str):
            outcome.declined[node] = answer
            draft.declined(node, layer or op_name(node.target), answer)
        elif answer:
            outcome.rewritten += 1
            if layer:
                made = draft._emitted or [answer if isinstance(answer, Node) else node]
                # The others prepare its operands or reduce its results.
                main = max(made, key=lambda call: len(call.all_input_nodes))
                draft.fused(node, layer, main.target)
    if outcome.rewritten:
        draft.prune()
    return outcome


def _matcher(root: Any) -> Callable[[Node], Match | None]:
    if root is None:
        return lambda node: {}
    if isinstance(root, Pattern):
        return root.match
    ops = list(root) if isinstance(root, Collection) and not isinstance(root, str) else [root]
    targets = set(filter(is_op, ops))
    names = {Pattern(op).op for op in ops if not is_op(op)}
    return lambda node: (
        {} if node.target in targets or (names and op_name(node.target) in names) else None
    )
