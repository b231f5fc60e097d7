from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    HALF_DTYPES,
    OPS,
    Draft,
    Op,
    OpOverload,
    OpOverloadPacket,
    Pass,
    Phase,
    StepgraphError,
    Table,
    annotate,
    arguments,
    dtype_name,
    familiar_name,
    info,
    is_bind,
    is_computation,
    is_float,
    is_float8,
    listing,
    short_name,
    suggest,
    tensor_type,
)
from stepgraph.ops import cast, saturating_cast
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import Patterns, check_choice, check_names, select_modules

from . import autocast_rules as rules
from .half_range import attention_mask, ops_needing_fp32
from .positions import position_ops

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}


@explaining_calls
@dataclass(frozen=True)
class Amp(Pass):
    """Insert casts, so that matmuls and convolutions run in half precision.

    Feeds, outputs and the `state_dict` keep the model's dtypes.

    Args:
        dtype: "fp16" or "bf16".
        level: "O1" follows CUDA's `torch.autocast`, on every device. "O2" also holds the parameters
            in half precision, apart from those of norms.
        allow: Names of ops, as `op_counts` gives them, to run in half precision. An allowed norm
            still has fp32 parameters.
        deny: Names of ops to run in fp32.
        only: Patterns of the modules to convert; by default all.
        skip: Patterns of modules to leave in the model's own dtypes. It wins over `only`.

    Example:
        >>> half = forward.apply(P.Amp("bf16", skip=["2"]))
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
    provides: ClassVar[str] = "casts"

    def __post_init__(self) -> None:
        check_choice(self, "dtype", DTYPES)
        check_choice(self, "level", ("O1", "O2"))
        check_names(self, "allow", "deny", "only", "skip")
        for option in ("allow", "deny"):
            for name in getattr(self, option):
                _check_op_name(option, name)
        for options, both in (
            ("allow and deny", _familiar(self.allow) & _familiar(self.deny)),
            ("only and skip", set(self.only) & set(self.skip)),
        ):
            if both:
                cause = f"Amp has {listing(sorted(both))} in both {options}."
                raise StepgraphError(cause, "keep each name in one of the two")

    def rewrite(self, draft: Draft) -> None:
        ops = self._converted_ops(draft)
        conversion = _Conversion(self, draft, ops)
        for node in list(draft.step.nodes):
            if node.op != "placeholder":
                conversion.visit(node)
        draft.note(f"inserted {len(conversion.casts)} casts")
        if kept := {short_name(node.target) for node in conversion.needing_fp32 & ops}:
            draft.note(f"constants beyond {self.dtype} keep some {listing(sorted(kept))} in fp32")
        if absent := _familiar([*self.allow, *self.deny]) - {
            short_name(node.target) for node in ops
        }:
            draft.note(f"allow or deny names {listing(sorted(absent))}, which it did not meet")

    def _converted_ops(self, draft: Draft) -> set[Node]:
        """The ops that Amp may change. The others get their inputs in the model's own dtypes."""
        only = select_modules(draft.body, self.only, "only")
        skip = select_modules(draft.body, self.skip, "skip")
        if only and only <= skip:
            cause = "skip covers every module in only, so there is nothing to convert."
            raise StepgraphError(cause, "narrow the patterns in skip")
        ops = {node: info(node) for node in draft.step.nodes if is_computation(node)}
        positions = position_ops(draft.body)
        return {
            node
            for node, about in ops.items()
            if (only.issuperset(about.modules) or not only)
            and skip.isdisjoint(about.modules)
            and not (about.full_precision or node in positions)
        }


class _Conversion:
    """Walks the graph in order, casts each op's inputs, and infers its new type."""

    def __init__(self, options: Amp, draft: Draft, ops: set[Node]) -> None:
        self._draft, self._ops = draft, ops
        self._half, self._o2 = DTYPES[options.dtype], options.level == "O2"
        self._denied = _familiar(options.deny)
        self._listed = (
            dict.fromkeys(rules.FULL | (rules.REDUCTIONS if self._o2 else set()), torch.float32)
            | dict.fromkeys(rules.HALF | _familiar(options.allow), self._half)
            | dict.fromkeys(self._denied, torch.float32)
        )
        self._original = {n: tensor_type(n).dtype for n in draft.step.nodes if is_float(n)}
        self._masks = {node: attention_mask(node) for node in ops}
        self.needing_fp32 = ops_needing_fp32(draft.body, self._half)
        held = draft.parameters.items() if self._o2 else ()
        written = draft.table(Table.WRITES)  # from a half copy, each run would round the master
        self._held_parameters = {
            draft.placeholder(n) for n, t in held if t.dtype == torch.float32 and n not in written
        }
        # fp32 values that reach an op in half precision unless the op asks for more.
        self._narrowed = set(self._held_parameters)
        self.casts: dict[tuple[Node, torch.dtype, Op], Node] = {}

    def visit(self, node: Node) -> None:
        floats = [n for n in node.all_input_nodes if n in self._original]
        if node in self._ops and not any(is_float8(self._original[n]) for n in floats):
            floats = [n for n in floats if self._original[n] != torch.float64]
            dtypes = self._input_dtypes(node, floats) if floats else []
            if floats and self._narrows_result(node, floats[0]):
                self._narrowed.add(node)
        else:
            dtypes = [self._original[n] for n in floats]
        for argument, dtype in zip(floats, dtypes, strict=True):
            node.replace_input_with(argument, self._converted(argument, dtype, node))
        if not is_bind(node):
            self._draft.retype(node)

    def _input_dtypes(self, node: Node, floats: list[Node]) -> list[torch.dtype]:
        name, offered = short_name(node.target), list(map(self._offered, floats))
        if name in rules.MIXED_NORMS:
            own = self._original[floats[0]]
            if own in HALF_DTYPES:  # its statistics must keep the model's dtype
                return [own] * len(floats)
            return [self._listed.get(name, offered[0]), *[torch.float32] * (len(floats) - 1)]
        if "input_dtype" in arguments(node):  # as softmax's backward; on a GPU it must stay true
            return [self._original[n] for n in floats]
        if name in rules.NORMS or node in self.needing_fp32:
            return [torch.float32] * len(floats)
        if dtype := self._listed.get(name) or self._unlisted_dtype(node):
            return [dtype] * len(floats)
        if len(set(offered)) > 1 and not _mixes_dtypes(node):
            return [torch.float32] * len(floats)
        return offered

    def _unlisted_dtype(self, node: Node) -> torch.dtype | None:
        """None for an op that follows its inputs."""
        if isinstance(node.target, Op):
            return {"half": self._half, "full": torch.float32, None: None}[node.target.precision]
        return torch.float32 if rules.lacks_half_kernel(short_name(node.target)) else None

    def _narrows_result(self, node: Node, x: Node) -> bool:
        """A norm computes in fp32, but gives half precision if allowed, or if O2 gave it that."""
        name = short_name(node.target)
        if name not in rules.NORMS - rules.MIXED_NORMS - self._denied:
            return False
        return self._listed[name] == self._half or (self._o2 and self._offered(x) == self._half)

    def _offered(self, node: Node) -> torch.dtype:
        return self._half if node in self._narrowed else tensor_type(node).dtype

    def _converted(self, node: Node, dtype: torch.dtype, reader: Node) -> Node:
        if tensor_type(node).dtype == dtype:
            return node
        saturates = dtype == self._half and node is self._masks.get(reader)
        if node in self._held_parameters and not saturates:
            return self._draft.copy_in(info(node).name, dtype)
        op = saturating_cast if saturates else cast
        if (node, dtype, op) not in self.casts:
            with self._draft.before(reader):
                converted = self._draft.emit(op, node, dtype)
            name = f"{info(node).name}@{dtype_name(dtype)}" if info(node).name else ""
            self.casts[node, dtype, op] = annotate(converted, name=name)
        return self.casts[node, dtype, op]


def _mixes_dtypes(node: Node) -> bool:
    """Whether the op takes floating-point inputs of several dtypes."""
    if not isinstance(node.target, OpOverload):
        return True
    if short_name(node.target) in rules.OTHERS_OF_SEVERAL_DTYPES:
        return True
    pointwise = torch.Tag.pointwise in node.target.tags
    return pointwise and short_name(node.target) not in rules.POINTWISE_OF_ONE_DTYPE


def _familiar(names: Sequence[str]) -> set[str]:
    return set(map(familiar_name, names))


def _check_op_name(option: str, name: str) -> None:
    known = rules.HALF | rules.FULL | rules.NORMS | OPS.keys()
    if name not in known and not isinstance(getattr(torch.ops.aten, name, None), OpOverloadPacket):
        cause = f"Amp's {option} names {name!r}, which is not an op."
        raise StepgraphError(cause, suggest(name, sorted(known)))
