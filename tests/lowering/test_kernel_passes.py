"""The passes around our kernels act only where they may, and change no bit.

On a CPU the kernels are lowered to, and run by their meanings in float64.
"""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._comparison.jobs import Job, Outcome
from stepgraph._comparison.lowering import examine_lowering
from stepgraph._ir.dispatch import apply
from stepgraph._ir.op import Op, set_argument
from stepgraph._lowering import float64
from stepgraph._lowering.registry import LOWERED_PASSES
from stepgraph._ops.column_sums import column_sums
from stepgraph._ops.dropout import dropout_mask
from stepgraph._ops.kernels import imagining_a_gpu, without_hopper
from stepgraph._ops.norm import add_norm
from stepgraph._ops.norm import lowering as norm_passes
from stepgraph._ops.rotary import rotary
from tests.passes.attention.test_fuse_attention import CASES, Attention, assert_near_eager
from tests.support.fusions import Net
from tests.support.lowering import calls, kernels_on_the_cpu, notes

ours = torch.ops.stepgraph


@pytest.fixture
def on_the_cpu():
    with kernels_on_the_cpu(add_norm, dropout_mask, rotary):
        yield


def examined(program):
    """The lowering test of a comparison, by itself."""
    job, outcome = Job(program._body, program._body, [], "cpu", "lowered", None, True), Outcome()
    examine_lowering(job, torch.device("cpu"), outcome)
    assert outcome.findings
    return outcome


def with_norms(function, dtype=torch.float32):
    model = nn.ModuleList([nn.LayerNorm(16), nn.LayerNorm(16), nn.RMSNorm(16, 1e-5)]).to(dtype)
    feed = {"x": torch.randn(2, 4, 16, dtype=dtype)}
    return sg.export(model, feed, fn=lambda m, x: function(*m, x)).apply(P.FuseNorm())


def chained(a, b, c, x):
    y = a(x + F.dropout(x.sin(), 0.2))
    return c(b(y + F.dropout(x.cos(), 0.2)) + F.dropout(x.exp(), 0.5))


def test_norms_draw_and_chain(on_the_cpu):
    program = with_norms(lambda a, b, c, x: c(b(a(x + x.sin()) + x.cos()) + x.exp()))
    wide = [given["wide"] for given in calls(sg.lower(program, device="cpu"), "add_norm_forward")]
    assert wide == [False, False, True]
    program = with_norms(chained)
    assert notes(sg.lower(program, device="cpu")) == {
        "ChainNorms": "2 norms derive their residual from the norm before",
        "DrawInNorms": "3 norms draw their dropout masks",
        "ShareScalars": "1 scalars are not computed again",
        "DrawSeedsTogether": "3 seeds take 1 launches",
    }
    assert not examined(program).diverged


@pytest.mark.parametrize(
    ("lost", "culprit"), [("earlier_shift", "ChainNorms"), ("threshold", "DrawInNorms")]
)
def test_a_lost_argument_is_blamed_on_its_pass(on_the_cpu, monkeypatch, lost, culprit):
    def losing(node, name, value):
        name == lost or set_argument(node, name, value)

    monkeypatch.setattr(norm_passes, "set_argument", losing)
    assert examined(with_norms(chained)).culprit == culprit


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (lambda a, b, _, x: {"y": (y := a(x + x.sin())), "z": b(y + x)}, torch.float32),
        (lambda a, b, _, x: b((y := a(x + x.sin())) + y), torch.float32),
        (lambda a, b, _, x: b(a(x) + x), torch.float32),
        (lambda a, b, _, x: b(a(x + x.sin()).view(4, 2, 16) + x.view(4, 2, 16)), torch.float32),
        (lambda a, b, _, x: b(a(x + x.sin()) + x), torch.float16),
    ],
    ids=["fetched", "also-the-branch", "no-sum", "reshaped", "half-sum"],
)
def test_a_result_is_written_unless_the_next_norm_can_derive_it(on_the_cpu, function, dtype):
    lowered = sg.lower(with_norms(function, dtype), device="cpu")
    assert len(calls(lowered, "add_norm_forward")) == 2 and "ChainNorms" not in notes(lowered)


def test_batch_norms_statistics_and_counts_take_a_launch_each():
    model = nn.Sequential(*(nn.BatchNorm2d(8) for _ in range(3)))
    forward = sg.export(model, {"x": torch.randn(2, 8, 3, 3)}, fn=lambda m, x: m(x).mean())
    program = forward.apply(P.FuseBatchNorm(), P.Backward(), P.Sgd(0.1), P.FuseOptimizer())
    with imagining_a_gpu():
        lowered = sg.lower(program, device="cpu")
    assert sorted(len(given["self"]) for given in calls(lowered, "_foreach_copy_")) == [3, 6]
    assert lowered.op_counts()["all"] == 1  # whether the loss is finite, which each guard asks


def lowered_from(function):
    """The graph of a function that calls kernels, which no program does by itself."""

    class Calling(sg.Pass):
        defining = True

        def rewrite(self, draft):
            stand_in = Op(function)
            draft.outputs["output"] = draft.emit(stand_in, draft.read("input"))

    return sg.export(nn.Identity(), {"input": torch.randn(2, 4, 16)}).apply(Calling())


def test_a_mask_that_is_read_before_its_norm_is_drawn_by_itself():
    def function(x):
        mask = ours.draw_mask(x.sum().long(), (2, 4, 2), 100)
        earlier, options = (
            mask.sum(),
            (1e-5, False, x.dtype, True, False, False, None, 0, *[None] * 3),
        )
        return earlier * ours.add_norm_forward(x, x, None, mask, None, None, None, *options)[1]

    assert len(calls(sg.lower(lowered_from(function), device="cpu"), "draw_mask")) == 1


def test_sums_that_are_computed_with_stay_where_they_are():
    def function(x):
        a, b, c = (column_sums(x * n, n, torch.float32) for n in (4, 8, 16))
        return a.view(2, 2), b * 2, c.double()

    class Three(sg.Pass):
        defining = True

        def rewrite(self, draft):
            results = draft.emit_many(Op(function), draft.read("input"))
            draft.outputs.update(zip("abc", results, strict=True))

    program = sg.export(nn.Identity(), {"input": torch.randn(2, 4, 16)}).apply(Three())
    widths = [given["widths"] for given in calls(sg.lower(program, device="cpu"), "column_sums")]
    assert widths == [[8], [4, 16]] and not examined(program).diverged


@pytest.mark.parametrize("source", ["product", "product read again", "input"])
def test_only_what_nothing_else_reads_is_turned_in_place(source):
    def function(x):
        y = x if source == "input" else (x.view(-1, 16) @ x.new_ones(16, 16)).view(x.shape)
        turned = ours.rotary(y, x.cos(), x.sin(), 1, False)
        return turned + y if "again" in source else turned * 2

    program = lowered_from(function)
    assert len(calls(sg.lower(program, device="cpu"), "rotary_in_place")) == (source == "product")
    assert not examined(program).diverged


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["add_norm_forward", "rotary", "column_sums"])
def test_a_meaning_is_what_its_kernel_computes(kernel):
    x, y, weight, shift = (torch.randn(shape).cuda() for shape in [(2, 4, 32)] * 2 + [(32,)] * 2)
    mask, scale = torch.randint(256, (2, 4, 4)).byte().cuda(), torch.tensor(1.5).cuda()
    earlier = torch.rand(2, 4, 2).cuda(), shift, weight
    options = 1e-5, False, torch.float32, True, False, True, None, 0, *earlier
    args = {
        "add_norm_forward": (x, y, shift, mask, scale, weight, shift, *options),
        "rotary": (x, y[..., :16], y[..., 16:], 1, True),
        "column_sums": ([x, y], [32, 16], [0, 0]),
    }[kernel]
    op = getattr(ours, kernel).default
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=True))
    found, expected = op(*args), apply(float64._MEANINGS[op], given)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5, check_dtype=False)


class Layer(nn.Module):
    """Rotary attention and an MLP, each followed by dropout, a residual add and a norm."""

    def __init__(self, p):
        super().__init__()
        self.attention, self.out = Attention(dropout_p=p, **CASES["rotary"][1]), nn.Linear(32, 32)
        self.mlp = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
        self.first, self.second, self.p = nn.LayerNorm(32), nn.RMSNorm(32, 1e-5), p
        nn.init.normal_(self.first.weight, 1, 0.3), nn.init.normal_(self.first.bias, 0, 0.3)

    def forward(self, x):
        x = self.first(x + F.dropout(self.out(self.attention(x.bfloat16().float())), self.p))
        return self.second(x + F.dropout(self.mlp(x), self.p))


def layers(p, *passes):
    model = Net(lambda m, x: m.layers(x), layers=nn.Sequential(Layer(p), Layer(p)))
    forward = sg.export(model, {"x": torch.randn(3, 70, 32)})
    fusions = P.Amp("bf16"), P.Simplify(), P.FuseNorm(), P.FuseLinears(), P.FuseAttention()
    return model, forward.apply(*fusions, P.Backward(), *passes)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", [(), ("layers.0",)], ids=["kept", "recomputed"])
def test_they_change_no_bit(recompute, monkeypatch):
    if reason := without_hopper():
        pytest.skip(reason)
    model, program = layers(0.2, P.Recompute(modules=recompute))
    feed = {"x": torch.randn(3, 70, 32)}
    fetch = ["y", *(f"{name}@GRAD" for name, _ in model.named_parameters())]

    def run():
        torch.manual_seed(1)
        return sg.Executor(program, backend="lowered").run(feed, fetch)

    lowered = sg.lower(program, fetch=fetch)
    counts = lowered.op_counts()
    assert not counts["draw_mask"] and counts["rotary_in_place"] >= 4
    assert recompute or counts["column_sums"] == counts["randint"] == 1
    widths = [width for given in calls(lowered, "column_sums") for width in given["widths"]]
    assert widths.count(64) == 2  # the biases before the activations
    assert any(given["earlier_statistics"] for given in calls(lowered, "add_norm_forward"))
    report = sg.compare(program, backend="lowered")
    assert report.ok and "lowering  gradient" in str(report), report
    found = run()
    optional = {name for name, each in LOWERED_PASSES.items() if each.optional}
    others = optional - {"DrawSeedsTogether"}  # it draws other seeds
    monkeypatch.setenv("STEPGRAPH_SKIP_PASSES", ",".join(others))
    torch.testing.assert_close(found, run(), rtol=0, atol=0)


@pytest.mark.gpu
def test_inductor_keeps_their_meaning():
    model, program = layers(0.0)
    exe = sg.Executor(program, backend="compiled")
    for _ in range(3):  # until it is a CUDA graph
        assert_near_eager(model, exe, {"x": torch.randn(3, 70, 32)})


@pytest.mark.gpu
def test_dropouts_that_share_a_launch_for_their_seeds_draw_apart():
    def function(m, x):
        return torch.stack([m.norm(x * k + F.dropout(x.cos(), 0.5)) > 0 for k in (1e-3, 2e-3)])

    model, feed = Net(function, norm=nn.LayerNorm(64)), {"x": torch.zeros(64, 64)}
    exe = sg.Executor(sg.export(model, feed).apply(P.FuseNorm()), backend="compiled")
    masks = torch.cat([exe.run(feed, ["y"])["y"] for _ in range(3)]).flatten(1).float()
    assert (masks.corrcoef() - torch.eye(6, device=masks.device)).abs().max() < 0.1
