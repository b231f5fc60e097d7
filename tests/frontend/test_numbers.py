"""What `item` gives computes as Python's numbers do."""

import pytest
import torch

import stepgraph as sg
from tests.frontend.toys import Toy, check, scored
from tests.support.eager import assert_runs_like_eager


def batch(n):
    return {"x": torch.full((2, 4), float(n))}


def scaled_by(number):
    return scored(lambda m, x: m.a(x) * number(x[0, 0].long().item()))


NUMBERS = {
    "halving": lambda n: 2 ** -(n // 3),
    "negative in the example": lambda n: 10 ** (n - 4),
    "reciprocal": lambda n: (n + 1) ** -1,
    "whole": lambda n: 3**n % 5,
    "both": lambda n: (n + 1) ** n / 1e6,
    "decay": lambda n: 1 - 0.999 ** (1000 * n),
    "pow": lambda n: pow(2, -n),
    "round": lambda n: round(n / 2) + round(n / 7, 2) + round(15 * n, -1),
    "divmod": lambda n: sum(divmod(n - 4, 3)),
}


@pytest.mark.parametrize("name", NUMBERS)
def test_it_has_pythons_value(name):
    model, fn = Toy(), scaled_by(NUMBERS[name])
    program = sg.export(model, batch(0), fn=fn)
    assert_runs_like_eager(program, model, map(batch, (0, 1, 3, 5, 7)), fn)


def test_a_whole_power_and_a_rounded_number_serve_as_indices():
    def fn(m, x):
        level = (x > 0).sum().item() % 3
        return m.a(x)[:, : 2**level].mean() + m.b(x)[:, round(x.sigmoid().mean().item() * 3)]

    check(fn)


@pytest.mark.parametrize("n", [-1, 63])
def test_a_power_that_is_no_longer_an_int64_is_an_error(n):
    exe = sg.Executor(sg.export(Toy(), batch(1), fn=scaled_by(lambda n: 1 / 2**n)), device="cpu")
    with pytest.raises(sg.StepgraphError, match="make its base a float"):
        exe.run(batch(n))
        exe.state_dict()
    model, remedy = Toy(), scaled_by(lambda n: 1 / 2.0**n)
    assert_runs_like_eager(sg.export(model, batch(1), fn=remedy), model, [batch(n)], remedy)
