"""`orthogonalize` in about half the operations.

Each step multiplies x by p = a + b g + c g g. All such factors and Gram matrices are polynomials of
the first g, so their products are symmetric, and only half of each is computed. And the next g is
p g p, so an oblong x need only be multiplied once for several steps, by the product of their p.

Rounding g loses the smallest singular values, and each step magnifies that error by a * a. So the
work is in fp16, and g is taken from x anew after at most three steps. The result then lies about as
near to the exact iteration as the definition's in bf16, and mostly several times nearer.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._ops.kernels import TRITON_KERNEL, gpu_properties, triton_op

from . import orthogonalize

_SCALE = 64.0  # of x, which keeps it and g well within fp16's range
_MOST_GROWTH = 45.0  # of a small singular value, between two Gram matrices that come from x
_LEAST_SIDE = 64  # for that: below it, little is saved, and the roundings do not average out


def _slower() -> str:
    return "Triton has no tensor cores before Ampere" if gpu_properties().major < 8 else ""


@orthogonalize.implementation(TRITON_KERNEL, slower=_slower, dtypes=[torch.bfloat16])
def _by_symmetry(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    (a, b, c), (rows, columns) = coefficients, x.shape[-2:]
    y = x.reshape(x.shape[:-2].numel(), rows, columns).float()
    norm = y.square().sum(2, keepdim=True).sum(1, keepdim=True).sqrt()
    y = (y * (_SCALE / norm.clamp(min=eps))).half()
    is_oblong = 2 * max(rows, columns) >= 3 * min(rows, columns) >= 3 * _LEAST_SIDE
    most = max(n for n in (1, 2, 3) if n == 1 or (is_oblong and abs(a) ** n <= _MOST_GROWTH))
    for done in range(0, steps, most):
        wide = y.mT if rows > columns else y
        gram = _symmetric(wide, wide)
        total = factor = _symmetric(gram, gram, c / _SCALE**4, b / _SCALE**2, a)
        for _ in range(1, min(most, steps - done)):
            gram = _symmetric(factor, _symmetric(gram, factor))
            factor = _symmetric(gram, gram, c / _SCALE**4, b / _SCALE**2, a)
            total = _symmetric(total, factor)
        y = y @ total if rows > columns else total @ y
    return (y.float() / _SCALE).to(x.dtype).reshape(x.shape)


@triton_op("stepgraph::symmetric_product")
def _symmetric(
    left: Tensor, right: Tensor, alpha: float = 1.0, beta: float = 0.0, gamma: float = 0.0
) -> Tensor:
    """alpha left right^T + beta left + gamma, for stacks whose results are symmetric."""
    from .triton_symmetric import launch

    result = _room(left)
    if result.numel():
        launch(left, right, result, alpha, beta, gamma)
    return result


@_symmetric.register_fake
def _room(left: Tensor, *_: object) -> Tensor:
    return left.new_empty(*left.shape[:2], left.shape[1])
