"""A wrong call of a pass shows the right one."""

import pytest

import stepgraph as sg
from stepgraph import passes as P


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: P.AdamW([], lr=1e-3), r"values for argument 'lr'.*\n.*write AdamW\(lr, \*, "),
        (lambda: P.AdamW(1e-3, weightdecay=0), r"no option 'weightdecay'.*\n.*'weight_decay'\?"),
        (lambda: P.Amp("bf16", "O2"), r"fewer options by position.*\n.*write Amp\("),
        (lambda: P.training(P.Sgd(0.1)), r"'precision'.*\n.*write training\(optimizer, \*, "),
    ],
)
def test_usual_mistakes(call, message):
    with pytest.raises(sg.StepgraphError, match=message) as raised:
        call()
    assert isinstance(raised.value, TypeError)


@pytest.mark.parametrize("name", P.__all__)
def test_every_pass_names_an_option_that_it_lacks(name):
    with pytest.raises(sg.StepgraphError, match=f"{name} has no option 'zzz'"):
        getattr(P, name)(zzz=1)
