"""What `Program.with_state` makes of a state_dict, of safetensors files, and of a function."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.state import extra_state
from stepgraph._ir.state.given_values import as_tensor, check_holds, check_no_overflow, may_overflow
from stepgraph._ir.state.initializers import FromFile, FromFiles, FromFunction
from stepgraph._ir.state.variables import Kind, Variable

from .weight_files import stored_tensors


def from_mapping(body: Body, state_dict: Mapping[str, Any]) -> dict[str, Tensor]:
    names = {key: v.name for v in body.variables.values() for key in (v.name, *v.keys)}
    values: dict[str, Tensor] = {}
    for key, given in state_dict.items():
        if extra_state.is_key(key):
            continue
        if key not in names:
            raise StepgraphError(f"The program has no state {key!r}.", suggest(key, names))
        variable = body.variables[names[key]]
        value = as_tensor(given, f"The value for {key!r}")
        _check_fits(variable, repr(key), value)
        if may_overflow(variable, value.dtype):
            check_no_overflow(key, value)
        value = value.to("cpu", variable.type.dtype, copy=True)
        _check_tie(variable, values.setdefault(variable.name, value), value)
    return values


def from_function(body: Body, function: Callable[..., Any]) -> dict[str, FromFunction]:
    seed = int(torch.randint(2**32, (), device="cpu"))
    previous = {**body.values, **body.initializers}

    def initializer(v: Variable) -> FromFunction:
        dtype, is_weight = v.model_dtype or v.type.dtype, v.kind is Kind.PARAMETER
        return FromFunction(
            function, v.name, v.whole_shape, dtype, seed, previous[v.name], is_weight
        )

    return {name: initializer(variable) for name, variable in _of_the_model(body).items()}


def from_files(body: Body, path: Path, *, strict: bool) -> dict[str, FromFile | FromFiles]:
    """Checks every name, shape and dtype, and reads hardly more than the files' headers."""
    known = {key for variable in body.variables.values() for key in variable.keys}
    stored = stored_tensors(path, known)
    tensors = {key: each.tensor for key, each in stored.items()}
    found, missing = {}, []
    for name, variable in _of_the_model(body).items():
        if not (keys := [key for key in variable.keys if key in stored]):
            missing.append(name)
            continue
        first = tensors[keys[0]]
        _check_fits(variable, f"{keys[0]!r} in {path}", first)
        if variable.type.dtype.is_floating_point and _is_quantized(first, variable):
            cause = (
                f"{keys[0]!r} in {path} is {first.dtype}, which means nothing without its scale."
            )
            raise StepgraphError(cause, "save the weights in a 16- or 32-bit float type")
        for key in keys[1:]:
            _check_fits(variable, f"{key!r} in {path}", tensors[key])
            _check_tie(variable, first, tensors[key])
        found[name] = stored[keys[0]].initializer
    used = {id(stored[key]) for key in known & stored.keys()}  # a tied one has several names
    unused = [key for key, each in stored.items() if id(each) not in used]
    if missing and (strict or not found):
        others = (
            f" It has {listing(map(repr, unused), 3)}, which the program lacks." if unused else ""
        )
        raise StepgraphError(
            f"{path} lacks {listing(map(repr, missing))}.{others}",
            "name the weights of the model that was exported; with strict=False, what the files "
            "lack keeps its value",
        )
    if unused:
        message = f"The program has no use for {listing(map(repr, unused))} in {path}."
        warnings.warn(message, stacklevel=3)
    return found


def _of_the_model(body: Body) -> dict[str, Variable]:
    """What its state_dict has."""
    kinds = (Kind.PARAMETER, Kind.BUFFER)
    return {name: v for name, v in body.variables.items() if v.keys and v.kind in kinds}


def _is_quantized(value: Tensor, variable: Variable) -> bool:
    is_wide_float = value.is_floating_point() and value.itemsize > 1
    return not is_wide_float and value.dtype != variable.type.dtype


def _check_fits(variable: Variable, what: str, value: Tensor) -> None:
    if tuple(value.shape) != variable.whole_shape:
        raise StepgraphError(
            f"{what} has shape {list(value.shape)}, not {list(variable.whole_shape)}.",
            "pass the state of the model that was exported",
        )
    if not value.is_meta:
        check_holds(variable.name, variable.type.dtype, value.cpu())


def _check_tie(variable: Variable, a: Tensor, b: Tensor) -> None:
    b = b.to(a.dtype)
    if not (
        a is b
        or a.is_meta
        or b.is_meta
        or torch.equal(a, b)
        or torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
    ):
        raise StepgraphError(
            f"{listing(variable.keys)} are tied, but are given different values.",
            "give them one value, or export a model in which they are not tied",
        )
