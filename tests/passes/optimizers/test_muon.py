import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.updates import fed_program, random_like, run_updates, state_of

HIDDEN = ["q.weight", "k.weight", "v.weight", "up.weight", "down.weight"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(11, 16), nn.Parameter(torch.randn(6, 16))
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in "qkv")
        self.up, self.down, self.head = nn.Linear(16, 40), nn.Linear(40, 16), nn.Linear(16, 11)

    def forward(self, ids):
        x = self.embed(ids) + self.positions
        x = x + F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))
        x = x + self.down(F.gelu(self.up(x)))
        return F.cross_entropy(self.head(x).flatten(0, 1), ids.roll(1, 1).flatten())


@functools.cache
def exported():
    torch.manual_seed(0)
    model, batch = Model(), {"ids": torch.randint(11, (12, 6))}
    return model, batch, sg.export(model, batch)


def program_of(**options):
    muon = P.Muon(0.02, rest=P.Sgd(0.1, momentum=0.5), **options)
    return exported()[2].apply(*P.training(muon, precision="fp32", max_norm=0.5))


def trained(program, device):
    exe = sg.Executor(program, device=device, backend="reference")
    for _ in range(3):
        exe.run({"ids": exported()[1]["ids"][exe.data_rank :: exe.data_size]})
    return state_of(exe)


def distances(found, expected, start):
    """Relative to how far each tensor moved."""
    return {n: (found[n] - x).norm() / ((x - start[n]).norm() + 1e-3) for n, x in expected.items()}


def eager(options, noise=0.0):
    start, batch, _ = exported()
    model = copy.deepcopy(start)
    named = dict(model.named_parameters())
    stock = {key.replace("_lr", "_lr_fn"): value for key, value in options.items()}
    muon = torch.optim.Muon([named.pop(name) for name in HIDDEN], 0.02, **stock)
    rest = torch.optim.SGD(named.values(), 0.1, momentum=0.5)
    for _ in range(3):
        model.zero_grad()
        model(**batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for parameter in model.parameters():
            parameter.grad *= 1 + noise * torch.randn_like(parameter)
        muon.step(), rest.step()
    return model.state_dict()


def assert_follows_torch(found, options):
    """The iteration amplifies bf16's rounding, so torch's own answer to such noise is the unit."""
    expected, start = eager(options), exported()[0].state_dict()
    own = distances(eager(options, noise=2**-9), expected, start)
    for name, distance in distances(found, expected, start).items():
        assert distance <= 2 * own[name] + 1e-3, name


@pytest.mark.quick(2)
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize(
    "options", [{}, {"nesterov": False, "adjust_lr": "match_rms_adamw", "ns_steps": 4, "eps": 0.1}]
)
def test_it_follows_torch(options, fused, device):
    program = program_of(**options)
    assert_follows_torch(trained(program if fused else program.baseline(), device), options)


def test_matrices_of_one_shape_are_one_batch_that_compares_equal():
    program = program_of()
    assert program.op_counts()["flat_update"] == 3
    sg.testing.assert_matches_baseline(program, device="cpu")


def on_this_rank():
    exe = sg.Executor(program_of(), device="cpu")
    return trained(exe.program, "cpu"), [exe._storage.piece(f"{n}@m")[1].numel() for n in HIDDEN]


@pytest.mark.slow
def test_each_matrix_has_one_owner(on_ranks):
    start = exported()[0].state_dict()
    states, held = zip(*on_ranks(2, on_this_rank), strict=True)
    for name, counts in zip(HIDDEN, zip(*held, strict=True), strict=True):
        assert sorted(counts) == [0, start[name].numel()]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert_follows_torch(states[0], {})


def test_no_decay_and_groups_reach_the_other_parameters():
    start = {"matrix": torch.randn(4, 4), **{name: torch.ones(4) for name in "abcd"}}
    rest = P.Sgd(0.1, weight_decay=1, groups=[{"params": "c", "lr_scale": 3}])
    groups = [{"params": ["matrix", "b", "c"], "lr_scale": 2, "momentum": 0.5}]
    muon = P.Muon(0.01, params="matrix", no_decay="a", groups=groups, rest=rest)
    zeros = {name: torch.zeros_like(x) for name, x in start.items()}
    found = state_of(run_updates(fed_program(start, muon), [zeros], "cpu"))
    assert [float(found[name][0]) for name in "abcd"] == pytest.approx([1, 0.8, 0.7, 0.9])


def test_stacked_experts_are_separate_matrices(device):
    start = {"experts": torch.randn(3, 12, 8)}
    gradients = random_like(start)
    program = fed_program(start, P.Muon(0.1, params="experts"), P.FuseOptimizer())
    found = state_of(run_updates(program, [gradients], device))
    matrices = [matrix.clone() for matrix in start["experts"]]
    for matrix, gradient in zip(matrices, gradients["experts"], strict=True):
        matrix.grad = gradient
    torch.optim.Muon(matrices, 0.1).step()
    assert distances(found, {"experts": torch.stack(matrices)}, start)["experts"] < 0.05


@pytest.mark.parametrize("shape", [(8, 32), (32, 8)], ids=["wide", "tall"])
@pytest.mark.parametrize("rule", ["original", "match_rms_adamw", "spectral_unclamped"])
def test_each_of_torchs_rules_for_the_rate(rule, shape):
    start = {"matrix": torch.zeros(shape)}
    gradients = random_like(start)
    program = fed_program(start, P.Muon(0.1, params="matrix", adjust_lr=rule))
    found = state_of(run_updates(program, [gradients], "cpu"))
    matrix = torch.zeros(shape)
    matrix.grad = gradients["matrix"]
    torch.optim.Muon([matrix], 0.1, adjust_lr_fn=rule).step()
    assert distances(found, {"matrix": matrix}, start)["matrix"] < 0.05


def test_an_embedding_of_relative_positions_is_no_hidden_layer():
    model = nn.ModuleDict({"q": nn.Linear(8, 8), "at": nn.Embedding(4, 8), "head": nn.Linear(4, 2)})

    def loss(m, x):
        return m.head(m.q(x) @ m.at(torch.arange(4)).T).square().mean()

    forward = sg.export(model, {"x": torch.randn(3, 8)}, fn=loss, check=False)
    scope = sg.Executor(forward.apply(P.Backward(), P.Muon(0.1)), device="cpu").scope
    assert "at.weight@v" in scope and "q.weight@v" not in scope


@pytest.mark.parametrize(
    ("before", "options", "message"),
    [
        ([], {"params": ["q.*"]}, "which q.bias are not"),
        ([], {"groups": [{"params": "*.bias", "momentum": 0.5}]}, "only parameters that rest"),
        ([], {"rest": P.Sgd(0.1, groups=[{"params": "q.weight"}])}, "only parameters that Muon"),
        ([], {"params": []}, "no matrix"),
        ([], {"ns_coefficients": (1, 2)}, "ns_coefficients"),
        ([P.TensorParallel(2)], {}, "TensorParallel has cut"),
    ],
)
def test_refusals(before, options, message):
    with pytest.raises(sg.StepgraphError, match=message):
        exported()[2].apply(*before, P.Backward(), P.Muon(0.1, **options))
