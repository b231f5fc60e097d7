from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from torch.fx import Node

from stepgraph.ir import (
    TENSOR,
    Body,
    Draft,
    Pass,
    Phase,
    StepgraphError,
    arguments,
    describe,
    info,
    listing,
    op_name,
)
from stepgraph.ops import on_expert_ranks
from stepgraph.passes._calls import explaining_calls
from stepgraph.passes._options import (
    Patterns,
    check_count,
    check_names,
    check_not_quantized,
    select_modules,
)

from .heads_apart import join_head_norms, part_projections
from .sharding_plan import Indivisible, Plan
from .sharding_rewrite import apply_plan

# What these have fused no longer shows where it could be cut.
_HIDING_PASSES = ("FuseLinears", "FuseAttention", "FuseCrossEntropy")


@explaining_calls
@dataclass(frozen=True)
class TensorParallel(Pass):
    """Shard attention, MLPs and the vocabulary over ranks that all get the same feeds.

    The regions are found in the graph, for any model. The program's history says what was sharded,
    and which op blocked the rest. An MLP becomes::

        h = gelu(linear(enter_region(x), w1, b1))     # w1, b1: cut by outputs
        y = leave_region(linear(h, w2), b2)           # w2: cut by inputs

    Args:
        size: The ranks in a tensor group. 1 changes nothing.
        skip: Patterns of modules to leave whole.

    Example:
        >>> forward.apply(P.TensorParallel(2)).op_counts()["leave_region"]
        1
    """

    size: int
    _: KW_ONLY
    skip: Patterns = ()

    phase: ClassVar[Phase] = Phase.FORWARD
    provides: ClassVar[str] = "a tensor axis"
    precedes: ClassVar[tuple[str, ...]] = ("Float8",)

    def __post_init__(self) -> None:
        check_count(self, "size")
        check_names(self, "skip")

    def rewrite(self, draft: Draft) -> None:
        body = draft.body
        skipped = select_modules(body, self.skip, "skip")
        if self.size == 1:
            return
        check_not_quantized("TensorParallel", body)
        for applied in body.history:
            if applied.name in _HIDING_PASSES and not applied.note.startswith("nothing to do"):
                raise StepgraphError(
                    f"It cannot shard the ops that {applied.name} has fused.",
                    f"move TensorParallel before {applied.name}",
                )
        draft.prune()
        part_projections(draft, _excluded(body, skipped))
        join_head_norms(draft, _excluded(body, skipped))
        excluded = _excluded(body, skipped)
        plan = Plan(body, self.size, excluded)
        if plan.indivisible:
            raise self._refusal(plan.indivisible)
        report = list(_report(plan, excluded))
        if plan.needs:
            apply_plan(plan, draft)
            draft.note(_share(body))
        for line in report:
            draft.note(line)

    def _refusal(self, indivisible: list[Indivisible]) -> StepgraphError:
        first = indivisible[0]
        sizes = [size for size in first.sizes if all(size in other.sizes for other in indivisible)]
        modules = list(dict.fromkeys(_general(info(found.end).module) for found in indivisible))
        fixes = [f"use a size that divides the heads and widths ({listing(sizes)})"] * bool(sizes)
        fixes += [f"leave it whole with skip={modules}"] * all(modules)
        return StepgraphError(
            f"The region that ends at {describe(first.end)} does not divide by {self.size}: "
            f"{describe(first.why.node)} {first.why.reason}.",
            ", or ".join(fixes) or "change the model's sizes",
        )


def _excluded(body: Body, skipped: Collection[str]) -> dict[Node, str]:
    """The ops that stay as they are, and why."""
    found = dict.fromkeys(on_expert_ranks(body), "ExpertParallel has dealt it out")
    return found | {node: "skip asks" for node in body.graph.nodes if info(node).module in skipped}


def _share(body: Body) -> str:
    parameters = body.parameters().values()
    held = sum(variable.type.numel() for variable in parameters if variable.in_graph)
    whole = sum(math.prod(variable.whole_shape) for variable in parameters)
    split = sum(variable.split_axis == TENSOR for variable in parameters)
    return f"split {split} of {len(parameters)} parameters, so a rank holds {held / whole:.0%}"


def _report(plan: Plan, excluded: Mapping[Node, str]) -> Iterator[str]:
    """A phrase for each finding. Layers that differ only in their number share one."""

    def weights(nodes: Iterable[Node]) -> str:
        found = (
            plan.projections[node].weight if node in plan.projections else arguments(node)["weight"]
            for node in nodes
        )
        names = (_general(name) for weight in found for name in plan.parameters_of(weight))
        return ", ".join(dict.fromkeys(names))

    def cause(node: Node) -> str:
        why = plan.blocked[node]
        return _general(f"{'it' if why.node is node else describe(why.node)} {why.reason}")

    phrases = [
        f"columns of {weights(reversed(region.columns))} with rows of "
        + weights([region.end, *region.adapters])
        for region in plan.regions
    ]
    if plan.lookups or plan.heads:
        phrases.append(f"vocabulary of {weights([*plan.lookups, *plan.heads])}")
    phrases += [f"{op_name(loss.target)} on parts of the logits" for loss in plan.losses]
    stored = {plan.parameters_of(n)[0] for n in plan.layouts if n.op == "placeholder"}
    for node, projection in plan.projections.items():
        if node not in plan.needs and projection.weight in plan.layouts:
            phrases.append(f"gathered, since all heads read it: a piece of {weights([node])}")
        elif node in excluded:
            phrases.append(f"whole: {weights([node])}, as {excluded[node]}")
        elif node in plan.blocked and node not in plan.needs:
            phrases.append(f"whole: {weights([node])}, as {cause(node)}")
    losses = (node for node in plan.blocked if node not in plan.projections)
    phrases += [f"whole: the logits of the loss, as {cause(node)}" for node in losses]
    cut = [*plan.lookups, *plan.heads, *(n for r in plan.regions for n in (*r.columns, r.end))]
    for node in cut:
        names = weights([node]).split(", ")
        if not any(_general(name) in names for name in stored):
            phrases.append(f"stored whole, for another op that reads it: {', '.join(names)}")
    for phrase, count in Counter(phrases).items():
        yield phrase if count == 1 else f"{phrase} ({count} times)"


def _general(text: str) -> str:
    """`h.3.mlp` as `h.*.mlp`, which is also a pattern for all such modules."""
    return re.sub(r"(?<=[A-Za-z_]\.)\d+(?=\.\w)", "*", text)
