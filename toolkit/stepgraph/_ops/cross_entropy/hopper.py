"""`linear_cross_entropy` on our own matmul, which skips ignored rows and writes no logits."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from stepgraph._ir.variables import round_up
from stepgraph._ops.kernels import (
    HOPPER_KERNEL,
    address,
    dense,
    extension,
    room,
    stream,
    unsupported_width,
    without_hopper,
)

from . import linear_cross_entropy, reduced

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
    losses = _Classifier.apply(x, weight, bias, target, ignore_index)
    return reduced(losses, target, reduction, ignore_index)


class _Classifier(torch.autograd.Function):
    """Each row's loss. csrc/gemm/classifier.cu has the method."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, ignore_index: int
    ) -> Tensor:
        if x.shape[1] != weight.shape[1]:
            raise ValueError("its operands do not fit together")
        weight = weight.contiguous()
        bias = None if bias is None else bias.to(x.dtype).expand(weight.shape[0])
        losses, *left = _forward(x, weight, bias, target, ignore_index, any(ctx.needs_input_grad))
        ctx.save_for_backward(x, weight, *left)
        return losses

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        operands, needs = (*ctx.saved_tensors, cotangent.contiguous()), ctx.needs_input_grad[:3]
        wanted = zip(("dx", "dweight", "dbias"), needs, strict=True)
        return (
            *(_backward(*operands, which) if need else None for which, need in wanted),
            None,
            None,
        )


def _classifier(x: Tensor, weight: Tensor, ledger: Tensor, gradient: Tensor) -> Any:
    return extension().Classifier(
        address(x), address(weight), len(x), *weight.shape, address(ledger), address(gradient)
    )


def _scratch(x: Tensor, classifier: Any, call: str) -> Tensor:
    return x.new_empty(getattr(extension().classifier_scratch(classifier), call), dtype=torch.uint8)


@torch.library.custom_op("stepgraph::classifier_forward", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    x, weight, target = map(dense, (x, weight, target))
    bias = None if bias is None else dense(bias)
    results = _forward_results(x, weight, bias, target, ignore_index, with_gradient)
    classifier = _classifier(x, weight, *results[1:])
    scratch = _scratch(x, classifier, "forward")
    extension().classifier_forward(
        *(classifier, address(bias), address(target), ignore_index),
        *(address(results[0]), address(scratch), stream(x.device)),
    )
    return results


@_forward.register_fake
def _forward_results(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignore_index: int,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.shape[0]
    return (
        x.new_empty(rows, dtype=torch.float32),
        x.new_empty(4 + 3 * rows, dtype=torch.int32),
        room(x, with_gradient, (rows, round_up(weight.shape[0], 64)), x.dtype),
    )


@torch.library.custom_op("stepgraph::classifier_backward", mutates_args=())
def _backward(
    x: Tensor, weight: Tensor, ledger: Tensor, gradient: Tensor, cotangent: Tensor, which: str
) -> Tensor:
    """One gradient at a time, so that their scratch memory does not add up."""
    result = _backward_result(x, weight, ledger, gradient, cotangent, which)
    x, weight, cotangent = map(dense, (x, weight, cotangent))
    classifier = _classifier(x, weight, ledger, gradient)
    tensors = cotangent, result, _scratch(x, classifier, which)
    getattr(extension(), f"classifier_{which}")(
        classifier, *map(address, tensors), stream(x.device)
    )
    return result


@_backward.register_fake
def _backward_result(
    x: Tensor, weight: Tensor, ledger: Tensor, gradient: Tensor, cotangent: Tensor, which: str
) -> Tensor:
    return x.new_empty({"dx": x.shape, "dweight": weight.shape, "dbias": weight.shape[:1]}[which])
