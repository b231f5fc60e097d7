"""What an op's schema says about memory."""

from __future__ import annotations

import functools
from typing import Any, TypeGuard

from torch._ops import OpOverload

# They are views, but tell autograd otherwise.
_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes")


def is_torch_op(target: Any) -> TypeGuard[OpOverload]:
    return isinstance(target, OpOverload)


@functools.cache
def written_arguments(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def returns_alias(op: OpOverload) -> bool:
    """Whether its result lies in the memory of an argument."""
    return op._schema.name in _UNDECLARED_VIEWS or any(r.alias_info for r in op._schema.returns)
