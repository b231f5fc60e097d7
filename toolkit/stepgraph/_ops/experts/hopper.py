"""The launches of csrc/experts, for `expert_mlp` in half precision."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from stepgraph._ops.kernels import (
    DTYPE_CODES,
    address,
    dense,
    extension,
    stream,
    unsupported_width,
    without_hopper,
)

from . import GATES, Adapters, Middle
from .groups import is_transposed

NARROWEST = 64  # a narrower result, such as an adapter's, would leave most of a tile empty
_MOST_GROUPS = 1024  # kMostGroups in csrc/experts/grouped.h


def unsupported(up: Tensor, down: Tensor, adapters: Adapters) -> str:
    if up.dtype == torch.float32:
        return "the Hopper kernel needs half precision"
    if up.shape[0] > _MOST_GROUPS:
        return f"there are more than {_MOST_GROUPS} experts"
    widths = (size for each in (up, down, *adapters) if each is not None for size in each.shape[1:])
    return unsupported_width(*widths) or without_hopper()


def has_epilogues(middle: Middle, mask: Tensor | None, hidden: int) -> bool:
    is_plain = middle == Middle(*middle[:2])
    return is_plain and mask is None and middle.gate in GATES[:2] and hidden % 64 == 0


def multiply(tensors: list[Any], share: int, y: Tensor, scatters: bool) -> None:
    linear, _held = _linear(tensors, share, len(y))
    extension().grouped_linear(linear, _rows(y, int(scatters)), stream(y.device))


def activate_rows(tensors: list[Any], share: int, middle: Middle, *results: Tensor) -> None:
    linear, _held = _linear(tensors, share, len(results[0]))
    extension().grouped_gate(
        linear, *_gate(middle), *map(address, results), stream(results[0].device)
    )


def differentiate_rows(tensors: list[Any], share: int, middle: Middle, *rest: Tensor) -> None:
    linear, _held = _linear(tensors, share, len(rest[0]))
    extension().grouped_gate_backward(
        linear, *_gate(middle), *map(address, rest), stream(rest[0].device)
    )


def outer(
    a: Tensor, b: Tensor, ends: Tensor, order: Tensor, shares: tuple[int, int], out: Tensor
) -> None:
    groups = _groups(ends, order, len(order))
    operands, counter = map(_rows, (a, b), shares), ends.new_zeros(1, dtype=torch.int32)
    extension().grouped_outer(
        DTYPE_CODES[a.dtype],
        groups,
        *operands,
        address(out),
        address(counter),
        stream(a.device),
    )


def _groups(ends: Tensor, order: Tensor, rows: int) -> Any:
    return extension().Groups(address(ends), address(order), len(ends), rows)


def _rows(matrix: Tensor | None, share: int = 0) -> Any:
    return extension().GroupedRows(address(matrix), 0 if matrix is None else matrix.shape[1], share)


def _gate(middle: Middle) -> tuple[Any, int]:
    return getattr(extension().Activation, middle.activation), GATES.index(str(middle.gate))


def _linear(tensors: list[Any], share: int, rows: int) -> tuple[Any, list[Any]]:
    """Keep the list until the launch: a copy's memory must not be handed out again before."""
    flipped, width = is_transposed(tensors[1]), tensors[1].shape[2]
    stored = [x.mT if flipped and x is not None and x.dim() == 3 else x for x in tensors]
    held: list[Any] = [x if x is None else dense(x) for x in stored]
    x, weights, bias, low, b, ends, order = held
    linear = extension().GroupedLinear(
        *(DTYPE_CODES[tensors[0].dtype], _groups(ends, order, rows), _rows(x, share)),
        *(address(weights), not flipped, width, address(bias), _rows(low), address(b)),
    )
    return linear, held
