"""Sizes that depend on data and have a bound, as that of `x[mask]` does.

The model sees a symbol for such a size. In the program it is the bound: the chosen rows come first,
and copies of the first row fill the rest, so that no op meets a value that eager PyTorch would not.
Ops that work row by row stay as they are. Those that combine rows are made to leave the copies out.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._compat.dispatch import by_name
from stepgraph._compat.fakes import expression_of, guards_of
from stepgraph._compat.recording import example_of, unified
from stepgraph._frontend.tracer.branches import on_example, require, without_value
from stepgraph._frontend.tracer.fakes import spelling, tensors_in
from stepgraph._frontend.tracer.python.questions import Question
from stepgraph._frontend.tracer.python.source import current_line, current_place, refusal
from stepgraph._frontend.tracer.recording import facts, result_of
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import operand
from stepgraph._ir.op import op_name
from stepgraph._ir.symbolic import SYMBOLIC, to_size
from stepgraph._mixtures.loops import Coordinate, PutBack
from stepgraph._mixtures.values import beneath, name_of

from . import across_rows, idle_experts, padded_ops
from .runs import Runs
from .turns import Turns

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

aten = torch.ops.aten


@dataclass(frozen=True)
class _Selection:
    count: Tensor
    positions: Tensor  # in the flattened mask
    place: str
    mask: Node
    flags: Tensor


class Selections:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._rewriting = False
        self._turns: dict[Hashable, Any] = {}  # the size of the selections at each place
        self.counts: dict[Node, Node] = {}  # of all calls' selections, by their positions
        self.forget()

    def select(self, op: Any, args: Any) -> Any:
        """The result of an op that chooses by a mask; NotImplemented for any other."""
        self._check_turn(*args)
        with self.rewriting():
            if op is aten.index.Tensor:
                return op(args[0], self.without_masks(args[1]))
            if op is aten.masked_select.default:
                x, mask = torch.broadcast_tensors(*args)
                return x.flatten()[self._selection(mask).positions]
            if op in (aten.nonzero.default, aten.argwhere.default):
                return torch.stack(self.indices(args[0]), 1)
            experts = idle_experts.experts_of(self._recorder.read(args[0]))
            if experts and op is aten.bincount.default and args[1:] == (None, experts):
                return idle_experts.counts(args[0], experts)
            if experts and op is aten._unique2.default and not any(args[2:]):
                return self.indices(idle_experts.counts(args[0], experts))[0], None, None
            if op is aten.bincount.default and args[2:] and args[2]:
                fits = ((args[0] >= 0) & (args[0] < args[2])) | ~self.chosen(args[0])
                self.require(fits.all(), "a value is outside bincount's minlength")
                return across_rows.bincount(self, *args)
            if op is aten._unique2.default and self.dims(args[0].shape) in ([], [0]):
                return across_rows.unique(self, args[0])
            is_tuple = op in (aten.where.default, aten.nonzero_numpy.default)
            return self.indices(args[0]) if is_tuple else NotImplemented

    def without_masks(self, indices: Any) -> list[Tensor | None]:
        found: list[Tensor | None] = []
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            found += self.indices(index) if is_mask else [index]
        return found

    def record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What stands in for an op on chosen rows; NotImplemented if it may stay as it is."""
        if self._rewriting or not self._made:
            return NotImplemented
        is_indexed = op is aten.index.Tensor and len(args[1]) == 1 and not self.involves(args[0])
        if (
            is_indexed
            and (turn := idle_experts.literal(self._recorder.read(args[1][0]))) is not None
        ):
            with self.rewriting():
                return args[0][turn][(None,) * args[1][0].dim()].clone()
        if not self.involves((args, tuple(kwargs.values()))):
            return NotImplemented
        self._check_turn(*args, *kwargs.values())
        if op_name(op) in padded_ops.DECOMPOSED:
            with self._recorder:
                return op.decompose(*args, **kwargs)
        with self.rewriting():
            if (found := self._in_a_loop(op, args, kwargs)) is not None:
                return found
            is_iterated = op is aten.unbind.int and args[1:] in ((), (0,))
            if is_iterated and (numbers := self.numbers(args[0])) is not None:
                return [torch.full(args[0].shape[1:], number) for number in numbers]
            given = by_name(op, args, kwargs) if hasattr(op, "overloadpacket") else {}
            if op is aten.slice.Tensor and (first := self._first(*given.values())) is not None:
                return first
            result = padded_ops.rewrite(self, op, args, kwargs, given)
        if result is NotImplemented and not padded_ops.is_row_wise(
            self, op, given, self._recorder.fakes.run(op, args, kwargs)
        ):
            raise self.refusal(f"calls {op_name(op)} on rows whose number")
        return result

    def involves(self, value: Any) -> bool:
        if isinstance(value, SYMBOLIC):
            return not expression_of(value).free_symbols.isdisjoint(self._made)
        parts = value.shape if isinstance(value, Tensor) else value
        return isinstance(parts, list | tuple) and any(map(self.involves, parts))

    def is_named_in(self, message: str) -> bool:
        return any(str(symbol) in message for symbol in self._made)

    def dims(self, shape: Any) -> list[int]:
        return [dim for dim, size in enumerate(shape) if self.involves(size)]

    def counts_along(self, shape: Any) -> dict[int, Node | None]:
        """For each size that depends on data: its node, if it is simply a selection's count."""
        made = {dim: self._made.get(expression_of(shape[dim])) for dim in self.dims(shape)}
        with self._recorder.working():
            return {dim: self._recorder.read(x.count) if x else None for dim, x in made.items()}

    def real(self, size: Any) -> Any:
        """A size as it is in this run: a tensor, if it depends on data."""
        if not self.involves(size):
            return size
        # The rest comes last, as it does where it is a number, so that both traces agree.
        rest, counted = expression_of(size).as_independent(*self._made, as_Add=True)
        return (
            self._evaluated(counted) + self._evaluated(rest)
            if rest != 0
            else self._evaluated(counted)
        )

    def chosen(self, x: Tensor, dims: Any = None) -> Tensor:
        """Flags that broadcast with `x`, and are false for the copies along these dimensions."""
        found = torch.ones((), dtype=torch.bool)
        for dim in self.dims(x.shape) if dims is None else dims:
            flags = torch.arange(x.shape[dim]) < self.real(x.shape[dim])
            found = found & flags.reshape(-1, *[1] * (x.dim() - 1 - dim))
        return found

    def require(self, flag: Tensor, otherwise: str) -> None:
        """Where eager PyTorch would raise."""
        require(self._recorder, flag, otherwise)

    def as_view_of(self, x: Tensor, copy: Tensor) -> Tensor:
        """Neither may be written, since the other would not show it."""
        for tensor in (x, copy):
            base = self._recorder.value(tensor).base
            base.locked = "that is sliced by data, or such a slice"
            base.remedy = "read from a clone, as in x[i] = x.clone()[i] + y"
        return copy

    def on_question(self, question: Any, ask: Callable[[], bool]) -> bool:
        """The model compares sizes in Python."""
        symbols = question.free_symbols & self._made.keys()
        for symbol in symbols:
            if (answer := self.idle.on_size(question, symbol, self._made[symbol].mask)) is not None:
                return answer
        answer = ask()
        if symbols:
            self._require(question, answer, current_place())
        return answer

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
        self._made: dict[Any, _Selection] = {}  # by its symbol
        self._of_mask: dict[Hashable, dict[Hashable, _Selection]] = {}  # and of its shape
        self._limited: dict[Hashable, Tensor] = {}  # masks, by the whole mask and the limit
        self._shared: dict[Any, int] = {}  # when each of those symbols' latest turn began
        # What a loop over experts is recognized by.
        self.coordinates: dict[Node, Coordinate] = {}
        self.puts: list[PutBack] = []
        self.runs, self._turns_apart = Runs(self._recorder, self), Turns(self._recorder, self)
        self.idle = idle_experts.IdleExperts(self._recorder)

    def put_back(self, x: Tensor, indices: Any, rows: Tensor, adds: bool, put: Any) -> Any:
        """`put()`, which writes rows at these indices of the first dimensions of `x`."""
        read, is_single = self._recorder.read, len(indices) == 1
        if is_single and (whole := self.runs.put_once(x, indices[0], rows, adds)) is not None:
            return whole
        if (whole := self._turns_apart.put_apart(x, indices, rows, adds)) is not None:
            return whole
        places = [self._coordinate(index) for index in indices if index is not None]
        if not (places and places[0]) or len(places) < len(indices):
            return put()
        if not self.idle.puts_back(places[0].mask):
            return x.clone()
        result = put()
        base, added = read(x), read(rows)
        if torch.is_grad_enabled():
            base, added = map(self._recorder.recording.outside_no_grad, (base, added))
        asked = tuple(self.idle.asked_about(places[0].mask))
        self.puts.append(PutBack(read(result), base, added, tuple(map(read, indices)), adds, asked))
        return result

    def split(self, x: Tensor, counts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Its rows in runs of these sizes, which are data."""
        with self.rewriting():
            return self.runs.split(x, counts)

    def of_run(self, x: Tensor, index: Any) -> tuple[Any, ...] | None:
        """The index with positions for its slice of rows, if that is one expert's run."""
        first, *rest = index if type(index) is tuple and index else [index]
        bounds = [first.start, first.stop] if type(first) is slice and first.step is None else []
        if not tensors_in(bounds) or tensors_in(rest) or self.involves(x):
            return None
        with self.rewriting():
            positions = self.runs.positions(first.start, first.stop, x.shape[0])
        return None if positions is None else (positions, *rest)

    def mask_of(self, size: Any) -> Any:
        """The mask, if the size is the count of its rows; otherwise None."""
        made = self._made.get(expression_of(size)) if isinstance(size, SYMBOLIC) else None
        return made and made.mask

    def _in_a_loop(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """What stands in for the op, if a loop over experts needs it in another form."""
        if op is aten.cat.default and (args[1] if args[1:] else kwargs.get("dim", 0)) == 0:
            whole = self.runs.joined(args[0])
            return self._turns_apart.joined(args[0]) if whole is None else whole
        found = self.runs.read_once(op, args, kwargs)
        return self._turns_apart.by_parts(op, args, kwargs) if found is None else found

    def _first(self, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor | None:
        """`indices[:capacity]`, as the indices of a mask that ends there."""
        read = self._recorder.read
        found = self.coordinates.get(beneath(read(x), "detach")) if x.dim() == 1 else None
        if not found or start or step != 1 or end is None or self.involves(end) or end < 0:
            return None
        alike = self._of_mask[idle_experts.identity(found.mask)].values()
        flags = next(each.flags for each in alike if each.mask is found.mask)
        if (key := (found.mask, spelling(end))) not in self._limited:
            self._limited[key] = flags & (flags.flatten().cumsum(0).view_as(flags) <= end)
        return self.indices(self._limited[key])[found.dim]

    def repeated(self, index: Tensor) -> Tensor | None:
        """The vector, if each of its columns is that."""
        node = self._recorder.read(index)
        if index.dim() != 2 or name_of(node) not in ("expand", "repeat"):
            return None
        column, vector = result_of(operand(node)), beneath(operand(node))
        shapes = [tuple(map(spelling, each.shape)) for each in (column, result_of(vector))]
        fits = shapes == [(size := spelling(index.shape[0]), 1), (size,)]
        return self._recorder.fresh(result_of(vector), vector, False) if fits else None

    def to_list(self, original: Callable[[Tensor], Any], x: Tensor) -> Any:
        """An expert's tokens stay a tensor, which serves as an index as their list does."""
        with self._recorder.working():
            found = x.dim() == 1 and self.involves(x) and self._coordinate(x)
        return x if found and idle_experts.is_turn(found.mask) else original(x)

    def numbers(self, x: Tensor) -> list[int] | None:
        """Its elements, if they are the numbers of the experts that have tokens."""
        found = self._coordinate(x)
        is_vector = found and len(result_of(found.mask).shape) == 1 and self.involves(x.shape[:1])
        return self.idle.hit(found.mask) if found and is_vector else None

    def _coordinate(self, index: Tensor) -> Coordinate | None:
        """Of one of the indices that it is made of."""
        node = beneath(self._recorder.read(index), "select", "detach")
        node = beneath(node.args[0], "detach") if name_of(node) == "getitem" else node  # type: ignore[arg-type]
        node = beneath(node, "unbind", "detach")
        return self.coordinates.get(node.all_input_nodes[0] if name_of(node) == "stack" else node)

    def refusal(self, what: str, line: str | None = None) -> StepgraphError:
        places = ", ".join(dict.fromkeys(selection.place for selection in self._made.values()))
        return refusal(
            f"{what} depends on data, since it comes from the selection at {places}",
            "keep all rows and apply the mask with torch.where; or reduce the chosen rows with "
            "sum, mean or a loss",
            line,
        )

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        outer, self._rewriting = self._rewriting, True
        try:
            with self._recorder.working(), self._recorder:
                yield
        finally:
            self._rewriting = outer

    def indices(self, mask: Tensor) -> list[Tensor]:
        selection = self._selection(mask)
        rest, found = selection.positions, []
        for size in reversed(mask.shape[1:]):
            found.append(rest % size)
            rest = rest // size
        read, indices = self._recorder.read, [rest, *reversed(found)]
        self.coordinates |= {
            read(x): Coordinate(selection.mask, dim) for dim, x in enumerate(indices)
        }
        return indices

    def _selection(self, mask: Tensor) -> _Selection:
        node = self._recorder.read(mask)
        alike = self._of_mask.setdefault(idle_experts.identity(node), {})
        for earlier in alike.values():
            self._check_turn(earlier.positions)
        if (shape := tuple(map(spelling, mask.shape))) not in alike:
            flags = (mask if mask.dtype == torch.bool else mask != 0) & self.chosen(mask)
            count, sizes = flags.sum(), (each.positions.shape[0] for each in alike.values())
            size = next(sizes) if alike else self._new_size(node, count, flags.numel())
            rows = torch.arange(size)
            order = torch.argsort((~flags).flatten().to(torch.uint8), stable=True)
            positions = order[torch.where(rows < count, rows, 0)]
            alike[shape] = _Selection(count, positions, current_place(), node, flags)
            self.counts[self._recorder.read(positions)] = self._recorder.read(count)
            self._made[expression_of(size)] = next(iter(alike.values()))
        return alike[shape]

    def _new_size(self, mask: Node, count: Tensor, bound: Any) -> Any:
        recorder, key = self._recorder, (current_place(), spelling(bound))
        if not idle_experts.is_turn(mask) or key not in self._turns:
            counted = recorder.read(count)
            example = 0 if without_value(recorder, counted) else int(on_example(recorder, counted))
            size = recorder.fakes.count(max(example, 2))  # torch takes 0 and 1 for constants
            self._turns[key] = size
        elif not recorder.answers.is_first(Question.TURNS):
            size = recorder.fakes.count(example_of(self._turns[key]))
        elif expression_of(size := self._turns[key]) in self._made:
            self._shared[expression_of(size)] = recorder.recording.mark()
        bounds = recorder.fakes.bounds
        bounds[expression_of(size)] = sympy.sympify(spelling(bound)).xreplace(bounds)
        return size

    def _check_turn(self, *arguments: Any) -> None:
        """The turns of a loop over experts share one symbol, which makes tracing many times faster.
        So they must keep to their own rows, and not compute with the symbol."""
        for x in arguments if self._shared else ():
            if isinstance(x, list | tuple):
                self._check_turn(*filter(torch.is_tensor, x))
            sizes = x.shape if isinstance(x, Tensor) else [x]
            found = [expression_of(size) if isinstance(size, SYMBOLIC) else size for size in sizes]
            symbols = {s for size in found for s in getattr(size, "free_symbols", ())}
            for symbol in symbols & self._shared.keys():
                at = facts(self._recorder.value(x).node).position if isinstance(x, Tensor) else 0
                if at < self._shared[symbol]:
                    raise self.refusal("mixes the turns of a loop, in which a size")

    def _evaluated(self, expression: Any, *, offset: int = 0) -> Any:
        """A Size's symbols are positive, so a question about a count of 0 needs an `offset`."""
        used = [(s, x.count) for s, x in self._made.items() if s in expression.free_symbols]
        expression = expression.xreplace({symbol: symbol - offset for symbol, _ in used})
        values = self._recorder.fakes.symbols | {s: x + offset if offset else x for s, x in used}
        size = to_size(expression, {symbol: str(symbol) for symbol in values})
        if isinstance(size, int):
            return torch.full((), size) if isinstance(size, bool) else size
        try:
            return size.evaluate({str(symbol): value for symbol, value in values.items()})
        except (StepgraphError, AssertionError):
            raise self.refusal("computes in Python with a size that", current_line()) from None

    def _require(self, question: Any, answer: bool, place: str) -> None:
        with self.rewriting():
            self._check_turn(question)
            holds = self._evaluated(question, offset=1) == answer
            message = (
                f"The number of rows that a mask selects does not fit what the model does at "
                f"{place}; the program holds only the example's case."
            )
            key = self._recorder.next_check(place)
            self._recorder.checks[key] = self._recorder.read(holds), message
