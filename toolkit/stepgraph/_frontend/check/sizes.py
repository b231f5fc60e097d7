"""The sizes at which the model is called, and feeds of those sizes, made from the example."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from stepgraph._ir.body import Body
from stepgraph._ir.nodes import is_view, value_type
from stepgraph._ir.sizes import Size
from stepgraph._ir.types import TensorType

from ..tracer.small_sizes import satisfied

Sizes = dict[str, int]
_MOST_BYTES = 2**30  # of all values in one call; a larger example is cut
_FEWEST_ROWS, _SHORTEST = 2, 128  # but not below these
_MOST_FOR_TWO_ROWS = 2**33  # above this, one row must do
_MOST_GROWTH = 2**13


def calls(body: Body, example: Sizes, kept: Sequence[Size]) -> list[list[Sizes]]:
    """For each call, the sizes to try until the model takes one. `kept` are those in its caches."""

    def allowed(candidates: Sequence[Sizes]) -> list[Sizes]:
        return [c for c in candidates if all(satisfied(each, c) for each in body.conditions)]

    results = (value_type(n) for n in body.graph.nodes if n.op != "placeholder" and not is_view(n))
    types = Counter(result for result in results if isinstance(result, TensorType))

    def size_of(sizes: Sizes) -> float:
        if not allowed([sizes]):
            return math.inf
        return sum(n * math.prod(t.shape_at(sizes)) * t.dtype.itemsize for t, n in types.items())

    first = allowed([example, *_cuts(body, example, size_of)])[-1]
    most, near = max(size_of(first), _MOST_FOR_TWO_ROWS), {str(c): c for c in _neighbours(first)}
    others = [c for c in near.values() if c != first and size_of(c) <= most]
    others.sort(key=lambda other: -sum(other[name] != first[name] for name in first))
    plan = [[first, example], [*others[:4], first]]
    if kept:  # they may grow for a longer batch, and stay so for a shorter one
        names = set().union(*(size.names for size in kept))
        growing = (
            {n: size + 2**power if n in names else size for n, size in first.items()}
            for power in range(_MOST_GROWTH.bit_length())
        )
        grown = [c for c in allowed(list(growing)) if _values(kept, c) != _values(kept, first)]
        plan += [grown[:1], plan[0]] if grown else []
    return plan


def resized(body: Body, sizes: Sizes) -> dict[str, Tensor]:
    """The example's first entries along each dimension, repeated if there are too few."""
    feeds = {}
    for name, x in body.example.items():
        for dim, size in enumerate(body.feeds[name].shape_at(sizes)):
            if size != x.shape[dim]:
                x = x.index_select(dim, torch.arange(size, device="cpu") % x.shape[dim])
        feeds[name] = x
    return feeds


def spelled(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())


def _values(expressions: Sequence[Size], sizes: Sizes) -> list[object]:
    return [expression.evaluate(sizes) for expression in expressions]


def _cuts(body: Body, example: Sizes, size_of: Callable[[Sizes], float]) -> Iterator[Sizes]:
    """Ever smaller sizes while a call is large: first fewer rows, then shorter ones."""
    rows = {str(feed.shape[0]) for feed in body.feeds.values() if feed.shape}
    sizes = example
    for names, least, most in (
        (rows, _FEWEST_ROWS, _MOST_BYTES),
        (example.keys() - rows, _SHORTEST, _MOST_BYTES),
        (rows, 1, _MOST_FOR_TWO_ROWS),
    ):
        while any(sizes.get(name, 0) > least for name in names) and size_of(sizes) > most:
            sizes = {n: max(x // 2, min(x, least)) if n in names else x for n, x in sizes.items()}
            yield sizes


def _neighbours(sizes: Sizes) -> Iterator[Sizes]:
    """Smaller ones first: they cost less, and a part of a valid batch is mostly valid."""
    moves: list[Callable[[int], int]] = [
        lambda size: size // 2 + 1 if size > 2 else 3 - size,
        lambda size: max(size // 2, 1),
        lambda size: max(size - 1, 1),
        lambda size: size + 1,
        lambda size: size * 2,
    ]
    for move in moves:
        yield {name: move(size) for name, size in sizes.items()}
    for move in moves:
        yield from (sizes | {name: move(size)} for name, size in sizes.items())
