"""The op by which a forward takes statistics over the batches of all data ranks."""

from __future__ import annotations

from torch import Tensor

from stepgraph._ir.context import Context
from stepgraph._ir.op import op
from stepgraph._ir.parallel import collectives
from stepgraph._ir.parallel.mesh import DATA

from .tensor_parallel import crossing


@op()
def sum_over_ranks(context: Context, x: Tensor) -> Tensor:
    """Every data rank's loss depends on the sum, so its gradient is summed over them too."""

    def summed(term: Tensor) -> Tensor:
        return collectives.all_reduce(term.detach(), context.mesh, DATA)

    return crossing(x, summed, summed)
