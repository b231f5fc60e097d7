"""What torch knows of an overload of an op, such as `aten.add.Tensor`."""

from __future__ import annotations

from typing import Any

import torch


def overload_name(op: Any) -> str:
    return str(op._overloadname)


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
