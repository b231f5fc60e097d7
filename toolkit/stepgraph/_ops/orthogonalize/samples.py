"""Sample inputs of the Newton-Schulz iteration."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from stepgraph._ops.samples import Sample, column_major, randn, samples

from . import orthogonalize


def _on_singular_values(x: Tensor, coefficients: Sequence[float], steps: int) -> Tensor:
    (a, b, c), (u, values, vh) = coefficients, torch.linalg.svd(x, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for _ in range(steps):
        values = a * values + b * values**3 + c * values**5
    return u * values[..., None, :] @ vh


@samples(orthogonalize, reference=_on_singular_values, dtypes=[torch.float32, torch.bfloat16])
def _wide_tall_and_square(dtype: torch.dtype, large: bool) -> Iterator[Sample]:
    # Muon's own coefficients magnify bf16's rounding beyond what any op is allowed.
    coefficients = (3.4445, -4.775, 2.0315) if dtype == torch.float32 else (1.875, -1.25, 0.375)
    side = 277 if large else 21
    for x, steps in [
        (randn(dtype, 3, side, 2 * side + 1), 5),
        (randn(dtype, 2, 1, 4 * (side - 5), side - 5), 5),
        (column_major(randn(dtype, side, side)), 4),
        (randn(dtype, 1, side), 7),
    ]:
        yield Sample(x, coefficients, steps, 1e-7).frozen(x)
