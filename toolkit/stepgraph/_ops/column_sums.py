"""The last step of a bias's or a norm's gradient: adding the partial sums that a kernel left."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .kernels import DTYPE_CODES, address, dense, extension, stream

_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}


def column_sums(partials: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """`partials` holds rows of that width, in fp32, in any shape."""
    sums: Tensor = _finish([partials], [width], [DTYPE_CODES[dtype]])[0]
    return sums


@torch.library.custom_op("stepgraph::column_sums", mutates_args=())
def _finish(
    partials: Sequence[Tensor], widths: Sequence[int], dtypes: Sequence[int]
) -> list[Tensor]:
    """It takes many, because a compiled step joins its calls into one."""
    held, results, native = (
        list(map(dense, partials)),
        _results(partials, widths, dtypes),
        extension(),
    )
    native.finish_column_sums(
        [
            native.ColumnSums(address(x), address(sums), x.numel() // len(sums), len(sums), dtype)
            for x, sums, dtype in zip(held, results, dtypes, strict=True)
        ],
        stream(held[0].device),
    )
    return results


@_finish.register_fake
def _results(
    partials: Sequence[Tensor], widths: Sequence[int], dtypes: Sequence[int]
) -> list[Tensor]:
    shapes = zip(widths, dtypes, strict=True)
    return [partials[0].new_empty(width, dtype=_DTYPES[dtype]) for width, dtype in shapes]
