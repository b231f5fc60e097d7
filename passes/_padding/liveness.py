"""Emits the ops that tell, from the feeds, which tokens of a set are live.

The answer may include too many tokens, never too few. With a structured mask it takes time in
proportion to the number of tokens, whatever the number of layers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph.ir import Draft, operand
from stepgraph.ops import seen_keys
from stepgraph.passes._parallel.layouts import shape_of

from .demands import Differs, Picked, Seen, TokenSet
from .token_dims import TokenDims

aten = torch.ops.aten


class Liveness:
    def __init__(self, draft: Draft) -> None:
        self._emit = draft.emit
        self._live: dict[TokenSet, Node | None] = {}

    def of(self, tokens: TokenSet) -> Node | None:
        """A flag for each token. None stands for all, as where two sets depend on each other."""
        tokens = tokens.root
        if tokens not in self._live:
            self._live[tokens] = None
            self._live[tokens] = self._derive(tokens)
        return self._live[tokens]

    def _derive(self, tokens: TokenSet) -> Node | None:
        sources = dict.fromkeys(
            s._replace(queries=s.queries.root) if isinstance(s, Seen) else s for s in tokens.sources
        )
        own = [s for s in sources if isinstance(s, Seen) and s.queries is tokens]
        live = self._either(self._of_source(source) for source in sources if source not in own)
        if not own:
            return live
        grids = {(s.sizes[0], size, s.batch_first) for s in own for size in s.sizes[1:]}
        return self._closed(live, own) if len(grids) == 1 else None

    def _of_source(self, source: Differs | Picked | Seen) -> Node:
        if isinstance(source, Differs):
            return self._emit(_differs, *source)
        if isinstance(source, Seen):
            batch, queries, _ = source.sizes
            live = self.of(source.queries) or self._emit(
                aten.ones.default, [batch, queries], dtype=torch.bool
            )
            keys = self._keys(
                self._emit(as_rows, live, batch, queries, source.batch_first), [source]
            )
            return self._emit(_flat, keys, source.batch_first)
        node, dims, result = source
        numbers = self._emit(_numbers, list(shape_of(operand(node))), list(dims))
        picked = self._emit(node.target, numbers, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
        wanted = result and self.of(result.tokens)
        return self._emit(_among, numbers, picked, wanted, list(dims))

    def _closed(self, live: Node, attentions: list[Seen]) -> Node:
        """With all that these tokens see, and all that those see in turn, through any depth.

        That takes a bound which sees nothing outside of itself: a row up to its last live token, if
        that does not, and otherwise the whole row. Whatever the bound sees is then enough.
        """
        (batch, length, _), batch_first = attentions[0].sizes, attentions[0].batch_first
        rows = self._emit(as_rows, live, batch, length, batch_first)
        prefix = self._emit(seen_keys, rows, length, True)  # as under a causal mask
        bound = self._emit(_whole_unless_within, prefix, self._keys(prefix, attentions))
        return self._emit(_flat, self._either([rows, self._keys(bound, attentions)]), batch_first)

    def _keys(self, queries: Node, attentions: list[Seen]) -> Node:
        return self._either(self._emit(seen_keys, queries, s.sizes[2], *s[3:]) for s in attentions)

    def _either(self, flags: Iterable[Node]) -> Node:
        return functools.reduce(functools.partial(self._emit, aten.logical_or.default), flags)


def as_rows(flags: Tensor, batch: int, length: int, batch_first: bool) -> Tensor:
    """`[batch, length]`, from the order in which the tokens are numbered."""
    return flags.reshape(batch, length) if batch_first else flags.reshape(length, batch).t()


def _flat(rows: Tensor, batch_first: bool) -> Tensor:
    return (rows if batch_first else rows.t()).reshape(-1)


def _differs(x: Tensor, value: int) -> Tensor:
    return (x != value).reshape(-1)


def _numbers(shape: Sequence[int], dims: TokenDims) -> Tensor:
    """Each token's number, in a tensor that is like one of `shape` along `dims`."""
    sizes = [shape[dim] for dim in dims]
    numbers = torch.arange(math.prod(sizes))
    return numbers.reshape(*sizes, *[1] * (len(shape) - len(dims))).movedim(
        list(range(len(dims))), list(dims)
    )


def _among(numbers: Tensor, picked: Tensor, live: Tensor | None, dims: TokenDims) -> Tensor:
    none = torch.zeros(numbers.numel(), dtype=torch.bool)
    if live is None:
        return none.scatter(0, picked.reshape(-1), True)
    return none.scatter(0, picked.movedim(list(dims), list(range(len(dims)))).reshape(-1), live)


def _whole_unless_within(rows: Tensor, seen: Tensor) -> Tensor:
    return rows | (seen & ~rows).any(1, keepdim=True)
