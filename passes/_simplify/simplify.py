from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph.ir import (
    Context,
    Draft,
    Kind,
    OpOverload,
    Pass,
    Size,
    TensorType,
    call,
    grad_parts,
    info,
    is_computation,
    is_repeatable,
    literals,
    operand,
    tensor_type,
    value_type,
)
from stepgraph.ops import cast, grad
from stepgraph.passes._attention.masks import MaskFolder
from stepgraph.passes._calls import explaining_calls

from .identities import Identities

aten = torch.ops.aten
_FACTORIES: dict[Any, Any] = {
    aten.new_zeros.default: aten.zeros.default,
    aten.new_ones.default: aten.ones.default,
    aten.new_full.default: aten.full.default,
}
_MOST_FOLDED_ELEMENTS = 1 << 16  # beyond this, storing a constant costs more than making it


@explaining_calls
@dataclass(frozen=True)
class Simplify(Pass):
    """Fold constants, casts and attention masks, and remove common, dead and no-op ops.

    An attention mask that allows everything is dropped, and a causal one becomes a flag, so that
    the fast kernels apply. After Backward it leaves the differentiated ops as they are, so it does
    most before Backward and after Amp.

    Example:
        >>> twice = sg.export(model, {"x": batch["x"]}, fn=lambda _, x: x.exp() + x.exp())
        >>> twice.apply(P.Simplify()).op_counts()["exp"]
        1
    """

    def rewrite(self, draft: Draft) -> None:
        before = sum(map(is_computation, draft.step.nodes))
        draft.apply_rule(tuple(_FACTORIES), _without_template)
        draft.prune()
        casts_are_final = draft.has_gradients or any(
            applied.provides == "casts" for applied in draft.body.history
        )
        identities, masks = Identities(draft, casts_are_final), MaskFolder(draft.body)
        folded: Counter[str] = Counter()
        seen: dict[Any, Node] = {}

        def simpler(draft: Draft, node: Node) -> Node | None:
            if _on_tape(node):
                return None
            folded.update(masks.fold(node))
            return identities.simpler(node) or _folded_constant(draft, node)

        def shared(draft: Draft, node: Node) -> Node | None:
            first = seen.setdefault(_computation(node), node) if _can_be_shared(node) else node
            return None if first is node else first

        draft.apply_rule(None, simpler)
        draft.apply_rule(None, shared)
        draft.prune()
        if removed := before - sum(map(is_computation, draft.step.nodes)):
            draft.note(f"{removed} fewer ops")
        for kind, count in folded.items():
            draft.note(f"{count} {kind} attention masks")


def _without_template(draft: Draft, node: Node) -> Node | None:
    """`x.new_zeros` needs only the dtype of x, and as a reader would keep x from fusing."""
    if _on_tape(node):
        return None
    return draft.emit(_FACTORIES[node.target], *node.args[1:], dtype=tensor_type(node).dtype)


def _on_tape(node: Node) -> bool:
    """Whether a grad op is, names or differentiates this node."""
    source = operand(node) if node.args and isinstance(node.args[0], Node) else node
    nodes = (node,) if is_computation(node) else (node, source)
    return any(n.target is grad or any(_names(user, n) for user in n.users) for n in nodes)


def _names(user: Node, node: Node) -> bool:
    return user.target is grad and (user.args[0] is node or node in grad_parts(user)[2])


def _can_be_shared(node: Node) -> bool:
    """Our own ops may hide a draw, a transfer or a special gradient, so they are left alone."""
    plain = isinstance(node.target, OpOverload) or node.target is cast or not is_computation(node)
    return node.op == "call_function" and plain and is_repeatable(node) and not _on_tape(node)


def _computation(node: Node) -> Any:
    # The text tells 1 from 1.0; the role keeps recomputed ops apart from the forward's.
    # A bare name could be a size's too.
    about, text = info(node), repr(map_arg((node.args, node.kwargs), lambda n: {"node": n.name}))
    return node.target, text, about.role, about.full_precision, about.checkpoint


def _folded_constant(draft: Draft, node: Node) -> Node | None:
    body, found = draft.body, value_type(node)
    variables = [
        n.op == "placeholder" and body.variables.get(info(n).name) for n in node.all_input_nodes
    ]
    if not (variables and all(v and v.kind is Kind.CONSTANT for v in variables)):
        return None
    if not isinstance(found, TensorType) or any(isinstance(x, Size) for x in literals(node)):
        return None
    if not _can_be_shared(node) or found.numel() > _MOST_FOLDED_ELEMENTS:
        return None
    value = call(node, lambda n: body.values[info(n).name], Context(torch.device("cpu")))
    return draft.constant(value.contiguous())
