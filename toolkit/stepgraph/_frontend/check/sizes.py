"""The sizes at which the model is called, and feeds of those sizes, made from the example."""

from __future__ import annotations

import math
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
_MOST_GROWTH = 2**13


def calls(body: Body, example: Sizes, kept: Sequence[Size]) -> list[list[Sizes]]:
    """For each call, the sizes to try until the model takes one. `kept` are those in its caches."""

    def allowed(candidates: Sequence[Sizes]) -> list[Sizes]:
        return [c for c in candidates if all(satisfied(each, c) for each in body.conditions)]

    first = allowed([example, *_cuts(body, example)])[-1]
    others = [c for c in allowed([*{str(c): c for c in _neighbours(first)}.values()]) if c != first]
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


def _cuts(body: Body, example: Sizes) -> Iterator[Sizes]:
    """Ever smaller sizes while a call is large: first fewer rows, then shorter ones."""
    results = (value_type(n) for n in body.graph.nodes if n.op != "placeholder" and not is_view(n))
    types = [result for result in results if isinstance(result, TensorType)]
    rows = {str(feed.shape[0]) for feed in body.feeds.values() if feed.shape}
    sizes = example
    for names, least in ((rows, _FEWEST_ROWS), (example.keys() - rows, _SHORTEST)):
        while any(sizes.get(name, 0) > least for name in names):
            if all(satisfied(condition, sizes) for condition in body.conditions) and (
                sum(math.prod(t.shape_at(sizes)) * t.dtype.itemsize for t in types) <= _MOST_BYTES
            ):
                return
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
