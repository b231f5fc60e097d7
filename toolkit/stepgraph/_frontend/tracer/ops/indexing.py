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

    from .selections import Selections


def get(recorder: Recorder, x: Tensor, index: Any) -> Any:
    """`x[index]`"""
    rows, parts = recorder.selections, _parts(index)
    for place, part in enumerate(parts):
        if not _is_data(recorder, part):
            continue
        is_slice = type(part) is slice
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
    """`x[index] = new`, as into a ring buffer: a `where` over the dimensions that data indexes."""
    rows, parts = recorder.selections, _parts(index)
    data = [_is_data(recorder, part) for part in parts]
    others = [part for part, is_data in zip(parts, data, strict=True) if not is_data]
    if not any(data) or not all(map(_is_basic, others)) or rows.involves((x, new)):
        return Tensor.__setitem__(x, index, new)
    target = x[tuple(slice(None) if flag else p for p, flag in zip(parts, data, strict=True))]
    kept = [(p, flag) for p, flag in zip(parts, data, strict=True) if flag or not _is_number(p)]
    dims, dim = dict[int, Any](), 0  # of the target, each with the data that indexes it
    for part, is_data in kept:
        dims |= {dim: part} if is_data else {}
        dim += target.dim() - len(kept) + 1 if part is ... else 1
    rank = target.dim() - sum(type(part) is not slice for part in dims.values())
    new = new.to(x.dtype) if isinstance(new, Tensor) else x.new_full((), new)
    new = new[(0,) * (new.dim() - rank) + (None,) * (rank - new.dim())]
    mask = torch.ones((), dtype=torch.bool)
    with rows.rewriting():
        for dim, part in dims.items():
            size = target.shape[dim]
            if type(part) is slice:
                chosen = across_rows.slice_mask(rows, size, part.start, part.stop, part.step or 1)
                new = _spread(rows, new, dim, chosen)
            else:
                chosen = torch.arange(size) == across_rows.checked_position(rows, part, size)
                new = new.unsqueeze(dim)
            mask = mask & chosen[(..., *[None] * (target.dim() - dim - 1))]
    target.copy_(torch.where(mask, new, target))


def _spread(rows: Selections, new: Tensor, dim: int, chosen: Tensor) -> Tensor:
    """With its rows at the chosen places."""
    count = new.shape[dim]
    length = torch.scalar_tensor(count, dtype=torch.int64)
    fits = (chosen.sum() == length) | (length == 1)
    rows.require(fits, "the slice and its value differ in length")
    return new.index_select(dim, (chosen.cumsum(0) - 1).clamp(0, count - 1))


def _is_number(part: Any) -> bool:
    return type(part) in (int, torch.SymInt) or (isinstance(part, Tensor) and _is_index(part))


def _is_basic(part: Any) -> bool:
    return _is_number(part) or part is None or part is ... or type(part) is slice


def _is_index(x: Tensor) -> bool:
    return not x.dim() and x.dtype not in (torch.bool, torch.uint8)


def _parts(index: Any) -> list[Any]:
    return list(index) if type(index) is tuple else [index]


def _is_data(recorder: Recorder, part: Any) -> bool:
    if type(part) is slice:
        return any(_is_data(recorder, bound) for bound in tensors_in([part.start, part.stop]))
    if not isinstance(part, Tensor):
        return type(part) is torch.SymInt and recorder.selections.involves(part)
    return _is_index(part) and depends_on_data(recorder, part)


def _dims_taken(index: Any) -> int:
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    return index.dim() if is_mask else int(not isinstance(index, bool | None))
