"""Answers the model's questions about data, where the answer is the same on every run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from stepgraph._compat.overloads import results
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.nodes import literals
from stepgraph._ir.op import is_random, op_name
from stepgraph._ir.ordering import ancestors, inputs_first
from stepgraph._ir.state.variables import Kind

from .branches import decide, truth_asked
from .fakes import CPU, map_tensors, symbolic_sizes_in, tensors_in
from .python.source import current_line, refusal
from .recording import result_of

if TYPE_CHECKING:
    from .recorder import Recorder

aten = torch.ops.aten
_NUMBERS_FIX = (
    "compute with the tensor or its item(), by operators and torch's ops but not math's; "
    "in place of a size or an op's option, use arithmetic, an index, a slice or a mask"
)
_DRAWS_FIX = f"draw it before the step, and pass it or its result in the batch; or {_NUMBERS_FIX}"
_SIZES_FIX = "give the op its size (num_classes=, minlength=, output_size=), or use a mask"


def known_answer(recorder: Recorder, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an op that fakes cannot run, such as `item` or `nonzero`."""
    with recorder:
        flag = truth_asked(op, args, kwargs)
    if flag is not None and not _is_known(recorder, flag, fixing_sizes=False):
        answer = recorder.selections.idle.on_flag(recorder.read(flag))
        return decide(recorder, flag) if answer is None else answer
    asked = tensors_in(args[1:] if op is aten.index.Tensor else args)
    masks = [x for x in asked if x.dtype in (torch.bool, torch.uint8)]
    if not all(_is_known(recorder, x, fixing_sizes=True) for x in masks or asked):
        selected = recorder.selections.select(op, args)
        if selected is not NotImplemented:
            return selected
    if op is aten.index.Tensor:  # only its masks must be known
        indices: list[Any] = []
        for index in args[1]:
            if any(index is mask for mask in masks):
                indices += known_answer(recorder, aten.where.default, (index,), {})
            else:
                indices.append(index)
        return recorder.record(op, (args[0], indices), {})
    if "Tensor" in str(results(op)[0].type) and any(depends_on_data(recorder, x) for x in asked):
        raise refusal(f"calls {op_name(op)}, whose result's size depends on data", _SIZES_FIX)
    args, kwargs = map_tensors(lambda x: contents(recorder, x), (args, kwargs))
    with recorder.fakes.for_real():
        return call_op(op, args, kwargs, Context(CPU))


def depends_on_data(recorder: Recorder, tensor: Tensor) -> bool:
    with recorder.working():
        return not _is_known(recorder, tensor, fixing_sizes=True)


def _is_known(recorder: Recorder, tensor: Tensor, *, fixing_sizes: bool) -> bool:
    """Whether it is made of constants alone."""
    target = recorder.read(tensor)

    def is_constant(node: Node) -> bool:
        if node.op == "placeholder":
            return node in recorder.inputs and recorder.inputs[node].kind is Kind.CONSTANT
        return not is_random(node) and (fixing_sizes or not symbolic_sizes_in(literals(node)))

    return _settled_comparison(target) is not None or all(map(is_constant, ancestors([target])))


def contents(recorder: Recorder, tensor: Tensor) -> Tensor:
    """The real tensor, if it is made of constants alone. Dynamic sizes in it become fixed."""
    target = recorder.read(tensor)
    settled = _settled_comparison(target)
    nodes = inputs_first([target]) if settled is None else []
    for node in nodes:
        held = recorder.inputs.get(node)
        if held and held.kind is Kind.CONSTANT:
            recorder.asked_at.setdefault(held, current_line())
        elif node.op == "placeholder" or is_random(node):
            source = repr(node.target) if node.op == "placeholder" else "a random draw"
            raise refusal(
                f"reads a value into Python: it comes from {source}, and a static program would "
                "keep what it was during export",
                _NUMBERS_FIX if node.op == "placeholder" else _DRAWS_FIX,
            )
    values: dict[Node, Any] = {}
    with recorder.fakes.for_real():
        if settled is not None:
            return torch.full([int(size) for size in result_of(target).shape], settled)
        for node in nodes:
            if node.op == "placeholder":
                values[node] = recorder.inputs[node].snapshot().clone()
            else:
                fixed = map_aggregate((node.args, node.kwargs), _concrete)
                args, kwargs = map_arg(fixed, values.__getitem__)
                values[node] = call_op(node.target, args, kwargs, Context(CPU))
    found: Tensor = values[target]
    return found


def _concrete(argument: Any) -> Any:
    kinds = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    return kinds[type(argument)](argument) if type(argument) in kinds else argument


def _settled_comparison(node: Node) -> bool | None:
    """A draw from [0, 1) against a bound outside it: layer drop with a probability of zero."""
    if node.target not in (aten.lt.Scalar, aten.ge.Scalar):
        return None
    draw, bound = node.args
    is_uniform = isinstance(draw, Node) and draw.target is aten.rand.default
    if not is_uniform or not isinstance(bound, int | float) or 0 < bound < 1:
        return None
    return (bound >= 1) == (node.target is aten.lt.Scalar)
