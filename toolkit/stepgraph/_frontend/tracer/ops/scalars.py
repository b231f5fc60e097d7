"""Tensors that the model builds from single values, which torch would read into Python."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from stepgraph._compat.dispatch import tree_leaves
from stepgraph._compat.recording import is_fake
from stepgraph._frontend.tracer.fakes import is_number

_LISTING = torch.tensor, torch.as_tensor, Tensor.new_tensor
_FILLING = torch.full, torch.full_like, Tensor.new_full
_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


def built(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result of a call such as `torch.tensor([loss.item(), 1])`; None for any other."""
    if not (args and func in (*_LISTING, *_FILLING)):
        return None
    *first, given = args
    values = tree_leaves(given)
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not any(map(is_fake, tensors)) or any(x.dim() for x in tensors):
        return None
    if func in _LISTING and (isinstance(given, Tensor) or len(first) > (func is Tensor.new_tensor)):
        return None
    like = first[0] if first and isinstance(first[0], Tensor) else None
    dtypes = map(_dtype, values) if like is None else [like.dtype]
    dtype = kwargs.get("dtype") or functools.reduce(torch.promote_types, dtypes)
    result = _stacked(given, dtype)
    if func in _FILLING:
        result = func(*first, 0, **{**kwargs, "dtype": dtype, "requires_grad": False}).copy_(result)
    return result.requires_grad_() if kwargs.get("requires_grad") else result


def _dtype(value: Any) -> torch.dtype:
    if not isinstance(value, Tensor):
        return torch.tensor(_KINDS.get(type(value), type(value))(0)).dtype
    is_float = is_number(value) and value.is_floating_point()
    return torch.get_default_dtype() if is_float else value.dtype


def _stacked(given: Any, dtype: torch.dtype) -> Tensor:
    if isinstance(given, list | tuple):
        return torch.stack([_stacked(item, dtype) for item in given])
    if isinstance(given, Tensor):
        return given.detach().to(dtype)
    return torch.scalar_tensor(given, dtype=dtype)
