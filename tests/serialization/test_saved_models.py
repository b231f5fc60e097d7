"""Real models, after every kind of pass, come back from a file as they were."""

import pytest
import torch
from torchvision.models import resnet

import stepgraph as sg
from stepgraph import passes as P
from tests.support import transformers_zoo as zoo
from tests.support.zoo import ZOO


def check_round_trip(program, batch, path):
    program.save(path)
    loaded = sg.load(path)
    assert (str(loaded), str(loaded.baseline())) == (str(program), str(program.baseline()))
    if batch is None:
        return
    states = []
    for each in (program, loaded):
        torch.manual_seed(0)
        exe = sg.Executor(each, device="cpu")
        states.append((exe.run(batch), exe.state_dict()))
    torch.testing.assert_close(*states, rtol=0, atol=0)


SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("gpt2", "llama")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", *SLOW])
def test_transformers(tmp_path, name):
    batch = zoo.make_batch(name)
    forward = sg.export(zoo.make_model(name, dropout=0.1), batch, fn=zoo.step)
    passes = P.training(P.Lamb(1e-2), precision="bf16", max_norm=1.0)
    after_backward = next(i for i, p in enumerate(passes, 1) if isinstance(p, P.Backward))
    passes.insert(after_backward, P.Recompute(modules=["*.0"]))
    check_round_trip(forward.apply(*passes), batch, tmp_path / "one.sgp")
    sharded = forward.apply(P.TensorParallel(2), *P.training(P.AdamW(1e-2), precision="fp32"))
    check_round_trip(sharded, None, tmp_path / "sharded.sgp")


@pytest.mark.slow
@pytest.mark.parametrize("name", ZOO)
def test_architectures(tmp_path, name):
    forward = ZOO[name].export(ZOO[name].model())
    program = forward.apply(*P.training(P.AdamW(1e-3), precision="bf16"))
    check_round_trip(program, None, tmp_path / "model.sgp")


def test_a_custom_backward(tmp_path):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.relu()

        @staticmethod
        def backward(ctx, cotangent):
            return -cotangent * (ctx.saved_tensors[0] > 0).to(cotangent.dtype)

    batch = {"x": torch.randn(3, 4)}
    forward = sg.export(torch.nn.Linear(4, 4), batch, fn=lambda m, x: Reverse.apply(m(x)).sum())
    check_round_trip(forward.apply(P.Backward(), P.Sgd(1.0)), batch, tmp_path / "custom.sgp")


def test_the_stem_and_a_block_of_a_resnet(tmp_path):
    nn = torch.nn
    stem = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*stem, resnet.BasicBlock(8, 8))
    batch = {"input": torch.randn(2, 3, 8, 8)}
    forward = sg.export(model, batch, fn=lambda model, input: model(input).square().mean())
    program = forward.apply(*P.training(P.Sgd(0.1, momentum=0.9), precision="fp16"))
    assert program.op_counts()["fused_batch_norm"] == 3
    check_round_trip(program, batch, tmp_path / "resnet.sgp")
