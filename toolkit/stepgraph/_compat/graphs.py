"""What torch.fx keeps private about its graphs."""

from __future__ import annotations

from torch.fx import Node


def is_erased(node: Node) -> bool:
    return node._erased
