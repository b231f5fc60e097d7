"""torch's dispatcher: its modes, and the schemas of its ops."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _pop_mode_temporarily
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

outside_current_mode = _pop_mode_temporarily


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


class LibraryCalls(TorchDispatchMode):
    """Keeps the arguments of the first call of each op that is not torch's own."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[Any, Any] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace not in ("aten", "prim", "prims") and func not in self.calls:
            self.calls[func] = _detached(args), {k: _detached(v) for k, v in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))


def _detached(argument: Any) -> Any:
    if isinstance(argument, list | tuple):
        return type(argument)(map(_detached, argument))
    return argument.detach() if isinstance(argument, Tensor) else argument
