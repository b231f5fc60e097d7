"""Which dimensions of the feeds are dynamic, what they are called, and what the model assumes."""

from __future__ import annotations

import itertools
import keyword
import re
from collections.abc import Collection, Mapping
from typing import Any

import sympy
from torch import Tensor

from stepgraph._compat.fakes import expression_of, guards_of
from stepgraph._compat.recording import unified
from stepgraph._ir.sizes import RESERVED_NAMES, Size
from stepgraph._ir.symbolic import SYMBOLIC, to_size
from stepgraph._ir.types import TensorType

from .fakes import Fakes
from .python.source import refusal

Axis = tuple[str, int]  # a feed, and one of its dimensions


def is_dimension_name(name: object) -> bool:
    is_word = isinstance(name, str) and name.isascii() and name.isidentifier()
    return is_word and not keyword.iskeyword(str(name)) and name not in RESERVED_NAMES


def attempts(example: Mapping[str, Tensor], named: Collection[Axis]) -> list[list[Axis]]:
    """The sets of axes to try as dynamic, the largest first. The last has only the named ones."""
    sizes = {(f, d): size for f, x in example.items() for d, size in enumerate(x.shape) if size}
    like_named = {sizes[axis] for axis in named}
    every = [axis for axis, size in sizes.items() if axis[1] == 0 or size in like_named]
    batch = next((size for (_, dim), size in sizes.items() if dim == 0), None)
    # A size of 1 may be there to broadcast.
    rows = [a for a in every if a in named or sizes[a] > 1 or (a[1] == 0 and batch == 1)]
    larger = [axis for axis in every if axis in named or sizes[axis] > 1]
    choices = (every, rows, larger, [axis for axis in every if axis in named])
    return [list(axes) for axes in dict.fromkeys(map(tuple, choices))]


def _is_of_layout(guard: Any) -> bool:
    """Whether a size is 1, or whether a stride is above another of which it is a multiple."""
    if not isinstance(guard, sympy.StrictLessThan | sympy.StrictGreaterThan):
        return bool(guard.has(sympy.Ne))
    is_factor = not (guard.lts.is_number or sympy.denom(guard.gts / guard.lts).free_symbols)
    return bool(guard.lts == 1 or is_factor)


class Dimensions:
    """Each of the `free` axes starts as a symbol of its own; tracing shows which must agree."""

    def __init__(
        self, example: Mapping[str, Tensor], named: Mapping[Axis, str], free: Collection[Axis]
    ) -> None:
        self.fakes, self._example, self._named = Fakes(), example, named
        # torch takes a size of 1 for a constant, so it is traced as 2 and checked afterwards.
        self._hints = {(feed, dim): max(example[feed].shape[dim], 2) for feed, dim in free}
        self._sizes = {
            a: self.fakes.size(f"axis{i}", n) for i, (a, n) in enumerate(self._hints.items())
        }
        self._symbols = {axis: expression_of(size) for axis, size in self._sizes.items()}
        self._names: dict[Any, str | int] = {}
        self._frozen: dict[Any, Any] = {}
        self.dims: dict[str, int] = {}
        self.conditions: list[Size] = []
        self.of_ops: set[Size] = set()  # the conditions that come from torch's shape rules
        self.of_layouts: set[Size] = set()  # those of them that may only ask how a tensor lies

    def symbolic_feeds(self) -> dict[str, Tensor]:
        return {
            feed: self.fakes.tensor(
                x.dtype, [self._sizes.get((feed, dim), n) for dim, n in enumerate(x.shape)]
            )
            for feed, x in self._example.items()
        }

    def feed_types(self) -> dict[str, TensorType]:
        def size(axis: Axis, fixed: int) -> Any:
            name = self._names[self._symbols[axis]] if axis in self._symbols else fixed
            return Size(name) if isinstance(name, str) else name

        return {
            feed: TensorType(x.dtype, tuple(size((feed, d), n) for d, n in enumerate(x.shape)))
            for feed, x in self._example.items()
        }

    def example_sizes(self) -> dict[str, int] | None:
        """The dynamic sizes in the example; None if it does not fit the feeds' types."""
        found: dict[str, int] = {}
        for (feed, dim), symbol in self._symbols.items():
            name, size = self._names[symbol], self._example[feed].shape[dim]
            if size != (found.setdefault(name, size) if isinstance(name, str) else name):
                return None
        return found

    def values(self, dims: Mapping[str, int]) -> dict[Any, int]:
        """What each of torch's symbols is when the dimensions have these sizes."""
        return {s: dims[name] if isinstance(name, str) else name for s, name in self._names.items()}

    def frozen(self, value: Any) -> Any:
        """A symbolic number as a Size or a plain number; anything else as it is."""
        if not isinstance(value, SYMBOLIC):
            return value
        expression = expression_of(value).xreplace(self.fakes.bounds)
        if expression not in self._frozen:
            self._frozen[expression] = to_size(expression, self._names)
        return self._frozen[expression]

    def resolve(self) -> None:
        """After the trace: name the symbols that it left free, and fix the others."""
        guards = [
            g for g in guards_of(self.fakes.mode) if g.free_symbols.isdisjoint(self.fakes.counts)
        ]
        simplest = [unified(self.fakes.mode, guard) for guard in guards]
        for axis in sorted(self._sizes, key=lambda axis: (axis not in self._named, axis[1])):
            name = self._name(axis, simplest)
            self._names[self._symbols[axis]] = name
            if isinstance(name, str):
                self.dims[name] = self._hints[axis]
        found = (to_size(guard, self._names) for guard in guards)
        self.conditions = list(dict.fromkeys(c for c in found if isinstance(c, Size)))
        of_ops = {*self.fakes.guards_of_ops} & {*guards}
        self.of_ops = {to_size(guard, self._names) for guard in of_ops}
        self.of_layouts = {to_size(guard, self._names) for guard in filter(_is_of_layout, of_ops)}

    def _name(self, axis: Axis, guards: list[Any]) -> str | int:
        expression, hint, (feed, dim) = expression_of(self._sizes[axis]), self._hints[axis], axis
        if expression.is_number and axis in self._named:
            fixed_at = self.fakes.fixed_at
            raise refusal(
                f"needs dimension {dim} of {feed!r} to be {hint}, so it cannot be the dynamic "
                f"{self._named[axis]!r}",
                "take the name out of dynamic=, or keep it out of loops, int() and fixed shapes",
                fixed_at.get(self._symbols[axis]) or next(iter(fixed_at.values()), ""),
            )
        if expression.is_number or axis in self._named:
            return self._named.get(axis, hint)
        return self._name_of_twin(axis, guards) or (hint if dim else self._name_of_rows(axis))

    def _name_of_twin(self, axis: Axis, guards: list[Any]) -> str | None:
        """The name of an axis that this one equals, or is as long as and shares a guard with."""
        expression = expression_of(self._sizes[axis])
        symbols = expression.free_symbols
        linked = symbols.union(*(g.free_symbols for g in guards if g.free_symbols & symbols))
        twins = []
        for other, size in self._sizes.items():
            name = self._names.get(self._symbols[other])
            is_linked = (
                self._hints[other] == self._hints[axis]
                and expression_of(size).free_symbols & linked
            )
            differs = (expression_of(size) != expression, other[1] != axis[1])
            if isinstance(name, str) and is_linked and (axis[1] or not all(differs)):
                twins.append((differs, name))
        return min(twins)[1] if twins else None

    def _name_of_rows(self, axis: Axis) -> str:
        """Feeds with equally many rows are one batch, even where no op compares them."""
        for (_, dim), symbol in self._symbols.items():
            name = self._names.get(symbol)
            if dim == 0 and isinstance(name, str) and self.dims[name] == self._hints[axis]:
                return name
        word = re.sub(r"\W|^(?=\d)", "_", axis[0], flags=re.ASCII)
        choices = itertools.chain(["batch"], (f"{word}_rows{n or ''}" for n in itertools.count()))
        return next(name for name in choices if name not in self.dims)
