"""Recompute changes what the backward keeps, and no result."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._lowering.passes.rematerialize import saved_values
from stepgraph._runtime import interpreter
from stepgraph.ir import Role, info
from stepgraph.passes._memory import recompute
from tests.support.lowering import assert_runs_as_the_reference
from tests.support.memory import PeakBytes

aten = torch.ops.aten


class Block(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.norm, self.qkv, self.p = nn.LayerNorm(16), nn.Linear(16, 48), p
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.Dropout(p), nn.GELU(), nn.Linear(64, 16))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        x = x + F.scaled_dot_product_attention(q, k, v, dropout_p=self.p, is_causal=True)[:, 0]
        return x + F.dropout1d(self.mlp(x), self.p)


class Stack(nn.Module):
    def __init__(self, p=0.0, calls=(0, 1, 2), reentrant=None):
        super().__init__()
        self.stem, self.calls, self.reentrant = nn.Linear(16, 16), calls, reentrant
        self.blocks = nn.ModuleList(Block(p) for _ in set(calls))

    def forward(self, x):
        x = self.stem(x)
        for block in (self.blocks[index] for index in self.calls):
            plain = self.reentrant is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.reentrant)
        return x.square().mean()


def make_batch(rows=4):
    return {"x": torch.randn(rows, 8, 16)}


@functools.cache
def exported(**options):
    model = Stack(**options)
    return model, sg.export(model, make_batch())


def train(program, device, steps=3):
    """The losses, gradients and final state, from a fixed seed."""
    torch.manual_seed(1)
    exe = sg.Executor(program, device=device, backend="reference")
    fetch = ["loss", *(f"{name}@GRAD" for name in program.parameters)]
    return [exe.run(make_batch(rows), fetch) for rows in range(1, steps + 1)], exe.state_dict()


def assert_same_training(program, device):
    # On a GPU, attention's backward adds in no fixed order.
    exactly = {"rtol": 0, "atol": 0} if device == "cpu" else {"rtol": 1e-3, "atol": 1e-3}
    torch.testing.assert_close(train(program, device), train(program.baseline(), device), **exactly)


def test_gradients_equal_eager(device):
    (model, forward), batch = exported(), make_batch()
    program = forward.apply(P.Backward(inputs=["x"]), P.Recompute(["blocks.*"]))
    assert program.history[-1].endswith("in 3 regions run again")
    assert program.op_counts()["gelu"] == 6
    x = batch["x"].clone().requires_grad_()
    wrt = {"x": x, **dict(model.named_parameters())}
    expected = torch.autograd.grad(model(x), list(wrt.values()))
    exe = sg.Executor(program, device=device, backend="reference")
    found = exe.run(batch, [f"{name}@GRAD" for name in wrt])
    torch.testing.assert_close(tuple(found.values()), expected, check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "passes",
    [
        [P.Backward(), P.Recompute(["blocks.*"]), P.Sgd(0.1)],
        [P.Backward(), P.Recompute(["*.mlp.1", "*.qkv", "stem"]), P.Recompute("*"), P.Sgd(0.1)],
        [P.Amp("fp16"), P.Backward(), P.Recompute("blocks"), P.LossScale(init=8), P.Sgd(0.1)],
        [P.Amp("bf16", level="O2"), P.Backward(), P.Recompute("blocks.?.mlp"), P.Sgd(0.1)],
    ],
    ids=["blocks", "twice", "fp16", "O2"],
)
def test_nothing_random_is_drawn_again(passes, device):
    program = exported(p=0.5)[1].apply(*passes)
    counts, before = program.op_counts(), program.baseline().op_counts()
    assert counts["linear"] > before["linear"]
    for op in ("dropout", "bernoulli", "scaled_dot_product_attention"):
        assert counts[op] == before[op] == 3
    assert_same_training(program, device)


@pytest.mark.slow
def test_it_passes_the_comparison_with_the_fused_optimizer():
    passes = (P.Amp("bf16"), P.Backward(), P.Recompute("blocks.*"), P.AdamW(1e-2))
    program = exported(p=0.5)[1].apply(*passes, P.FuseOptimizer())
    report = sg.compare(program, device="cpu")
    assert report.ok, report


@pytest.mark.quick(1)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_regions_need_no_option(reentrant):
    program = exported(p=0.5, reentrant=reentrant)[1].apply(P.Backward(), P.Recompute())
    assert program.history[-1].endswith("in 3 regions run again")
    assert_same_training(program, "cpu")


def test_each_call_of_a_shared_module_is_a_region():
    forward = exported(calls=(0, 0, 0))[1]
    program = forward.apply(P.Amp("bf16"), P.Backward(), P.Recompute("blocks.0"), P.Sgd(0.1))
    assert program.history[2].endswith("in 3 regions run again")
    assert_same_training(program, "cpu")


def test_shared_calls_are_told_apart_when_a_fused_op_spans_two():
    forward = exported(calls=(0, 0, 0))[1].apply(P.FuseNorm(), P.FuseLinears())
    program = forward.apply(P.Backward(), P.Recompute("blocks.0"), P.Sgd(0.1))
    assert program.history[3].endswith("in 3 regions run again")
    torch.testing.assert_close(train(program, "cpu"), train(program.baseline(), "cpu"))


def test_buffers_are_written_once_and_read_as_the_forward_read_them():
    # Spectral norm's result depends on the very buffers that it updates.
    normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
    model = nn.Sequential(nn.Sequential(normed, nn.BatchNorm1d(4), nn.Tanh()), nn.Linear(4, 1))
    batch = {"x": torch.randn(5, 4)}
    forward = sg.export(model, batch, fn=lambda model, x: model(x).square().mean())
    exe = sg.Executor(forward.apply(P.Backward(), P.Recompute("0"), P.Sgd(0.1)), device="cpu")
    assert exe.program.op_counts()["batch_norm"] == 2
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        exe.run(batch)
        optimizer.zero_grad()
        model(batch["x"]).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(exe.state_dict(), model.state_dict())


def peak_bytes(program):
    exe, batch = sg.Executor(program, device="cpu"), make_batch(64)
    with PeakBytes() as counter:
        exe.run(batch, ["stem.weight@GRAD"])
    return counter.peak


def test_the_reference_back_end_keeps_less():
    program = exported(calls=(0,) * 8)[1].apply(P.Backward(), P.Recompute("blocks.0"))
    assert peak_bytes(program) < 0.35 * peak_bytes(program.baseline())


def test_attention_with_dropout_is_handed_its_inputs_again():
    text = str(exported(p=0.5)[1].apply(P.Backward(), P.Recompute("blocks.1")))
    (line,) = (line for line in text.splitlines() if "again=" in line)
    assert "grad[scaled_dot_product_attention" in line and "None" not in line


def test_a_fused_attention_kernel_gives_up_its_inputs(monkeypatch):
    """The CPU has such a kernel only without dropout, so that one is passed off as random."""
    attention = aten.scaled_dot_product_attention.default
    monkeypatch.setattr(recompute, "is_repeatable", lambda node: node.target is not attention)
    forward = exported(calls=(0,) * 8)[1]
    program = forward.apply(P.Backward(), P.Recompute("blocks.0"), P.Sgd(0.1))
    assert program.op_counts()["scaled_dot_product_attention"] == 8
    assert_same_training(program, "cpu")
    assert_runs_as_the_reference(program, [make_batch(64)] * 2)
    lending = peak_bytes(program)
    with monkeypatch.context() as patch:
        patch.setattr(interpreter, "recomputed_inputs", lambda *_: {})
        assert lending <= peak_bytes(program) - 6 * 64 * 8 * 48 * 4
    saved = sg.lower(program, make_batch(64), device="cpu").saved_bytes
    block_input, qkv = 64 * 8 * 16 * 4, 64 * 8 * 48 * 4
    assert 8 * 2 * block_input <= saved < 8 * (block_input + qkv)  # the inputs and the results


def test_an_input_that_comes_back_with_other_strides_is_read_as_it_was(monkeypatch):
    def attend(model, x):
        q, k = model(x)[:, None].chunk(2, -1)
        return F.scaled_dot_product_attention(q, k, q).square().sum()

    def transposing(self, node, *rest):
        y = call(self, node, *rest)
        is_again = node.target is aten.linear.default and info(node).role is Role.BACKWARD
        return y.mT.contiguous().mT if is_again else y

    call = interpreter.Interpreter.call
    monkeypatch.setattr(interpreter.Interpreter, "call", transposing)
    attention = aten.scaled_dot_product_attention.default
    monkeypatch.setattr(recompute, "is_repeatable", lambda node: node.target is not attention)
    forward = sg.export(
        nn.Linear(16, 8),
        make_batch(),
        fn=lambda m, x: checkpoint(attend, m, x, use_reentrant=False),
    )
    program = forward.apply(P.Backward(), P.Recompute(), P.Sgd(0.1))
    assert "again=" in str(program)
    torch.testing.assert_close(train(program, "cpu"), train(program.baseline(), "cpu"))


@pytest.mark.quick(0)
def test_the_compiled_step_recomputes_from_the_masks_that_it_drew(device):
    """The loss is linear in `gain`, so it is the gradient times `gain`, whatever the masks."""

    class Gain(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.rand(8) + 1)

        def forward(self, x):
            q = F.dropout(x.sin(), 0.5)[:, None]
            attended = F.scaled_dot_product_attention(q, q, q * self.gain, dropout_p=0.5)
            return F.dropout(attended, 0.5).sum()

    model, batch = nn.Sequential(Gain()), {"x": torch.rand(2, 8, 8)}
    program = sg.export(model, batch, fn=lambda model, x: model(x))
    program = program.apply(P.Backward(), P.Recompute("0"))
    exe = sg.Executor(program, device=device, backend="compiled")
    runs = [exe.run(batch, ["loss", "0.gain@GRAD"]) for _ in range(4)]
    assert len({run["loss"].item() for run in runs}) == 4
    for run in runs:
        rebuilt = run["0.gain@GRAD"].cpu() @ model[0].gain
        assert rebuilt.item() == pytest.approx(run["loss"].item(), rel=1e-3)


def test_it_says_when_there_is_nothing_to_recompute():
    forward = exported()[1]
    assert "nothing to do" in forward.apply(P.Backward(), P.Recompute()).history[-1]
    frozen = forward.apply(P.Backward(freeze=["stem.*"]), P.Recompute("stem"))
    assert "nothing to do" in frozen.history[-1]


@pytest.mark.parametrize(
    ("passes", "message"),
    [
        (lambda: [P.Recompute("stem"), P.Backward()], "move Backward before Recompute"),
        (lambda: [P.Backward(), P.Sgd(0.1), P.Recompute()], "move Recompute before Sgd"),
        (lambda: [P.Backward(), P.Recompute(["block.0"])], "'block.0' in modules matches no"),
        (lambda: [P.Recompute([Block])], "modules="),
    ],
)
def test_bad_use_is_refused(passes, message):
    with pytest.raises(sg.StepgraphError, match=message):
        exported()[1].apply(*passes())


class Layer(nn.Module):
    """Its last bias, dropout and add are fused with the next one's norm."""

    def __init__(self, p):
        super().__init__()
        layers = nn.LayerNorm(16), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16), nn.Dropout(p)
        self.branch = nn.Sequential(*layers)

    def forward(self, x):
        return x + self.branch(x)


@pytest.mark.quick(1)
@pytest.mark.parametrize("p", [0.5, 0.0])
def test_a_block_keeps_its_input_and_not_the_terms_of_it(p, device):
    model = nn.Sequential(*(Layer(p) for _ in range(4)))
    forward = sg.export(model, make_batch(), fn=lambda m, x: m(x).sum(), check=False)
    fused = forward.apply(P.FuseNorm(), P.Backward())
    program = fused.apply(P.Recompute(list("0123")))
    graph = sg.lower(program.apply(P.Sgd(0.1)), device="cpu")._graph
    assert sum(graph.nbytes(node) == make_batch()["x"].nbytes for node in saved_values(graph)) == 3
    torch.testing.assert_close(train(program, device), train(fused, device), rtol=0, atol=0)
