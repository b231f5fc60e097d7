from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pass,
    Phase,
    info,
    is_precision_cast,
    operand,
    reachable,
    tensor_type,
)
from stepgraph.ops import FLOAT8_MULTIPLE, enter_region, float8_linear, moe_combine, moe_dispatch
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._fusion.dense_layers import Dense, reshapes_rows
from stepgraph.passes._options import Patterns, check_count, check_names

from .hidden_layers import FUSIONS, linear_layers, note_left, parameter_of, refuse_both


@explaining_calls
@dataclass(frozen=True)
class Float8(Pass):
    """Give the three matmuls of large linear layers float8 operands.

    Heads, routers, experts and adapters stay as they are. The pass changes nothing else, so it
    belongs beside `Amp("bf16")`.

    Args:
        skip: Patterns of modules to leave as they are.
        min_width: A layer is large if both its widths are at least this, or those of another layer
            with the same input.

    Example:
        >>> wide = nn.Sequential(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 4))
        >>> half = sg.export(wide, {"input": torch.randn(16, 128)}).apply(P.Amp("bf16"))
        >>> half.apply(P.Float8()).op_counts()["float8_linear"]
        1
    """

    _: KW_ONLY
    skip: Patterns = ()
    min_width: int = 128

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.FORWARD
    provides: ClassVar[str] = "float8 operands"
    precedes: ClassVar[tuple[str, ...]] = FUSIONS

    def __post_init__(self) -> None:
        check_names(self, "skip")
        check_count(self, "min_width")

    def rewrite(self, draft: Draft) -> None:
        refuse_both(draft, "QuantizeFrozen")
        experts = reachable(
            draft.calls(moe_dispatch), lambda n: () if n.target is moe_combine else n.users
        )
        layers = {
            layer: reason or ("an expert" if layer.node in experts else _unfit(draft, layer))
            for layer, reason in linear_layers(draft, self.skip).items()
        }
        fit = [layer for layer, reason in layers.items() if not reason]
        # A narrow layer goes with its wide siblings, so that they can still be merged.
        inputs = {_input(layer) for layer in fit if min(_widths(draft, layer)) >= self.min_width}
        chosen = {layer.node for layer in fit if _input(layer) in inputs}
        layers |= {x: f"narrower than {self.min_width}" for x in fit if x.node not in chosen}

        def convert(draft: Draft, node: Node) -> Node | None:
            if not (layer := Dense.at(node) if node in chosen else None):
                return None
            return draft.emit(float8_linear, layer.x, layer.linear_weight(draft), layer.bias)

        draft.note(f"{draft.apply_rule(None, convert).rewritten} layers take float8 operands")
        note_left(draft, layers.values())


def _input(layer: Dense) -> Node:
    """What it reads, before ops that a program and its baseline need not both have."""
    x = layer.x
    while is_precision_cast(x) or reshapes_rows(x) or x.target is enter_region:
        x = operand(x)
    return x


def _widths(draft: Draft, layer: Dense) -> tuple[int, ...]:
    """The whole layer's, so that TensorParallel does not change the choice."""
    parameter = parameter_of(draft, layer.weight)
    return parameter.whole_shape if parameter else tensor_type(layer.weight).shape_at({})


def _unfit(draft: Draft, layer: Dense) -> str:
    dtype, has_amp = (
        tensor_type(layer.node).dtype,
        any(applied.provides == "casts" for applied in draft.body.history),
    )
    if info(layer.node).full_precision or dtype.itemsize not in ((2,) if has_amp else (2, 4)):
        return "kept in a precision of its own"
    if any(width % FLOAT8_MULTIPLE for width in _widths(draft, layer)):
        return f"having a width that is not a multiple of {FLOAT8_MULTIPLE}"
    return ""
