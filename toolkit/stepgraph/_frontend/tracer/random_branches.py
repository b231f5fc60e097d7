"""A Python branch on a draw, as in layer drop, or on changing state: the program has both sides.

The model is called with each such question's likelier answer, and once more for each with the
other. Two such calls agree up to the question, and again from some op on. What lies between is
copied over, and each later op that reads something else reads a `where` of the two. That takes the
branches for independent, so calls with several other answers must bear it out. Where they do not,
the model is called once for each path through its branches.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import is_item, operand
from stepgraph._ir.op import is_random
from stepgraph._ir.ordering import ancestors, inputs_first
from stepgraph._ir.symbolic import SYMBOLIC

from .branches import Drawn
from .fakes import Result, spelling
from .fingerprints import identity
from .ops.conditionals import gated
from .python.questions import CheckKey
from .python.source import refusal
from .recording import facts

if TYPE_CHECKING:
    from .recorder import Recorder
    from .tracing import Trace

_MOST_PATHS = 16
_MOST_FOR_ALL = 4  # questions, for all their combinations to be tried
Call = Callable[[Collection[CheckKey]], "Trace"]
Slot = tuple[object, int]  # an op and which of its tensors; or a result's name, and 0


@dataclasses.dataclass
class _Branch:
    """How a call with the other answer to one question differs."""

    key: CheckKey
    other: Trace
    end: int  # the first op of the likelier call from which both agree again
    within: set[CheckKey]  # the questions on the likelier side
    own: list[Node]  # the ops of the likelier side
    side: list[Node]  # the other call's own ops
    twins: dict[Node, Node]  # for each of its other ops, that of the likelier call
    reads: dict[Slot, tuple[Node, Node]]  # what each call reads there


class _Entangled(Exception):
    """One branch holds another, or its effect depends on another."""


def joined(recorder: Recorder, trace: Trace, call: Call) -> Trace:
    """With all sides of its branches. `call` gives the other answer to some questions."""
    try:
        _Merge(recorder, trace).run(call)
    except _Entangled:
        _Paths(recorder, trace := call(())).run(call)
    return trace


class _Joiner:
    """Rewrites `trace`, and the nodes that it recorded."""

    def __init__(self, recorder: Recorder, trace: Trace) -> None:
        self._recorder, self._trace = recorder, trace
        self._inputs: dict[Hashable, Node] = {}
        self._tags: dict[Node, str] = {}
        self._reads = {n: _read_by(n) for n in trace.nodes}  # before any is rewritten
        for node in (*trace.feeds.values(), *itertools.chain(*self._reads.values())):
            self._same(node)

    def _where(self, drawn: Drawn, usual: Node, instead: Node) -> Node:
        if not self._type(usual) or self._type(usual) != self._type(instead):
            raise _refusal(drawn, "whose sides give other shapes or dtypes")
        sides = (usual, instead) if drawn.answer else (instead, usual)
        join = self._recorder.recording.emit(torch.ops.aten.where.self, drawn.flag, *sides)
        facts(join).info = dataclasses.replace(facts(drawn.flag).info, name="")
        self._trace.joins.add(join)
        return join

    def _unwritten(self, held: Any) -> Node:
        return self._same(next(n for n, each in self._recorder.inputs.items() if each is held))

    def _same(self, node: Node) -> Node:
        """Each call has inputs of its own. One stands for them all."""
        if node.op != "placeholder":
            return node
        held = self._recorder.inputs.get(node)
        return self._inputs.setdefault((identity(held),) if held else node.target, node)

    def _tag(self, node: Node) -> str:
        """Equal for the same op at the same place, whichever tensors it reads."""
        if node not in self._tags:
            about, arguments = facts(node), map_aggregate((node.args, node.kwargs), self._type)
            place = about.info.source, about.info.module, about.info.full_precision
            self._tags[node] = repr((node.target, arguments, place, about.tracked))
        return self._tags[node]

    def _type(self, argument: Any) -> Any:
        if isinstance(argument, Node):
            result = facts(argument).result
            return isinstance(result, Result) and (result.dtype, *map(self._type, result.shape))
        if isinstance(argument, SYMBOLIC) and not isinstance(size := spelling(argument), int):
            return str(size.xreplace(self._recorder.fakes.bounds))
        return spelling(argument)


class _Merge(_Joiner):
    def __init__(self, recorder: Recorder, trace: Trace) -> None:
        super().__init__(recorder, trace)
        self._joins: dict[Node, tuple[CheckKey, Node, Node]] = {}  # with the likelier side first
        self._replaced: dict[tuple[Node, CheckKey], Node] = {}  # each node's joins, in order

    def run(self, call: Call) -> None:
        trace, keys = self._trace, list(self._trace.draws)
        others = {key: call([key]) for key in keys}
        if any(other.outputs.keys() != trace.outputs.keys() for other in others.values()):
            raise _refusal(trace.draws[keys[0]], "that decides which outputs there are")
        names = {n: None for t in (trace, *others.values()) for n in (*t.outputs, *t.writes)}
        branches = [self._compared(key, other, names) for key, other in others.items()]
        for branch in sorted(branches, key=lambda branch: (branch.end, len(branch.within))):
            self._join(branch)
        for flipped in _combinations(keys):
            other = call(flipped)
            names |= dict.fromkeys(other.writes)
            if other.outputs.keys() != trace.outputs.keys() or (
                self._digests(trace, names, flipped) != self._digests(other, names, ())
            ):
                raise _Entangled
        for branch in branches:
            self._keep_nan_in(branch)
        nodes = sorted(self._recorder.recording.nodes, key=lambda node: facts(node).position)
        for node in inputs_first(nodes):
            facts(node).position = self._recorder.recording.mark()
        trace.state = dict(self._recorder.inputs)

    def _keep_nan_in(self, branch: _Branch) -> None:
        """A branch on state is often there to avoid one, as before a count is above zero."""
        drawn, recording = self._trace.draws[branch.key], self._recorder.recording
        if not any(n.op != "placeholder" and is_random(n) for n in ancestors([drawn.flag])):
            flags = [drawn.flag, recording.emit(torch.ops.aten.logical_not.default, drawn.flag)]
            for side, flag in zip(
                (branch.own, branch.side), flags[:: drawn.answer or -1], strict=True
            ):
                gated(recording, side, flag)

    def _compared(self, key: CheckKey, other: Trace, names: Collection[Any]) -> _Branch:
        def alike(ours: Iterable[Node], theirs: Iterable[Node]) -> list[tuple[Node, Node]]:
            pairs = zip(ours, theirs, strict=False)
            return list(itertools.takewhile(lambda p: self._tag(p[0]) == self._tag(p[1]), pairs))

        trace, start = self._trace, self._trace.draws[key].start
        tail = alike(trace.nodes[start:][::-1], other.nodes[start:][::-1])
        while tail and is_item(tail[-1][0]):  # an item goes with its op
            tail.pop()
        ours, theirs = (t.nodes[: len(t.nodes) - len(tail)] for t in (trace, other))
        head = alike(ours, theirs)
        ours, side = ours[len(head) :], theirs[len(head) :]
        if any(k not in trace.draws or drawn.flag in side for k, drawn in other.draws.items()):
            raise _Entangled
        reads: dict[Slot, tuple[Node, Node]] = {
            (a, slot): pair
            for a, b in (*head, *reversed(tail))
            for slot, pair in enumerate(zip(self._reads[a], _read_by(b), strict=True))
        }
        reads |= {(n, 0): (self._result(trace, n), self._result(other, n)) for n in names}
        within = {k for k, drawn in trace.draws.items() if drawn.flag in ours}
        twins = {b: a for a, b in (*head, *tail)}
        return _Branch(key, other, len(trace.nodes) - len(tail), within, ours, side, twins, reads)

    def _join(self, branch: _Branch) -> None:
        trace, drawn, side = self._trace, self._trace.draws[branch.key], set(branch.side)
        after = facts(trace.nodes[branch.end - 1]).position
        # The other side reads what the branches before it have made.
        latest = {n: join for (n, key), join in self._replaced.items() if key not in branch.within}

        def twin(node: Node) -> Node:
            return branch.twins.get(node) or self._same(node)

        def current(node: Node) -> Node:
            return latest.get(twin(node), twin(node))

        for node in branch.side:
            node.args, node.kwargs = map_arg((node.args, node.kwargs), current)
            about = facts(node)
            about.position = after
            if about.info.checkpoint is not None:  # each call numbers its regions anew
                about.info = dataclasses.replace(
                    about.info, checkpoint=len(trace.nodes) + drawn.start
                )
        for key, (flag, message) in branch.other.checks.items():
            if flag in side:
                trace.checks[key[0], -len(trace.checks) - 1] = flag, message
        made: dict[tuple[Node, Node], Node] = {}
        for (reader, slot), (usual, instead) in branch.reads.items():
            own = (
                _read_by(reader)[slot] if isinstance(reader, Node) else self._result(trace, reader)
            )
            is_joined_within = own in self._joins and self._joins[own][0] in branch.within
            if self._same(usual) is twin(instead) and not is_joined_within:
                continue
            if (sides := (own, current(instead))) not in made:
                made[sides] = self._either(branch.key, *sides, after)
            self._replaced[self._same(usual), branch.key] = made[sides]
            if isinstance(reader, Node):
                _set_read(reader, slot, made[sides])
            else:
                table: Any = trace.outputs if isinstance(reader, str) else trace.writes
                table[reader] = made[sides]

    def _either(self, key: CheckKey, usual: Node, instead: Node, position: float) -> Node:
        join = self._where(self._trace.draws[key], usual, instead)
        facts(join).position = position
        self._joins[join] = key, usual, instead
        return join

    def _digests(self, trace: Trace, names: Collection[Any], flipped: Collection[CheckKey]) -> Any:
        """Of what the results are made from, where each join has taken its side."""

        def inputs(node: Node) -> Sequence[Node]:
            key, *sides = self._joins.get(node, (None,))
            return [sides[key in flipped]] if sides else _read_by(node)

        results, digests = [self._result(trace, name) for name in names], dict[Node, int]()
        for node in inputs_first(results, inputs):
            parts = [digests[each] for each in inputs(node)]
            what = self._same(node) if node.op == "placeholder" else self._tag(node)
            digests[node] = parts[0] if node in self._joins else hash((what, *parts))
        return [digests[node] for node in results]

    def _result(self, trace: Trace, name: Any) -> Node:
        """State that a call does not write stays as it was."""
        found = trace.outputs.get(name) or trace.writes.get(name)
        return found or self._unwritten(name)


class _Paths(_Joiner):
    """What two paths have in common is computed once, but only up to a draw that follows on a
    difference. So a run may cost as much as all paths do."""

    def run(self, call: Call) -> None:
        self._call, self._count, self._known = call, 0, dict[Hashable, Node]()
        trace, results = self._trace, self._from(self._trace, [], 0)
        trace.outputs = {name: results[name] for name in trace.outputs}
        trace.writes = {held: x for held, x in results.items() if not isinstance(held, str)}
        trace.state = dict(self._recorder.inputs)

    def _from(self, trace: Trace, flipped: list[CheckKey], decided: int) -> dict[Any, Node]:
        """The results of all paths that share the first answers of this one."""
        own, visits = dict[Node, Node](), Counter[Hashable]()

        def shared(node: Node) -> Node:
            return own.get(node) or self._same(node)

        for node in trace.nodes:
            node.args, node.kwargs = map_arg((node.args, node.kwargs), shared)
            visits[what := (self._tag(node), *_read_by(node))] += 1
            own[node] = self._known.setdefault((what, visits[what]), node)
        for (place, _), (flag, message) in list(trace.checks.items()):
            if shared(flag) is flag and trace is not self._trace:
                self._trace.checks[place, -len(self._trace.checks) - 1] = flag, message
        results: Any = {
            name: shared(x) for name, x in (*trace.outputs.items(), *trace.writes.items())
        }
        for index, (key, drawn) in reversed(list(enumerate(trace.draws.items()))[decided:]):
            self._count += 1
            if self._count >= _MOST_PATHS:
                raise _refusal(drawn, f"that depends on others, with over {_MOST_PATHS} paths")
            if (other := self._call([*flipped, key])).outputs.keys() != trace.outputs.keys():
                raise _refusal(drawn, "that decides which outputs there are")
            theirs = self._from(other, [*flipped, key], index + 1)
            pairs = {
                name: tuple(side.get(name) or self._unwritten(name) for side in (results, theirs))
                for name in results | theirs
            }
            question = dataclasses.replace(drawn, flag=shared(drawn.flag))
            either = self._joined(question, pairs.values())
            results = {name: either[pair] for name, pair in pairs.items()}
        return dict(results)

    def _joined(self, drawn: Drawn, pairs: Iterable[Any]) -> dict[Any, Node]:
        """Where both sides call the same op, it is its inputs that are chosen."""

        def inputs(pair: Any) -> list[Any]:
            a, b = (operand(node) if is_item(node) else node for node in pair)
            is_op = a is not b and a.op == b.op != "placeholder" and not is_random(a)
            is_alike = is_op and all(self._tag(x) == self._tag(y) for x, y in (pair, (a, b)))
            is_alike = is_alike and self._trace.joins.isdisjoint(pair)
            return list(zip(*map(_read_by, pair), strict=True)) if is_alike else []

        made: dict[Any, Node] = {}
        order: list[Any] = inputs_first(pairs, inputs)
        for usual, instead in order:
            if parts := [made[each] for each in inputs((usual, instead))]:
                about = facts(usual)
                arguments = usual.target, usual.args, dict(usual.kwargs), about.result
                node = self._recorder.recording.add(*arguments, about.tracked)
                for slot, part in enumerate(parts):
                    _set_read(node, slot, part)
                facts(node).info = about.info
                facts(node).flows = about.flows or facts(instead).flows
            else:
                node = usual if usual is instead else self._where(drawn, usual, instead)
            made[usual, instead] = node
        return made


def _refusal(drawn: Drawn, why: str) -> StepgraphError:
    fix = "write it with torch.cond, or compute both sides and choose with torch.where"
    return refusal(f"has a branch on a random draw or on its state {why}", fix, drawn.line)


def _combinations(keys: Sequence[CheckKey]) -> list[Sequence[CheckKey]]:
    """Of many questions, enough that any two get each pair of answers."""
    if len(keys) <= _MOST_FOR_ALL:
        return [c for n in range(2, len(keys) + 1) for c in itertools.combinations(keys, n)]
    halves = itertools.product(range((len(keys) - 1).bit_length()), (0, 1))
    return [keys, *([k for i, k in enumerate(keys) if i >> bit & 1 == on] for bit, on in halves)]


def _read_by(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args, node.kwargs), found.append)
    return found


def _set_read(node: Node, slot: int, new: Node) -> None:
    slots = itertools.count()
    arguments = node.args, node.kwargs
    node.args, node.kwargs = map_arg(arguments, lambda old: new if next(slots) == slot else old)
