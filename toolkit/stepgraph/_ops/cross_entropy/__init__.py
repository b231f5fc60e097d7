"""A classifier's last linear layer and its cross-entropy, without fp32 logits or probabilities."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import Precondition, op
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.linear import linear_flops


def _check(x: Tensor, weight: Tensor) -> None:
    if x.dim() != 2 or weight.dim() != 2:
        raise ValueError("its input and its weight must be matrices")


def _labels_fit(weight: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    target = target.long()
    return (target == ignore_index) | ((target >= 0) & (target < weight.shape[0]))


@op(
    precision="half",
    flops=linear_flops,
    check=_check,
    precondition=Precondition(_labels_fit, "a label is outside the classes"),
)
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    """cross_entropy(linear(x, weight, bias), target) for a matrix x, in at least fp32."""
    logits = F.linear(x, weight, bias).to(at_least_fp32(x.dtype))
    return F.cross_entropy(
        logits,
        target,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )


def reduced(losses: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    """The op's result from each row's loss, for implementations."""
    if reduction == "none":
        return losses
    return losses.sum() / (target != ignore_index).sum() if reduction == "mean" else losses.sum()
