"""What torch knows of an overload of an op, such as `aten.add.Tensor`."""

from __future__ import annotations

import functools
from typing import Any, TypeGuard

import torch
from torch._ops import OpOverload as OpOverload
from torch._ops import OpOverloadPacket as OpOverloadPacket

# What a script calls an op through. Each holds caches, which torch fills as it goes.
OP_HANDLES = (OpOverload, OpOverloadPacket, torch.library.CustomOpDef)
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


def result_count(op: OpOverload) -> int:
    return len(op._schema.returns)


def overload_name(op: Any) -> str:
    return str(op._overloadname)


def qualified_name(op: Any) -> str:
    """Such as `aten::add`, for all of its overloads."""
    return str(op._schema.name)


def results(op: Any) -> list[torch.Argument]:
    return list(op._schema.returns)


def is_mutable(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def parameters(op: Any) -> list[torch.Argument]:
    return list(op._schema.arguments)


def only_computes_tensors(op: Any) -> bool:
    """Overloads of one name include `out=` forms and TorchScript's built-ins."""
    return (
        not is_mutable(op)
        and torch._C._dispatch_has_kernel(op.name())
        and all("Tensor" in str(result.type) for result in op._schema.returns)
    )
