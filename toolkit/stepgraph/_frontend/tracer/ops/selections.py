"""Sizes that depend on data and have a bound, as that of `x[mask]` does.

The model sees a symbol for such a size. In the program it is the bound: the chosen rows come first,
and copies of the first row fill the rest, so that no op meets a value that eager PyTorch would not.
Ops that work row by row stay as they are. Those that combine rows are made to leave the copies out.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._compat.dispatch import by_name
from stepgraph._compat.fakes import expression_of, guards_of
from stepgraph._compat.recording import unified
from stepgraph._frontend.tracer.branches import on_example, without_value
from stepgraph._frontend.tracer.fakes import spelling
from stepgraph._frontend.tracer.python.source import current_line, current_place, refusal
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.op import op_name
from stepgraph._ir.symbolic import SYMBOLIC, to_size

from . import padded_ops

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

aten = torch.ops.aten


@dataclass(frozen=True)
class _Selection:
    count: Tensor
    positions: Tensor  # in the flattened mask
    place: str


class Selections:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._made: dict[Any, _Selection] = {}  # by its symbol
        self._of_mask: dict[Node, _Selection] = {}
        self._rewriting = False

    def select(self, op: Any, args: Any) -> Any:
        """The result of an op that chooses by a mask; NotImplemented for any other."""
        with self._rewrite():
            if op is aten.index.Tensor:
                return op(args[0], self.without_masks(args[1]))
            if op is aten.masked_select.default:
                x, mask = torch.broadcast_tensors(*args)
                return x.flatten()[self._selection(mask).positions]
            if op in (aten.nonzero.default, aten.argwhere.default):
                return torch.stack(self._indices(args[0]), 1)
            is_tuple = op in (aten.where.default, aten.nonzero_numpy.default)
            return self._indices(args[0]) if is_tuple else NotImplemented

    def without_masks(self, indices: Any) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            found += self._indices(index) if is_mask else [index]
        return found

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What stands in for an op on chosen rows; NotImplemented if it may stay as it is."""
        if self._rewriting or not (self._made and self.involves((args, tuple(kwargs.values())))):
            return NotImplemented
        with self._rewrite():
            given = by_name(op, args, kwargs) if hasattr(op, "overloadpacket") else {}
            result = padded_ops.rewrite(self, op, args, kwargs, given)
        if result is NotImplemented and not padded_ops.is_row_wise(
            self, op, given, self._recorder.fakes.run(op, args, kwargs)
        ):
            raise self.refusal(f"calls {op_name(op)} across rows whose number")
        return result

    def involves(self, value: Any) -> bool:
        if isinstance(value, SYMBOLIC):
            return not expression_of(value).free_symbols.isdisjoint(self._made)
        parts = value.shape if isinstance(value, Tensor) else value
        return isinstance(parts, list | tuple) and any(map(self.involves, parts))

    def dims(self, shape: Any) -> list[int]:
        return [dim for dim, size in enumerate(shape) if self.involves(size)]

    def real(self, size: Any) -> Any:
        """A size as it is in this run: a tensor, if it depends on data."""
        return self._evaluated(expression_of(size)) if self.involves(size) else size

    def chosen(self, x: Tensor, dims: Any = None) -> Tensor:
        """Flags that broadcast with `x`, and are false for the copies along these dimensions."""
        found = torch.ones((), dtype=torch.bool)
        for dim in self.dims(x.shape) if dims is None else dims:
            flags = torch.arange(x.shape[dim]) < self.real(x.shape[dim])
            found = found & flags.reshape(-1, *[1] * (x.dim() - 1 - dim))
        return found

    def on_question(self, question: Any, answer: bool) -> None:
        """The model has compared sizes in Python."""
        if self._made and not question.free_symbols.isdisjoint(self._made):
            self._require(question, answer, current_place())

    def on_number(self, expression: Any) -> None:
        """Something needs a size as a Python number."""
        if self._made and not expression.free_symbols.isdisjoint(self._made):
            with self._recorder.working():
                raise self.refusal("needs as a Python number a size that")

    def finish(self) -> None:
        """At the end of a call: what ops have taken for equal must be so in every run."""
        fakes = self._recorder.fakes
        fakes.bounds.update({s: unified(fakes.mode, bound) for s, bound in fakes.bounds.items()})
        for guard in guards_of(fakes.mode) if self._made else ():
            symbols = [symbol for symbol in self._made if symbol in guard.free_symbols]
            if symbols and isinstance(guard, sympy.Eq) and (guard.lhs - guard.rhs).is_polynomial():
                self._require(guard, True, self._made[symbols[0]].place)

    def forget(self) -> None:
        self._made, self._of_mask = {}, {}

    def refusal(self, what: str, line: str | None = None) -> StepgraphError:
        places = ", ".join(dict.fromkeys(selection.place for selection in self._made.values()))
        return refusal(
            f"{what} depends on data, since it comes from the selection at {places}",
            "keep all rows and apply the mask with torch.where; or reduce the chosen rows with "
            "sum, mean or a loss",
            line,
        )

    @contextmanager
    def _rewrite(self) -> Iterator[None]:
        outer, self._rewriting = self._rewriting, True
        try:
            with self._recorder.working(), self._recorder:
                yield
        finally:
            self._rewriting = outer

    def _indices(self, mask: Tensor) -> list[Tensor]:
        rest, found = self._selection(mask).positions, []
        for size in reversed(mask.shape[1:]):
            found.append(rest % size)
            rest = rest // size
        return [rest, *reversed(found)]

    def _selection(self, mask: Tensor) -> _Selection:
        recorder = self._recorder
        if (node := recorder.read(mask)) not in self._of_mask:
            flags = (mask if mask.dtype == torch.bool else mask != 0) & self.chosen(mask)
            count, bound = flags.sum(), flags.numel()
            # torch takes a size of 0 or 1 for a constant.
            counted = recorder.read(count)
            example = 0 if without_value(recorder, counted) else int(on_example(recorder, counted))
            size = recorder.fakes.count(max(example, 2))
            rows = torch.arange(size)
            order = torch.argsort((~flags).flatten().to(torch.uint8), stable=True)
            positions = order[torch.where(rows < count, rows, 0)]
            symbol = expression_of(size)
            self._made[symbol] = self._of_mask[node] = _Selection(count, positions, current_place())
            bounds = recorder.fakes.bounds
            bounds[symbol] = sympy.sympify(spelling(bound)).xreplace(bounds)
        return self._of_mask[node]

    def _evaluated(self, expression: Any) -> Any:
        values = {**self._recorder.fakes.symbols, **{s: x.count for s, x in self._made.items()}}
        size = to_size(expression, {symbol: str(symbol) for symbol in values})
        try:
            return size.evaluate({str(symbol): value for symbol, value in values.items()})
        except (StepgraphError, AssertionError):
            raise self.refusal("computes in Python with a size that", current_line()) from None

    def _require(self, question: Any, answer: bool, place: str) -> None:
        with self._rewrite():
            holds = self._evaluated(question) == answer
            message = (
                f"The number of rows that a mask selects does not fit what the model does at "
                f"{place}; the program holds only the example's case."
            )
            key = self._recorder.next_check(place)
            self._recorder.checks[key] = self._recorder.read(holds), message
