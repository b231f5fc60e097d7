"""Checks that ranks which exchange tokens for their experts will all send equally many."""

from __future__ import annotations

from stepgraph._ir.body import Body
from stepgraph._ir.errors import StepgraphError
from stepgraph._ir.nodes import tensor_type
from stepgraph._ir.sizes import Dims, Size
from stepgraph._ops.expert_parallel import send_tokens

from .team import Team


class Capacities:
    """NCCL would hang on unequal parts. Where sizes are fixed, the check costs nothing."""

    def __init__(self, body: Body) -> None:
        sent = body.graph.find_nodes(op="call_function", target=send_tokens)
        self._sizes = [s for node in sent for s in tensor_type(node).shape if isinstance(s, Size)]

    def check(self, dims: Dims, team: Team) -> None:
        """Collective, between the hosts: it does not wait for the device."""
        if self._sizes:
            team.agree("run()", lambda: [size.evaluate(dims) for size in self._sizes], _all_equal)


def _all_equal(reports: list[list[int]]) -> None:
    for rank, own in enumerate(reports):
        if own != reports[0]:
            raise StepgraphError(
                f"The experts' capacities are {reports[0]} on rank 0, but {own} on rank {rank}.",
                "under ExpertParallel, give all ranks batches of one size: pad the shorter ones",
            )
