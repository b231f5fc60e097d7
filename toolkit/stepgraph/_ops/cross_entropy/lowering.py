"""The heads' kernels in a lowered graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.nodes import is_item, item_index
from stepgraph._ir.op import arguments, is_repeatable
from stepgraph._ir.ordering import reachable
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.memory import scratch
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import base, is_barrier, written_by

from . import cuda as cuda  # these two define the kernels' ops
from . import hopper as hopper
from . import linear_token_losses
from .chunks import chunks

_HEADS = torch.ops.stepgraph.cross_entropy_head.default, torch.ops.stepgraph.classifier.default


@lowered_pass
class RunHeadsOnce(LoweredPass):
    """A head's backward computes the logits again, and the losses with them. If its cotangents do
    not depend on those, as in any weighted sum of them, it can take the forward's place."""

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for calls in map(graph.calls, _HEADS):
            forwards = {
                _operands(call): call for call in calls if not arguments(call)["cotangents"]
            }
            for backward in (call for call in calls if arguments(call)["cotangents"]):
                forward = forwards.pop(_operands(backward), None)
                if forward and _move_up(graph, backward, forward):
                    for item in filter(is_item, list(forward.users)):
                        item.replace_all_uses_with(graph.result(backward, item_index(item)))
                    count += 1
        return f"{count} heads find their gradients with their losses" if count else ""


def _operands(call: Node) -> tuple[object, ...]:
    return tuple(v for name, v in arguments(call).items() if name not in ("cotangents", "needs"))


def _move_up(graph: LoweredGraph, node: Node, place: Node) -> bool:
    """Put `node` before `place`, with what it needs, unless that would change a value."""
    needed = reachable(
        [node], lambda of: [n for n in of.all_input_nodes if n.op != "placeholder" and n >= place]
    )
    if place in needed or any(
        is_barrier(n) or written_by(n) or not is_repeatable(n) for n in needed
    ):
        return False
    passed = [n for n in graph.nodes if place < n < node]
    read = {base(source) for n in needed for source in n.all_input_nodes}
    if any(n.meta.get("overwrites") or read.intersection(written_by(n)) for n in passed):
        return False
    for source in read:
        if source.op == "placeholder" and source > place:
            place.prepend(source)
    for moved in sorted(needed):
        place.prepend(moved)
    return True


@meaning(_HEADS[0])
@meaning(_HEADS[1])
def _head(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    cotangents: Sequence[Tensor],
    needs: Sequence[bool],
    ignore_index: int,
    classes: int | None = None,
    smoothing: float = 0,
    softcap: float = 0,
    normalizers: bool = False,
) -> tuple[Tensor, ...]:
    def terms(*given: Tensor) -> tuple[Tensor, ...]:
        x, weight, bias = (t if need else t.detach() for t, need in zip(given, needs, strict=True))
        options = {"label_smoothing": smoothing, "softcap": softcap, "normalizers": normalizers}
        operands = x, weight[:classes], bias[:classes], target
        return linear_token_losses(*operands, ignore_index=ignore_index, **options)

    bias, nothing = weight.new_zeros(len(weight)) if bias is None else bias, x.new_empty(0)
    found, backward, *_ = torch.func.vjp(terms, x, weight, bias)
    gradients = backward(tuple(cotangents)) if cotangents else [nothing] * 3
    wanted = (g if need else nothing for g, need in zip(gradients, needs, strict=True))
    return found[0], found[1] if normalizers else nothing, *wanted


@scratch(_HEADS[0])
def _logits(x: Tensor, weight: Tensor, needs: Sequence[bool]) -> int:
    """Those of one chunk. In fp16 the gradients are summed in fp32."""
    sums = needs[0] * x.numel() + needs[1] * weight.numel() if x.dtype == torch.float16 else 0
    return chunks(x, weight)[0].stop * len(weight) * x.element_size() + 4 * sums


@scratch(_HEADS[1])
def _logits_and_parts(x: Tensor, weight: Tensor, cotangents: Sequence[Tensor]) -> int:
    """As classifier_scratch in csrc/gemm/classifier.cu has it, where dx's parts take the most."""
    if not cotangents:
        return x.nbytes + len(x) * len(weight) // 32
    rows = chunks(x, weight)[0].stop
    parts = max(rows, 2 * min(max(rows, 2048), 8192), min(4 * rows, (20 << 20) // x.shape[1]))
    return rows * len(weight) * x.element_size() + 4 * parts * x.shape[1]
