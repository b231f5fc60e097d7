"""The backward for `weight="auto"`: each mean in the loss is weighted by what it counts.

With one count, a run's whole gradient is weighted later, for free, as it is merged or reduced.
With several, each mean's own gradient is weighted where it starts, by this rank's share of its
count. That cannot serve a merge, whose totals are known only when it ends: there each further mean
gets a backward of its own, and its part of each gradient is added up apart.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from stepgraph.ir import (
    DATA,
    EXPERT,
    WEIGHT,
    Draft,
    Role,
    Table,
    annotate,
    describe,
    listing,
)
from stepgraph.ops import all_reduce, scale, sum_over_ranks, zero_if_weightless

from .counts import Counts
from .gradient_paths import gradient_paths, results
from .means import Edge, find_terms
from .reverse_mode import accumulate, computed_again, differentiate

aten = torch.ops.aten


def count_signal(mean: int) -> str:
    """The signal that holds the count of a mean, averaged over the data ranks."""
    return f"count{mean}"


def part_name(parameter: str, mean: int) -> str:
    """The variable in which a merge adds up the part of a gradient that is one mean's."""
    return f"{parameter}@mean{mean}"


def differentiate_means(
    draft: Draft, starts: set[Node], loss: Node, seed: Node, *, apart: bool
) -> list[dict[Node, Node]]:
    """The gradients that each backward gives. There is one, unless the means are kept `apart`."""
    paths, counts = gradient_paths(draft, starts, [loss]), Counts(draft)
    active = {r for n in paths for r, to in zip(results(n), paths[n], strict=True) if r and to}
    shares: dict[Edge, Node] = {}
    with draft.emitting(Role.BACKWARD):
        terms = find_terms(draft, counts, loss, active | starts)
        means = terms.means if any(counts.key(mean.count) for mean in terms.means) else []
        weights = [annotate(counts.emit(mean.count), name="@count") for mean in means]
        # An expert's gradient is summed over ranks within the backward, as a shared statistic's
        # is: too soon to weight later.
        is_summed = EXPERT in draft.body.axes or any(n.target is sum_over_ranks for n in paths)
        if len(means) == 1 and not is_summed:
            draft.table(Table.SIGNALS)[WEIGHT] = weights.pop()
        for index, weight in enumerate(weights):
            average = draft.emit(all_reduce, weight, DATA, True)
            share = draft.emit(aten.div.Tensor, weight, average)
            draft.table(Table.SIGNALS)[count_signal(index)] = average
            shares |= dict.fromkeys(means[index].edges, annotate(share, name="@share"))
    later = [dict[Node, Node]() for _ in means[1:]] if apart else []
    seeds_of = {e: seeds for seeds, mean in zip(later, means[1:], strict=False) for e in mean.edges}

    def weighted(edge: Edge, gradient: Node) -> Node | None:
        if edge in terms.divisors:
            divisor = draft.emit(aten.reshape.default, terms.divisors[edge], [])
            gradient = draft.emit(zero_if_weightless, gradient, divisor)
        if edge in shares:
            gradient = draft.emit(scale, gradient, shares[edge])
        if edge not in seeds_of:
            return gradient
        accumulate(draft, seeds_of[edge], edge[1], gradient)
        return None

    with draft.emitting(Role.BACKWARD):
        first = weighted((None, loss), seed)
    assert first
    found = [differentiate(draft, starts, {loss: first}, weighted)]
    for index, seeds in enumerate(later, 1):
        copies = computed_again(draft, starts, seeds, f"mean{index}")
        found.append(differentiate(draft, starts, {copies[n]: g for n, g in seeds.items()}))

    if later:
        draft.note(
            f"the loss has means over {len(means)} counts, and merging them exactly takes a "
            "forward and a backward for each; weight= naming one count takes one"
        )
    elif means:
        draft.note("runs and ranks are weighted by what the loss counts")
    if terms.others:
        others = listing(dict.fromkeys(map(describe, terms.others)), 3)
        draft.note(f"{others} depends on a whole batch, so runs and ranks only approximate one")
    return found
