"""A classifier's last linear layer and its cross-entropy, without fp32 logits or probabilities."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.op import Indices, op
from stepgraph._ir.types import at_least_fp32
from stepgraph._ops.linear import linear_flops


def _check(x: Tensor, weight: Tensor) -> None:
    if x.dim() != 2 or weight.dim() != 2:
        raise ValueError("its input and its weight must be matrices")
    if x.shape[1] != weight.shape[1]:
        raise ValueError("its operands do not fit together")


_LABELS = Indices("target", "weight", ignored="ignore_index", gives_nan=True)


@op(precision="half", flops=linear_flops, check=_check, indices=_LABELS)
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


@op(precision="half", flops=linear_flops, check=_check, indices=_LABELS)
def linear_token_losses(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    *,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None,
    normalizers: bool,
) -> tuple[Tensor, ...]:
    """Each row's cross-entropy, of logits that are first capped: softcap * tanh(logits / softcap).

    With `normalizers`, also each row's logsumexp and the square of that, as in a z-loss. The square
    is a result of its own so that a loss is linear in all three: see `lowering.py`.
    """
    logits = F.linear(x, weight, bias).to(at_least_fp32(x.dtype))
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    losses = F.cross_entropy(
        logits, target, reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    if not normalizers:
        return (losses,)
    return losses, (normalizer := logits.logsumexp(1)), normalizer * normalizer


@op()
def reduce_losses(losses: Tensor, target: Tensor, reduction: str, ignore_index: int) -> Tensor:
    """What a cross-entropy with that `reduction` makes of each row's loss."""
    if reduction == "none":
        return losses
    return losses.sum() / (target != ignore_index).sum() if reduction == "mean" else losses.sum()
