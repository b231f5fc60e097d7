from __future__ import annotations

import dataclasses
from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import ClassVar

from torch.fx import Node

from stepgraph.ir import (
    SCALE_DTYPES,
    Draft,
    Kind,
    Pass,
    Phase,
    Quantization,
    StepgraphError,
    Variable,
    ancestors,
    dtype_name,
    info,
    is_item,
    is_precision_cast,
    listing,
    op_name,
    operand,
    tensor_type,
)
from stepgraph.ops import dequantize_rows, expert_linear
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._fusion.dense_layers import SPLITS
from stepgraph.passes._options import (
    Patterns,
    check_count,
    check_names,
    check_not_quantized,
    refuse,
    select_modules,
)

from .hidden_layers import FUSIONS, linear_layers, note_left, parameter_of, refuse_both

_PARTS = (*SPLITS, "slice")
_LOOKUPS = ("embedding", "embedding_bag", "index", "index_select", "select", "gather")


@explaining_calls
@dataclass(frozen=True)
class QuantizeFrozen(Pass):
    """Store the frozen weights of linear layers in 4 bits, as in QLoRA, or in 8.

    A weight is frozen if it did not require a gradient at export. Heads, routers, adapters and
    weights that are embeddings too stay as they are. The scope and the `state_dict` still have the
    weights as floats, with the values that the codes have.

    Args:
        bits: 4 for NF4, or 8.
        skip: Patterns of modules to leave as they are.

    Example:
        >>> base = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
        >>> tuned = nn.Sequential(base.requires_grad_(False), nn.Linear(64, 4))
        >>> small = sg.export(tuned, batch, fn=loss_fn).apply(P.QuantizeFrozen(bits=4))
    """

    _: KW_ONLY
    bits: int = 4
    skip: Patterns = ()

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.FORWARD
    provides: ClassVar[str] = "quantized weights"
    precedes: ClassVar[tuple[str, ...]] = FUSIONS

    def __post_init__(self) -> None:
        if not isinstance(self.bits, Integral) or self.bits not in (4, 8):
            refuse(self, "bits", self.bits, "4 or 8")
        check_count(self, "bits")
        check_names(self, "skip")

    def rewrite(self, draft: Draft) -> None:
        refuse_both(draft, "Float8")
        tables, reasons = _looked_up(draft), dict[str, str]()
        for layer, reason in linear_layers(draft, self.skip).items():
            if (weight := _owner(draft, layer.weight)) and not weight.trainable:
                reason = reason or ("a table too" if weight.name in tables else "")
                reasons[weight.name] = reasons.get(weight.name) or reason
        reasons |= _stacked_experts(draft, self.skip)
        assigned = draft.body.assigned()
        reasons = {n: why or _unstorable(draft.variable(n), assigned) for n, why in reasons.items()}
        chosen = [draft.variable(name) for name, reason in reasons.items() if not reason]
        if not chosen:
            left = f": all are left as {listing(sorted(set(reasons.values())))}" if reasons else ""
            raise StepgraphError(
                f"QuantizeFrozen finds no frozen linear layer to quantize{left}.",
                "freeze the base with requires_grad_(False) before the export, as peft does",
            )
        before = sum(weight.type.numel() * weight.type.dtype.itemsize for weight in chosen)
        after = sum(_quantize(draft, weight, self.bits) for weight in chosen)
        for axis in draft.body.axes:
            check_not_quantized(f"{axis.title()}Parallel", draft.body)
        draft.note(f"{len(chosen)} weights take {after:,} bytes instead of {before:,}")
        note_left(draft, reasons.values())


def _forms(draft: Draft, name: str) -> list[Node]:
    """A parameter, and the copies that Amp has made of it."""
    return list(map(draft.placeholder, (name, *draft.copies(name))))


def _owner(draft: Draft, weight: Node) -> Variable | None:
    """The parameter that a weight is, or is a part of, as in `nn.MultiheadAttention`."""
    while is_precision_cast(weight) or is_item(weight) or op_name(weight.target) in _PARTS:
        weight = operand(weight)
    return parameter_of(draft, weight)


def _looked_up(draft: Draft) -> set[str]:
    """All of such a table would be written out for a few of its rows."""
    lookups = (node for node in draft.step.nodes if op_name(node.target) in _LOOKUPS)
    tables = (parameter_of(draft, operand(node)) for node in lookups)
    return {table.name for table in tables if table}


def _stacked_experts(draft: Draft, skip: Patterns) -> dict[str, str]:
    """The experts' matrices, stored as a stack or one by one. An adapter may be added to them."""
    skipped, found = select_modules(draft.body, skip, "skip"), {}
    for layer in draft.calls(expert_linear):
        sizes = sorted(tensor_type(stack := operand(layer, 2)).shape_at({})[1:])
        for node in sorted(ancestors([stack])):
            weight = parameter_of(draft, node)
            if weight and not weight.trainable and sorted(weight.whole_shape[-2:]) == sizes:
                found[weight.name] = "named by skip" if info(layer).module in skipped else ""
    return found


def _unstorable(weight: Variable, assigned: Collection[str]) -> str:
    if dtype_name(weight.type.dtype) not in SCALE_DTYPES or not weight.type.numel():
        return "kept in a precision of its own"
    return "written by the model" if weight.name in assigned else ""


def _quantize(draft: Draft, weight: Variable, bits: int) -> int:
    """Returns the bytes that it takes now."""
    width, dtype = weight.whole_shape[-1], weight.type.dtype
    layout, forms = Quantization(bits, width, dtype_name(dtype)), _forms(draft, weight.name)
    draft.update_variable(weight.name, quantization=layout)
    name, stored = layout.name_for(weight.name), layout.type_for(weight.type)
    draft.declare(Variable(name, stored, Kind.COPY, source=weight.name))
    uses = [(form, reader) for form in forms for reader in form.users]
    for form, reader in uses:  # a shared weight is not kept from one use to the next
        with draft.before(reader):
            rows = draft.placeholder(name)
            matrix = draft.emit(dequantize_rows, rows, *dataclasses.astuple(layout), dtype)
            reader.replace_input_with(form, draft.cast(matrix, tensor_type(form).dtype))
    for copy in draft.copies(weight.name):
        del draft.body.variables[copy]
    return stored.numel()
