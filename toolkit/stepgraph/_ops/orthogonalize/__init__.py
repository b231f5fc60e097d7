"""The Newton-Schulz iteration of Muon."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._ir.op import op


def _check(x: Tensor, coefficients: Sequence[float], steps: int) -> None:
    if x.dim() < 2 or len(coefficients) != 3 or not 0 <= steps < 100:
        raise ValueError("it takes matrices, three coefficients, and under 100 steps")


@op(check=_check)
def orthogonalize(x: Tensor, coefficients: Sequence[float], steps: int, eps: float) -> Tensor:
    """Bring the singular values of each matrix in the last two dimensions near 1.

    x /= max(|x|, eps);  then, `steps` times,  x = a x + (b g + c g g) x  with g = x x^T
    """
    (a, b, c), tall = coefficients, x.shape[-2] > x.shape[-1]
    y = x.reshape(x.shape[:-2].numel(), *x.shape[-2:])
    y = y / torch.linalg.vector_norm(y, dim=(1, 2), keepdim=True).clamp(min=eps)
    for _ in range(steps):
        gram = y.mT @ y if tall else y @ y.mT  # the smaller of the two
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        y = torch.baddbmm(y, *((y, factor) if tall else (factor, y)), beta=a)
    return y.reshape(x.shape)
