"""The linear layers that can do with fewer bits, told from the others by their place in a graph."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Collection, Mapping

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Kind,
    StepgraphError,
    Variable,
    ancestors,
    descendants,
    info,
    is_bind,
    is_float,
    is_precision_cast,
    items,
    op_name,
    operand,
    reachable,
    tensor_type,
)
from stepgraph.passes._fusion.dense_layers import Dense, permutation
from stepgraph.passes._fusion.fuse_adapters import scaled_layer
from stepgraph.passes._options import Patterns, select_modules

aten = torch.ops.aten
# What these have fused no longer shows the model's layers, as the baseline still does.
FUSIONS = (
    *("FuseMoe", "FuseAdapters", "FuseCrossEntropy", "FuseNorm", "FuseLinears", "FuseAttention"),
    "SkipPadding",
)
_CHOICES = {"topk", "sort", "argsort", "argmax", "multinomial", "moe_route"}
_LOSSES = {"log_softmax", "cross_entropy", "sharded_cross_entropy"}
# These also read a target, which passes for another activation.
_DISTANCES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}
_SOFTMAXES = {"softmax", "logsumexp"}


def linear_layers(draft: Draft, skip: Patterns) -> dict[Dense, str]:
    """Each layer with learned weights, and the reason to leave it as it is, if there is one."""
    body, skipped = draft.body, select_modules(draft.body, skip, "skip")
    state = body.placeholders()
    varying = descendants(node for name, node in state.items() if name in body.feeds)
    learned = descendants(node for node in state.values() if parameter_of(draft, node))
    found = filter(None, map(Dense.at, draft.step.nodes))
    layers = {x.node: x for x in found if x.weight in learned and x.weight not in varying}
    adapters = {node for up in layers.values() for node in _adapter_ending_in(up)}
    inner = ancestors(layer.x for layer in layers.values())

    def reason(layer: Dense) -> str:
        if not skipped.isdisjoint(info(layer.node).modules):
            return "named by skip"
        if layer.node in adapters:
            return "part of an adapter"
        if layer.node not in inner and _meets_only_targets(layer, varying, learned):
            return "a head"
        return _role(layer, layers, varying)

    return {layer: reason(layer) for layer in layers.values()}


def refuse_both(draft: Draft, other: str) -> None:
    if any(applied.name == other for applied in draft.body.history):
        raise StepgraphError(
            "Float8 and QuantizeFrozen cannot be combined: the weights would be rounded twice.",
            "use QuantizeFrozen with precision='bf16' to save memory, or Float8 alone to save time",
        )


def note_left(draft: Draft, reasons: Collection[str]) -> None:
    for reason, count in Counter(filter(None, reasons)).items():
        draft.note(f"{count} left as {reason}")


def parameter_of(draft: Draft, weight: Node) -> Variable | None:
    """The parameter that a weight is, perhaps cast or transposed."""
    while is_precision_cast(weight) or permutation(weight) or weight.target is aten.t.default:
        weight = operand(weight)
    found = draft.body.variables.get(info(weight).name) if weight.op == "placeholder" else None
    found = draft.variable(str(found.source)) if found and found.kind is Kind.COPY else found
    return found if found and found.kind is Kind.PARAMETER else None


def _adapter_ending_in(up: Dense) -> list[Node]:
    """Two layers with nothing between them, and a narrow middle."""
    if not (down := scaled_layer(up.x, 1)[0]):
        return []
    rank, *ends = (tensor_type(node).shape[-1] for node in (up.x, down.x, up.node))
    return [down.node, up.node] if all(rank < end for end in ends) else []  # type: ignore[operator]


def _meets_only_targets(layer: Dense, varying: Collection[Node], learned: Collection[Node]) -> bool:
    """Whether its result and fed data alone are reduced to a number, as in a loss written out."""

    def has_elements(node: Node) -> bool:
        return is_float(node) and bool(tensor_type(node).shape)

    own = reachable([layer.node], lambda node: node.users if has_elements(node) else ())
    inputs = {x for node in own - {layer.node} for x in node.all_input_nodes} - own
    others = [x for x in inputs if x in varying and has_elements(x)]
    is_reduced = any(is_float(node) and not has_elements(node) for node in own)
    return is_reduced and bool(others) and not any(x in learned for x in others)


def _role(layer: Dense, layers: Mapping[Node, Dense], varying: Collection[Node]) -> str:
    """It follows the layer's result until that meets another layer, or other activations."""
    own, pending, is_last = {layer.node}, sorted(layer.node.users), True
    while pending:
        node = heapq.heappop(pending)
        others = (n for n in node.all_input_nodes if n not in own and n in varying)
        is_last &= node not in layers
        is_alone = op_name(node.target) in _LOSSES | _DISTANCES or not any(map(is_float, others))
        if node not in own and node not in layers and is_alone:
            own.add(node)
            for user in node.users:
                heapq.heappush(pending, user)
    names = {op_name(node.target) for node in own}
    names |= {"argmax" for node in own if node.target is aten.max.dim and 1 in items(node)}
    is_returned = any(is_bind(node) and tensor_type(operand(node)).shape for node in own)
    if names & _CHOICES and not (is_last and names & _LOSSES):
        return "a router"
    is_judged = names & (_LOSSES | _DISTANCES | _SOFTMAXES)
    return "a head" if is_last and (is_returned or is_judged) else ""
