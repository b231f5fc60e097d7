"""What a norm's kernel can take over from its neighbours, once all their readers are known."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.nodes import is_item, item_index, operand
from stepgraph._ir.op import arguments, set_argument
from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, lowered_pass
from stepgraph._lowering.values import strided_type
from stepgraph._ops.dropout import unpack_mask
from stepgraph._ops.dropout.lowering import DRAW_MASK, drawn_mask

from . import cuda as cuda  # it defines the kernel's op

NORM = torch.ops.stepgraph.add_norm_forward.default
_TOTAL, _WIDE, _STATISTICS, _DRAWN = 0, 1, 3, 4  # among its results


@lowered_pass
class DrawInNorms(LoweredPass):
    """Let the norm that is the first to read a dropout mask draw it, while it waits for memory."""

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for draw in graph.calls(DRAW_MASK):
            norm = min(draw.users)
            if norm.target is NORM and arguments(norm)["mask"] is draw:
                _set(graph, norm, mask=None, seed=draw.args[0], threshold=draw.args[2])
                draw.replace_all_uses_with(graph.result(norm, _DRAWN))
                count += 1
        return f"{count} norms draw their dropout masks" if count else ""


@lowered_pass
class ChainNorms(LoweredPass):
    """Where one norm's fp32 result is only the next one's residual, as in BERT, leave it unwritten.

    The next derives it from the sum and the statistics, which the backward needs anyway. That
    saves a quarter of the first one's traffic.
    """

    def rewrite(self, graph: LoweredGraph) -> str:
        count = 0
        for norm in graph.calls(NORM):
            wide = operand(norm)
            if not (is_item(wide) and item_index(wide) == _WIDE and operand(wide).target is NORM):
                continue
            earlier, given = operand(wide), arguments(operand(wide))
            has_sum = given["x"] and strided_type(operand(earlier)).dtype == torch.float32
            if has_sum and len(wide.users) == 1 and norm.args.count(wide) == 1:
                _set(
                    graph,
                    norm,
                    residual=graph.result(earlier, _TOTAL),
                    earlier_statistics=graph.result(earlier, _STATISTICS),
                    earlier_weight=given["weight"],
                    earlier_shift=given["shift"],
                )
                _set(graph, earlier, wide=False)
                count += 1
        return f"{count} norms derive their residual from the norm before" if count else ""


def _set(graph: LoweredGraph, node: Node, **values: object) -> None:
    for name, value in values.items():
        set_argument(node, name, value)
    graph.retype(node)


@meaning(NORM)
def _add_norm(
    residual: Tensor,
    x: Tensor | None,
    bias: Tensor | None,
    mask: Tensor | None,
    keep_scale: Tensor | None,
    weight: Tensor | None,
    shift: Tensor | None,
    eps: float,
    rms: bool,
    wide: bool,
    half: bool,
    keeps: bool,
    seed: Tensor | None,
    threshold: int,
    earlier_statistics: Tensor | None,
    earlier_weight: Tensor | None,
    earlier_shift: Tensor | None,
) -> tuple[Tensor, ...]:
    total, absent = residual, residual.new_empty(0)
    if earlier_statistics is not None:
        total = _normalized(residual, earlier_statistics, earlier_weight, earlier_shift)
    if seed is not None:
        mask = drawn_mask(seed, (*total.shape[:-1], total.shape[-1] // 8), threshold)
    if x is not None:
        branch = x if bias is None else x + bias
        if mask is not None and keep_scale is not None:
            branch = branch * unpack_mask(mask) * keep_scale
        total = total + branch
    mean = torch.zeros_like(total[..., :1]) if rms else total.mean(-1, keepdim=True)
    variance = (total - mean).square().mean(-1, keepdim=True)
    statistics = torch.cat([mean, torch.rsqrt(variance + eps)], -1)
    y = _normalized(total, statistics, weight, shift).contiguous()
    normal = _normalized(total, statistics, None, None).contiguous()
    results = total.contiguous(), y, y.clone(), statistics, mask, normal
    wanted = x is not None, wide, half, True, seed is not None, keeps
    return tuple(r if w else absent for r, w in zip(results, wanted, strict=True))  # type: ignore[misc]


def _normalized(
    total: Tensor, statistics: Tensor, weight: Tensor | None, shift: Tensor | None
) -> Tensor:
    y = (total - statistics[..., :1]) * statistics[..., 1:]
    y = y if weight is None else y * weight
    return y if shift is None else y + shift
