import pytest
import torch

from benchmarks.agreement import Reference, Sample, judge
from benchmarks.run import record

GRADIENT = torch.randn(300, 300, generator=torch.Generator().manual_seed(0))


def spiked(gradient):
    return gradient.index_put((torch.tensor(7), torch.tensor(9)), torch.tensor(300.0))


def noisy(error, scale=1):
    gradient = scale * GRADIENT + error * GRADIENT.flip(0)
    return Sample.of(torch.tensor(2.0), [("w", gradient)])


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
    record(row, samples, {"eager": {"sample": Reference(noisy(0), noisy(0.01))}})
    assert row["peer"]["ok"] is ok


@pytest.mark.parametrize(
    ("of_eager", "error", "scale", "ok"),
    [
        (0.01, 0.02, 1, True),
        (0.01, 0.05, 1, False),
        (0.06, 0.11, 1, False),
        (0.14, 0.14, 1, True),
        (0.14, 0.23, 1, False),
        (0.14, 0, 1.12, False),
        (1, 0.5, 0.9, False),
    ],
)
def test_a_gradients_bound_follows_the_error_that_eager_makes_in_it(of_eager, error, scale, ok):
    assert judge(noisy(error, scale), Reference(noisy(0), noisy(of_eager)))["ok"] is ok
