import torch

from stepgraph._compat.library_calls import LibraryCalls
from stepgraph._ir.collectives import exchange


def test_it_sees_custom_ops_with_their_arguments_and_none_of_torchs():
    x = torch.ones(2, device="meta")
    with LibraryCalls() as recorded:
        exchange(x + 1, "sum", "group", 2)
    ((target, (args, kwargs)),) = recorded.calls.items()
    assert target is torch.ops.stepgraph.exchange.default
    assert (args[0].shape, *args[1:], kwargs) == ((2,), "sum", "group", 2, {})
