"""`sg.from_onnx`: an ONNX file as a program."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.evaluation import plain_torch
from stepgraph._ir.sizes import Size
from stepgraph._ir.state.variables import UPDATE_COUNT
from stepgraph._ir.types import TensorType
from stepgraph._ir.verifier import verified
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.program import Program

from .importer.feeds import checked_example, feed_types, made_up, sizes_to_try
from .importer.values import Builder
from .importer.weights import Weights
from .types import require


def from_onnx(
    path: str | os.PathLike[str],
    *,
    trainable: Sequence[str] | None = None,
    tie: bool | None = None,
    example: Mapping[str, Any] | None = None,
) -> Program:
    """Read an ONNX file as a forward program. Its named dimensions stay dynamic.

    Args:
        path: The file. Its external data must lie in the same folder.
        trainable: Patterns of the initializers and `Constant` nodes that Backward trains; by
            default, all that look like weights.
        tie: True makes one parameter of two matrices that are exact transposes, as a tied head
            becomes on export, and False keeps them apart. By default they stay apart, with a
            warning.
        example: A feed for `compare`, whose sizes also answer the model's questions about sizes. By
            default dynamic first dimensions are 2 and others 16 (then 64 and 224, if the model
            refuses), floats and indices are random, and other integers are 1.

    Example:
        >>> sg.to_onnx(sg.export(model, {"input": batch["x"]}), "model.onnx")
        >>> list(sg.from_onnx("model.onnx").feeds)
        ['input']
    """
    require("onnx")
    from .importer.reading import read_model

    if not isinstance(path, str | os.PathLike):
        cause = f"from_onnx takes a path, not a {type(path).__name__}."
        raise StepgraphError(cause, "save the model with onnx.save, and pass that path")
    file = os.fspath(path)
    with plain_torch(torch.device("cpu")), torch.device("cpu"):
        model = read_model(Path(file))
        try:
            types, weights = feed_types(model.graph), Weights(model, trainable, tie)
        except (NotImplementedError, ValueError) as error:
            fix = (
                "export the model again, with dense tensors of the dtypes that PyTorch computes in"
            )
            raise StepgraphError(f"{file}: cannot import {error}.", fix) from None
        given, sizes = checked_example(types, example) if example is not None else ({}, None)
        failures = []
        for dims in sizes_to_try(types, sizes):
            try:
                body = _imported(model, file, types, dims, weights, given)
            except StepgraphError as error:
                if isinstance(error.__cause__, NotImplementedError):  # other sizes will not help
                    raise
                failures.append(error)
            else:
                _warn_of_surprises(model, file, weights, body)
                return Program(body)
    raise failures[0]


def _warn_of_surprises(model: Any, file: str, weights: Weights, body: Body) -> None:
    messages = [] if model.producer_name == "stepgraph" else weights.doubts_of_sharing()
    if any(output.name == f"{UPDATE_COUNT}@next" for output in model.graph.output):
        messages.append(
            "it is a whole training step, and imports as one run from its initial state. "
            "To train in stepgraph, use the .sgp file that it was written from."
        )
    examples = {f"{name} == {size}" for name, size in body.dims.items()}
    if fixed := [found for found in body.conditions if found.text in examples]:
        messages.append(
            f"its operators need a fixed size, so the program takes only {listing(fixed)}. "
            "To choose another, give an example."
        )
    for message in messages:
        warnings.warn(f"{file}: {message}", stacklevel=3)


def _imported(
    model: Any,
    file: str,
    types: Mapping[str, TensorType],
    dims: Mapping[str, int],
    weights: Weights,
    example: Mapping[str, torch.Tensor],
) -> Body:
    from .importer.walk import Walker

    draft = Draft(Body(dims={name: size for name, size in dims.items() if size > 1}))
    g, body = Builder(draft), draft.body
    values = weights.declare(g)
    for name, type in types.items():
        shape = tuple(1 if isinstance(d, Size) and dims[d.text] == 1 else d for d in type.shape)
        values[name] = g.value_of(draft.add_feed(name, TensorType(type.dtype, shape)))
    Walker(g, model, file).run(weights.nodes, values)
    names = [output.name for output in model.graph.output]
    if missing := [repr(name) for name in names if values.get(name) is None]:
        raise StepgraphError(
            f"{file}: no node gives the output {listing(missing)}.", "export it again"
        )
    for name in names:
        draft.outputs[name] = g.node_of(values[name])
    draft.prune()
    for name in list(body.variables):
        if not draft.placeholder(name).users:
            del body.variables[name], body.values[name]
    for seed, (name, type) in enumerate(body.feeds.items()):
        limit = g.index_limits.get(draft.placeholder(name))
        found = example[name] if example else made_up(type, body.dims, limit, seed)
        if found is not None:
            body.example[name] = found
    body.conditions = g.conditions()
    return verified(body)
