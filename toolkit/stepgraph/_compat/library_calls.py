"""Sees the calls of custom ops, by a dispatch mode, which torch offers only in a private module."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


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
