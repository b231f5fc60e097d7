from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_aggregate

from stepgraph._ir.body import Phase
from stepgraph._ir.builtin import cast
from stepgraph._ir.draft import Draft
from stepgraph._ir.errors import StepgraphError, listing, suggest
from stepgraph._ir.nodes import annotate, info, is_bind, is_float, is_item, tensor_type
from stepgraph._ir.op import OPS, Op, familiar_name, op_name
from stepgraph._ir.passes import Pass
from stepgraph._ir.types import HALF_DTYPES, dtype_name
from stepgraph._ir.variables import Kind
from stepgraph._ops.precision import safe_limit, saturating_cast

from . import _autocast_rules as rules
from ._options import Patterns, check_choice, check_names, select_modules

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Amp(Pass):
    """Insert casts, so that matmuls and convolutions run in "fp16" or "bf16".

    Level "O1" follows CUDA's torch.autocast, on every device. "O2" also holds the parameters in
    half precision, apart from those of norms. `allow` and `deny` name ops to run in half precision
    or in fp32. `only` and `skip` are patterns of modules to convert or to leave as they are.
    """

    dtype: str
    _: KW_ONLY
    level: str = "O1"
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    only: Patterns = ()
    skip: Patterns = ()

    defining: ClassVar[bool] = True
    phase: ClassVar[Phase] = Phase.FORWARD
    _rank: ClassVar[int] = 2
    _provides: ClassVar[str] = "casts"

    def __post_init__(self) -> None:
        check_choice(self, "dtype", DTYPES)
        check_choice(self, "level", ("O1", "O2"))
        check_names(self, "allow", "deny", "only", "skip")
        known = rules.HALF | rules.FULL | rules.NORMS | {"dropout", *OPS}
        for option in ("allow", "deny"):
            for name in getattr(self, option):
                if name not in known and not hasattr(torch.ops.aten, name):
                    cause = f"Amp's {option} names {name!r}, which is not an op."
                    raise StepgraphError(cause, suggest(name, sorted(known)))
        for one, other in (("allow", "deny"), ("only", "skip")):
            if both := set(getattr(self, one)) & set(getattr(self, other)):
                cause = f"Amp has {listing(sorted(both))} in both {one} and {other}."
                raise StepgraphError(cause, "keep each name in one of the two")

    def rewrite(self, draft: Draft) -> None:
        conversion = _Conversion(self, draft)
        for node in list(draft.step.nodes):
            conversion.visit(node)
        draft.note(f"inserted {len(conversion.casts)} casts")


class _Conversion:
    """Walks the graph in order, casts each op's inputs, and infers its new type."""

    def __init__(self, options: Amp, draft: Draft) -> None:
        self._draft, self._half, self._pure = draft, DTYPES[options.dtype], options.level == "O2"
        allow, deny = (set(map(familiar_name, names)) for names in (options.allow, options.deny))
        self._half_ops = (rules.HALF | allow) - deny
        self._full_ops = (rules.FULL | deny | (rules.REDUCTIONS if self._pure else set())) - allow
        self._only = select_modules(draft._body, options.only, "only") if options.only else None
        self._skip = select_modules(draft._body, options.skip, "skip")
        self._original = {n: tensor_type(n).dtype for n in draft.step.nodes if is_float(n)}
        self._huge: set[Node] = set()  # values made from constants that half precision cannot hold
        self.casts: dict[tuple[Node, torch.dtype], Node] = {}

    def visit(self, node: Node) -> None:
        if node.op == "placeholder":
            if self._holds_huge_constant(node):
                self._huge.add(node)
            return
        floats = [n for n in node.all_input_nodes if n in self._original]
        wanted = {} if is_item(node) else self._input_dtypes(node, floats)
        for argument in floats:
            source = self._half_parameter(node, argument, wanted.get(argument))
            dtype = wanted.get(argument, tensor_type(source).dtype)
            node.replace_input_with(argument, self._cast(source, dtype, node))
        if is_bind(node):
            return
        node.meta["type"] = self._draft._body.inference.type_of(node)
        name = op_name(node.target)
        resets = name in self._half_ops or name in ("softmax", "exp", "sigmoid")
        if not resets and (self._has_huge_literal(node) or not self._huge.isdisjoint(floats)):
            self._huge.add(node)
        if name in rules.NORMS - rules.MIXED_NORMS and self._converts(node):
            came_in_half = tensor_type(floats[0]).dtype == self._half
            if name in self._half_ops or (self._pure and came_in_half):
                self._narrow_result(node)

    def _converts(self, node: Node) -> bool:
        about = info(node)
        inside = self._only is None or about.module in self._only
        return inside and about.module not in self._skip and not about.full_precision

    def _input_dtypes(self, node: Node, floats: list[Node]) -> dict[Node, torch.dtype]:
        """The dtype that each input must have. Those left out stay as they come."""
        if is_bind(node) or not self._converts(node):
            return {n: self._original[n] for n in floats}
        floats = [n for n in floats if self._original[n] != torch.float64]
        name, target = op_name(node.target), node.target
        precision = target.precision if isinstance(target, Op) else None
        if name in rules.MIXED_NORMS:
            x, *state = floats or [None]
            if x is None or self._original[x] in HALF_DTYPES:
                return dict.fromkeys(floats, self._original[x]) if x else {}
            listed = {x: self._half} if name in self._half_ops else {}
            listed |= {x: torch.float32} if name in self._full_ops else {}
            return dict.fromkeys(state, torch.float32) | listed
        if name in self._full_ops or name in rules.NORMS or precision == "full":
            return dict.fromkeys(floats, torch.float32)
        if name in self._half_ops or precision == "half":
            return dict.fromkeys(floats, self._half)
        if self._has_huge_literal(node) or not self._huge.isdisjoint(floats):
            return dict.fromkeys(floats, torch.float32)
        dtypes = {tensor_type(self._half_parameter(node, n, None)).dtype for n in floats}
        if len(dtypes) > 1 and not _promotes(target):
            return dict.fromkeys(floats, torch.float32)
        return {}

    def _half_parameter(self, reader: Node, node: Node, wanted: torch.dtype | None) -> Node:
        """In O2, the half-precision copy that `reader` gets in place of a parameter."""
        variable = self._draft._body.variables.get(info(node).name)
        held = self._pure and node.op == "placeholder" and wanted in (None, self._half)
        if held and variable and variable.kind is Kind.PARAMETER:
            if variable.type.dtype == torch.float32 and self._converts(reader):
                return self._draft._copy_in(variable.name, self._half)
        return node

    def _cast(self, node: Node, dtype: torch.dtype, reader: Node) -> Node:
        if tensor_type(node).dtype == dtype:
            return node
        if (node, dtype) not in self.casts:
            op = saturating_cast if node in self._huge and dtype in HALF_DTYPES else cast
            with self._draft.before(reader):
                converted = self._draft.emit(op, node, dtype)
            name = f"{info(node).name}@{dtype_name(dtype)}" if info(node).name else ""
            self.casts[node, dtype] = annotate(converted, name=name)
        return self.casts[node, dtype]

    def _narrow_result(self, node: Node) -> None:
        if tensor_type(node).dtype == torch.float32:
            readers = [user for user in node.users if not is_bind(user)]
            narrow = self._cast(node, self._half, readers[0]) if readers else node
            self._original[narrow] = self._original[node]
            for reader in readers:
                reader.replace_input_with(node, narrow)

    def _holds_huge_constant(self, node: Node) -> bool:
        variable = self._draft._body.variables.get(info(node).name)
        if not variable or variable.kind is Kind.PARAMETER or not is_float(node):
            return False
        value = self._draft._body.values.get(variable.name, torch.zeros(()))
        return bool((value.isfinite() & (value.abs() > safe_limit(self._half))).any())

    def _has_huge_literal(self, node: Node) -> bool:
        if node not in self._original or self._original[node] in HALF_DTYPES or is_item(node):
            return False
        literals: list[Any] = []
        map_aggregate((node.args, node.kwargs), literals.append)
        # An int is a value only in the few ops that mask or fill; elsewhere it is a size or an index.
        fills = op_name(node.target) in ("masked_fill", "full", "full_like", "new_full", "fill")
        kinds = (float, int) if _promotes(node.target) else (float,)
        values = [x for x in literals if isinstance(x, kinds)] + list(
            node.args[-1:] if fills else ()
        )
        limit = safe_limit(self._half)
        return any(isinstance(x, int | float) and limit < abs(x) < float("inf") for x in values)


def _promotes(target: Any) -> bool:
    """Whether the op takes floating-point inputs of different dtypes."""
    if isinstance(target, OpOverload):
        strict = op_name(target) in ("lerp", "masked_scatter", "heaviside", "complex", "polar")
        return not strict and (torch.Tag.pointwise in target.tags or op_name(target) == "where")
    return True
