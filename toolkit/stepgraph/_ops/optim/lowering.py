"""Leaves out the weighting of ranks where there is only one."""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.nodes import operand
from stepgraph._ir.op import arguments, set_argument
from stepgraph._ir.parallel.mesh import DATA
from stepgraph._lowering.registry import MeshPass, mesh_pass

from .flat import reduce_scatter
from .gradients import all_reduce, scale

aten = torch.ops.aten


@mesh_pass
class DropRankWeights(MeshPass):
    """A lone rank's share of a positive count is 1, so nothing need be counted or scaled."""

    def rewrite(self, body: Body, context: Context) -> str:
        if context.mesh.size(DATA) > 1:
            return ""
        shares = [node for node in body.graph.nodes if _is_share(node)]
        for share in shares:
            for user in list(share.users):
                if user.target is reduce_scatter and arguments(user)["factor"] is share:
                    set_argument(user, "factor", None)
                elif user.target in (scale, aten.mul.Tensor) and user.args[1] is share:
                    user.replace_all_uses_with(operand(user))
        return f"{len(shares)} shares are 1" if shares else ""


def _is_share(node: Node) -> bool:
    """Whether it is `count / all_reduce(count)`, of a count that is kept above 0."""
    if node.target is not aten.div.Tensor or not all(isinstance(x, Node) for x in node.args):
        return False
    count, total = operand(node), operand(node, 1)
    if (least := _lower_bound(count)) <= 0:
        return False
    total = operand(total) if 0 < _lower_bound(total) <= least else total
    return total.target is all_reduce and total.args[:2] == (count, DATA)


def _lower_bound(node: Node) -> float:
    bound = node.args[1] if node.target is aten.clamp_min.default else 0.0
    return bound if isinstance(bound, float) else 0.0
