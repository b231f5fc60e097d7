"""What torch.distributed knows of a process group, and has no public call for."""

from __future__ import annotations

from typing import Any, Protocol

import torch
import torch.distributed as dist


class Dependent(Protocol):
    def shutdown(self) -> None: ...

    def abort(self) -> None: ...


def timeout_of(group: Any, device: torch.device) -> float:
    """In seconds."""
    return float(group._get_backend(device).options._timeout.total_seconds())


def end_before_the_groups(dependent: Dependent) -> None:
    """Have `destroy_process_group` shut it down first.

    There is no hook, but that calls `shutdown` on all in this table, the last name first.
    """
    names: dict[Any, Any] = dist.distributed_c10d._world.pg_names
    names[dependent] = "~stepgraph"


def scaled_sum(factor: torch.Tensor) -> Any:
    """NCCL's reduction in which each rank first multiplies by its own scalar, on the device."""
    return dist._make_nccl_premul_sum(factor)
