from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

from stepgraph._compat.process_groups import end_before_the_groups, scaled_sum, timeout_of


def test_a_group_tells_its_timeout_and_ends_after_its_dependent(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    limit, dependent, ended = timedelta(seconds=77), mock.Mock(), []
    dist.init_process_group("gloo", timeout=limit, world_size=1, rank=0, store=dist.HashStore())
    try:
        assert timeout_of(dist.group.WORLD, torch.device("cpu")) == 77
        dependent.shutdown = lambda: ended.append("dependent")
        monkeypatch.setattr(dist.ProcessGroup, "shutdown", lambda group: ended.append("group"))
        end_before_the_groups(dependent)
    finally:
        dist.destroy_process_group()
    assert ended == ["dependent", "group"]


def test_a_reduction_takes_a_tensor_as_its_factor():
    assert scaled_sum(torch.tensor(0.5)) == dist.ReduceOp.PREMUL_SUM
