"""torch's dispatcher: its modes, and the schemas of its ops."""

from __future__ import annotations

import functools
from typing import Any

from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_map as tree_map


def by_name(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments in the order of its schema, defaults included."""
    return {
        parameter.name: args[position]
        if position < len(args)
        else kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(op._schema.arguments)
    }


@functools.cache
def takes(op: Any, keyword: str) -> bool:
    parameters = op._schema.arguments if isinstance(op, OpOverload) else ()
    return any(parameter.name == keyword and parameter.kwarg_only for parameter in parameters)


def is_composite(op: OpOverload) -> bool:
    """Whether it is written in other ops, which `op.decompose` calls."""
    return op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
