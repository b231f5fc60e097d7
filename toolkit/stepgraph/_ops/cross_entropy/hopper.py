"""`linear_cross_entropy` on our own matmul, which skips ignored rows and writes no logits."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from stepgraph._compat.fakes import statically_known_true
from stepgraph._ir.state.variables import round_up
from stepgraph._ops.kernels import (
    HOPPER_KERNEL,
    address,
    dense,
    extension,
    stream,
    unsupported_width,
    without_hopper,
)

from . import linear_cross_entropy, reduce_losses
from .chunks import Results, chunks, results_of, token_losses

# Within these it beats cuBLAS and a pass over the logits even if every row counts.
FEWEST_CLASSES = 2**14
FEWEST_LOGITS = 2**24
WIDEST_INPUT = 4096


def _unsupported(x: Tensor, weight: Tensor, label_smoothing: float) -> str:
    if not x.dtype == weight.dtype == torch.bfloat16 or label_smoothing:
        return "the Hopper kernel is for bf16 without label smoothing"
    return unsupported_width(x.shape[1], weight.shape[1]) or without_hopper()


def _slower(x: Tensor, weight: Tensor) -> str:
    (rows, width), classes = x.shape, weight.shape[0]
    limits = classes < FEWEST_CLASSES, rows * classes < FEWEST_LOGITS
    few = any(map(statically_known_true, limits))  # rows that vary count as many, as for `mlp`
    return "the Hopper kernel does not pay at these sizes" if few or width > WIDEST_INPUT else ""


@linear_cross_entropy.implementation(
    HOPPER_KERNEL, unsupported=_unsupported, slower=_slower, priority=1
)
def _by_kernel(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    reduction: str,
    ignore_index: int,
) -> Tensor:
    target = target.to(torch.int64).expand(x.shape[0])
    bias = None if bias is None else bias.to(x.dtype).expand(weight.shape[0])
    (losses,) = token_losses(classifier, x, weight.contiguous(), bias, target, ignore_index)
    return reduce_losses(losses, target, reduction, ignore_index)


@torch.library.custom_op("stepgraph::classifier", mutates_args=())
def classifier(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    cotangents: Sequence[Tensor],
    needs: Sequence[bool],
    ignore_index: int,
) -> Results:
    """A head, as `chunks.py` describes it. csrc/gemm/classifier.cuh has the method."""
    results, native, on = results_of(x, weight, needs), extension(), stream(x.device)
    losses, _, of_x, of_weight, of_bias = results
    x, weight, target = dense(x), dense(weight), dense(target)
    bias = None if bias is None else dense(bias)
    parts = chunks(x, weight) if cotangents else [slice(0, len(x))]
    most, sums = parts[0].stop, []
    ledger = x.new_empty(4 + 3 * most, dtype=torch.int32)
    gradient = x.new_empty(most, round_up(len(weight), 64)) if cotangents else None
    for part in parts:
        sizes = len(x[part]), *weight.shape
        op = native.Classifier(
            *map(address, (x[part], weight)), *sizes, *map(address, (ledger, gradient))
        )
        wanted = native.classifier_scratch(op)
        room = max(wanted.forward, *compress((wanted.dx, wanted.dweight, wanted.dbias), needs), 0)
        scratch = address(_held := x.new_empty(room, dtype=torch.uint8))
        native.classifier_forward(
            op,
            address(bias),
            address(target[part]),
            ignore_index,
            address(losses[part]),
            scratch,
            on,
        )
        cotangent = address(cotangents[0][part]) if cotangents else 0
        if needs[0]:
            native.classifier_dx(op, cotangent, address(of_x[part]), scratch, on)
        if needs[1]:
            native.classifier_dweight(
                op, cotangent, address(of_weight), part.start > 0, scratch, on
            )
        if needs[2]:
            sums.append(of_bias if len(parts) == 1 else torch.empty_like(of_bias))
            native.classifier_dbias(op, cotangent, address(sums[-1]), scratch, on)
    if len(sums) > 1:
        torch.sum(torch.stack(sums), 0, out=of_bias)
    return results


classifier.register_fake(
    lambda x, weight, bias, target, cotangents, needs, _: results_of(x, weight, needs)
)
