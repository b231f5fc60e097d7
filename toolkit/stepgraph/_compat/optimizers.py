"""What `Optimizer.step` does beside the update."""

from __future__ import annotations

from typing import Any


def has_pre_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks)


def finish_step(optimizer: Any) -> None:
    """Run the post-hooks, and tell schedulers, which otherwise warn that they come first."""
    optimizer._opt_called = True
    for hook in optimizer._optimizer_step_post_hooks.values():
        hook(optimizer, (optimizer,), {})
