"""Mixtures whose rows are the choices: sorted by expert, for `grouped_matmul` or for a loop over
their runs, or each multiplied by a copy of its expert's matrix."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Node

from stepgraph._ops.experts import expert_linear, grouped_matmul, sum_choices
from stepgraph.ir import (
    Dim,
    TensorType,
    arguments,
    describe,
    is_float,
    is_item,
    item_index,
    operand,
    reachable,
    tensor_type,
    value_type,
)

from .masks import are_distinct
from .plans import Key, Step, same_as
from .rows import Rows
from .values import (
    RESHAPES,
    Unrecognized,
    Values,
    beneath,
    cut_of,
    dims_of,
    fill_of,
    fixed,
    name_of,
    shape_of,
    top_k_of,
)

aten = torch.ops.aten
# The orders of rows: token by token, or expert by expert.
NATURAL, SORTED = "", "sorted"
# What a vector of integers says of each row. A ROW is a choice's place in the sorted order.
TOKEN, CHOICE, ROW, EXPERT, CLAMPED = "token", "choice", "row", "expert", "clamped expert"


def grouped_layers(values: Values) -> Iterator[tuple[Node, _Grouped]]:
    """The matmuls that share their experts' numbers make up a layer. Gives each with its first."""
    layers: dict[int, list[tuple[Node, Node, int]]] = {}
    for node in values.draft.step.nodes:
        if found := _experts_of(node):
            layers.setdefault(values.number(found[0]), []).append((node, *found))
    for (first, ids, experts), *others in layers.values():
        yield first, _Grouped(values, ids, experts, [first, *(node for node, *_ in others)])


def _experts_of(node: Node) -> tuple[Node, int] | None:
    """For a matmul of experts: each choice's expert, and how many experts there are."""
    if node.target in (grouped_matmul, expert_linear):
        is_loop = node.target is expert_linear
        ends = _ends_of_runs(operand(node, 1)) if is_loop else operand(node, 2)
        experts = shape_of(operand(node, 1 + is_loop))[0]
        ids = ends and shape_of(ends) == (experts,) and _counted(ends, fixed(experts))
        return (ids, fixed(experts)) if ids else None
    for side in (0, 1) if name_of(node) in ("bmm", "matmul") and len(shape_of(node)) == 3 else ():
        table, ids = _gathered(operand(node, side)) or (None, None)
        if table and ids and len(shape_of(table)) == 3:
            experts = shape_of(table)[0]
            if isinstance(experts, int) and _is_in_range(ids, experts):
                return _plain(ids), experts
    return None


def _ends_of_runs(numbers: Node) -> Node | None:
    """Where the runs end, if these number the run that each row lies in, as export's do."""
    total = _plain(numbers)
    if name_of(total) != "sum" or name_of(passed := operand(total)) != "ge":
        return None
    ends = passed.args[1]
    is_column = dims_of(total) == [1] and shape_of(operand(passed))[1:] == (1,)
    is_counted = is_column and (_range_of(beneath(operand(passed))) or (1,))[0] == 0
    return ends if is_counted and isinstance(ends, Node) and len(shape_of(ends)) == 1 else None


def _plain(node: Node) -> Node:
    """Integers, before the ops that leave them as they are."""
    node = beneath(node, "detach")
    while name_of(node) == "cast" and not is_float(inner := beneath(operand(node), "detach")):
        node = inner
    return node


def _sorted(node: Node, result: int) -> Node | None:
    """What was sorted, if these are the values (0) or the indices (1) of an ascending sort."""
    sort = operand(node) if is_item(node) and item_index(node) == result else node
    if name_of(sort) != ("argsort" if sort is node else "sort") or (sort is node and not result):
        return None
    is_plain = len(shape_of(node)) == 1 and not arguments(sort)["descending"]
    return _plain(operand(sort)) if is_plain else None


def _counted(ends: Node, experts: int) -> Node | None:
    """The numbers of which `ends` says how many are at most 0, 1 and so on."""
    ends = beneath(ends, "cast")
    if name_of(ends) == "searchsorted":
        given = arguments(ends)
        start = int(not given["right"] and given["side"] != "right")
        fits = _range_of(_plain(given["self"])) == (start, start + experts)
        return _sorted(_plain(given["sorted_sequence"]), 0) if fits else None
    counts = beneath(operand(ends), "cast") if name_of(ends) == "cumsum" else ends
    counts = _restacked(counts)
    name, given = name_of(counts), arguments(counts) if name_of(counts) else {}
    if name == "histc" and (given["bins"], given["min"]) == (experts, 0):
        ids = _plain(given["self"])
        # The last bin includes its upper edge.
        edges = (experts - 1, experts) if _is_in_range(ids, experts) else (experts - 1,)
        fits = given["max"] in edges
    elif name in ("scatter_add", "index_add"):
        ids, ones = _plain(given["index"]), given.get("src", given.get("source"))
        fits = (fill_of(given["self"]), fill_of(ones), given.get("alpha", 1)) == (0, 1, 1)
    elif name == "sum" and (coded := _coded(beneath(given["self"], "cast"))):
        ids, fits = _plain(coded), shape_of(given["self"])[-1] == experts
        fits &= dims_of(counts) == list(range(len(shape_of(given["self"])) - 1))
    else:
        return None
    return (_sorted(ids, 0) or ids) if fits and counts is not ends else None


def _restacked(vector: Node) -> Node:
    """The vector that it is, if it stacks all of another's entries, as after `tolist`."""
    entries = arguments(vector)["tensors"] if name_of(vector) == "stack" else []
    cuts = [cut_of(_plain(entry)) for entry in entries]
    if not (cuts and cuts[0] and shape_of(whole := cuts[0][0]) == shape_of(vector)):
        return vector
    is_same = cuts == [(whole, 0, index) for index in range(len(cuts))]
    return beneath(whole, "cast") if is_same else vector


def _coded(hot: Node) -> Node | None:
    """The numbers, if it has a one for each of them, in that column, and zeros elsewhere."""
    name, given = name_of(hot), arguments(hot) if name_of(hot) not in ("", "getitem") else {}
    if name == "eq" and isinstance(columns := given["other"], Node):
        is_code = _range_of(columns) == (0, shape_of(hot)[-1])
        return given["self"] if is_code and shape_of(given["self"])[-1:] == (1,) else None
    if name == "scatter" and (fill_of(given["self"]), given.get("value")) == (0, 1):
        ids, last = given["index"], len(shape_of(hot)) - 1
        is_whole = dims_of(hot) == [last] and shape_of(ids)[:-1] == shape_of(hot)[:-1]
        return ids if is_whole and are_distinct(ids) and "reduce" not in given else None
    return operand(hot) if name == "one_hot" else None


def _range_of(node: Node) -> tuple[Dim, Dim] | None:
    given = arguments(node) if name_of(node) == "arange" else None
    return (given.get("start", 0), given["end"]) if given and given.get("step", 1) == 1 else None


def _is_in_range(ids: Node, experts: int) -> bool:
    ids = _plain(ids)
    ids = _sorted(ids, 0) or ids
    if name_of(ids) == "clamp":
        return (arguments(ids)["min"], arguments(ids)["max"]) == (0, experts - 1)
    return (top_k_of(ids) or experts + 1) <= experts


def _one_index(index: Node) -> Node | None:
    """The vector that an index of `gather` or `scatter` repeats along its rows."""
    index = beneath(index) if len(shape_of(index)) == 1 else index
    if len(shape_of(index)) == 1:
        return index
    is_repeated = name_of(index) == "expand" and shape_of(operand(index))[1:] == (1,)
    return operand(index) if is_repeated else None


def _indexed(node: Node) -> Node | None:
    """The index of an op that reads or writes whole rows of its first operand."""
    given = arguments(node)
    if "indices" in given:
        indices = given["indices"]
        is_one = len(indices) == 1 and tensor_type(indices[0]).dtype != torch.bool
        return indices[0] if is_one and len(shape_of(indices[0])) == 1 else None
    whole = shape_of(given["index"])[1:] in ((), shape_of(operand(node))[1:])
    return _one_index(given["index"]) if dims_of(node) == [0] and whole else None


def _gathered(node: Node) -> tuple[Node, Node] | None:
    """x and i, if the node is x[i]."""
    index = _indexed(node) if name_of(node) in ("index", "index_select", "gather") else None
    return (operand(node), index) if index else None


def _scattered(node: Node, *, adds: bool) -> tuple[Node, Node] | None:
    """i and x, if the node sets the rows i of its first operand to x, or adds x to them."""
    names = ("index_add", "scatter_add") if adds else ("index_copy", "scatter")
    if name_of(node) not in (*names, "index_put"):
        return None
    given, index = arguments(node), _indexed(node)
    rows = given.get("values", given.get("source", given.get("src")))
    is_plain = given.get("accumulate", adds) == adds and given.get("alpha", 1) == 1
    if not (index and rows and is_plain and "reduce" not in given):
        return None
    return (index, rows) if shape_of(rows)[1:] == shape_of(node)[1:] else None


class _Grouped(Rows):
    def __init__(self, values: Values, ids: Node, experts: int, matmuls: list[Node]) -> None:
        super().__init__(values, shape_of(ids), 1, experts)
        self._ids, self._matmuls, self._order = ids, matmuls, list[Node]()
        self._inside: set[Node] = set()

    def rewrite(self) -> None:
        self._inside = reachable(self._matmuls, lambda n: () if self._summed(n) else self.later(n))
        ends = [node for node in self._inside if self._summed(node)]
        if len(ends) != 1:
            raise Unrecognized("its rows do not end in one sum over each token's choices")
        (end,) = ends
        root, self.k = self._summed(end) or (Key(()), 1)
        if self.plan(root) != 0 and not _is_in_range(self._ids, self.experts):
            raise Unrecognized("a choice may name no expert, and still add to its token")
        if root.order == SORTED and self._meaning(_indexed(end) or end, SORTED) != TOKEN:
            raise Unrecognized(f"{describe(end)} does not add each row to its own token")
        with self.draft.before(end):
            self.choices = self.draft.cast(
                self.values.reshaped(self._ids, [-1, self.k]), torch.int64
            )
            answers = self.build()
            if name_of(end) == "bmm":
                scores = self.values.reshaped(operand(end), [-1, self.k, 1])
                answers = self.emit(aten.mul.Tensor, answers, scores)
            total = self.total(self.draft.cast(answers, tensor_type(end).dtype))
            total = self.values.reshaped(total, shape_of(end))
            if root.order == SORTED and fill_of(operand(end)) != 0:
                total = self.emit(aten.add.Tensor, operand(end), total)
        self.replace(end, total)

    def _summed(self, node: Node) -> tuple[Key, int] | None:
        """The rows and k, if the node adds up each token's."""
        if added := _scattered(node, adds=True):
            tokens = self.values.count(shape_of(node)[:1])
            k = self.count[0] // max(tokens[0], 1)
            fits = self.count == tuple(k * size for size in tokens) and self.is_matrix(added[1])
            return (Key(added[1:], SORTED), k) if fits else None
        if (name := name_of(node)) not in ("sum", "bmm") or node in self._matmuls:
            return None
        rows = operand(node, name == "bmm")
        shape = shape_of(rows)
        if len(shape) < 3 or not self.is_matrix(rows) or not isinstance(shape[-2], int):
            return None
        sums = shape_of(node)[1] == 1 if name == "bmm" else dims_of(node) == [len(shape) - 2]
        return (Key((rows,), NATURAL), shape[-2]) if sums else None

    def _meaning(self, index: Node, order: str) -> str | None:
        """What these integers say of the row that each stands in."""
        node = _plain(index)
        name, given = name_of(node), arguments(node) if name_of(node) not in ("", "getitem") else {}
        if self.values.count(shape_of(node)) != self.count:
            return None
        if order == NATURAL and self.values.are_same([node, self._ids]):
            return EXPERT
        if order == SORTED and self._numbers_runs(node):
            return EXPERT
        for result, meaning in enumerate((EXPERT, CHOICE)):
            if (keys := _sorted(node, result)) and order == SORTED:
                if not self.values.are_same([keys, self._ids]):
                    return None
                self._order += [node] * result  # two sorts may order an expert's rows differently
                return meaning if not result or self.values.are_same(self._order) else None
        if (bounds := _range_of(node)) and bounds[0] == 0:
            return CHOICE if order == NATURAL else ROW
        if name == "floor_divide" or (name == "div" and given.get("rounding_mode")):
            is_choice = node.args[1] == self.k and self._meaning(operand(node), order) == CHOICE
            return TOKEN if is_choice else None
        if name == "clamp" and given["min"] in (None, 0) and given["max"] == self.experts - 1:
            return CLAMPED if self._meaning(operand(node), order) == EXPERT else None
        if (gathered := _gathered(node)) and self._meaning(gathered[1], order) == CHOICE:
            return self._meaning(gathered[0], NATURAL)
        if order == SORTED:
            return None
        if (numbers := self._repeated(node)) and (_range_of(_plain(numbers)) or (1,))[0] == 0:
            return TOKEN
        if keys := _sorted(node, 1):
            return ROW if self._meaning(keys, SORTED) == CHOICE else None
        if (put := _scattered(node, adds=False)) and self._meaning(put[0], SORTED) == CHOICE:
            return self._meaning(put[1], SORTED)
        return None

    def _numbers_runs(self, node: Node) -> bool:
        ids = (ends := _ends_of_runs(node)) and _counted(ends, self.experts)
        return bool(ids and self.values.are_same([ids, self._ids]))

    def _repeated(self, node: Node) -> Node | None:
        """The tokens' rows, if the node has each k times in a row."""
        name, shape = name_of(node), shape_of(node)
        if name == "repeat_interleave" and arguments(node)["repeats"] == self.k:
            is_along_rows = len(shape_of(operand(node))) == len(shape) and dims_of(node) == [0]
            return operand(node) if is_along_rows else None
        if (
            name not in ("expand", "repeat")
            or len(shape) < 2
            or len(shape_of(operand(node))) != len(shape)
        ):
            return None
        own, slot = (
            shape_of(operand(node)),
            len(shape) - 1 - self.is_matrix(node) * (len(shape) > 2),
        )
        fits = (*own[:slot], self.k, *own[slot + 1 :]) == shape and own[slot] == 1
        return operand(node) if fits else None

    def source(self, key: Key) -> Step | None:
        (node,), order = key
        if not isinstance(value_type(node), TensorType) or (width := self.width(node)) is None:
            return None
        if not is_float(node) and self._meaning(node, order) == EXPERT:
            return Step([], lambda: self.emit(aten.unsqueeze.default, self.choices, 2))
        if node in self._matmuls:
            return self._matmul(key)
        if node.target is sum_choices and order == SORTED and self._numbers_runs(operand(node, 1)):
            return Step([key.operand()], lambda x: x, lambda _: 0)
        if node.target is aten.masked_fill.Scalar and self._is_dropped(operand(node, 1), order):
            return Step([key.operand()], lambda x: x, lambda _: node.args[2])
        if gathered := _gathered(node):
            x, meaning = gathered[0], self._meaning(gathered[1], order)
            if meaning == TOKEN and self.values.count([shape_of(x)[0], self.k]) == self.count:
                return self.of_tokens(x, width)
            if meaning in (CHOICE, ROW) and self.width(x) == width:
                return same_as(Key((x,), NATURAL if meaning == CHOICE else SORTED))
            if meaning in (EXPERT, CLAMPED) and is_float(x) and shape_of(x)[0] == self.experts:
                return Step([], lambda: self.look_up(x))
        if order == SORTED:
            return None
        if (put := _scattered(node, adds=False)) and self._meaning(put[0], SORTED) == CHOICE:
            return same_as(Key(put[1:], SORTED))
        if node in self._inside or (
            name_of(node) in (*RESHAPES, "cast") and self.width(operand(node)) == width
        ):
            return None
        if tokens := self._repeated(node):
            return self.of_tokens(tokens, width)
        return Step([], lambda: self.values.reshaped(node, [-1, self.k, width]))

    def spread(self, key: Key, result: Node) -> Step:
        (node,), shape = key.nodes, shape_of(result)
        fits = shape[-2] == self.k and shape_of(node)[:-1] == (*shape[:-2], 1)
        if key.order == SORTED or not (fits and self.is_matrix(result)):
            return super().spread(key, result)
        return self.of_tokens(node, shape_of(node)[-1])

    def _is_dropped(self, mask: Node, order: str) -> bool:
        flags = beneath(mask)
        is_beyond = name_of(flags) == "ge" and bool(flags.args[1] == self.experts)
        return (
            is_beyond and self.width(mask) == 1 and self._meaning(operand(flags), order) == EXPERT
        )

    def _matmul(self, key: Key) -> Step:
        (node,), order = key
        if (node.target in (grouped_matmul, expert_linear)) != (order == SORTED):
            raise Unrecognized(f"{describe(node)} gets its rows in another order than its experts'")
        if node.target is grouped_matmul:
            return self.linear(key.operand(), lambda: operand(node, 1), lambda _: 0)
        if node.target is expert_linear:
            return self.linear(key.operand(), lambda: operand(node, 2), lambda _: 0, node.args[3])
        side = int(_gathered(operand(node)) is None)
        x, table = key.operand(1 - side), operand(operand(node, side))
        if len(shape := shape_of(x.nodes[0])) != 3 or shape[2 - side] != 1:
            raise Unrecognized(f"{describe(node)} has several rows for each choice")
        flip = [0, 1, 2] if side else [0, 2, 1]
        return self.linear(x, lambda: self.values.permuted(table, flip), lambda _: None)
