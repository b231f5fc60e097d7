"""Turns what torch.export gives into a program body."""

from __future__ import annotations

import os
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._ir.body import Body, Table
from stepgraph._ir.builtin import cast
from stepgraph._ir.draft import Draft
from stepgraph._ir.nodes import Info, tensor_type
from stepgraph._ir.op import op_name
from stepgraph._ir.symbolic import SYMBOLIC, to_size
from stepgraph._ir.types import TensorType
from stepgraph._ir.variables import Kind, Variable

from .dimensions import Dimensions

aten = torch.ops.aten
_PLACEMENT = ("device", "pin_memory", "layout", "non_blocking")
_TORCH = os.path.dirname(torch.__file__)


def convert(
    exported: ExportedProgram, model: nn.Module, outputs: list[str], dimensions: Dimensions
) -> Body:
    signature = exported.graph_signature
    inputs = dict(
        zip(exported.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True)
    )
    user_inputs = [node for node, spec in inputs.items() if spec.kind is InputKind.USER_INPUT]
    feeds = dict(zip(user_inputs, dimensions.example, strict=True))
    dimensions.resolve({name: node.meta["val"] for node, name in feeds.items()})
    body = Body(dims=dimensions.dims, conditions=dimensions.conditions)
    canonical = _declare_state(body, model)
    draft = Draft(body)

    def frozen(size: Any) -> Any:
        return to_size(size.node.expr, dimensions.names) if isinstance(size, SYMBOLIC) else size

    values: dict[Node, Any] = {}
    for node, spec in inputs.items():
        if node in feeds:
            fake = node.meta["val"]
            feed_type = TensorType(fake.dtype, tuple(map(frozen, fake.shape)))
            values[node] = draft._add_feed(feeds[node], feed_type)
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            values[node] = draft._constant(exported.constants[spec.target].detach().cpu().clone())
        else:
            values[node] = draft._placeholder(canonical[str(spec.target).removeprefix("model.")])
    for node in exported.graph.nodes:
        if node.op != "call_function" or op_name(node.target).startswith("_assert"):
            continue
        if isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
            values[node] = frozen(node.meta["val"])
            continue
        args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
        with draft._emitting(_info(node)):
            values[node] = _emit(
                draft, node, args, {k: v for k, v in kwargs.items() if k not in _PLACEMENT}
            )
    names = iter(outputs)
    for spec, node in zip(
        signature.output_specs, exported.graph.output_node().args[0], strict=True
    ):
        if spec.kind is OutputKind.USER_OUTPUT:
            draft.outputs[next(names)] = values[node]
        elif spec.kind is not OutputKind.USER_INPUT_MUTATION:
            draft._assign(Table.WRITES, canonical[spec.target.removeprefix("model.")], values[node])
    draft.prune()
    return draft._body


def _emit(draft: Draft, node: Node, args: Any, kwargs: dict[str, Any]) -> Node:
    target = node.target
    if target in (aten.view.default, aten._unsafe_view.default):
        return draft.emit(aten.reshape.default, *args)
    if op_name(target) in ("to", "_to_copy"):
        return draft.emit(cast, args[0], node.meta["val"].dtype)
    if target is aten.lift_fresh_copy.default:
        return args[0]
    if target is aten.copy.default:
        like = tensor_type(args[0])
        return draft.emit(aten.expand.default, draft._cast(args[1], like.dtype), like.shape)
    return draft.emit(target, *args, **kwargs)


def _declare_state(body: Body, model: nn.Module) -> dict[str, str]:
    """Snapshot the parameters and buffers. Returns the variable of each name; tied ones share."""
    saved = model.state_dict().keys()
    names: dict[int, list[str]] = {}
    tensors: dict[int, Tensor] = {}
    for name, tensor in (
        *model.named_parameters(remove_duplicate=False),
        *model.named_buffers(remove_duplicate=False),
    ):
        names.setdefault(id(tensor), []).append(name)
        tensors[id(tensor)] = tensor
    for identity, tensor in tensors.items():
        name, keys = names[identity][0], tuple(n for n in names[identity] if n in saved)
        kind = Kind.PARAMETER if isinstance(tensor, nn.Parameter) else Kind.BUFFER
        body.variables[name] = Variable(
            name, TensorType._of(tensor), kind, tensor.requires_grad, keys
        )
        body.values[name] = tensor.detach().to(
            "cpu", copy=True, memory_format=torch.contiguous_format
        )
    return {alias: aliases[0] for aliases in names.values() for alias in aliases}


def _info(node: Node) -> Info:
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    module = paths[-1].removeprefix("model").removeprefix(".") if paths else ""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [f"{file}:{line}" for file, line in frames if not file.startswith(_TORCH)]
    name = "" if node.name.startswith("getitem") else node.name
    return Info(name=name, module=module, source=own[-1] if own else "", site=node.name)
