"""Loops that sort their rows by expert, and cut them into runs by the experts' counts.

A run becomes the selection `runs == number`, where `runs` says which run each row lies in. What a
turn reads or writes through its part of an index, as in `x[tokens[start:end]]`, is done once for
all rows. The loop then looks like any other, between a gather and a scatter.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from stepgraph._frontend.tracer.fakes import CPU, spelling, symbolic_sizes_in
from stepgraph._frontend.tracer.recording import result_of
from stepgraph._ir.context import Context
from stepgraph._ir.evaluation import call_op
from stepgraph._ir.nodes import is_item, literals, operand
from stepgraph._ir.ordering import inputs_first
from stepgraph._mixtures.values import RESHAPES, beneath, fill_of, name_of

from . import idle_experts, padded_ops

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

    from .selections import Selections

aten = torch.ops.aten
_LINEAR = (*RESHAPES, "add", "sub", "cumsum", "select", "unbind", "getitem", "slice", "cat", "pad",
           "stack", "cast", "detach", "zeros", "new_zeros", "zeros_like")  # fmt: skip
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


class _Cut(NamedTuple):
    masks: list[Tensor]
    supports: Sequence[Hashable]  # of the counts, as IdleExperts knows them
    is_whole: Tensor  # whether the runs cover all rows


class _Chain(NamedTuple):
    """A tensor that is `base`, with `rows` put at `places`."""

    base: Tensor
    places: Node
    rows: Tensor
    adds: bool


class Runs:
    """Call its methods while `rows` rewrites."""

    def __init__(self, recorder: Recorder, rows: Selections) -> None:
        self._recorder, self._rows, self._read = recorder, rows, recorder.read
        self._cuts: dict[Hashable, _Cut] = {}
        self._of_mask: dict[Node, tuple[_Cut, int]] = {}
        self._divided: dict[Hashable, Tensor] = {}
        self._chains: dict[Node, _Chain] = {}
        self._probes: dict[Node, tuple[Node | None, Any] | None] = {}
        self._skipped = 0  # how many experts had been, when those were made

    def split(self, x: Tensor, counts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        supports = [idle_experts.support(self._read(count)) for count in counts]
        cut = self._cut(torch.stack(list(counts)), supports, x.shape[0])
        self._rows.require(cut.is_whole, "the sizes of a split do not add up to the rows")
        return tuple(x[self._rows.indices(mask)[0]] for mask in cut.masks)

    def positions(self, start: Any, end: Any, size: Any) -> Tensor | None:
        """What stands for the slice, if that is one expert's run."""
        if not (found := self._difference(end, 0 if start is None else start)):
            return None
        counts, length, first = found
        probe = self._probe_of(counts)
        if not length or length not in probe or first != sum(probe[: probe.index(length)]):
            return None
        supports = [idle_experts.entry(counts, 0, number) for number in range(len(probe))]
        cut = self._cut(self._tensor(counts), supports, size)
        return self._rows.indices(cut.masks[probe.index(length)])[0]

    def question(self, flag: Node) -> tuple[Hashable, bool] | None:
        """If it asks whether a run is empty, by its bounds: which, and the answer if it is not."""
        name = name_of(flag)
        if name not in _COMPARISONS or not (found := self._difference(*flag.args)):
            return None
        (counts, length, _), compare = found, getattr(operator, name)
        probe = self._probe_of(counts)
        if abs(length) not in probe or compare(length, 0) == compare(0, 0):
            return None
        return idle_experts.entry(counts, 0, probe.index(abs(length))), compare(length, 0)

    def joined(self, parts: Sequence[Tensor]) -> Tensor | None:
        """The inverse of a cut, if these have the rows of all its runs, in order."""
        found = [self._of_mask.get(self._rows.mask_of(part.shape[0])) for part in parts]
        if not found[0]:
            return None
        cut, idle = found[0][0], self._rows.idle
        own = [n for n, mask in enumerate(cut.masks) if not idle.is_skipped(self._read(mask))]
        if [each and (id(each[0]), each[1]) for each in found] != [(id(cut), n) for n in own]:
            return None
        self._rows.require(cut.is_whole, "the experts' runs do not add up to the rows")
        whole = torch.zeros(cut.masks[0].shape[0], *parts[0].shape[1:], dtype=parts[0].dtype)
        for number, part in zip(own, parts, strict=True):
            whole = padded_ops.put_rows(self._rows, whole, [cut.masks[number]], part, False)
        return whole

    def read_once(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """An op that reads through a run of an index, or divides one, as a run of its result."""
        if op in (aten.floor_divide.default, aten.div.Tensor_mode) and type(args[1]) is int:
            if not (part := self._part(args[0])):
                return None
            if (key := (op, part[0], args[1], *kwargs.values())) not in self._divided:
                self._divided[key] = op(self._tensor(part[0]), args[1], **kwargs)
            return self._divided[key][self._tensor(part[1])]
        is_selected = op is aten.index_select.default and args[1] == 0
        indices = args[1] if op is aten.index.Tensor else args[2:] if is_selected else ()
        if len(indices) != 1 or self._rows.involves(args[0]) or not (part := self._part(*indices)):
            return None
        found: Tensor = args[0][self._tensor(part[0])][self._tensor(part[1])]
        return found

    def put_once(self, x: Tensor, index: Tensor, rows: Tensor, adds: bool) -> Tensor | None:
        """The turns' rows gather in their sorted order, and are put back together."""
        if not (part := self._part(index)):
            return None
        whole, positions = part
        mask = self._rows.coordinates[positions].mask
        if not adds and (added := self._added(x, rows, whole, mask)):
            rows, adds = self._tensor(added, rows.requires_grad), True
        if not (adds or _sorted_keys(whole)):  # a permutation puts no row in another's place
            return None
        if not self._rows.idle.puts_back(mask):
            return x.clone()
        places, chain = self._tensor(whole), self._chains.get(beneath(self._read(x)))
        if not chain or (chain.places, chain.adds) != (whole, adds):
            is_blank = adds or fill_of(self._read(x)) == 0
            first = x.new_zeros(places.shape[0], *x.shape[1:]) if is_blank else x[places]
            chain = _Chain(self._tensor(self._read(x), x.requires_grad), whole, first, adds)
        gathered = padded_ops.put_rows(
            self._rows, chain.rows, [self._tensor(positions)], rows, adds
        )
        result = chain.base.index_put((places,), gathered, adds)
        self._chains[self._read(result)] = chain._replace(rows=gathered)
        return result

    def _cut(self, counts: Tensor, supports: Sequence[Hashable], size: Any) -> _Cut:
        if (key := (self._read(counts), spelling(size))) not in self._cuts:
            ends = counts.cumsum(0)
            runs = (torch.arange(size).unsqueeze(1) >= ends).sum(1)
            masks = [runs == number for number in range(len(supports))]
            self._cuts[key] = cut = _Cut(masks, supports, ends[-1] == size)
            for number, mask in enumerate(map(self._read, masks)):
                self._of_mask[mask] = cut, number
                self._rows.idle.counted_by[mask] = supports[number]
        return self._cuts[key]

    def _part(self, index: Tensor) -> tuple[Node, Node] | None:
        """The vector and the positions, if it is one run of a vector of integers."""
        node = self._read(index) if self._of_mask and index.dim() == 1 else None
        node = node and beneath(node, "detach")
        if not node or node.target is not aten.index.Tensor or index.is_floating_point():
            return None
        whole, (positions, *others) = operand(node), list[Any](node.args[1])  # type: ignore[arg-type]
        place = None if others else self._rows.coordinates.get(positions)
        is_run = place and place.mask in self._of_mask and len(result_of(whole).shape) == 1
        return (whole, positions) if is_run else None

    def _added(self, x: Tensor, rows: Tensor, tokens: Node, mask: Node) -> Node | None:
        """The answers of `x[tokens[run]] += answers`, if no run can have a token twice."""
        total, (cut, number) = beneath(self._read(rows)), self._of_mask[mask]
        if total.target is not aten.add.Tensor or total.kwargs or name_of(total.args[0]) != "index":
            return None
        old, new = total.args
        assert isinstance(old, Node)
        is_own = operand(old).args == (self._read(x), [tokens]) and (
            self._rows.mask_of(result_of(old).shape[0]) is mask
        )
        numbers = name_of(tokens) in ("floor_divide", "div") and _sorted_keys(operand(tokens))
        if not (is_own and numbers and idle_experts.experts_of(numbers) and isinstance(new, Node)):
            return None
        is_counted = cut.supports[number] == (idle_experts.identity(numbers), number)
        k = spelling(result_of(beneath(numbers, "cast")).shape[-1])
        fits = spelling(result_of(new).shape[0]) == spelling(rows.shape[0])
        return new if is_counted and k == tokens.args[1] and fits else None

    def _tensor(self, node: Node, requires_grad: bool = False) -> Tensor:
        return self._recorder.fresh(result_of(node), node, requires_grad)

    def _probe_of(self, counts: Node) -> list[int]:
        """Counts so odd that a sum of some tells which. A skipped expert's is known to be 0."""
        skipped, numbers = self._rows.idle.skipped, range(result_of(counts).shape[0])
        is_idle = [bool(skipped) and idle_experts.entry(counts, 0, n) in skipped for n in numbers]
        return [0 if is_idle[n] else pow(5, n + 20, 1_048_573) for n in numbers]

    def _difference(self, a: Any, b: Any) -> tuple[Node, int, int] | None:
        """The counts that both are sums of, and at their probe a - b and b."""
        found = [self._at_probe(self._read(x) if isinstance(x, Tensor) else x) for x in (a, b)]
        if not (found[0] and found[1]) or len(sources := {found[0][0], found[1][0]} - {None}) != 1:
            return None
        counts: Any = sources.pop()
        return counts, found[0][1] - found[1][1], found[1][1]

    def _at_probe(self, bound: Any) -> tuple[Node | None, int] | None:
        if not isinstance(bound, Node):
            return (None, bound) if type(bound) is int else None
        if self._skipped != len(self._rows.idle.skipped):
            self._probes, self._skipped = {}, len(self._rows.idle.skipped)

        def sources(node: Node) -> list[Node]:
            return (
                [] if node in self._probes or name_of(node) not in _LINEAR else node.all_input_nodes
            )

        with self._recorder.fakes.for_real():
            for node in inputs_first([bound], sources):
                if node not in self._probes:
                    self._probes[node] = self._evaluated(node)
            counts, value = self._probes[bound] or (None, None)
            if value is None or value.numel() != 1 or value.is_floating_point():
                return None
            return counts, int(value)

    def _evaluated(self, node: Node) -> tuple[Node | None, Any] | None:
        if idle_experts.are_counts(node):
            return node, torch.tensor(self._probe_of(node))
        known = {n: found for n in node.all_input_nodes if (found := self._probes.get(n))}
        counts = {source for source, _ in known.values()} - {None}
        is_linear = name_of(node) in _LINEAR and not symbolic_sizes_in(literals(node))
        if not is_linear or len(known) < len(node.all_input_nodes) or len(counts) > 1:
            return None
        args, kwargs = map_arg((node.args, node.kwargs), lambda n: known[n][1])
        return next(iter(counts), None), call_op(node.target, args, kwargs, Context(CPU))


def _sorted_keys(order: Node) -> Node | None:
    """What was sorted, if this is the order."""
    sort = operand(order) if is_item(order) and order.args[1] == 1 else order
    return operand(sort) if name_of(sort) == ("argsort" if sort is order else "sort") else None
