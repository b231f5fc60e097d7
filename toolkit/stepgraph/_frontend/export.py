"""`sg.export`: a PyTorch model as a program."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError, a_kind, listing, suggest
from stepgraph._ir.evaluation import plain_torch
from stepgraph._ir.verifier import verified
from stepgraph._rewrite.program import Program

from .tracer.conversion import convert
from .tracer.dimensions import Axis, Dimensions, attempts, is_dimension_name
from .tracer.size_one import conditions_down_to_one, satisfied
from .tracer.state import check_dense
from .tracer.tracing import ModelFailed, Tracer

_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_ONE_AT_A_TIME = threading.RLock()  # tracing patches torch


def export(
    model: nn.Module,
    inputs: Mapping[str, Any],
    *,
    fn: Callable[..., Any] | None = None,
    dynamic: Mapping[str, Sequence[str | None]] | None = None,
) -> Program:
    """Trace `fn(model, **inputs)`, by default `model(**inputs)`, into a program.

    `inputs` maps feed names to example tensors. The tensors of a returned mapping are the outputs;
    a lone tensor is `loss` if it is a scalar, else `output`. Dimension 0 of the feeds is dynamic
    wherever the model allows; `dynamic={"input_ids": ["batch", "seq"]}` names more.

    The program computes what eager PyTorch computes, gradients and buffer updates included, or
    this raises a StepgraphError that names the line. The model is left as it was.
    """
    _check_model(model, fn)
    with (
        _ONE_AT_A_TIME,
        plain_torch(torch.device("cpu")),
        torch.compiler.set_stance("force_eager"),
    ):
        example = _example(inputs)
        body = _trace(Tracer(model, fn), example, _named_axes(example, dynamic))
        body.example = example
        return Program(verified(body))


def _trace(tracer: Tracer, example: dict[str, Tensor], named: dict[Axis, str]) -> Body:
    """Trace with as many dynamic dimensions as the model allows."""
    choices = attempts(example, named)
    for free in choices:
        dimensions = Dimensions(example, named, free)
        try:
            trace = tracer.trace(dimensions.fakes, dimensions.symbolic_feeds(), twice=True)
        except ModelFailed as failure:
            if free is choices[-1]:
                raise StepgraphError(failure.cause, failure.fix) from failure.__cause__
            continue
        dimensions.resolve()
        sizes = dimensions.example_sizes()
        if sizes is None:
            continue
        conditions = conditions_down_to_one(tracer, trace, dimensions)
        if all(satisfied(condition, sizes) for condition in conditions):
            body = convert(trace, tracer.state, dimensions)
            body.conditions = tuple(conditions)
            return body
    ones = sorted({name for (feed, dim), name in named.items() if example[feed].shape[dim] == 1})
    raise StepgraphError(
        f"The model does something else at the example's sizes than at others "
        f"({listing(ones or named.values())}).",
        "export with an example whose dynamic sizes are above 1, and name all that must agree",
    )


def _check_model(model: object, fn: object) -> None:
    if not isinstance(model, nn.Module):
        cause = f"The model must be a torch.nn.Module, but is {a_kind(model)}."
        raise StepgraphError(cause, "pass the module, and any function around it as fn=")
    if fn is not None and not callable(fn):
        cause = f"fn must be a function, but is {a_kind(fn)}."
        raise StepgraphError(cause, "pass one that takes the model, then the feeds by name")
    for path, module in model.named_modules():
        subject = f"{path or 'The model'} is {a_kind(module)}"
        if isinstance(module, _WRAPPERS):
            cause = f"{subject}, but a program is the same for any number of ranks."
            raise StepgraphError(cause, "export its .module, and apply AllReduce")
        if isinstance(module, torch.jit.ScriptModule):
            cause = f"{subject}, whose TorchScript hides its gradient modes and state."
            raise StepgraphError(cause, "export the Python module that it was made from")
    for name, parameter in model.named_parameters():
        hooks = ("_backward_hooks", "_post_accumulate_grad_hooks")
        if not nn.parameter.is_lazy(parameter) and any(getattr(parameter, h) for h in hooks):
            raise StepgraphError(
                f"{name!r} has a hook on its gradient, and a program runs no Python.",
                "remove the hook, and change the gradient in a pass",
            )


def _example(inputs: object) -> dict[str, Tensor]:
    """A copy of each input on the CPU; so one tensor given under two names makes two feeds."""
    if not isinstance(inputs, Mapping):
        cause = f"The inputs must map feed names to tensors, but are {a_kind(inputs)}."
        raise StepgraphError(cause, 'pass a dict, such as {"x": x}')
    example = {}
    for name, value in inputs.items():
        if not isinstance(name, str) or not name or "@" in name:
            cause = f"A feed cannot be named {name!r}."
            raise StepgraphError(cause, "use a string without '@', which marks stepgraph's names")
        if isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufc":
            value = torch.from_numpy(numpy.array(value))
        if not isinstance(value, Tensor):
            raise StepgraphError(
                f"The input {name!r} is {a_kind(value)}, not a tensor or numeric array.",
                "make it a tensor to feed it, or pass it to the model inside fn= to fix it",
            )
        check_dense(value, f"The input {name!r}")
        example[name] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return example


def _named_axes(example: Mapping[str, Tensor], dynamic: object) -> dict[Axis, str]:
    form = 'write it as {"input_ids": ["batch", "seq"]}, with None for a dimension without a name'
    if not isinstance(dynamic, Mapping | None):
        raise StepgraphError(f"dynamic is {a_kind(dynamic)}, not a mapping.", form)
    named: dict[Axis, str] = {}
    sizes: dict[str, int] = {}
    for feed, names in (dynamic or {}).items():
        if feed not in example:
            cause = f"dynamic names {feed!r}, which is not an input."
            raise StepgraphError(cause, suggest(feed, example))
        shape = list(example[feed].shape)
        if not isinstance(names, list | tuple) or len(names) > len(shape):
            raise StepgraphError(f"dynamic gives {names!r} for {feed!r}, of shape {shape}.", form)
        for dim, name in ((dim, name) for dim, name in enumerate(names) if name is not None):
            if not is_dimension_name(name):
                cause = f"A dimension cannot be named {name!r}."
                raise StepgraphError(cause, "use a word, such as 'seq', that Python does not use")
            if not shape[dim] or sizes.setdefault(name, shape[dim]) != shape[dim]:
                elsewhere = f", but {sizes[name]} elsewhere" if shape[dim] else ""
                raise StepgraphError(
                    f"{name!r} is {shape[dim]} in the example of {feed!r}{elsewhere}.",
                    "give each name one size above 0, and sizes that differ two names",
                )
            named[feed, dim] = name
    return named
