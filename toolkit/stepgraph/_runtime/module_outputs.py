"""Fetches what a module returns, and the gradient of the loss with respect to that.

Fusions leave many of these values, and most of their gradients, inside one op. So the baseline's
forward computes them apart, under autograd, and the step itself is the same as without the fetch.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body, Table
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, listing
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import Role, info, is_float
from stepgraph._ir.ordering import ancestors
from stepgraph._ir.state.variables import LOSS_SCALE, Kind, gradient_name
from stepgraph._ir.types import at_least_fp32
from stepgraph._ir.verifier import verified
from stepgraph._lowering.placing import place
from stepgraph._rewrite.draft import Draft

from .storage import Storage

_SUFFIX = gradient_name("")


def names_a_module(body: Body, name: str) -> bool:
    module = name.removesuffix(_SUFFIX)
    return module in body.modules or f"{module}#1" in body.modules


def fetch_modules(
    baseline: Body,
    names: Sequence[str],
    feeds: Mapping[str, Tensor],
    state: Mapping[str, Tensor],
    context: Context,
) -> dict[str, Tensor]:
    """`state` has whole tensors, as a scope does."""
    modules = {name: name.removesuffix(_SUFFIX) for name in names}
    differentiated = {name: module for name, module in modules.items() if name != module}
    loss = _loss(baseline) if differentiated else None
    body = _forward(baseline, list(modules.values()), loss)
    context = dataclasses.replace(context, variables=body.variables, buffers={}, scratch={})
    body = place(body, context)[0]
    storage, outputs = Storage(body, context), body.table(Table.OUTPUTS)
    for name, variable in body.variables.items():
        if variable.kind is not Kind.COPY:
            storage.write(
                name, body.values[name] if variable.kind is Kind.CONSTANT else state[name]
            )

    inputs, values = {**storage.tensors, **feeds}, dict[Node, Any]()
    starts = {outputs[_output(module)] for module in differentiated.values()}
    needed = ancestors(outputs.values())
    with torch.enable_grad():
        for node in (node for node in body.graph.nodes if node in needed):
            is_input = node.op == "placeholder"
            value = inputs[info(node).name] if is_input else call(node, values.__getitem__, context)
            if node in starts and is_float(node) and not value.requires_grad:
                value = value.detach().requires_grad_()
            values[node] = value
        found = {name: values[outputs[_output(module)]] for name, module in modules.items()}
        if loss:
            scale = state[LOSS_SCALE] if LOSS_SCALE in baseline.variables else 1.0
            found |= _gradients(values[outputs[loss]], {n: found[n] for n in differentiated}, scale)
    for name, module in modules.items():
        for dim, count in _counts(baseline, module).items():
            found[name] = found[name].narrow(dim, 0, int(values[outputs[_output(count)]]))
    return {name: value.detach().clone() for name, value in found.items()}


def _counts(body: Body, module: str) -> dict[int, str]:
    """Along these dimensions the program fills a selection up with copies of its first row."""
    found = (re.fullmatch(rf"{re.escape(module)}\[(\d+)]", name) for name in body.modules)
    return {int(match[1]): match[0] for match in found if match}


def _output(module: str) -> str:
    return f"@{module}"


def _loss(body: Body) -> str:
    loss = body.loss or "loss"
    if loss not in body.table(Table.OUTPUTS):
        cause = "A module's gradient is that of the loss, and the program has no output 'loss'."
        raise StepgraphError(cause, "return the loss from the exported function, or apply Loss")
    return loss


def _forward(baseline: Body, modules: Sequence[str], loss: str | None) -> Body:
    """The ops and the variables that these modules' outputs and the loss need."""
    draft = Draft(baseline)
    forward = (node for node in draft.step.nodes if info(node).role is Role.FORWARD)
    sites = {info(n).name if n.op == "placeholder" else info(n).site: n for n in forward}
    outputs = {loss: draft.outputs[loss]} if loss else {}
    for module in modules:
        if module not in baseline.modules:
            calls = [name for name in baseline.modules if name.startswith(f"{module}#")]
            cause = f"The model calls {module!r} {len(calls)} times."
            raise StepgraphError(cause, f"name one of the calls: {listing(map(repr, calls))}")
        if not baseline.modules[module] or baseline.modules[module] not in sites:
            raise StepgraphError(
                f"The program does not compute what {module!r} returns: no output depends on it, "
                "or a pass has replaced it.",
                "return it from the exported function",
            )
        outputs[_output(module)] = sites[baseline.modules[module]]
        for dim, count in _counts(baseline, module).items():
            if not baseline.modules[count] or baseline.modules[count] not in sites:
                raise StepgraphError(
                    f"Dimension {dim} of what {module!r} returns is computed from the number of "
                    "rows in a selection, and the program does not hold its size.",
                    "fetch a module before the selection, or return a sum or a mean of this one",
                )
            outputs[_output(count)] = sites[baseline.modules[count]]
    for table in Table:
        draft.table(table).clear()
    draft.outputs.update(outputs)
    draft.prune()
    body = verified(draft.body)
    read = set(body.logical_names(body.placeholders()))
    read |= {v.source for name, v in body.variables.items() if name in read and v.source}
    body.variables = {name: v for name, v in body.variables.items() if name in read}
    return body


def _gradients(loss: Tensor, outputs: dict[str, Tensor], scale: Any) -> dict[str, Tensor]:
    floats = {name: x for name, x in outputs.items() if x.requires_grad and loss.requires_grad}
    scaled, wrt = (loss * scale).sum(), list(floats.values())
    found = torch.autograd.grad(scaled, wrt, allow_unused=True) if wrt else ()
    gradients = {name: x for name, x in zip(floats, found, strict=True) if x is not None}
    if lacking := [repr(name.removesuffix(_SUFFIX)) for name in outputs if name not in gradients]:
        cause = f"No gradient of the loss reaches what {listing(lacking)} returns."
        raise StepgraphError(cause, "fetch only its output, which is no float or is detached")
    return {name: x.to(at_least_fp32(x.dtype)) / scale for name, x in gradients.items()}
