"""A head on any GPU: cuBLAS's matmuls, and the kernel of csrc/loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stepgraph._ir.state.variables import round_up
from stepgraph._ops.kernels import DTYPE_CODES, address, dense, extension, matrix_of, stream

from . import linear_cross_entropy, linear_token_losses, reduce_losses
from .chunks import Results, chunks, results_of, token_losses


@linear_token_losses.implementation()
def _token_losses(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    label_smoothing: float,
    softcap: float | None = None,
    normalizers: bool = False,
) -> tuple[Tensor, ...]:
    classes, target = weight.shape[0], target.to(torch.int64).expand(x.shape[0])
    bias = None if bias is None else bias.to(x.dtype).expand(classes)
    # cuBLAS is several times slower on rows that are not aligned.
    if padding := round_up(classes, 64) - classes if classes % 8 else 0:
        weight = F.pad(weight, (0, 0, 0, padding))
        bias = None if bias is None else F.pad(bias, (0, padding))
    options = ignore_index, classes, label_smoothing, abs(softcap or 0.0), normalizers
    return token_losses(head, x, weight, bias, target, *options, normalizers=normalizers)


@linear_cross_entropy.implementation()
def _cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    (losses,) = _token_losses(x, weight, bias, target, ignore_index, label_smoothing)
    return reduce_losses(losses, target.expand(x.shape[0]), reduction, ignore_index)


@torch.library.custom_op("stepgraph::cross_entropy_head", mutates_args=())
def head(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    cotangents: Sequence[Tensor],
    needs: Sequence[bool],
    ignore_index: int,
    classes: int,
    smoothing: float,
    softcap: float,
    normalizers: bool,
) -> Results:
    """As `chunks.py` describes it. The weight's rows beyond `classes` are padding."""
    losses, normalizer, *gradients = results = results_of(x, weight, needs, normalizers)
    target, native, unit, sums = dense(target), extension(), None, list(gradients)
    if x.dtype == torch.float16 and cotangents and len(x):
        # A mean's 1 / rows times a probability would be subnormal. Lifted, the sums need fp32.
        counted = [cotangents[0].where(target != ignore_index, 0), *cotangents[1:]]
        every = torch.cat(counted) if counted[1:] else counted[0]
        unit = torch.linalg.vector_norm(every, math.inf).clamp(min=2.0**-56) / 16
        cotangents = [cotangent / unit for cotangent in counted]
        sums = [torch.empty_like(gradient, dtype=torch.float32) for gradient in gradients]
    of_x, of_weight, of_bias = sums
    wide: dict[str, Any] = {} if unit is None else {"out_dtype": torch.float32}
    for part in chunks(x, weight):
        logits, earlier = F.linear(x[part], weight, bias), int(part.start > 0)
        of_rows = [address(t[part]) for t in (target, losses, normalizer, *cotangents)]
        options = classes, ignore_index, smoothing, softcap
        op = native.CrossEntropy(address(logits), *(*of_rows, 0, 0, 0)[:6], *options)
        native.cross_entropy(DTYPE_CODES[x.dtype], op, matrix_of(logits), stream(x.device))
        if needs[0]:
            torch.mm(logits, weight, out=of_x[part], **wide)
        if needs[1]:
            torch.addmm(of_weight, logits.t(), x[part], beta=earlier, out=of_weight, **wide)
        if needs[2]:
            own = logits.sum(0, dtype=torch.float32)
            of_bias = of_bias + own if earlier else own
        del logits
    for gradient, found in zip(gradients, (of_x, of_weight, of_bias), strict=True):
        if unit is None:
            gradient.copy_(found)  # mostly it is itself
        else:
            torch.mul(found, unit, out=gradient)
    return results


@head.register_fake
def _head_results(x: Tensor, weight: Tensor, *rest: Any) -> Results:
    return results_of(x, weight, needs=rest[3], normalizers=rest[-1])
