"""The feeds of each run of a comparison."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._ir.body import Body
from stepgraph._ir.context import Context
from stepgraph._ir.errors import StepgraphError, a_kind
from stepgraph._ir.evaluation import call
from stepgraph._ir.nodes import Role, info, is_computation, is_view, tensor_type, value_type
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._runtime.feeds import checked_feeds
from stepgraph._runtime.randomness import derived_seed, seeded

Batch = dict[str, Tensor]

MOST_BATCHES = 64
_CPU = torch.device("cpu")


def collect(body: Body, batches: Iterable[Mapping[str, Any]]) -> list[Batch]:
    """Checked copies of the user's batches: one more than MOST_BATCHES if there are more."""
    if not isinstance(batches, Iterable):
        cause = f"batches must be feeds, but is {a_kind(batches)}."
        raise StepgraphError(cause, "pass a list of dicts, as `run` takes them")
    feeds = [batches] if isinstance(batches, Mapping) else batches
    checked = (checked_feeds(body, feed)[0] for feed in itertools.islice(feeds, MOST_BATCHES + 1))
    # Every side must start from the very same numbers, so round them here.
    found = [
        {name: x.to(_CPU, body.feeds[name].dtype, copy=True) for name, x in batch.items()}
        for batch in checked
    ]
    if not found:
        raise StepgraphError("batches is empty.", "pass at least one feed, or None for the example")
    return found


@dataclass(frozen=True)
class Batches:
    """The user's batches, or else the program's example, in a cycle that varies them."""

    body: Body
    given: Sequence[Batch]
    most_rows: int | None = None  # if batches are cut, successive runs take successive rows

    def batch(self, index: int) -> Batch:
        turn, place = divmod(index, len(self.given) or 1)
        batch = self.given[place] if self.given else self.body.example | self._invented(index)
        if self.most_rows and (rows := self.dims(batch)[_rows(self.body)]) > self.most_rows:
            turn, part = divmod(turn, -(-rows // self.most_rows))
            start = min(part * self.most_rows, rows - self.most_rows)
            batch = self._cut(batch, _rows(self.body), self.most_rows, start)
        known = self.given[0] if self.given else self.body.example
        return batch | _varied({name: batch[name] for name in known}, turn)

    def enlarged(self, batch: Batch, baseline: Body) -> Batch:
        """One more row, if both programs allow it: a pass may have taken a size for granted."""
        leading = {type.shape[0] for type in self.body.feeds.values() if type.shape}
        larger = dict(batch)
        for name, type in self.body.feeds.items():
            for dim, size in enumerate(type.shape):
                if isinstance(size, Size) and size in leading:
                    larger[name] = torch.cat([larger[name], larger[name].narrow(dim, -1, 1)], dim)
        return larger if self._both_take(larger, baseline) else batch

    def shrunk(self, batch: Batch, baseline: Body) -> Batch:
        """One row, and every other dynamic size a little smaller, as far as both programs allow."""
        leading = {str(type.shape[0]) for type in self.body.feeds.values() if type.shape}
        for name, size in self.dims(batch).items():
            sizes = [
                n for n in ((1,) if name in leading else (size - 1, size // 2)) if 0 < n < size
            ]
            smaller = (self._cut(batch, name, n) for n in sizes)
            batch = next((cut for cut in smaller if self._both_take(cut, baseline)), batch)
        return batch

    def _cut(self, batch: Batch, dimension: str, size: int, start: int = 0) -> Batch:
        part = slice(start, start + size)
        return {
            name: batch[name][
                tuple(part if str(d) == dimension else slice(None) for d in type.shape)
            ]
            for name, type in self.body.feeds.items()
        }

    def _both_take(self, batch: Batch, baseline: Body) -> bool:
        try:
            for body in (self.body, baseline):
                checked_feeds(body, batch)
        except StepgraphError:
            return False
        return True

    def dims(self, batch: Batch) -> dict[str, int]:
        return checked_feeds(self.body, batch)[1]

    def draw(self, draws: Mapping[str, Node], batch: Batch, index: int) -> Batch:
        """Values for the random ops that have become feeds."""
        context = Context(_CPU, self.dims(batch))

        def stand_in(node: Node) -> Tensor:
            found = tensor_type(node)
            return torch.full(found.shape_at(context.dims), 0.5).to(found.dtype)

        with seeded(_CPU, derived_seed("draws", index)):
            return {name: call(node, stand_in, context) for name, node in draws.items()}

    def _invented(self, index: int) -> Batch:
        """The feeds that have no example, such as fed gradients."""
        lacking = {n: type for n, type in self.body.feeds.items() if n not in self.body.example}
        for name, type in lacking.items():
            if not type.dtype.is_floating_point:
                cause = f"The program has no example of the feed {name!r}."
                raise StepgraphError(cause, "pass batches=[...] to compare")
        with seeded(_CPU, derived_seed("feeds", index)):
            return {
                n: torch.randn(t.shape_at(self.body.dims)).to(t.dtype) for n, t in lacking.items()
            }


def most_rows(
    body: Body,
    given: Sequence[Batch],
    total: Callable[[Iterable[int]], int],
    limit: int,
    turns: float = math.inf,
) -> int | None:
    """How many rows keep the `total` of the bytes of the forward's values, were they in float64,
    within `limit`, in at most so many `turns`.

    None if all do, or if the program takes no other number.
    """
    if not (name := _rows(body)):
        return None
    sizes = [checked_feeds(body, batch)[1] for batch in given] or [body.dims]
    dims = {name: max(found[name] for found in sizes) for name in body.dims}
    forward = (n for n in body.graph.nodes if is_computation(n) and info(n).role is Role.FORWARD)
    types = (value_type(node) for node in forward if not is_view(node))
    tensors = [t for found in types for t in (found if isinstance(found, tuple) else [found]) if t]
    shapes = Counter(t.shape for t in tensors if any(isinstance(d, Size) for d in t.shape))

    def fits(rows: int) -> bool:
        at = dims | {name: rows}
        if counted := body.size_limits():
            at |= {size: evaluate(most, at) for size, most in counted.items()}
        nbytes = {shape: 8 * math.prod(evaluate(d, at) for d in shape) for shape in shapes}
        return not shapes or total(map(nbytes.__getitem__, shapes.elements())) <= limit

    batch, batches = given[0] if given else Batches(body, ()).batch(0), Batches(body, given)
    rows = dims[name]
    while rows > 1 and dims[name] <= turns * (rows // 2) and not fits(rows):
        if not batches._both_take(batches._cut(batch, name, rows // 2), body):
            break
        rows //= 2
    return rows if rows < dims[name] else None


def _rows(body: Body) -> str:
    """The dynamic size that the feeds begin with, if there is one."""
    leading = (str(type.shape[0]) for type in body.feeds.values() if type.shape)
    return next((name for name in leading if name in body.dims), "")


def _varied(batch: Batch, turn: int) -> Batch:
    """Other valid feeds for each turn. One batch for all would hide a lost merge or reduction."""
    if not turn:
        return dict(batch)
    for name, x in batch.items():
        # Shrinking keeps signs and ranges; a tensor of two values is a mask, and must stay one.
        if x.is_floating_point() and x.numel() and ((x != x.min()) & (x != x.max())).any():
            return batch | {name: x * (1 - 0.5 * (turn * 0.618 % 1))}
    rows = next((len(x) for x in batch.values() if x.dim()), 0)
    if rows > 1:
        picked = torch.arange(rows)
        if any(_may_be_offsets(x) for x in batch.values()):  # they keep their order and their ends
            row = 1 + turn % max(rows - 2, 1)
            picked[row] = row - 1
        else:
            picked[turn % rows] = (turn + 1) % rows
        return {n: x[picked] if x.dim() and len(x) == rows else x for n, x in batch.items()}
    name = next((n for n, x in batch.items() if x.dim() and x.shape[-1] > 1), "")
    return batch | ({name: batch[name].roll(turn, -1)} if name else {})


def _may_be_offsets(x: Tensor) -> bool:
    if x.dim() != 1 or len(x) < 2 or x.dtype not in (torch.int32, torch.int64):
        return False
    return bool(x[0] == 0 and (x.diff() >= 0).all())
