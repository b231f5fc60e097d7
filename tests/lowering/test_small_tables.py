import pytest
import torch
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.lowering import assert_runs_as_the_reference, notes


@pytest.mark.parametrize(
    ("lookups", "options", "is_summed"),
    [
        (400, {}, True),
        (400, {"padding_idx": 1}, True),
        (400, {"scale_grad_by_freq": True}, False),
        (10, {}, False),
    ],
)
def test_a_table_that_is_read_very_often_gets_a_sum(lookups, options, is_summed):
    feed = {"ids": torch.randint(3, (2, lookups))}
    table = nn.Embedding(3, 4, dtype=torch.float64, **options)
    forward = sg.export(table, feed, fn=lambda m, ids: m(ids).cumsum(1).sin().mean())
    program = forward.apply(P.Backward())
    assert (
        "SumSmallTables" in notes(sg.lower(program, device="cpu", fetch=["weight@GRAD"]))
    ) == is_summed
    assert_runs_as_the_reference(program, [feed], ["weight@GRAD"])
