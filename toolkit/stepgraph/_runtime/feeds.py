"""Checks a run's feeds against the program, and moves them to the device."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.state.given_values import as_tensor, keeps_its_values
from stepgraph._ir.types import TensorType

# Up to here, a second stream costs the host more time than it saves the GPU.
_MOST_STAGED_BYTES = 2**20


def checked_feeds(body: Body, feed: Mapping[str, Any]) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The feeds as tensors, still where they were, and the dynamic sizes that they give.

    A size that is counted in their values is at its limit, which is always right.
    """
    if not isinstance(feed, Mapping):
        cause = f"The feed must map names to tensors, but is a {type(feed).__name__}."
        raise StepgraphError(cause, f"pass a dict with {listing(map(repr, body.feeds))}")
    for name in feed:
        if name not in body.feeds:
            raise StepgraphError(f"The program has no feed {name!r}.", suggest(name, body.feeds))
    declared = body.feeds.items()
    if missing := [f"{name!r} ({wanted})" for name, wanted in declared if name not in feed]:
        raise StepgraphError(
            f"The feed lacks {listing(missing)}.", "pass every one of program.feeds"
        )
    tensors = {name: _checked_tensor(name, feed[name], wanted) for name, wanted in declared}
    dims: dict[str, int] = {}
    for name, wanted in declared:
        for dim, size in zip(wanted.shape, tensors[name].shape, strict=False):
            if isinstance(dim, Size) and dim.text in body.dims:
                dims.setdefault(dim.text, size)
    limits = body.size_limits() if len(dims) < len(body.dims) else {}
    for name, wanted in declared:
        shape = tuple(tensors[name].shape)
        if len(shape) != len(wanted.shape) or (
            len(dims) + len(limits) == len(body.dims) and shape != wanted.shape_at(dims)
        ):
            where = f", where {_spelled(dims)}" if dims else ""
            raise StepgraphError(
                f"The feed {name!r} has shape {list(shape)}, but must be {wanted}{where}.",
                "feed that shape, or name the dimension in export's dynamic=",
            )
    if empty := [name for name, size in dims.items() if size == 0]:
        raise StepgraphError(f"The feeds are empty: {empty[0]} is 0.", "leave this batch out")
    for condition in body.conditions:
        if not condition.evaluate(dims):
            raise StepgraphError(
                f"The feeds have {_spelled(dims)}, but the model was traced for {condition}.",
                "feed sizes that meet this, or export again with an example of these sizes",
            )
    return tensors, dims | {name: evaluate(limit, dims) for name, limit in limits.items()}


def on_device(body: Body, feeds: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    """No copy waits for the previous step, and the caller may reuse its buffers at once."""
    moved = dict(feeds)
    for name, x in feeds.items() if device.type == "cuda" else ():
        if x.is_cpu:
            moved[name] = (_staged if x.nbytes <= _MOST_STAGED_BYTES else _overlapped)(x, device)
    return {name: _aligned(x.to(device, body.feeds[name].dtype)) for name, x in moved.items()}


def _staged(x: Tensor, device: torch.device) -> Tensor:
    pinned = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(x).to(device, non_blocking=True)


def _overlapped(x: Tensor, device: torch.device) -> Tensor:
    with torch.cuda.stream(side := _copy_stream(device)):
        copy = x.to(device, non_blocking=True)
    copy.record_stream(torch.cuda.current_stream(device))
    side.synchronize()
    return copy


def _aligned(tensor: Tensor) -> Tensor:
    tensor = tensor.contiguous()
    return tensor if tensor.data_ptr() % 16 == 0 else tensor.clone()


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _checked_tensor(name: str, value: Any, expected: TensorType) -> Tensor:
    tensor = as_tensor(value, f"The feed {name!r}")
    given, wanted = tensor.dtype, expected.dtype
    if given == torch.bool != wanted:
        # As an additive mask, or as an index, 0 and 1 mean something other than False and True.
        raise StepgraphError(
            f"The feed {name!r} is boolean, but the program takes {expected}, and a model may "
            "treat the two differently.",
            "export with a boolean example, or convert it to the values that the model expects",
        )
    if given != wanted and not torch.can_cast(given, wanted):
        cause = f"The feed {name!r} is {given}, but the program takes {expected}."
        raise StepgraphError(cause, "convert it yourself, since converting could change its values")
    if not keeps_its_values(tensor, wanted):
        raise StepgraphError(f"The feed {name!r} has values beyond {wanted}.", f"feed {expected}")
    return tensor.clone() if tensor.is_inference() else tensor


def _spelled(dims: Mapping[str, int]) -> str:
    return ", ".join(f"{name} = {size}" for name, size in dims.items())
