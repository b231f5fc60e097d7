import pytest
import torch

from benchmarks.agreement import Sample
from benchmarks.run import record

GRADIENT = torch.randn(300, 300, generator=torch.Generator().manual_seed(0))


def spiked(gradient):
    return gradient.index_put((torch.tensor(7), torch.tensor(9)), torch.tensor(300.0))


@pytest.mark.parametrize(
    ("loss", "gradients", "ok"),
    [
        (2.001, {"w": GRADIENT.bfloat16()}, True),
        (2.1, {"w": GRADIENT}, False),
        (2.0, {"w": GRADIENT.t()}, False),
        (2.0, {"w": spiked(GRADIENT)}, False),
        (2.0, {"w": GRADIENT * torch.nan}, False),
        (2.0, {}, False),
    ],
    ids=["rounded", "loss", "transposed", "one-element", "nan", "missing"],
)
def test_a_sample_is_judged_once_eager_pytorchs_has_come(loss, gradients, ok):
    row, samples = {}, {}
    record(row, samples, {"peer": {"sample": Sample.of(torch.tensor(loss), gradients.items())}})
    assert row == {"peer": {}}
    record(row, samples, {"eager": {"sample": Sample.of(torch.tensor(2.0), [("w", GRADIENT)])}})
    assert row["peer"]["ok"] is ok
