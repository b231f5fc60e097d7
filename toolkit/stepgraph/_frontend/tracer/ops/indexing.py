"""Positions and bounds of slices that are data, which torch's indexing would read into Python."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from stepgraph._frontend.tracer.constants import depends_on_data
from stepgraph._frontend.tracer.fakes import tensors_in

from . import across_rows

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder


def get(recorder: Recorder, x: Tensor, index: Any) -> Any:
    """`x[index]`"""
    rows, parts = recorder.selections, _parts(index)
    for place, part in enumerate(parts):
        is_slice = type(part) is slice
        numbers = tensors_in([part.start, part.stop]) if is_slice else [part]
        if not any(_is_data(recorder, number) for number in numbers):
            continue
        is_from_end = any(each is ... for each in parts[:place])
        others = parts[place:] if is_from_end else parts[:place]
        dim = sum(map(_dims_taken, others)) * (-1 if is_from_end else 1) % x.dim()
        with rows.rewriting():
            if is_slice:
                x = across_rows.sliced(rows, x, dim, part.start, part.stop, part.step or 1)
            else:
                x = across_rows.row(rows, x, dim, part).unsqueeze(dim)
        parts[place] = slice(None) if is_slice else 0
        index = tuple(parts)
    return Tensor.__getitem__(x, index)


def put(recorder: Recorder, x: Tensor, index: Any, new: Any) -> None:
    """`x[index] = new`, as into a ring buffer."""
    parts = [part for part in _parts(index) if type(part) is not slice or part != slice(None)]
    if len(parts) == 1 and isinstance(parts[0], Tensor) and _is_data(recorder, parts[0]):
        indices = [None if type(part) is slice else part for part in _parts(index)]
        new = new.to(x.dtype) if isinstance(new, Tensor) else x.new_full((), new)
        torch.ops.aten.index_put_(x, indices, new)
    else:
        Tensor.__setitem__(x, index, new)


def _parts(index: Any) -> list[Any]:
    return list(index) if type(index) is tuple else [index]


def _is_data(recorder: Recorder, number: Any) -> bool:
    if not isinstance(number, Tensor):
        return type(number) is torch.SymInt and recorder.selections.involves(number)
    is_integer = not number.dim() and number.dtype not in (torch.bool, torch.uint8)
    return is_integer and depends_on_data(recorder, number)


def _dims_taken(index: Any) -> int:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return index.dim() if is_mask else int(not isinstance(index, bool | None))
