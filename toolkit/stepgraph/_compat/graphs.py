"""What torch.fx keeps private about its graphs."""

from __future__ import annotations

from typing import Any

from torch.fx import Node


def is_erased(node: Node) -> bool:
    return node._erased


def set_arguments(node: Node, args: Any, kwargs: Any) -> None:
    """Both at once: each of Node's own setters indexes the node anew."""
    node._update_args_kwargs(args, kwargs)
