"""An op's sharding rule: how to cut its arguments, for it to compute a part of its results.

A rule names the dimensions of arguments and results, much as `einsum` does:

    x: ... _, weight: n _, bias: n -> ... n

A dimension of the results may be cut, if every argument that has one of that name is cut alike.
`...` stands for leading dimensions, `_` for one that the op works across and that is never cut.
As in broadcasting, a size of 1 serves every part. Arguments that are not named are needed whole.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.sizes import Dim

_TERM = r"(\.\.\.|\w+)( \w+)*"
_RULE = re.compile(rf"\w+: {_TERM}(, \w+: {_TERM})* -> {_TERM}")


@dataclass(frozen=True)
class ShardingRule:
    arguments: Mapping[str, Sequence[str]]
    results: Sequence[str]

    @staticmethod
    @functools.cache
    def parse(text: str) -> ShardingRule:
        if not _RULE.fullmatch(text):
            cause = f"{text!r} is not a sharding rule."
            raise StepgraphError(cause, "write it like 'x: ... _, weight: n _, bias: n -> ... n'")
        given, results = text.split(" -> ")
        terms = (argument.split(": ") for argument in given.split(", "))
        return ShardingRule({name: term.split() for name, term in terms}, results.split())

    def cuts(
        self, shapes: Mapping[str, Sequence[Dim]], rank: int, dim: int
    ) -> dict[str, int] | None:
        """Along which dimension to cut each of the arguments with these shapes, for a part along
        `dim` of results with `rank` dimensions. None if that dimension cannot be cut."""
        if (wanted := _names(self.results, rank)[dim]) == "_":
            return None
        return {
            name: index
            for name, shape in shapes.items()
            if name in self.arguments
            for index, found in enumerate(_names(self.arguments[name], len(shape)))
            if found == wanted and shape[index] != 1
        }


def _names(term: Sequence[str], rank: int) -> list[str | int]:
    """Leading dimensions are numbered from their end, and a short shape lacks the first names."""
    named = [name for name in term if name != "..."]
    leading = range(rank - len(named), 0, -1)
    padded: list[str | int] = [*(leading if "..." in term else ["_"] * len(leading)), *named]
    return padded[len(padded) - rank :]
