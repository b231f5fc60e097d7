"""Lines up the random ops of two programs, so that they differ only where the programs do.

A random op that has no partner, or a dropout whose partner has another probability, is left on in
every test. So a lost, added, redrawn or changed dropout shows as any other bug does.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass

import torch
from torch.fx import Node

from stepgraph._compat.overloads import OpOverload
from stepgraph._ir.body import Body, Table
from stepgraph._ir.builtin import cast, grad
from stepgraph._ir.nodes import (
    Info,
    annotate,
    describe,
    info,
    is_computation,
    is_item,
    items,
    tensor_type,
    value_type,
)
from stepgraph._ir.op import (
    Draws,
    Op,
    arguments,
    dropout_argument,
    is_random,
    op_name,
    set_argument,
)
from stepgraph._ir.ordering import reachable
from stepgraph._ir.sizes import Size, evaluate
from stepgraph._ir.types import TensorType
from stepgraph._ir.verifier import verified
from stepgraph._mixtures.regions import draws_of_experts, on_expert_ranks
from stepgraph._rewrite.draft import Draft

from .sites import shared_sites

aten = torch.ops.aten


@dataclass(frozen=True)
class Paired:
    """Two programs in which partners share a site, and no other two random ops do."""

    candidate: Body
    baseline: Body
    sites: frozenset[str]  # of the partners
    has_dropout: bool
    switched_off: list[str]  # partners that cannot be made to draw the same numbers


def pair_draws(candidate: Body, baseline: Body) -> Paired:
    if not (_random_nodes(candidate) or _random_nodes(baseline)):
        return Paired(candidate, baseline, frozenset(), False, [])
    drafts = Draft(candidate), Draft(baseline)
    for draft in drafts:
        draft.prune()
    away = _modules_of_moved_experts(candidate, baseline)
    away |= _modules_of_moved_experts(baseline, candidate)
    moved = [
        [n for n in _random_nodes(d.body) if info(n).module in away and dropout_argument(n)]
        for d in drafts
    ]
    for node in (*moved[0], *moved[1]):
        _switch_off(node)
    ours, theirs = (_with_own_sites(_random_nodes(draft.body)) for draft in drafts)
    pairs = _partners(ours, theirs, shared_sites(candidate, baseline))
    pairs = {n: p for n, p in pairs.items() if not _shares_numbers(n, candidate, p, baseline)}
    for node in ours:
        annotate(node, site=info(pairs[node]).site if node in pairs else f"{info(node).site} alone")
    unlike = [
        (node, partner)
        for node, partner in pairs.items()
        if _manner(node, candidate) != _manner(partner, baseline)
        or info(node).module in away
        or _is_packed(node, candidate)
    ]
    switched_off = [describe(node) for node in (*moved[1], *(partner for _, partner in unlike))]
    sites = frozenset(info(node).site for node in pairs)
    has_dropout = any(map(dropout_argument, pairs))
    for pair in unlike:
        for draft, node in zip(drafts, pair, strict=True):
            if not _switch_off(node):
                with draft.before(node):
                    _stand_in(draft, node, _filled(draft, tensor_type(node), 0.5))
    candidate, baseline = (verified(draft.body) for draft in drafts)
    return Paired(candidate, baseline, sites, has_dropout, switched_off)


def without_randomness(body: Body, sites: Collection[str]) -> tuple[Body, dict[str, Node]]:
    """Dropout is off, and other draws are feeds: kernels and dtypes each draw in their own way.

    Also returns the node that each new feed stands for.
    """
    if not sites:
        return body, {}
    draft, draws = Draft(body), {}
    for original, node in zip(_random_nodes(body), _random_nodes(draft.body), strict=True):
        if info(node).site in sites and not _switch_off(node):
            feed = f"@draw {info(node).site}"
            draws[feed] = original
            with draft.emitting(Info()):
                _stand_in(draft, node, draft.add_feed(feed, tensor_type(node)))
    draft.prune()
    return verified(draft.body), draws


def _random_nodes(body: Body) -> list[Node]:
    ops = filter(is_computation, body.graph.nodes)
    return [node for node in ops if is_random(node) and not _draws(node).replayed]


def _modules_of_moved_experts(body: Body, other: Body) -> set[str]:
    """Their ops draw for other tokens than in the other program: for those of other ranks too, or
    for all experts at once."""
    inside = on_expert_ranks(body)
    inside |= {n for node in inside for n in node.all_input_nodes if _draws(n).shape}
    sites = {info(node).site for node in other.graph.nodes}
    inside |= {node for node in draws_of_experts(body) if info(node).site not in sites}
    return {module for node in inside for module in info(node).modules}


def _replays(dropout: Node) -> list[Node]:
    """The ops of Recompute's that apply this dropout's mask again."""
    masks = [items(dropout)[1]] if 1 in items(dropout) else []
    kept = reachable(
        masks, lambda node: (u for u in node.users if value_type(u) == value_type(node))
    )
    return [user for mask in kept for user in mask.users if _draws(user).replayed]


def _with_own_sites(nodes: list[Node]) -> list[Node]:
    """A copy of a random op has the original's site, yet draws other numbers."""
    seen: Counter[str] = Counter()
    for node in nodes:
        site = info(node).site
        annotate(node, site=f"{site} again {seen[site]}" if seen[site] else site)
        seen[site] += 1
    return nodes


def _partners(
    ours: list[Node], theirs: list[Node], is_shared: Callable[[str], bool]
) -> dict[Node, Node]:
    """By site; then, for ops that a pass made anew, in order."""
    by_site = {(info(n).site, _promise(n)): n for n in theirs if is_shared(info(n).site)}
    pairs = {n: by_site[key] for n in ours if (key := (info(n).site, _promise(n))) in by_site}
    taken = set(pairs.values())
    waiting: dict[Hashable, list[Node]] = {}
    for node in reversed(theirs):
        if node not in taken:
            waiting.setdefault(_promise(node), []).append(node)
    for node in ours:
        if node not in pairs and waiting.get(_promise(node)):
            pairs[node] = waiting[_promise(node)].pop()
    return pairs


def _promise(node: Node) -> Hashable:
    """What a rewrite must keep of a random op."""
    name = dropout_argument(node)
    return float(arguments(node)[name]) if name else op_name(node.target).removesuffix("_like")


def _shares_numbers(node: Node, body: Body, partner: Node, partners_body: Body) -> bool:
    """Whether it draws fewer numbers than its partner, and broadcasts them to make up for that."""
    (op, count), (partners_op, partners_count) = (
        _manner(node, body),
        _manner(partner, partners_body),
    )
    if op != partners_op or count >= partners_count:
        return False

    def elementwise_readers(of: Node) -> list[Node]:
        same_size = of is node or _count(of, body) == count
        return [user for user in of.users if same_size and _is_elementwise(user)]

    return any(_count(n, body) > count for n in reachable([node], elementwise_readers) - {node})


def _is_elementwise(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return torch.Tag.pointwise in node.target.tags or bool(node.target.is_view)
    return is_item(node) or node.target is cast


def _count(node: Node, body: Body) -> int:
    """The elements in its first result."""
    result = value_type(node)
    first = result[0] if isinstance(result, tuple) else result
    return math.prod(first.shape_at(body.dims)) if first else 0


def _is_packed(node: Node, body: Body) -> bool:
    """Whether it draws for the tokens that SkipPadding keeps, which differ from batch to batch."""
    sizes = (size for x in node.all_input_nodes for size in tensor_type(x).shape)
    return any(isinstance(s, Size) and s.names & body.binds(Table.SIZES).keys() for s in sizes)


def _manner(node: Node, body: Body) -> tuple[str, int]:
    """Ops of one manner draw the same numbers from one seed."""
    like, shape, _ = _draws(node)
    if shape:
        return like, math.prod(evaluate(size, body.dims) for size in arguments(node)[shape])
    return like, _count(node, body)


def _draws(node: Node) -> Draws:
    own = Draws(op_name(node.target).removesuffix("_like"))
    return (isinstance(node.target, Op) and node.target.draws) or own


def _switch_off(node: Node) -> bool:
    """Make it draw nothing, if it has a switch for that."""
    if name := dropout_argument(node):
        set_argument(node, name, 0.0)
        for replay in _replays(node):
            set_argument(replay, "p", 0.0)
        return True
    switch = next((name for name in ("train", "training") if name in arguments(node)), None)
    if switch:
        set_argument(node, switch, False)
    return bool(switch) or not isinstance(value_type(node), TensorType)


def _stand_in(draft: Draft, node: Node, value: Node) -> None:
    """Put `value` in the place of a random op. Nothing flows back through a draw."""
    for backward in [u for u in node.users if u.target is grad and u.args[0] is node]:
        for item in items(backward).values():
            with draft.before(item):
                item.replace_all_uses_with(_filled(draft, tensor_type(item), 0))
            draft.step.erase_node(item)
        draft.step.erase_node(backward)
    node.replace_all_uses_with(value)
    draft.step.erase_node(node)


def _filled(draft: Draft, type: TensorType, value: float) -> Node:
    return draft.emit(aten.full.default, list(type.shape), value, dtype=type.dtype)
