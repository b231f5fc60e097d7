"""Reduces each run's gradients before the merge, so that a rank keeps only shards of the sums.

    sum over ranks of (factor * sum over runs)  =  factor * sum over runs of (sum over ranks)

That needs a factor which is the same on all ranks.
"""

from __future__ import annotations

import dataclasses
import functools

import torch
from torch.fx import Node

from stepgraph.ir import (
    DATA,
    LOSS_SCALE,
    Draft,
    FlatShard,
    Kind,
    OnRank,
    Partial,
    Placements,
    Role,
    Shard,
    annotate,
    arguments,
    info,
    is_random,
    listing,
    operand,
    reachable,
    set_argument,
)
from stepgraph.ops import accumulate, all_reduce, as_bucket, flat_accumulate, reduce_scatter

aten = torch.ops.aten


def reduce_before_merging(draft: Draft) -> None:
    merged = draft.calls(as_bucket)
    transfers = [next(iter(n.users)) for n in merged if len(n.users) == 1]
    if merged and sum(node.target is reduce_scatter for node in transfers) == len(merged):
        with draft.emitting(Role.UPDATE):
            factors = _common_factors(draft, arguments(transfers[0])["factor"])
            if factors is not None:
                product = functools.partial(draft.emit, aten.mul.Tensor)
                factor = functools.reduce(product, factors) if factors else None
                for transfer in transfers:
                    _swap(draft, transfer, factor)
        draft.prune()
    variables = draft.body.variables.values()
    sums = (v for v in variables if v.kind is Kind.WINDOW and v.placements.find(Partial))
    if whole := [v.name for v in sums if v.type.shape]:
        draft.note(
            f"whole, since each rank works on its own before the reduction: {listing(whole)}"
        )


def _swap(draft: Draft, transfer: Node, factor: Node | None) -> None:
    bucket = operand(transfer)
    total, name = operand(bucket), str(bucket.args[1])
    assert total.target is flat_accumulate
    transfer.replace_all_uses_with(bucket)
    transfer.args = (*total.args[1:], *transfer.args[2:])
    total.args = (total.args[0], annotate(transfer, role=Role.GRADIENT), None)
    set_argument(bucket, "factor", factor)
    body, shard = draft.body, arguments(transfer)["shard"]
    placements = Placements({shard: FlatShard()} if shard else {})
    body.buffers[name] = dataclasses.replace(body.buffers[name], placements=placements)
    for each in body.logical_names(body.buffers[name].members):
        reduced = body.variables[each].placements.only(Shard, OnRank)
        body.variables[each] = dataclasses.replace(body.variables[each], placements=reduced)


def _common_factors(draft: Draft, factor: Node | None) -> list[Node] | None:
    """Factors that all ranks agree on, and that scale each rank's sum as `factor` does."""
    found = _factors(factor) if factor else []
    for mean in list(found):
        if (
            mean.target is aten.reciprocal.default
            and operand(mean).target is aten.clamp_min.default
        ):
            own = operand(operand(mean))
            # A rank's mean over its own weight, times that weight's share of all ranks' weight.
            for share in (n for n in found if n.target is aten.div.Tensor and n.args[0] is own):
                rest = [node for node in found if node not in (mean, share)]
                inverse = draft.emit(aten.reciprocal.default, share.args[1])
                return [inverse, *rest] if all(map(_is_common, rest)) else None
    return found if all(map(_is_common, found)) else None


def _factors(node: Node) -> list[Node]:
    if node.target is aten.mul.Tensor and all(isinstance(x, Node) for x in node.args):
        return [*_factors(operand(node)), *_factors(operand(node, 1))]
    return [node]


def _is_common(factor: Node) -> bool:
    """Whether it comes only from numbers, sums over the data ranks, and the loss scale."""

    def sources(node: Node) -> list[Node]:
        if node.target is accumulate:  # the total is as common as what is added to it
            return node.all_input_nodes[:-1]
        is_shared = node.target is all_reduce and node.args[1] == DATA
        return [] if is_shared else node.all_input_nodes

    nodes = reachable([factor], sources)
    names = {info(node).name for node in nodes if node.op == "placeholder"}
    return names <= {LOSS_SCALE} and not any(map(is_random, nodes))
