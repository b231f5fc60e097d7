"""Loops that skip the experts without tokens, as in `if not mask.any(): continue`.

The model hears that every expert has tokens, so a program holds them all. That is right if skipping
an expert only leaves out putting back its rows, of which there are none. `check_skips` proves it by
two more traces: one in which nothing is put back, and one in which every expert is skipped. If
the model fails without any expert, as `torch.cat([])` does, it is shown every other one idle.
"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node

from stepgraph._frontend.tracer.fakes import Result, spelling
from stepgraph._frontend.tracer.python.questions import Question
from stepgraph._frontend.tracer.python.source import current_place
from stepgraph._frontend.tracer.recording import facts, result_of
from stepgraph._ir.nodes import is_item, operand
from stepgraph._ir.op import arguments
from stepgraph._ir.ordering import reachable
from stepgraph._mixtures.masks import BOTH
from stepgraph._mixtures.values import RESHAPES, beneath, name_of

if TYPE_CHECKING:
    from stepgraph._frontend.tracer.recorder import Recorder

NOTHING_PUT_BACK, ALL_SKIPPED = "nothing put back", "all skipped"  # values of Answers.idle
_REDUCTIONS = ("any", "sum", "amax")
_CHOOSING = ("topk", "argmax", "max", "one_hot")
_KEEP_INTEGERS = (*RESHAPES, *_REDUCTIONS, "cast", "scatter", "select", "permute", "transpose", "t")


class IdleExperts:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.asked = Counter[str]()  # how often each place has
        self.counted_by: dict[Node, Hashable] = {}  # a count's support, for the mask of its run
        self.skipped: set[Hashable] = set()  # the supports that it has been told are empty
        self._supports: set[Hashable] = set()  # those that were asked about, and are on trial

    def _has_tokens(self, support: Hashable) -> bool | None:
        """None if the example is to answer, or the model has not asked about an expert."""
        is_asked = support and self._recorder.answers.is_first(Question.IDLE)
        return self._answer([support])[0] if is_asked else None

    def _answer(self, supports: Collection[Hashable]) -> list[bool]:
        answers, place = self._recorder.answers, current_place()
        numbered = enumerate(supports, self.asked[place])
        tried = {each for number, each in numbered if number % 2 in answers.idle_turns}
        self.asked[place] += len(supports)
        self._supports |= tried
        self.skipped |= tried if answers.idle == ALL_SKIPPED else set()
        return [each not in self.skipped for each in supports]

    def asked_about(self, mask: Node) -> list[Node]:
        """The mask and its conditions, as far as the model has asked whether they are ever true."""
        own = [] if self._supports.isdisjoint(self._supports_of(mask)) else [mask]
        return own or [each for part in _conditions(mask) for each in self.asked_about(part)]

    def is_skipped(self, mask: Node) -> bool:
        return not self.skipped.isdisjoint(self._supports_of(mask))

    def _supports_of(self, mask: Node) -> tuple[Hashable, Hashable]:
        return support(mask), self.counted_by.get(mask)

    def puts_back(self, mask: Node) -> bool:
        return self._recorder.answers.idle != NOTHING_PUT_BACK or not self.asked_about(mask)

    def on_flag(self, flag: Node) -> bool | None:
        """The answer, if the flag says whether an expert's mask is true anywhere."""
        negated = False
        while name_of(flag) in ("logical_not", "bitwise_not") or _compares(flag, "eq", 0):
            flag, negated = operand(flag), not negated
        of_run = self._recorder.selections.runs.question(flag)
        subject, if_busy = of_run or (is_routing(flag) and support(flag), True)
        answer = self._has_tokens(subject)
        return None if answer is None else (answer == if_busy) != negated

    def on_size(self, question: Any, symbol: Any, mask: Node) -> bool | None:
        """The answer, if the question is whether the mask selects any rows."""
        answers = [question.subs(symbol, count) for count in (0, 1, 2, 1 << 40)]
        if question.free_symbols != {symbol} or set(answers[1:]) != {~answers[0]}:
            return None
        answer = self._has_tokens(support(mask))
        return None if answer is None else bool(answers[answer])

    def hit(self, mask: Node) -> list[int] | None:
        """Where a vector of flags, one for each expert, is true."""
        size = spelling(result_of(mask).shape[0])
        if not (isinstance(size, int) and is_routing(mask)):
            return None
        entries = {number: entry(mask, 0, number) for number in range(size)}
        possible = {number: own for number, own in entries.items() if _can_be_chosen(*own)}
        return list(itertools.compress(possible, self._answer(possible.values())))


def never_all_idle(masks: Iterable[Node]) -> list[list[Node]]:
    """Sets of them that compare the numbers of a top-k with those of all its experts."""
    by_numbers = defaultdict[Node, dict[int, Node]](dict)
    for mask in masks:
        match support(mask):
            case (Node() as numbers, int(label)):
                by_numbers[numbers][label] = mask
    return [
        [found[label] for label in range(count)]
        for numbers, found in by_numbers.items()
        if (count := experts_of(numbers)) and found.keys() >= set(range(count))
    ]


def is_routing(node: Node) -> bool:
    """Whether these integers or flags come from a choice among scores."""

    def sources(node: Node) -> list[Node]:
        result = facts(node).result
        is_float = isinstance(result, Result) and result.dtype.is_floating_point
        stops = name_of(node) in _CHOOSING or (is_float and name_of(node) not in _KEEP_INTEGERS)
        return [] if stops else node.all_input_nodes

    return any(name_of(each) in _CHOOSING for each in reachable([node], sources))


def is_turn(mask: Node) -> bool:
    """Whether it marks one expert's tokens."""
    return bool(support(mask)) and is_routing(mask)


def experts_of(numbers: Node) -> int | None:
    """Among how many a top-k has chosen them."""
    numbers = beneath(numbers, "cast")
    source = operand(numbers) if is_item(numbers) else numbers
    if name_of(source) not in _CHOOSING[:3] or arguments(source).get("dim") is None:
        return None
    size = spelling(result_of(operand(source)).shape[arguments(source)["dim"]])
    return size if isinstance(size, int) else None


def counts(numbers: Tensor, experts: int) -> Tensor:
    """How often each expert is chosen. Call this under the recorder."""
    return (numbers.reshape(-1, 1) == torch.arange(experts)).sum(0)


def is_count(node: Node) -> bool:
    """Whether it is one element of how often each expert is chosen."""
    if not (is_item(node) or name_of(node) == "select"):
        return False
    return are_counts(beneath(operand(node), "unbind", "detach"))


def are_counts(node: Node) -> bool:
    shape = result_of(node).shape if name_of(node) == "sum" else ()
    is_vector = len(shape) == 1 and isinstance(spelling(shape[0]), int)
    return is_vector and result_of(node).dtype == torch.int64 and is_routing(node)


def literal(node: Node) -> int | None:
    """The number of one turn of a loop over `hit`."""
    node = beneath(node, "select", "cast")
    is_one = name_of(node) == "full" and all(type(n) is int and n == 1 for n in node.args[0])  # type: ignore[union-attr]
    return node.args[1] if is_one and type(node.args[1]) is int else None


def support(node: Node) -> Hashable:
    """Which expert's tokens the node marks or counts: equal for nodes that are all zero together.
    None if it is not about one expert."""
    while name_of(node) in (*RESHAPES, *_REDUCTIONS) or _keeps_zeros(node):
        node = operand(node)
    if any(map(support, _conditions(node))):  # such as its tokens that are no padding
        return identity(node)
    if name_of(node) == "eq":
        other = node.args[1]
        number = literal(other) if isinstance(other, Node) else other
        return (identity(operand(node)), number) if type(number) is int else None
    cut = operand(node) if is_item(node) else node
    if name_of(cut) not in ("select", "unbind"):
        return None
    index = arguments(node)["index"] if cut is node else node.args[1]
    return entry(operand(cut), arguments(cut)["dim"], index) if type(index) is int else None


def _conditions(mask: Node) -> list[Node]:
    """Those that must all hold, if it is their conjunction."""
    return mask.all_input_nodes if name_of(mask := beneath(mask)) in BOTH else []


def _can_be_chosen(source: Any, *place: int) -> bool:
    """A one-hot code may have more columns than the top-k has experts."""
    experts = experts_of(source) if isinstance(source, Node) and len(place) == 1 else None
    return experts is None or place[0] < experts


def entry(whole: Node, dim: int, index: int) -> tuple[Any, ...]:
    dim %= len(result_of(whole).shape)
    if _keeps_zeros(whole):
        return entry(operand(whole), dim, index)
    if name_of(whole) in _REDUCTIONS and not (given := arguments(whole)).get("keepdim"):
        rank, dims = len(result_of(operand(whole)).shape), given["dim"]
        reduced = {d % rank for d in ([dims] if isinstance(dims, int) else dims)}
        return entry(operand(whole), [d for d in range(rank) if d not in reduced][dim], index)
    if name_of(whole) == "permute":
        return entry(operand(whole), arguments(whole)["dims"][dim], index)
    numbers = _numbers_in(whole, dim)
    return (identity(numbers), index) if numbers else (whole, dim, index)


def _numbers_in(hot: Node, dim: int) -> Node | None:
    """The integers of which it is a one-hot code along that dimension."""
    is_code = name_of(hot) == "one_hot" or (
        name_of(hot) == "eq"
        and getattr(hot.args[1], "target", None) is torch.ops.aten.arange.default
    )
    return operand(hot) if is_code and dim == len(result_of(hot).shape) - 1 else None


def identity(node: Node) -> Hashable:
    """Equal for nodes with the same elements: a loop may spell `indices[:, j] == e` many times."""
    node = beneath(node)
    if name_of(node) not in ("select", "eq", "any") or node.kwargs:
        return node
    source, *rest = node.args
    assert isinstance(source, Node)
    shape = name_of(node) != "eq" and tuple(map(spelling, result_of(source).shape))
    return (
        node.target,
        identity(source),
        shape,
        *(literal(x) or x if isinstance(x, Node) else repr(x) for x in rest),
    )


def _compares(node: Node, name: str, number: int) -> bool:
    """Counts or flags with a number; a comparison of experts' numbers makes a mask."""
    if name_of(node) != name or type(node.args[1]) is not int or node.args[1] != number:
        return False
    inner = beneath(operand(node), "cast")
    inner = (
        operand(operand(inner)) if is_item(inner) and name_of(operand(inner)) == "unbind" else inner
    )
    inner = beneath(inner, "select", "permute", "cast")
    return name != "eq" or name_of(inner) in (*_REDUCTIONS, "one_hot")


def _keeps_zeros(node: Node) -> bool:
    comparisons = ("gt", 0), ("greater", 0), ("ne", 0), ("ge", 1)
    return name_of(node) in ("cast", "detach") or any(_compares(node, *c) for c in comparisons)
