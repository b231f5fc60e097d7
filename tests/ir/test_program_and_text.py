import pickle
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.printer import program_text
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import assert_same_bits

BATCH = {"x": torch.arange(12.0).view(3, 4), "y": torch.ones(3, 2)}
TRAINING = (P.Backward(), P.AllReduce(), P.Lamb(0.1, no_decay=["bias"]), P.FuseOptimizer())


def step(model, x, y):
    return F.mse_loss(model(x), y)


@pytest.fixture(scope="module")
def forward():
    return sg.export(nn.Linear(4, 2), BATCH, fn=step)


@pytest.fixture(scope="module")
def program(forward):
    return forward.apply(*TRAINING)


def trained(program):
    exe = sg.Executor(program, device="cpu")
    exe.run(BATCH)
    return exe.state_dict()


def test_it_describes_itself(program):
    assert str(dict(program.feeds)) == "{'x': f32[batch,4], 'y': f32[batch,2]}"
    assert str(program.outputs) == "{'loss': f32[]}"
    assert str(program.parameters) == "{'weight': f32[2,4], 'bias': f32[2]}"
    assert program.op_counts()["linear"] == 1
    assert program.history[2].startswith("Lamb(0.1, no_decay=('bias',))")
    assert repr(program).endswith("2 parameters; Backward, AllReduce, Lamb, FuseOptimizer>")


def test_it_is_immutable(forward):
    text = str(forward)
    forward.apply(*TRAINING)
    with pytest.raises(TypeError):
        forward.feeds["z"] = None
    assert (str(forward), forward.history) == (text, ())


def test_passes_give_the_same_text_at_once_and_one_by_one(forward, program):
    for given in TRAINING:
        forward = forward.apply(given)
    assert str(forward) == str(program)


def test_the_baseline_is_the_program_without_its_optimizing_passes(forward, program):
    assert str(program.baseline()) == str(forward.apply(*TRAINING[:-1])) != str(program)
    assert str(program.baseline().baseline()) == str(program.baseline())
    assert len(program.baseline().history) == 3


def test_with_state_reaches_the_baseline_and_not_the_original(program):
    bias, before = torch.tensor([5.0, 6.0]), sg.Executor(program, device="cpu").state_dict()
    changed = program.with_state({"bias": bias})
    expected = before | {"bias": bias.clone()}
    bias.zero_()
    for each in (changed, changed.baseline()):
        assert_same_bits(sg.Executor(each, device="cpu").state_dict(), expected)
    assert_same_bits(sg.Executor(program, device="cpu").state_dict(), before)


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"bais": torch.ones(2)}, "did you mean 'bias'"),
        ({"bias": torch.ones(1)}, r"not \[2\]"),
        ({"bias": None}, "does not hold an array of numbers"),
        ({"bias": torch.ones(2, device="meta")}, "meta tensor"),
        ({"bias": torch.ones(2).cfloat()}, "cannot hold"),
    ],
)
def test_with_state_refuses_another_models(program, state, message):
    with pytest.raises(sg.StepgraphError, match=message):
        program.with_state(state)


@pytest.mark.slow
def test_a_process_that_has_imported_no_pass_can_unpickle_it(program):
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(program))
    assert printed.decode().strip() == str(program)


def test_a_pickled_copy_trains_alike(program):
    received = pickle.loads(pickle.dumps(program))
    assert (str(received), str(received.baseline())) == (str(program), str(program.baseline()))
    assert_same_bits(trained(received), trained(program))


def test_the_text_of_a_step():
    model = nn.Linear(4, 2)
    model.bias.requires_grad_(False)
    forward = sg.export(model, {"x": BATCH["x"]}, fn=lambda model, x: model(x).sum())
    assert program_text(forward.apply(P.Backward())._body, comments=False).splitlines() == [
        "feed   x: f32[batch,4]",
        "param  weight: f32[2,4], bias: f32[2] frozen",
        "step:",
        "  linear: f32[batch,2] = linear(x, weight, bias)",
        "  loss: f32[] = sum(linear)",
        "  loss@GRAD: f32[] = ones([], dtype=f32)",
        "  linear@GRAD: f32[batch,2] = grad[loss](loss@GRAD)",
        "  weight@GRAD: f32[2,4] = grad[linear](linear@GRAD)",
        "fetch  loss, weight@GRAD",
    ]


def test_the_text_shows_sources_updates_and_flat_buffers(program):
    assert re.search(r"= linear\(.*# last models\.py:\d+", str(sg.export(Mlp(), mlp_batch())))
    step_block, update_block = str(program.baseline()).split("update every 1:")
    assert "lamb(" not in step_block
    assert re.search(r"\n  weight@m <- \S+ unless @skipped", update_block)
    assert "@flat0@m: f32[10] data=flat_shard holds" in str(program)


def test_no_name_in_the_text_is_defined_twice(forward):
    passes = P.Backward(), P.LossScale(), P.GradientMerge(2), P.ClipByGlobalNorm(1.0), P.Lamb(0.1)
    defined = re.findall(r"(\S+): \w+\[", str(forward.apply(*passes)))
    assert len(defined) == len(set(defined)) > 40
