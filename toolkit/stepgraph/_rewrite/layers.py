"""Gathers what the passes of a program have said of its layers."""

from __future__ import annotations

from stepgraph._ir.body import Body
from stepgraph._ir.nodes import Role, info, is_computation
from stepgraph._ir.op import op_name
from stepgraph._ir.remarks import Remark

# Layers that are one op, and so are plain to see before a pass has recognized them.
_UNFUSED = {
    "scaled_dot_product_attention": "attention",
    "layer_norm": "norm",
    "rms_norm": "norm",
    "group_norm": "norm",
    "instance_norm": "norm",
    "batch_norm": "norm",
    "cross_entropy": "loss",
    "nll_loss": "loss",
    "nll_loss_nd": "loss",
    **dict.fromkeys(("moe_combine", "sum_choices", "grouped_matmul"), "experts"),
    **dict.fromkeys(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div"), "loss"),
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits"), "loss"),
}


def layer_remarks(body: Body) -> list[tuple[str, Remark]]:
    """Each layer's remarks, with their passes' names. A later fusion overrules a reason."""
    found: dict[tuple[str, str], list[tuple[str, Remark]]] = {}
    for applied in body.history:
        for place in {remark.place for remark in applied.remarks} & found.keys():
            found[place] = [(name, remark) for name, remark in found[place] if remark.op]
        for remark in applied.remarks:
            found.setdefault(remark.place, []).append((applied.name, remark))
    remarks = [pair for pairs in found.values() for pair in pairs]
    for node in filter(is_computation, body.graph.nodes):
        name = op_name(node.target)
        if name in _UNFUSED and info(node).role is Role.FORWARD:
            reason = f"none of the program's passes fuses {name}"
            remark = Remark.on(node, _UNFUSED[name], reason=reason)
            if not any(said.layer == remark.layer for _, said in found.get(remark.place, ())):
                remarks.append(("", remark))
    return remarks
