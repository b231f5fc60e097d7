"""Where modules, parameters and optimizers keep their hooks, and modules their parts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

# Where a module keeps its hooks, and its parts.
HOOK_TABLES = (
    "_forward_hooks",
    "_forward_pre_hooks",
    "_backward_hooks",
    "_backward_pre_hooks",
)
CHILDREN, PARAMETERS, BUFFERS = "_modules", "_parameters", "_buffers"


def hooks_registered() -> int:
    """How many hooks of any kind this process has registered so far."""
    return RemovableHandle.next_id


def has_tensor_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def has_gradient_hooks(parameter: Tensor) -> bool:
    """On the tensor, or on its AccumulateGrad node. DDP's own, in C++, do not count."""
    if has_tensor_hooks(parameter):
        return True
    if not parameter.requires_grad or parameter.is_inference():
        return False
    node = torch.autograd.graph.get_gradient_edge(parameter).node
    for register in (node.register_prehook, node.register_hook):
        with register(lambda *_: None) as handle:  # a handle leads to all hooks of its kind
            if len(handle.hooks_dict_ref() or ()) > 1:
                return True
    return False


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def has_backward_hooks(module: nn.Module) -> bool:
    return any((*module._get_backward_hooks(), module._get_backward_pre_hooks()))


def has_pre_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def finish_step(optimizer: Any) -> None:
    """Run the post-hooks, and tell schedulers, which otherwise warn that they come first."""
    optimizer._opt_called = True
    for hook in optimizer._optimizer_step_post_hooks.values():
        hook(optimizer, (optimizer,), {})
