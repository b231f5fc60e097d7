import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.same = nn.Linear(4, 8).requires_grad_(False), nn.Identity()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
        self.norm, self.act, self.head = nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 5)
        self.idle, self.watched = nn.ReLU(), nn.Sigmoid()

    def forward(self, x, y):
        x = self.act(self.first(self.same(x)))
        self.idle(x)
        logits = self.head(self.act(self.norm(x + self.mlp(x))))
        return {"loss": F.cross_entropy(logits, y), "aside": self.watched(x)}


def batch(rows):
    return {"x": torch.randn(rows, 4), "y": torch.randint(5, (rows,))}


@pytest.fixture(scope="module")
def exported():
    torch.manual_seed(0)
    model = Model()
    return model, sg.export(model, batch(3), check=False)


def hooked(model, feed):
    """What forward hooks and `retain_grad` give."""
    model, seen = copy.deepcopy(model), {}
    for name, module in model.named_modules():
        module.register_forward_hook(lambda *call, n=name: seen.setdefault(n, []).append(call[2]))
    loss = model(feed["x"].clone().requires_grad_(), feed["y"])["loss"]
    outputs = {n: seen[n][0] for n in ("same", "first", "mlp", "mlp.0", "mlp.1", "norm", "head")}
    outputs |= {"act#1": seen["act"][0], "act#2": seen["act"][1]}
    gradients = torch.autograd.grad(loss, list(outputs.values()))
    return outputs | {f"{name}@GRAD": g for name, g in zip(outputs, gradients, strict=True)}


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 5e-3)])
def test_a_loaded_fused_step_gives_what_hooks_do(exported, tmp_path, precision, tolerance):
    model, forward = copy.deepcopy(exported[0]), exported[1]
    forward.apply(*P.training(P.Sgd(0.5), precision=precision)).save(tmp_path / "step.sgp")
    program = sg.load(tmp_path / "step.sgp")
    assert {"mlp", "add_norm", "linear_cross_entropy"} <= program.op_counts().keys()
    exe, plain = sg.Executor(program, device="cpu"), sg.Executor(program, device="cpu")
    for rows in 5, 7:
        feed = batch(rows)
        model.load_state_dict(exe.state_dict())
        expected = hooked(model, feed)
        found = exe.run(feed, fetch=["loss", *expected])
        assert found.pop("loss") == plain.run(feed)["loss"]
        torch.testing.assert_close(found, expected, atol=tolerance, rtol=0, check_dtype=False)
    torch.testing.assert_close(exe.state_dict(), plain.state_dict(), atol=0, rtol=0)


def test_a_forward_program_gives_gradients_too(exported):
    feed = batch(2)
    found = sg.Executor(exported[1], device="cpu").run(feed, fetch="mlp.1@GRAD")
    torch.testing.assert_close(found["mlp.1@GRAD"], hooked(exported[0], feed)["mlp.1@GRAD"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("act", "calls 'act' 2 times(.|\n)*'act#1', 'act#2'"),
        ("idle", "no output depends on it"),
        ("watched@GRAD", "No gradient of the loss reaches what 'watched' returns"),
        ("mlp.3", "cannot be fetched(.|\n)*did you mean 'mlp"),
    ],
)
def test_what_cannot_be_fetched_is_refused_before_the_step(exported, name, message):
    exe = sg.Executor(exported[1].apply(P.Backward(), P.Sgd(1.0)), device="cpu")
    with pytest.raises(sg.StepgraphError, match=message):
        exe.run(batch(2), fetch=[name])
    torch.testing.assert_close(exe.state_dict(), exported[0].state_dict(), atol=0, rtol=0)


def fetch_sharded(how):
    torch.manual_seed(0)
    model = Model()
    first = [P.TensorParallel(2)] if how == "tensor" else []
    passes = P.training(P.AdamW(0.1), precision="fp32", shard_parameters=how == "parameters")
    exe = sg.Executor(sg.export(model, batch(3), check=False).apply(*first, *passes), device="cpu")
    torch.manual_seed(exe.data_rank)
    for feed in batch(4), batch(4):
        model.load_state_dict(exe.state_dict())
        expected = hooked(model, feed)
        torch.testing.assert_close(exe.run(feed, fetch=list(expected)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["tensor", "parameters"])
def test_each_rank_gets_whole_values_of_its_own_batch(on_ranks, how):
    on_ranks(2, fetch_sharded, how)


@pytest.mark.gpu
def test_the_compiled_step_is_not_compiled_again(exported, caplog):
    model, feed = exported[0], batch(4)
    program = exported[1].apply(*P.training(P.Sgd(0.0), precision="bf16"))
    exe, expected = sg.Executor(program, device="cuda"), hooked(model, feed)
    exe.run(feed)
    found = exe.run(feed, fetch=["loss", *expected])
    found = {name: found[name].float().cpu() for name in expected}
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    assert "again" not in caplog.text


def test_a_module_on_a_selection_gives_the_chosen_rows():
    def fn(m, x, y):
        logits = m.head(m.body(x)[y >= 0])
        return F.cross_entropy(logits, y[y >= 0]) + m.flat(logits).sum()

    model = nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, 3), "flat": nn.Flatten(0)})
    forward = sg.export(model, {"x": torch.randn(4, 4), "y": torch.tensor([0, -1, 1, 2])}, fn=fn)
    exe = sg.Executor(forward.apply(*P.training(P.Sgd(0.0), precision="fp32")), device="cpu")
    x, y = torch.randn(5, 4), torch.tensor([-1, 2, -1, 0, -1])
    logits = model.head(model.body(x)[y >= 0])
    (gradient,) = torch.autograd.grad(F.cross_entropy(logits, y[y >= 0]) + logits.sum(), logits)
    expected = {"head": logits, "head@GRAD": gradient}
    torch.testing.assert_close(exe.run({"x": x, "y": y}, list(expected)), expected)
    with pytest.raises(sg.StepgraphError, match="number of rows in a selection"):
        exe.run({"x": x, "y": y}, ["flat"])
