"""`program.save` and `sg.load`."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.state.initializers import FromCodes
from stepgraph._ir.verifier import verified
from stepgraph._rewrite.passes import collecting_once
from stepgraph._rewrite.program import Program

from . import container
from .codecs import Invalid, shown
from .files import as_path
from .flat_operands import check_flat_operands
from .op_versions import upgraded, with_op_versions
from .schema import DOCUMENT, Document
from .validation import check_body


@collecting_once()
def save_program(program: Program, path: str | os.PathLike[str]) -> None:
    file, tensors = as_path(path), dict[str, Tensor]()

    def store(key: str, tensor: Tensor) -> str:
        if not container.same_bits(tensors.setdefault(key, tensor), tensor):
            tensors[key := f"baseline/{key}"] = tensor
        return key

    bodies = (_mapped(_in_use(body), store) for body in (program._body, program._baseline))
    try:
        stored = DOCUMENT.write(Document(*bodies))
        if stored["baseline"] == stored["program"]:
            del stored["baseline"]
        stored = with_op_versions(stored)
        _program(stored, tensors)  # a file that would not load is refused here, not on arrival
    except Invalid as error:
        fix = error.fix or "change the model, or the pass that made this"
        raise StepgraphError(f"The program cannot be saved: {error}.", fix) from None
    container.write(file, stored, tensors)


@collecting_once()
def load(path: str | os.PathLike[str]) -> Program:
    """Read the program that `Program.save` wrote, with its baseline and its initial state.

    Neither the model's code nor any pass is needed. Nothing in the file is executed or imported.

    Args:
        path: A program file of this release or of any earlier one.

    Example:
        >>> program.save("train.sgp")
        >>> str(sg.load("train.sgp")) == str(program)
        True
    """
    file = as_path(path)
    try:
        return _program(*container.read(file))
    except Invalid as error:
        fix = error.fix or "save the program again"
        raise StepgraphError(f"{file} cannot be loaded: {error}.", fix) from None


def _program(stored: Any, tensors: Mapping[str, Tensor]) -> Program:
    def fetch(place: str, key: str) -> Tensor:
        if key not in tensors:
            raise Invalid(f"the tensor {shown(key)} is missing")
        return tensors[key]

    document: Document = DOCUMENT.read(upgraded(stored))
    body = _checked(_mapped(document.program, fetch))
    return Program(body, document.baseline and _checked(_mapped(document.baseline, fetch)))


def _in_use(body: Body) -> Body:
    """A pass that removes a variable or a feed may leave its tensor behind."""
    values = {name: x for name, x in body.values.items() if name in body.variables}
    for name, given in body.initializers.items():
        if isinstance(given, FromCodes):
            values[given.quantization.name_for(name)] = given.rows
    example = {name: x for name, x in body.example.items() if name in body.feeds}
    return dataclasses.replace(
        body, values=values, example=example, initializers={**body.missing()}
    )


def _mapped(body: Body, function: Callable[[str, Any], Any]) -> Body:
    """The body with each of its tensors, or their keys, replaced by `function(place, it)`."""
    values = {name: function(f"values/{name}", x) for name, x in sorted(body.values.items())}
    example = {name: function(f"example/{name}", x) for name, x in body.example.items()}
    return dataclasses.replace(body, values=values, example=example)


def _checked(body: Body) -> Body:
    try:
        check_body(body)
        body = verified(body)
        check_flat_operands(body)
    except Invalid:
        raise
    except StepgraphError as error:
        raise Invalid(error.cause.rstrip(".")) from error
    except Exception as error:  # ops infer their types from whatever arguments the file gives them
        raise Invalid(f"its graph is malformed ({type(error).__name__}: {error})") from error
    for name, variable in body.variables.items():
        if variable.quantization and variable.graph_name in body.values:
            codes = body.values.pop(variable.graph_name).to(torch.uint8)
            body.initializers[name] = FromCodes(codes, variable.quantization)
    return body
