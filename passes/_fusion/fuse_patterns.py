from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch.fx import Node

from stepgraph.ir import OPS, Draft, Pass, Phase, is_float, tensor_type
from stepgraph.passes._calls import explaining_calls


@explaining_calls
@dataclass(frozen=True)
class FusePatterns(Pass):
    """Replace expressions by the ops that have registered a pattern for them.

    Ops take their turns in the order of their definitions. `training` includes this pass, before
    the other fusions, if any op has a pattern.

    Example:
        >>> fused = forward.apply(P.FusePatterns())
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        for op in OPS.values():
            for pattern, rule in op.patterns:
                outcome = draft.apply_rule(pattern, _keeping_dtype(rule), layer=op.name)
                if outcome.rewritten:
                    draft.note(f"{outcome.rewritten} {op.name}")
                for reason in sorted(set(outcome.declined.values())):
                    draft.note(f"no {op.name} where {reason}")


def _keeping_dtype(rule: Callable[..., Any]) -> Callable[..., Any]:
    """A pattern looks through Amp's casts, so its parts may have another dtype than its result."""

    @functools.wraps(rule)
    def wrapped(draft: Draft, node: Node, /, **parts: Any) -> Any:
        new = rule(draft, node, **parts)
        if isinstance(new, Node) and is_float(new) and is_float(node):
            return draft.cast(new, tensor_type(node).dtype)
        return new

    return wrapped


def any_op_has_a_pattern() -> bool:
    return any(op.patterns for op in OPS.values())
