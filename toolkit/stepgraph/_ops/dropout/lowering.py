"""The seeds of our kernels' generators, in a lowered graph."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from stepgraph._lowering.float64 import meaning
from stepgraph._lowering.graph import LoweredGraph
from stepgraph._lowering.registry import LoweredPass, Stage, lowered_pass
from stepgraph._lowering.values import stretch

from . import SEEDS, pack_mask
from .cuda import LEVELS

DRAW_MASK = torch.ops.stepgraph.draw_mask.default
_RANDINT = torch.ops.aten.randint.default


@lowered_pass
class DrawSeedsTogether(LoweredPass):
    """One launch draws the seeds of all of a segment's dropouts."""

    stage = Stage.LAUNCHES

    def rewrite(self, graph: LoweredGraph) -> str:
        count = launches = 0
        for segment in graph.segments():
            draws = [n for n in segment if n.target is _RANDINT and n.args == (SEEDS, [])]
            seeds = [node for node in draws if node.kwargs == draws[0].kwargs]
            if len(seeds) > 1:
                together = graph.emit(seeds[0], _RANDINT, SEEDS, [len(seeds)], **seeds[0].kwargs)
                for index, seed in enumerate(seeds):
                    seed.target, seed.args, seed.kwargs = stretch, (together, index, []), {}
                count, launches = count + len(seeds), launches + 1
        return f"{count} seeds take {launches} launches" if count else ""


@meaning(DRAW_MASK)
def drawn_mask(seed: Tensor, shape: Sequence[int], threshold: int) -> Tensor:
    """The kernel has a generator of its own, and so draws other bits from the seed."""
    generator = torch.Generator(seed.device).manual_seed(int(seed))
    elements = (*shape[:-1], shape[-1] * 8)
    levels = torch.randint(LEVELS, elements, generator=generator, device=seed.device)
    return pack_mask(levels >= threshold)
