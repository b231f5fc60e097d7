"""The passes of a TrainStep: those of `P.training`, with the user's own among them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from stepgraph import passes as P
from stepgraph._ir.body import Phase
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.state.variables import Kind
from stepgraph._rewrite.draft import Draft
from stepgraph._rewrite.passes import Pass, check_pipeline


@dataclass(frozen=True)
class KeepStrides(Pass):
    """Store these tensors in their usual order: the model's code may `view` them."""

    names: frozenset[str] = field(default=frozenset())

    phase: ClassVar[Phase] = Phase.FORWARD

    def rewrite(self, draft: Draft) -> None:
        for name, variable in list(draft.body.variables.items()):
            owner = variable.source if variable.kind is Kind.COPY else name
            if variable.order and owner in self.names:
                draft.update_variable(name, order=None)


def pipeline(
    optimizer: Pass, own: Sequence[Pass], options: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> list[Pass]:
    """One of `own` replaces the built-in pass of its class, or that provides the same."""
    passes = P.training(optimizer, **options)
    # The optimizer's state is the user's on every rank, as under DistributedDataParallel.
    passes = [
        dataclasses.replace(p, shard=False) if type(p) is P.FuseOptimizer else p for p in passes
    ]
    storing = [type(p).__name__ for p in own if isinstance(p, P.QuantizeFrozen | P.ShardParameters)]
    if storing or options.get("shard_parameters"):
        name = storing[0] if storing else "shard_parameters=True"
        raise StepgraphError(
            f"A TrainStep shares the model's whole tensors, so {name} would save nothing.",
            "leave it out; or train the program that sg.export gives with sg.Executor",
        )
    built_in, end = list(passes), dict[Phase, Pass]()
    for given in own:
        if not isinstance(given, Pass) or given.provides == optimizer.provides:
            cause = f"passes cannot have {given!r}."
            raise StepgraphError(cause, "list instances of passes, and no optimizer")
        twins = [
            p for p in built_in if type(p) is type(given) or given.provides == (p.provides or 0)
        ]
        if twins:
            passes = [given if p is twins[0] else p for p in passes]
        else:
            passes = _inserted(passes, given, end.get(given.phase))
            end[given.phase] = given
    if plain := frozenset(
        name for name, x in tensors.items() if x.dim() == 4 and x.is_contiguous()
    ):
        place = next(i for i, p in enumerate(passes) if p.phase > Phase.FORWARD)
        passes.insert(place, KeepStrides(plain))
    return passes


def _inserted(passes: list[Pass], given: Pass, previous: Pass | None) -> list[Pass]:
    """As near as its order allows to: the start, for a forward pass, so that it finds the model's
    own ops; just before the clip, for a gradient pass; and else the end of its phase."""

    def follows(other: Pass) -> bool:
        if given.phase is Phase.ANY:
            return other.phase is Phase.LAST
        is_clip = given.phase is Phase.GRADIENT and type(other) is P.ClipByGlobalNorm
        return given.phase is Phase.FORWARD or is_clip or other.phase > given.phase

    first = next((i + 1 for i, other in enumerate(passes) if other is previous), 0)
    best = next((i for i in range(first, len(passes)) if follows(passes[i])), len(passes))
    for place in sorted(range(len(passes) + 1), key=lambda place: abs(place - best)):
        with suppress(StepgraphError):
            check_pipeline((), found := [*passes[:place], given, *passes[place:]])
            return found
    check_pipeline((), found := [*passes[:best], given, *passes[best:]])
    return found
