"""Dynamic sizes that come from the values of the feeds rather than from their shapes.

Each is an entry of Table.SIZES: a vector of flags that the feeds and fixed state decide. The
program is right with any size from the count of true flags on. The vector's length, which suits
all feeds, is the size's limit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from .context import Context
from .evaluation import call, plain_torch
from .nodes import info
from .ordering import inputs_first
from .sizes import Dims
from .state.variables import round_up

_BUCKETS, _FINEST, _FINEST_FOR_ANY_LENGTH = 32, 8, 64


def bucketed(count: int, limit: int, *, any_length: bool = False) -> int:
    """One of a few sizes, since each needs a CUDA graph. Saving an eighth or less does not pay.

    With `any_length` the limit itself takes many values, and so is rounded up too.
    """
    step = max(_FINEST, 1 << (-(-limit // _BUCKETS) - 1).bit_length())
    if any_length:
        return round_up(max(count, 1), max(step, _FINEST_FOR_ANY_LENGTH))
    return limit if 8 * count >= 7 * limit else min(round_up(max(count, 1), step), limit)


class FlagCounter:
    """Runs just the ops that some vectors of flags need."""

    def __init__(self, flags: Mapping[Any, Node]) -> None:
        self._flags, nodes = flags, inputs_first(flags.values())
        self.inputs = {info(node).name: node for node in nodes if node.op == "placeholder"}
        self._nodes = [node for node in nodes if node.op != "placeholder"]

    def counts(self, read: Callable[[str], Tensor], dims: Dims, device: torch.device) -> Tensor:
        """How many flags of each vector are true. `read` gives the inputs, on `device`."""
        values, context = {n: read(name) for name, n in self.inputs.items()}, Context(device, dims)
        with plain_torch(device):
            for node in self._nodes:
                values[node] = call(node, values.__getitem__, context)
            return torch.stack([values[node].sum() for node in self._flags.values()])
