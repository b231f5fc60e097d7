from __future__ import annotations

import functools
import itertools
from collections import Counter
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.fx import Node

from stepgraph.ir import (
    Body,
    Draft,
    FlagCounter,
    Info,
    Op,
    Pass,
    Phase,
    Size,
    Table,
    ancestors,
    bucketed,
    descendants,
    describe,
    evaluate,
    is_bind,
    listing,
    op_name,
    tensor_type,
)
from stepgraph.passes._attention.scores import ScoreReader
from stepgraph.passes._calls import explaining_calls

from .demands import MASKING, Demands, Seen, TokenSet
from .liveness import Liveness
from .origins import Origins
from .packing import Packer
from .token_dims import labels_of

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "einsum")
_MOST_SIZES = 3  # each combination of their values needs a CUDA graph


@explaining_calls
@dataclass(frozen=True)
class SkipPadding(Pass):
    """Leave out the tokens that cannot affect what a run fetches or assigns, in all layers.

        live          = the tokens with a label, and those that attention lets them see
        tokens, slots = token_slots(live, capacity)
        h             = pack_tokens(h, ...)     # [batch, length, width] to [1, capacity, width]

    The executor counts the live tokens in each run's feeds, and rounds the capacity up from that.
    A run that fetches a value of every token, such as the logits, computes them all. The pass
    leaves a program alone if its example is not padded and no feed has a say in a mask.

    Example:
        >>> words = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50))
        >>> ids = torch.randint(50, (4, 64))
        >>> padded = {"x": ids, "label": ids.masked_fill(torch.arange(64) >= 20, -100)}
        >>> text = sg.export(words, padded, fn=lambda m, x, label: F.cross_entropy(m(x).mT, label))
        >>> text.apply(P.SkipPadding()).op_counts()["token_slots"]
        1
    """

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        if draft.table(Table.SIZES):  # it has been applied before
            return
        demands, liveness = _demands_of(draft), Liveness(draft)
        products = Counter(demands.of[n].tokens.root for n in demands.tokenwise if _is_product(n))
        sized: dict[TokenSet, tuple[Size, Node]] = {}
        unpadded = False
        for tokens, count in products.most_common():
            with draft.emitting(Info()):
                live = liveness.of(tokens)
            if not live or not demands.origins[live].fed or len(sized) == _MOST_SIZES:
                continue
            limit = evaluate(tensor_type(live).shape[0], draft.body.dims)
            capacity = round(limit * _share_in_example(draft.body, live))
            if capacity == limit and not _has_fed_mask(demands, tokens):
                unpadded = True
                continue
            names = (f"tokens{n if n > 1 else ''}" for n in itertools.count(1))
            name = next(n for n in names if n not in draft.body.dims)
            draft.body.dims[name], draft.table(Table.SIZES)[name] = max(capacity, 2), live
            sized[tokens] = Size(name), live
            draft.note(f"{count} products compute {capacity} of the example's {limit} tokens")
        if sized:
            Packer(draft, demands, sized).rewrite()
        elif unpadded:
            draft.note("the example has no tokens to skip, and no feed is sure to hide a key")
        if products and (mixing := _costly(demands)):
            draft.note(f"all tokens are computed before {listing(map(describe, mixing), 3)}")
        draft.prune()


def _demands_of(draft: Draft) -> Demands:
    """Those of the loss, the checks and the assignments; without a loss, of all outputs too.

    An output that masks its tokens itself, as a metric does, joins them if that costs nothing.
    """
    of = functools.partial(Demands, draft, origins=Origins(draft.body), scores=ScoreReader(draft))
    outputs = draft.body.binds(Table.OUTPUTS)
    others = [node for name, node in outputs.items() if name != "loss" and "loss" in outputs]
    roots = [node for node in draft.step.nodes if is_bind(node) and node not in others]
    demands = of(roots)
    for output in others if demands.tokenwise else ():
        own = ancestors([output]) - demands.needed
        if any(op_name(node.target) in MASKING or labels_of(node) for node in own):
            wider = of([*roots, output])
            if wider.tokenwise.keys() >= demands.tokenwise.keys() and wider.picks == demands.picks:
                roots, demands = [*roots, output], wider
    return demands


def _is_product(node: Node) -> bool:
    op = node.target
    return bool(op.flops) if isinstance(op, Op) else op_name(op) in _PRODUCTS


def _has_fed_mask(demands: Demands, tokens: TokenSet) -> bool:
    masks = (x for s in tokens.sources if isinstance(s, Seen) for x in (s.mask, s.labels))
    return any(demands.origins[x].fed for x in masks if x)


def _share_in_example(body: Body, live: Node) -> float:
    """Of the tokens that get slots. It is 1 if the program lacks a value for telling."""
    counter, dims = FlagCounter({"": live}), dict(body.dims)
    for name, x in body.example.items():  # an example of one row is traced as one of two
        dims |= {str(dim): n for dim, n in zip(body.feeds[name].shape, x.shape, strict=True)}
    values = {
        n: body.example.get(n) if n in body.feeds else body.initial_value(n) for n in counter.inputs
    }
    if len(found := {n: x for n, x in values.items() if x is not None}) < len(values):
        return 1
    limit: int = evaluate(tensor_type(live).shape[0], dims)
    count = int(counter.counts(found.__getitem__, dims, torch.device("cpu")))
    return bucketed(count, limit) / max(limit, 1)


def _costly(demands: Demands) -> list[Node]:
    """The blockers that have a product of tokens before them."""
    products = (n for n in ancestors(demands.blockers) if _is_product(n) and n not in demands.of)
    later = descendants(n for n in products if demands.origins[n].fed)
    return [node for node in demands.blockers if node in later]
