"""Finds what TensorParallel can shard, by carrying layouts backwards through the graph.

A *region* starts at a matmul with a weight, taken as row-parallel, or at a cross-entropy. It
closes if every path back from there ends at a column-parallel matmul or at a value that is cheap
to have whole, and no op outside reads a value inside. It may have further, smaller ends: the first
matrix of the last layer's adapter, and the sums of a norm that spans the ranks.
"""

from __future__ import annotations

import heapq
from collections.abc import Collection
from dataclasses import dataclass, field

from torch.fx import Node

from stepgraph.ir import (
    Body,
    Kind,
    Shard,
    ancestors,
    arguments,
    descendants,
    describe,
    is_bind,
    is_float,
    is_item,
    items,
    op_name,
    operand,
    reachable,
    round_up,
    uncast,
)
from stepgraph.passes._fusion.dense_layers import SPLITS

from .layout_rules import needs_of
from .layouts import Blocked, Needs, Partitioner, shape_of

_MOST_RANKS = 64  # among which to look for sizes that would divide
_BOTTLENECK = 4  # a projection that widens this much, as a low-rank adapter's does, ends no region
_ALIGNMENT, _ALIGNED_FROM = 8, 512  # half-precision matmuls are slow at other sizes


@dataclass(frozen=True)
class Projection:
    """A matmul of an activation with a weight."""

    x: Node
    weight: Node
    bias: Node | None
    input_dim: int  # of the weight
    inputs: int
    outputs: int


@dataclass
class Region:
    end: Node  # its result is whole
    needs: dict[Node, Needs]  # of `end`, and of each op that computes a part
    layouts: dict[Node, Shard] = field(default_factory=dict)
    columns: list[Node] = field(default_factory=list)
    adapters: list[Node] = field(default_factory=list)  # row-parallel, like `end`


@dataclass(frozen=True)
class Indivisible:
    """A region that closes on other numbers of ranks."""

    end: Node
    why: Blocked
    sizes: list[int]


class Plan:
    """Ops in `needs` run on parts. Those in `layouts` give a part, and the others a whole.

    The `excluded` ops are left as they are.
    """

    def __init__(self, body: Body, ranks: int, excluded: Collection[Node]) -> None:
        self.partitioner = Partitioner(body.inference, ranks)
        self.layouts: dict[Node, Shard] = {}
        self.needs: dict[Node, Needs] = {}
        self.regions: list[Region] = []
        self.lookups: list[Node] = []
        self.heads: list[Node] = []
        self.losses: list[Node] = []
        self.blocked: dict[Node, Blocked] = {}  # why each projection or loss ends no region
        self.indivisible: list[Indivisible] = []
        self._body, self._excluded = body, excluded
        self._nodes = list(body.graph.nodes)
        self._position = {node: index for index, node in enumerate(self._nodes)}
        placeholders = body.placeholders()
        self._fed = descendants(n for name, n in placeholders.items() if name in body.feeds)
        self._stored = {n: p for name, n in placeholders.items() if (p := self._parameter(name))}
        self._learned = descendants(self._stored)
        self.projections = {n: found for n in self._nodes if (found := self._projection(n))}
        self._costly = descendants(self.projections)

        tables = self._find_lookups()
        self._find_regions(tables)
        self._find_heads(tables)
        self._cut_early()

    def parameters_of(self, weight: Node) -> list[str]:
        """The parameters that a value is made from."""
        return sorted({self._stored[n] for n in ancestors([weight]) if n in self._stored})

    def _parameter(self, name: str) -> str | None:
        variable = self._body.variables.get(name)
        if variable and variable.kind is Kind.COPY and variable.source:
            return self._parameter(variable.source)
        return name if variable and variable.kind is Kind.PARAMETER else None

    def _is_weight(self, node: Node) -> bool:
        shape = shape_of(node)
        is_matrix = len(shape) == 2 and all(isinstance(size, int) for size in shape)
        return is_matrix and node in self._learned and node not in self._fed

    def _projection(self, node: Node) -> Projection | None:
        name = op_name(node.target) if node.op == "call_function" else ""
        if name not in ("linear", "addmm", "mm", "matmul"):
            return None
        given = list(arguments(node).values())
        if name == "addmm":
            bias, x, weight, *factors = given
            if factors != [1, 1]:
                return None
        else:
            x, weight, bias = (*given, None)[:3]
        if not self._is_weight(weight) or self._is_weight(x):
            return None
        input_dim = int(name == "linear")
        sizes = weight.meta["type"].shape
        return Projection(x, weight, bias, input_dim, sizes[input_dim], sizes[1 - input_dim])

    def _is_free(self, node: Node) -> bool:
        return node not in self.needs and node not in self._excluded

    def _block(self, length: int) -> int:
        """How much of a vocabulary a rank holds, padding included."""
        share = -(-length // self.partitioner.ranks)
        return round_up(share, _ALIGNMENT) if share >= _ALIGNED_FROM else share

    def _find_lookups(self) -> dict[str, int]:
        """Shard the vocabularies, and return the length of each by its parameter.

        Tables of positions and token types are not worth an all-reduce.
        """
        shapes = {}
        for node in self._nodes:
            if node.op == "call_function" and op_name(node.target) == "embedding":
                given = arguments(node)
                plain = not (given["scale_grad_by_freq"] or given["sparse"])
                if plain and self._is_weight(given["weight"]) and given["indices"] in self._fed:
                    shapes[node] = given["weight"].meta["type"].shape
        longest = max((rows for rows, _ in shapes.values()), default=0)
        tables: dict[str, int] = {}
        for node, (rows, width) in shapes.items():
            if self._is_free(node) and rows >= max(min(width, longest), self.partitioner.ranks):
                weight, indices = arguments(node)["weight"], arguments(node)["indices"]
                self.needs[node] = {weight: Shard(0, self._block(rows)), indices: None}
                self.lookups.append(node)
                tables |= dict.fromkeys(self.parameters_of(weight), rows)
        return tables

    def _is_tied(self, node: Node, tables: Collection[str]) -> bool:
        return any(name in tables for name in self.parameters_of(self.projections[node].weight))

    def _find_regions(self, tables: Collection[str]) -> None:
        # An adapter's two matrices would make a region of their own, and so block their layer's.
        ordered = sorted(self.projections.items(), key=lambda p: uncast(p[1].x) in self.projections)
        for node, projection in ordered:
            if not self._is_free(node) or self._is_tied(node, tables):
                continue
            try:
                region = self._ending_at(node, self.partitioner)
            except Blocked as why:
                self.blocked[node] = why
                sizes = range(2, min(projection.inputs, _MOST_RANKS) + 1) if why.uneven else ()
                if fitting := [size for size in sizes if self._closes(node, size)]:
                    self.indivisible.append(Indivisible(node, why, fitting))
                continue
            self._claim(region)
            self.regions.append(region)

    def _closes(self, row: Node, ranks: int) -> bool:
        try:
            self._ending_at(row, Partitioner(self._body.inference, ranks))
        except Blocked:
            return False
        return True

    def _ending_at(self, row: Node, partitioner: Partitioner) -> Region:
        projection = self.projections[row]
        if projection.inputs * _BOTTLENECK <= projection.outputs:
            raise Blocked(row, "has too few inputs to be worth an all-reduce")
        if projection.inputs % partitioner.ranks:
            reason = (
                f"cannot share its {projection.inputs} inputs out among {partitioner.ranks} ranks"
            )
            raise Blocked(row, reason, uneven=True)
        block = projection.inputs // partitioner.ranks
        needs: Needs = {
            projection.x: Shard(len(shape_of(projection.x)) - 1, block),
            projection.weight: Shard(projection.input_dim, block),
        }
        return self._grown(Region(row, {row: needs}), partitioner, closed=True)

    def _grown(self, region: Region, partitioner: Partitioner, *, closed: bool) -> Region:
        """Visit readers before what they read. If `closed`, only outputs may read from outside."""
        pending: list[int] = []

        def ask(needs: Needs) -> None:
            for source, layout in needs.items():
                if layout and source in self._costly:
                    heapq.heappush(pending, -self._position[source])

        ask(region.needs[region.end])
        while pending:
            node = self._nodes[-heapq.heappop(pending)]
            if node in region.layouts:
                continue
            if not self._is_free(node):
                why = "is in another region" if node in self.needs else "is in a skipped module"
                raise Blocked(node, why)
            layout = region.layouts[node] = self._agreed(node, region, partitioner, closed)
            region.needs[node] = needs_of(node, layout, partitioner)
            if node in self.projections and layout.dim == len(shape_of(node)) - 1:
                region.columns.append(node)
            ask(region.needs[node])
        if not region.columns:
            raise Blocked(region.end, "is in no region that closes")
        return region

    def _agreed(self, node: Node, region: Region, partitioner: Partitioner, closed: bool) -> Shard:
        wishes = {u: region.needs.get(u, {}).get(node) for u in node.users if not is_bind(u)}
        layouts = {layout for layout in wishes.values() if layout}
        if len(layouts) > 1:
            raise Blocked(node, "has readers that need it cut in different ways")
        (layout,) = layouts
        for user in (user for user, wish in wishes.items() if wish is None):
            if closed and self._ends_beside(user, node, layout, region, partitioner):
                continue
            if closed or isinstance(node.meta["type"], tuple):
                raise Blocked(user, f"needs the whole result of {describe(node)}")
        return layout

    def _ends_beside(
        self, node: Node, source: Node, layout: Shard, region: Region, partitioner: Partitioner
    ) -> bool:
        """Take in a reader of a part, if all its paths soon sum over the cut dimension."""
        if node in region.needs or not self._is_free(node):
            return region.needs.get(node, {}).get(source) == layout
        rank = len(shape_of(source))
        if projection := self.projections.get(node):
            weight = Shard(projection.input_dim, layout.block)
            region.needs[node] = {source: layout, projection.weight: weight}
            region.adapters.append(node)
            is_narrower = projection.outputs < self.projections[region.end].outputs
            return is_narrower and projection.x is source and layout.dim == rank - 1
        if op_name(node.target) in ("sum", "mean"):
            region.needs[node] = {source: layout}
            return layout.dim in [dim % rank for dim in arguments(node).get("dim") or ()]
        if shape_of(node) != shape_of(source):
            return False
        try:
            needs = region.needs[node] = needs_of(node, layout, partitioner)
        except Blocked:
            return False
        region.layouts[node] = layout
        parts = (other for other, cut in needs.items() if cut and other is not source)
        readers = (user for user in node.users if not is_bind(user))
        return (
            needs[source] == layout
            and self._costly.isdisjoint(parts)
            and any(readers)
            and all(
                is_bind(u) or self._ends_beside(u, node, layout, region, partitioner)
                for u in node.users
            )
        )

    def _claim(self, region: Region) -> None:
        self.layouts |= region.layouts
        self.needs |= region.needs

    def _find_heads(self, tables: dict[str, int]) -> None:
        """Cut the last projection onto a vocabulary, and keep its logits cut up to the loss."""
        inner = ancestors(projection.x for projection in self.projections.values())
        for node in self._nodes:
            is_loss = node.op == "call_function" and op_name(node.target) == "cross_entropy"
            if is_loss and self._is_free(node):
                self._try_loss(node, tables)
        for node, projection in self.projections.items():
            onto_words = self._is_free(node) and projection.outputs in tables.values()
            if onto_words and (node not in inner or self._is_tied(node, tables)):
                layout = Shard(len(shape_of(node)) - 1, self._block(projection.outputs))
                self.layouts[node], self.needs[node] = (
                    layout,
                    needs_of(node, layout, self.partitioner),
                )
                self.heads.append(node)

    def _try_loss(self, node: Node, tables: dict[str, int]) -> None:
        logits, target = arguments(node)["self"], arguments(node)["target"]
        dim = min(1, len(shape_of(logits)) - 1)
        classes = shape_of(logits)[dim]
        if not isinstance(classes, int) or classes < self.partitioner.ranks:
            return
        needs: Needs = {logits: Shard(dim, self._block(classes))}
        try:
            if is_float(target):
                raise Blocked(node, "has probabilities as its target")
            region = self._grown(Region(node, {node: needs}), self.partitioner, closed=False)
        except Blocked as why:
            if classes in tables.values():
                self.blocked[node] = why
            return
        widths = [self.projections[column].inputs for column in region.columns]
        if classes in tables.values() or classes >= max(widths):  # a few classes are not worth it
            self._claim(region)
            self.heads += region.columns
            self.losses.append(node)

    def _cut_early(self) -> None:
        """Where all readers of a whole value want the same part, compute or store only that part.

        This is how a layout reaches a parameter, through its casts, and a table of position biases
        that many layers share.
        """
        stored: dict[str, dict[Node, Shard | None]] = {}
        for node in reversed(self._nodes):
            if is_item(node):  # decided with the op's other results
                continue
            results = list(items(node).values()) or [node]
            wishes = {self.needs.get(user, {}).get(r) for r in results for user in r.users}
            layout = wishes.pop() if len(wishes) == 1 else None
            if node in self._learned and node not in self._fed and self._cut_in_sections(node):
                continue
            if node in self._stored:
                stored.setdefault(self._stored[node], {})[node] = layout
            elif layout and node.op != "placeholder" and self._is_free(node):
                try:
                    self.needs[node] = needs_of(node, layout, self.partitioner)
                except Blocked:
                    continue
                self.needs |= {item: {node: layout} for item in items(node).values()}
                self.layouts |= dict.fromkeys([node, *results], layout)
        assigned = self._body.assigned()
        for name, readers in stored.items():  # a parameter and its copies are cut alike
            cut = {node: layout for node, layout in readers.items() if layout}
            if len(set(readers.values())) == 1 and name not in assigned:
                self.layouts |= cut

    def _cut_in_sections(self, split: Node) -> bool:
        """Each piece of a weight is cut by itself. One that is needed whole is gathered."""
        if op_name(split.target) not in SPLITS or not self._is_free(split):
            return False
        dim, ranks = arguments(split)["dim"] % len(shape_of(split)), self.partitioner.ranks
        sizes = [piece.shape[dim] for piece in split.meta["type"]]
        cuts = {item: Shard(dim, sizes[i] // ranks) for i, item in items(split).items()}
        wishes = [(self.needs.get(u, {}).get(n), cut) for n, cut in cuts.items() for u in n.users]
        fit = all(wish in (None, cut) for wish, cut in wishes) and any(w for w, _ in wishes)
        if not fit or len(set(sizes)) == 1 or any(size % ranks or not size for size in sizes):
            return False
        layout = Shard(dim, sum(sizes) // ranks, sections=tuple(size // ranks for size in sizes))
        self.layouts |= {split: layout, **cuts}
        self.needs[split] = {operand(split): layout}
        self.needs |= {item: {split: layout} for item in cuts}
        return True

    def differentiable(self) -> set[Node]:
        """The values that a gradient could pass through."""
        feeds = (n for name, n in self._body.placeholders().items() if name in self._body.feeds)

        def carriers(node: Node) -> list[Node]:
            return [u for u in node.users if is_float(u) or isinstance(u.meta["type"], tuple)]

        return reachable(filter(is_float, [*self._stored, *feeds]), carriers)
