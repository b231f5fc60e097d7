"""Sample inputs of the fused classifier."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.dispatch import KERNEL
from stepgraph._ops.kernels import HOPPER_KERNEL
from stepgraph._ops.samples import Sample, column_major, randn, samples

from . import linear_cross_entropy, linear_token_losses, reduce_losses

_EACH_ROW: dict[str, Any] = {"reduction": "none", "ignore_index": -100, "label_smoothing": 0.0}


def _stock(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    logits = F.linear(x, weight, bias)
    return F.cross_entropy(logits, target, reduction=reduction, label_smoothing=label_smoothing)


def head(
    dtype: torch.dtype, rows: int, classes: int, depth: int, counted: float = 1.0
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The op's four tensors. About the share `counted` of the targets is not ignored."""
    target = torch.randint(classes, (rows,)).where(torch.rand(rows) < counted, -100)
    if counted and rows > 1:
        target[[0, -1]] = torch.tensor([0, classes - 1])
    weight = randn(dtype, classes, depth) * depth**-0.5
    return randn(dtype, rows, depth), weight, randn(dtype, classes), target


@samples(linear_cross_entropy, reference=_stock, served_by=KERNEL)
def _reductions_and_smoothing(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for classes, reduction, smoothing, counted in [
        (3, "none", 0.0, 1),
        (64, "sum", 0.1, 0.5),
        (1001, "mean", 0.1, 0.15),
        (30522 if large else 3052, "sum", 0.0, 0.15),
    ]:
        operands = head(dtype, 1120 if large else 25, classes, 72, counted)
        yield Sample(*operands, reduction=reduction, ignore_index=-100, label_smoothing=smoothing)


@samples(linear_cross_entropy, reference=_stock, dtypes=[torch.bfloat16], served_by=HOPPER_KERNEL)
def _on_our_own_matmul(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    if not large:  # the definition rounds logits that are this large too coarsely
        return
    for sizes in [
        (0, 4096, 8, 1),
        (1, 2, 8, 1),
        (300, 4097, 72, 0),
        (2500, 30522, 264, 0.15),
        (4500, 5003, 520, 1),
        (17000, 300, 8, 1),
    ]:
        x, weight, bias, target = head(dtype, *sizes)
        yield Sample(x, weight, bias, target, **_EACH_ROW)
        yield Sample(x, column_major(weight), None, target, **_EACH_ROW)
    for gain, offset in (8, 0), (300, 0), (1, 500), (20, -500):  # logits beyond the range of exp
        x, weight, bias, target = head(dtype, 700, 5003, 72, 0.9)
        x[::3] *= gain
        yield Sample(x, weight, bias + offset, target, **_EACH_ROW)
    # Tiny losses, and forbidden classes.
    _, weight, bias, target = head(dtype, 300, 5003, 264)
    bias[~torch.isin(torch.arange(5003), target) & (bias > 0)] = -torch.inf
    assert _stock(weight[target] * 28, weight, bias, target, "none", 0.0).max() < 1e-3
    yield Sample(weight[target] * 28, weight, bias, target, **_EACH_ROW)


def _stock_terms(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    label_smoothing: float,
    softcap: float | None,
    normalizers: bool,
) -> list[Tensor]:
    logits = F.linear(x, weight, bias)
    logits = (logits / softcap).tanh() * softcap if softcap else logits
    losses = F.cross_entropy(logits, target, reduction="none", label_smoothing=label_smoothing)
    normalizer = logits.exp().sum(1).log()
    return [losses, normalizer, normalizer**2] if normalizers else [losses]


@samples(linear_token_losses, reference=_stock_terms, served_by=KERNEL)
def _caps_and_normalizers(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    for classes, smoothing, softcap, normalizers in [
        (3, 0.0, 2.0, False),
        (1001, 0.1, 1.5, True),
        (9000 if large else 72, 0.0, None, True),
    ]:
        x, weight, bias, target = head(dtype, 1121 if large else 25, classes, 72, 0.6)
        options = {"ignore_index": -100, "label_smoothing": smoothing, "softcap": softcap}
        yield Sample(x, weight, bias, target, **options, normalizers=normalizers)
    yield Sample(x, weight, None, target, **options, normalizers=True).frozen(weight)
    yield Sample(x[:0], weight, bias, target[:0], **options, normalizers=True)


def _stock_reduction(losses: Tensor, target: Tensor, reduction: str) -> Tensor:
    return F.nll_loss(-losses[:, None], target, reduction=reduction)


@samples(reduce_losses, reference=_stock_reduction, dtypes=[torch.float32])
def _all_rows_counted() -> Iterator[Sample]:
    for reduction in "none", "mean", "sum":
        yield Sample(torch.rand(7), torch.zeros(7, dtype=torch.int64), reduction, -100)
