"""What `item` gives computes as Python's numbers do."""

import pytest
import torch

import stepgraph as sg
from tests.frontend.toys import Toy, check, refused, scored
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
    "false tie": lambda n: round(n * 0.05, 1) + round(n * 0.35, 1),
    "milestones": lambda n: 0.1 ** ((n >= 3) + (n >= 5)) - (n > 4) + ~(n > 2),
    "floor of a float": lambda n: n // 0.1 + (n * 0.7) % -0.3,
    "double precision": lambda n: 1e-4 / (1 - 0.9999 ** (n + 1)) + (n * 0.1 > 0.3),
    "shifts": lambda n: (1 << n) + (100 >> n) + (n & 3) + abs(-n),
    "negated, then halved": lambda n: 2 ** (-n // 2),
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
    with pytest.raises(sg.StepgraphError, match="make an operand a float"):
        exe.run(batch(n))
        exe.state_dict()
    model, remedy = Toy(), scaled_by(lambda n: 1 / 2.0**n)
    assert_runs_like_eager(sg.export(model, batch(1), fn=remedy), model, [batch(n)], remedy)


def test_a_float_does_not_widen_what_it_multiplies():
    fn = scored(lambda m, x: m(x) * x.mean().item() + (x > 0).sum() * (x.max().item() / 3))
    model = Toy()
    assert_runs_like_eager(sg.export(model, batch(1), fn=fn), model, [batch(2)], fn)


def in_a_set(m, x):
    return m.a(x) * (2 if x.argmax().item() in {40, 60} else 1)  # here


def as_a_key(m, x):
    return m.a(x) * {40: 0.5}.get(x.argmax().item(), 1)  # here


def in_a_name(m, x):
    name = f"stage{x.argmax().item()}"  # here
    return m.a(x) * hasattr(m, name)


def as_text(m, x):
    return m.a(x) * (str(x.argmax().item()) == "40")  # here


@pytest.mark.parametrize("fn", [in_a_set, as_a_key, in_a_name, as_text])
def test_it_is_refused_as_a_key_that_the_example_misses(fn):
    refused(fn, "looks up a number that comes from data")


def test_it_may_be_printed_and_compared_in_one_function(capsys):
    def fn(m, x):
        n = x.argmax().item()
        logs, key = {"best": f"at {n}"}, "best"
        print(f"{n:3d}", str(n), n in (40, 60), logs.get(f"{key}"))
        return m.a(x) * (n == 40)

    check(fn)
