"""The feeds of each run of a comparison."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import tensor_type
from stepgraph._runtime.feeds import checked_feeds
from stepgraph._runtime.randomness import derived_seed, seeded

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Batches:
    """The user's batches in a cycle, or else variations of the program's example."""

    body: Body
    given: Sequence[Mapping[str, Any]]

    def feeds(
        self, run: int, rank: int, ranks: int, draws: Mapping[str, Node]
    ) -> dict[str, Tensor]:
        """`draws` are random ops that have become feeds."""
        index = run * ranks + rank
        with seeded(_CPU, derived_seed("compare", index)):
            batch = (
                self.given[index % len(self.given)] if self.given else self._example(index, ranks)
            )
            tensors, dims = checked_feeds(self.body, batch)
            context = Context(_CPU, dims)

            def stand_in(node: Node) -> Tensor:
                found = tensor_type(node)
                return torch.full(found._at(dims), 0.5).to(found.dtype)

            # Every side must start from the very same numbers, so round them first.
            tensors = {name: x.to(self.body.feeds[name].dtype) for name, x in tensors.items()}
            return tensors | {name: call(node, stand_in, context) for name, node in draws.items()}

    def _example(self, index: int, ranks: int) -> dict[str, Tensor]:
        batch = dict(self.body.example)
        for name, type in self.body.feeds.items():
            if name not in batch and not type.dtype.is_floating_point:
                cause = f"The program has no example of the feed {name!r}."
                raise StepgraphError(cause, "pass batches=[...] to compare")
            if name not in batch:  # fed gradients
                batch[name] = torch.randn(type._at(self.body.dims)).to(type.dtype)
        # Were every run and rank to see one batch, a lost merge or reduction would not show.
        varied = next((name for name, x in self.body.example.items() if x.dim()), None)
        if varied and (ranks > 1 or self.body.every > 1):
            batch[varied] = batch[varied].roll(index, -1)
        return batch
