from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pass,
    Phase,
    arguments,
    is_float,
    is_precision_cast,
    operand,
    passes_gradients,
    tensor_type,
)
from stepgraph.ops import linear_cross_entropy
from stepgraph.passes._calls import explaining_calls

from .dense_layers import Dense, reshapes_rows

aten = torch.ops.aten
_REDUCTIONS = ("none", "mean", "sum")


@explaining_calls
@dataclass(frozen=True)
class FuseCrossEntropy(Pass):
    """Fuse a cross-entropy with the linear layer that makes its logits.

    The logits are written once, in the layer's dtype, and their gradient replaces them. If they are
    also an output, a run that fetches them computes them a second time.
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        if fused := draft.apply_rule(aten.cross_entropy_loss.default, _fuse).rewritten:
            draft.note(f"{fused} fused")


def _fuse(draft: Draft, loss: Node) -> Node | None:
    given = arguments(loss)
    logits, target = given["self"], given["target"]
    if given["weight"] or is_float(target) or len(tensor_type(logits).shape) != 2:
        return None
    path = [loss, logits]
    while _keeps_rows(path[-1]):
        path.append(operand(path[-1]))
    layer = Dense.at(path[-1])
    others = (user for node in path[1:] for user in node.users if user not in path)
    if not layer or not all(map(_is_only_fetched, others)):
        return None
    # Whatever picked rows of the logits picks the same rows of the layer's input.
    x, width = layer.x, tensor_type(layer.x).shape[-1]
    for node in reversed(path[1:-1]):
        if node.target is aten.reshape.default:
            x = draft.emit(node.target, x, [*tensor_type(node).shape[:-1], width])
        elif node.target is aten.slice.Tensor:
            x = draft.emit(node.target, x, *node.args[1:], **node.kwargs)
    fused = draft.emit(
        linear_cross_entropy,
        *(x, layer.linear_weight(draft), layer.bias, target),
        reduction=_REDUCTIONS[given["reduction"]],
        ignore_index=given["ignore_index"],
        label_smoothing=given["label_smoothing"],
    )
    return draft.cast(fused, tensor_type(loss).dtype)


def _keeps_rows(node: Node) -> bool:
    if node.target is aten.slice.Tensor:
        return arguments(node)["dim"] not in (-1, len(tensor_type(node).shape) - 1)
    copies = node.target in (aten.clone.default, aten.contiguous.default)
    return copies or is_precision_cast(node) or reshapes_rows(node)


def _is_only_fetched(node: Node) -> bool:
    """Whether no gradient can come back through it. Otherwise fusing would repeat the matmul."""
    if not passes_gradients(node):
        return True
    return _keeps_rows(node) and all(map(_is_only_fetched, node.users))
