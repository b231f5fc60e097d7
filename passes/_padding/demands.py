"""Walks back from a program's results, and finds the values of which only some tokens matter.

Such a demand starts at ignored labels, at a product with a mask, and where positions are picked
out. It passes through the ops that treat each token by itself, and through attention. Any other
op needs the whole of its inputs.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from stepgraph.ir import (
    Draft,
    Pattern,
    ancestors,
    arguments,
    is_float,
    is_item,
    item_index,
    op_name,
    operand,
)
from stepgraph.ops import FORBIDDING
from stepgraph.passes._attention.fuse_attention import of_sdpa
from stepgraph.passes._attention.scores import ScoreReader
from stepgraph.passes._parallel.layouts import Partitioner, shape_of

from .origins import Origins
from .token_dims import Reading, TokenDims, labels_of, readings, varying

_FUSED = ("fused_attention", "packed_attention")
_ATTENTIONS = (*_FUSED, "scaled_dot_product_attention", "sharded_attention")
_HEADS = ("packed", "query", "key", "value")
_PICKS = ("select", "index")
# By op and position of x: the position of the mask, and its value where x has no effect.
_MASKS = {
    **{(name, at): (1 - at, 0) for name in ("mul", "__and__", "logical_and") for at in (0, 1)},
    ("where", 1): (0, 0),
    ("where", 2): (0, 1),
    ("masked_fill", 0): (1, 1),
}
MASKING = frozenset(name for name, _ in _MASKS)
_COUNT = Pattern(
    "scatter_add",
    dim=0,
    index=Pattern("reshape").named("index"),
    src=Pattern("repeat_interleave", Pattern.any("mask"), Pattern.any("times")),
)


class Differs(NamedTuple):
    """The tokens for which `node` does not hold `value`."""

    node: Node
    value: int


class Picked(NamedTuple):
    """The tokens that `node` takes from its operand: for those of its `result`, or for all."""

    node: Node
    dims: TokenDims
    result: Demand | None


class Seen(NamedTuple):
    """The keys that attention lets some `queries` see. The mask is as in fused_attention."""

    queries: TokenSet
    sizes: tuple[Any, Any, Any]  # batch, queries, keys
    batch_first: bool
    is_causal: bool = False
    mask: Node | None = None
    ranges: Node | None = None
    labels: Node | None = None
    finite_fill: bool = False  # a query that may see no key then sees them all


Source = Differs | Picked | Seen


@dataclass(eq=False)
class TokenSet:
    """Tokens that are numbered alike in many values. The live ones are those of any source."""

    sources: list[Source] = field(default_factory=list)
    merged: TokenSet | None = None

    @property
    def root(self) -> TokenSet:
        """The set that this one has become a part of."""
        found = self
        while found.merged:
            found = found.merged
        return found

    def absorb(self, other: TokenSet) -> None:
        own, other = self.root, other.root
        if own is not other:
            own.sources += other.sources
            other.merged = own


class Demand(NamedTuple):
    tokens: TokenSet
    dims: TokenDims


class Demands:
    """What the `roots` need of each value before them."""

    def __init__(
        self, draft: Draft, roots: Collection[Node], origins: Origins, scores: ScoreReader
    ) -> None:
        self.origins, self._scores = origins, scores
        self._partitioner = Partitioner(draft.body.inference, 1)
        self.needed = ancestors(roots)
        self._whole, self._asked = set(roots), dict[Node, dict[TokenDims, TokenSet]]()
        # The ops whose results need to be right only for live tokens.
        self.of: dict[Node, Demand] = {}
        # Those among them that can work on packed tokens, with how they read their inputs.
        self.tokenwise: dict[Node, dict[Node, Reading]] = {}
        # The attentions among them, with the tokens of their keys, and why those are needed.
        self.keys: dict[Node, tuple[TokenSet, Seen]] = {}
        # Losses, whose results are right as a whole all the same: other tokens' terms are zero.
        self.losses: set[Node] = set()
        # Ops that were asked for some tokens, and need all of their inputs for that.
        self.blockers: list[Node] = []
        self.picks: list[Node] = []
        for node in reversed([node for node in draft.step.nodes if node in self.needed]):
            if node.op != "placeholder" and not origins[node].given:
                asked = self._visit(node)
                self._whole.update(x for x in node.all_input_nodes if x not in asked)

    def _ask(self, node: Node, tokens: TokenSet, dims: TokenDims) -> None:
        if not dims:
            self._whole.add(node)
        elif not self.origins[node].given:
            self._asked.setdefault(node, {}).setdefault(dims, tokens).absorb(tokens)

    def _demand(self, node: Node) -> Demand | None:
        asked = self._asked.get(node, {})
        if node in self._whole or len(asked) != 1:
            return None
        ((dims, tokens),) = asked.items()
        return Demand(tokens, dims)

    def _visit(self, node: Node) -> Collection[Node]:
        """Passes the node's demand on. Returns the inputs of which it needs only some tokens."""
        demand = self._demand(node) or self._of_loss(node)
        if is_item(node):
            if demand:
                self._ask(operand(node), *demand)
            return node.all_input_nodes if demand else ()
        if asked := self._through_mask(node, demand) or self._through_pick(node, demand):
            return asked
        if asked := self._through_count(node):
            return asked
        if demand and op_name(node.target) in _ATTENTIONS:
            asked = self._through_attention(node, demand)
        elif demand and (found := readings(node, demand.dims, self._partitioner)):
            self.tokenwise[node] = found
            asked = [source for source, reading in found.items() if not reading.broadcast]
            for source in asked:
                self._ask(source, demand.tokens, found[source].dims)
        else:
            asked = self._through_slice(node, demand)
        if demand and (asked or node in self.tokenwise):
            self.of[node] = demand
        elif demand:
            self.blockers.append(node)
        return asked

    def _of_loss(self, node: Node) -> Demand | None:
        is_first = is_item(node) and item_index(node) == 0
        labels = labels_of(operand(node) if is_first else node)
        if not labels or not self.origins[labels[0]].known or isinstance(node.meta["type"], tuple):
            return None
        if not (dims := varying(labels[0])):
            return None
        self.losses.add(node)
        return Demand(TokenSet([Differs(*labels)]), dims)

    def _through_mask(self, node: Node, demand: Demand | None) -> list[Node]:
        """`x * mask` and the like, where all but x is given."""
        name = op_name(node.target)
        active = [x for x in node.all_input_nodes if not self.origins[x].given]
        if name not in MASKING or len(active) != 1:
            return []
        (x,), given = active, list(arguments(node).values())
        if given.count(x) != 1 or shape_of(x) != shape_of(node):
            return []
        at, lost = _MASKS.get((name, given.index(x)), (None, 0))
        if at is None or not isinstance(mask := given[at], Node):
            return []
        while op_name(mask.target) == "expand" or (op_name(mask.target) == "cast" and not lost):
            mask = operand(mask)
        shift = len(shape_of(x)) - len(shape_of(mask))
        dims = tuple(dim + shift for dim in varying(mask))
        is_finer = {*dims} > {*(demand.dims if demand else ())}
        if not (is_finer and self.origins[mask].known and self.origins[mask].fed):
            return []
        self._ask(x, TokenSet([Differs(mask, lost)]), dims)
        return [x]

    def _through_count(self, node: Node) -> list[Node]:
        """A router's choices, flattened to be counted with a mask as their weights.

        A token that is left out still has a valid choice, and adds 0 there.
        """
        parts = len(node.users) == 1 and _COUNT.match(*node.users)
        if not parts or parts["index"] is not node:
            return []
        x, mask = operand(node), parts["mask"]
        fits = len(shape_of(mask)) == 1 and shape_of(x) == (*shape_of(mask), parts["times"])
        if not (fits and self.origins[mask].known and self.origins[mask].fed):
            return []
        self._ask(x, TokenSet([Differs(mask, 0)]), varying(mask))
        return [x]

    def _through_pick(self, node: Node, demand: Demand | None) -> list[Node]:
        """A pooled head's `x[:, 0]`, or `x[rows, last]`. Its result is then right in every row."""
        name = op_name(node.target)
        if name not in _PICKS or len(shape_of(x := operand(node))) != 3:
            return []
        given = arguments(node)
        if name == "select":
            fits = given["dim"] % 3 in varying(x, (0, 1))
        else:
            known = all(self.origins[index].known for index in node.all_input_nodes[1:])
            fits = known and len(given["indices"]) < 3
        if not fits or x in node.all_input_nodes[1:] or (demand and len(demand.dims) > 1):
            return []
        dims = varying(x, (0, 1))
        self.picks.append(node)
        self._ask(x, TokenSet([Picked(node, dims, None)]), dims)
        return [x]

    def _through_slice(self, node: Node, demand: Demand | None) -> list[Node]:
        """As in `logits[:, :-1]`. The tokens before it are numbered otherwise: another set."""
        if op_name(node.target) != "slice" or not demand:
            return []
        x = operand(node)
        self._ask(x, TokenSet([Picked(node, demand.dims, demand)]), demand.dims)
        return [x]

    def _through_attention(self, node: Node, demand: Demand) -> list[Node]:
        given, shape = arguments(node), shape_of(node)
        if len(shape) != 4 or {*demand.dims} != {*varying(node, (0, 2))}:
            return []
        order = (2, 0) if demand.dims == (2, 0) else (0, 2)
        if "packed" in given:
            query = key = value = given["packed"]
            order, keys = (min(order[0], 1), min(order[1], 1)), shape[2]
        else:
            query, key, value = (given[name] for name in ("query", "key", "value"))
            if {(len(shape_of(x)), shape_of(x)[0]) for x in (query, key, value)} != {(4, shape[0])}:
                return []
            keys = shape_of(key)[2]
        if op_name(node.target) not in _FUSED:
            if isinstance(attention := of_sdpa(node), str):
                return []
            operands = self._scores.operands(attention.changes, (*shape[:3], keys))
            given = {"is_causal": given["is_causal"]} | operands
        seen = Seen(demand.tokens, (shape[0], shape[2], keys), order[0] == 0, **self._mask(given))
        self._ask(query, demand.tokens, varying(query, order))
        tokens = TokenSet([seen])
        self.keys[node] = tokens, seen
        for x in (key, value):
            self._ask(x, tokens, varying(x, order))
        others = [x for name, x in arguments(node).items() if name not in _HEADS]
        return [x for x in (query, key, value) if x not in others]

    def _mask(self, given: dict[str, Any]) -> dict[str, Any]:
        """What of a call's mask is sure to leave keys without any weight."""
        parts = {name: given[name] for name in ("mask", "ranges", "labels") if given.get(name)}
        known = all(self.origins[x].known and not is_float(x) for x in parts.values())
        fill, bias = given.get("fill"), given.get("bias")
        if fill is None:
            return {"is_causal": given["is_causal"], **(parts if known else {})}
        # A bias that is fed or fixed may be one more mask, and as low as the fill.
        may_mask = bias and (self.origins[bias].fed or self.origins[bias].given)
        if not known or fill > FORBIDDING or may_mask:
            return {}
        return {"is_causal": given["is_causal"], "finite_fill": True, **parts}
