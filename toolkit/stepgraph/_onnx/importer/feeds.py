"""The graph's inputs as feeds: their dynamic dimensions, and an example of each."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.sizes import RESERVED_NAMES, Size
from stepgraph._ir.types import TensorType
from stepgraph._onnx.types import torch_dtype

_LARGEST_EXAMPLE = 1 << 26  # elements
_ROWS, _LENGTHS = 2, (16, 64, 224)


def feed_types(graph: Any) -> dict[str, TensorType]:
    """Inputs that have an initializer are state with a default, and not feeds."""
    stored = {tensor.name for tensor in graph.initializer}
    names: dict[Any, str] = {}

    def size(dim: Any, feed: str, axis: int) -> int | Size:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        key = dim.dim_param if dim.dim_param not in ("", "?") else (feed, axis)
        if key not in names:
            text = key if isinstance(key, str) else f"{feed}_{axis}"
            name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_")
            name = name if name[:1].isalpha() else f"dim_{name}"
            while name in names.values() or name in RESERVED_NAMES or keyword.iskeyword(name):
                name += "_"
            names[key] = name
        return Size(names[key])

    types = {}
    for entry in (entry for entry in graph.input if entry.name not in stored):
        tensor = entry.type.tensor_type
        try:
            if not entry.type.HasField("tensor_type") or not tensor.HasField("shape"):
                raise NotImplementedError("it is not a tensor of known rank")
            dtype = torch_dtype(tensor.elem_type)
        except NotImplementedError as error:
            if not any(entry.name in node.input for node in graph.node):
                continue  # no node needs it, and no feed could hold it
            raise NotImplementedError(
                f"the input {entry.name!r}{read_by(graph, entry.name)}: {error}"
            ) from None
        shape = tuple(size(dim, entry.name, axis) for axis, dim in enumerate(tensor.shape.dim))
        types[entry.name] = TensorType(dtype, shape)
    return types


def read_by(graph: Any, name: str) -> str:
    return next((f" of {node.op_type}" for node in graph.node if name in node.input), "")


def sizes_to_try(
    types: Mapping[str, TensorType], given: Mapping[str, int] | None
) -> Iterator[dict[str, int]]:
    """Example sizes, until the model accepts some. A size of 1 here fixes that dimension."""
    dims = [
        (d.text, axis)
        for t in types.values()
        for axis, d in enumerate(t.shape)
        if isinstance(d, Size)
    ]
    rows = {name for name, axis in dims if axis == 0}
    if given is not None:
        tries = [{name: max(size, 2) for name, size in given.items()}, dict(given)]
    else:
        tries = [{name: _ROWS if name in rows else n for name, _ in dims} for n in _LENGTHS]
    return (sizes for index, sizes in enumerate(tries) if sizes not in tries[:index])


def made_up(
    type: TensorType, dims: Mapping[str, int], limit: int | None, seed: int
) -> Tensor | None:
    """An example that most models accept: `limit` bounds indices, other integers act as masks."""
    shape, generator = type.shape_at(dims), torch.Generator().manual_seed(seed)
    if math.prod(max(size, 1) for size in shape) > _LARGEST_EXAMPLE:
        return None
    if type.dtype.is_floating_point:
        return torch.rand(shape, generator=generator).to(type.dtype)
    if limit:
        limit = min(limit, torch.iinfo(type.dtype).max if type.dtype != torch.bool else 2)
        return torch.randint(limit, shape, generator=generator).to(type.dtype)
    return torch.ones(shape, dtype=type.dtype)


def checked_example(
    types: Mapping[str, TensorType], example: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The user's example as tensors of our own, and its sizes."""
    fix = f"pass a dict with {listing(f'{name!r}: {type}' for name, type in types.items())}"
    if not isinstance(example, Mapping) or example.keys() != types.keys():
        raise StepgraphError("example must have exactly the model's inputs.", fix)
    tensors, dims = {}, dict[str, int]()
    for name, type in types.items():
        try:
            tensor = torch.as_tensor(example[name]).detach()
        except (TypeError, ValueError, RuntimeError):
            raise StepgraphError(f"The example of {name!r} does not hold numbers.", fix) from None
        wanted = [
            dims.setdefault(dim.text, size) if isinstance(dim, Size) else dim
            for dim, size in zip(type.shape, tensor.shape, strict=False)
        ]
        fits = tensor.dim() == len(type.shape) and wanted == list(tensor.shape)
        if not fits or 0 in dims.values() or not torch.can_cast(tensor.dtype, type.dtype):
            raise StepgraphError(f"The example of {name!r} is {TensorType.of(tensor)}.", fix)
        tensors[name] = tensor.to("cpu", type.dtype, copy=True)
    return tensors, dims
