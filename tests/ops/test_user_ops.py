"""Ops from outside the package, and the choice among implementations."""

import pickle

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._cli.app import app
from stepgraph._comparison import tolerances
from stepgraph._ir.context import Context
from stepgraph._ir.op import OPS
from stepgraph._ops import kernels
from stepgraph.testing import Sample, assert_op_works, samples


def define(**traits):
    @sg.op("mine", **traits)
    def scaled(x, weight, by=2.0):
        return x * weight * by

    return scaled


def sampled(op):
    samples(op, dtypes=[torch.float32])(lambda: [Sample(torch.randn(3, 4), torch.randn(4))])
    return op


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 2)
        self.weight, self.function = nn.Parameter(torch.randn(8)), function

    def forward(self, x):
        return self.last(self.function(self.first(x), self.weight)).square().mean()


BATCH = {"x": torch.linspace(-1, 1, 12).view(3, 4)}


def test_the_first_implementation_without_a_reason_serves_and_the_reasons_are_kept():
    op, context = define(), Context(torch.device("cpu"))

    def add(name, value, **options):
        op.implementation(name, **{"device": "cpu"} | options)(lambda x: torch.full_like(x, value))

    add("general", 1, unsupported=lambda by: "it is negative" if by < 0 else "")
    add("special", 2, slower=lambda x: "it is small" if len(x) < 2 else "", priority=1)
    add("elsewhere", 3, device="cuda", priority=2)
    one, two = torch.ones(1), torch.ones(2)
    calls = (two, two), (one, one), (one, one, -5.0), (two.double(), two), (two, two)
    assert [float(op.run(context, *call)[0]) for call in calls] == [2, 1, -5, 2, 2]
    assert context.kernels["mine.scaled"].split(" | ") == [
        "special (on the CPU)",
        "general (on the CPU; it is small)",
        "plain torch (on the CPU; it is small; it is negative)",
        "plain torch (on the CPU; no special for torch.float64; no general for torch.float64)",
    ]


@pytest.mark.parametrize(("given", "allowed"), [("", True), ("1", True), ("0", False)])
def test_the_switch_for_the_hopper_kernels(monkeypatch, given, allowed):
    monkeypatch.setattr(kernels, "extension", lambda: type("", (), {"has_hopper": lambda: True}))
    monkeypatch.setenv("STEPGRAPH_HOPPER", given)
    assert (kernels.without_hopper() == "") == allowed
    monkeypatch.setenv("STEPGRAPH_HOPPER", "off")
    with pytest.raises(sg.StepgraphError, match="set it to 0"):
        kernels.without_hopper()


def test_a_model_that_calls_the_op_trains_as_in_eager_mode():
    model = Model(op := define(precision="half"))
    served = []

    @op.implementation("counted", device="cpu")
    def counted(x, weight, by):
        served.append(type(x))
        return by * weight * x

    program = sg.export(model, BATCH).apply(P.Backward())
    assert program.op_counts()["mine.scaled"] == 1
    served.clear()
    found = sg.Executor(program, device="cpu").run(BATCH, ["weight@GRAD"])
    assert served == [torch.Tensor]
    model(**BATCH).backward()
    torch.testing.assert_close(found["weight@GRAD"], model.weight.grad)
    mixed = sg.export(model, BATCH).apply(P.Amp("bf16"))
    assert "bf16" in next(line for line in str(mixed).splitlines() if "mine.scaled(" in line)


def test_a_name_that_torch_uses_too_does_not_mislead_the_passes():
    @sg.op("mine", precision="half")
    def softmax(x, weight):
        return x * weight

    text = str(sg.export(Model(softmax), BATCH).apply(P.Amp("bf16")))
    assert "bf16" in next(line for line in text.splitlines() if "softmax(" in line).split("=")[0]


def test_tensor_parallelism_follows_the_sharding_rule():
    def sharded(op):
        return sg.export(Model(op), BATCH).apply(P.TensorParallel(2))

    assert "split 4 of 5" in sharded(define(sharding="x: ... d, weight: d -> ... d")).history[0]
    assert "works across" in sharded(define(sharding="x: ... _ -> ... _")).history[0]
    assert "has no rule" in sharded(define()).history[0]


@pytest.mark.parametrize("trait", [None, "gradient", "value"])
def test_a_comparison_allows_for_the_flips_that_the_op_declares(trait):
    body = sg.export(Model(define(discontinuous=trait)), BATCH)._body
    judge = tolerances.Rounding(body, torch.device("cpu"))
    assert (judge._branches, "loss" in judge._from_jumps) == (bool(trait), trait == "value")


def test_a_pattern_joins_the_training_passes_and_says_why_it_declines(monkeypatch):
    for name in [name for name, known in OPS.items() if known.patterns]:
        monkeypatch.delitem(OPS, name)
    op = define()
    assert not any(isinstance(p, P.FusePatterns) for p in P.training(P.Sgd(1), precision="fp32"))

    @op.pattern(sg.Pattern("mul", sg.Pattern.any("x"), sg.Pattern.any("w")) * sg.Pattern.any("by"))
    def fuse(draft, node, x, w, by):
        return draft.emit(op, x, w, by) if by > 0 else "the factor is negative"

    forward = sg.export(Model(lambda x, w: x * w * 3.0 + x * w * -1.0), BATCH)
    program = forward.apply(*P.training(P.Sgd(0.1), precision="bf16"))
    assert program.op_counts()["mine.scaled"] == 1
    note = "FusePatterns(): 1 mine.scaled; no mine.scaled where the factor is negative"
    assert note in program.history
    sg.testing.assert_matches_baseline(program, device="cpu")


def test_a_file_needs_the_ops_module_and_follows_its_versions(tmp_path, monkeypatch):
    model, path = Model(define()), tmp_path / "model.sgp"
    sg.export(model, BATCH).apply(P.Backward()).save(path)
    expected = model(**BATCH).detach()
    assert "mine.scaled(" in str(sg.load(path))
    del OPS["mine.scaled"]
    with pytest.raises(sg.StepgraphError, match=r"(?s)'mine.scaled'.*import the module"):
        sg.load(path)

    (tmp_path / "my_newer_ops.py").write_text(
        "import stepgraph as sg\n"
        "@sg.op('mine', version=2)\n"
        "def scaled(x, weight, *, divisor): return x * weight / divisor\n"
        "@sg.upgrader('mine.scaled', version=1)\n"
        "def _(emit, x, weight, by=2.0): return emit(scaled, x, weight, divisor=1 / by)\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "restored afterwards")
    shown = CliRunner().invoke(app, ["--import", "my_newer_ops", "show", str(path)])
    assert "divisor=0.5" in shown.output
    sg.load(path).save(path)
    torch.testing.assert_close(
        sg.Executor(sg.load(path), device="cpu").run(BATCH)["loss"], expected
    )
    missing = CliRunner().invoke(app, ["--import", "no_such_ops", "show", str(path)])
    assert missing.exit_code == 2 and "no_such_ops cannot be imported" in missing.output


def test_another_process_says_why_it_lacks_the_op():
    sent = pickle.dumps(define())
    del OPS["mine.scaled"]
    with pytest.raises(sg.StepgraphError, match="top level of a module"):
        pickle.loads(sent)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: sg.op(define), "name of your own"),
        (lambda: sg.op("mine")(lambda x: x), "cannot define an op"),
        (lambda: define(precision="bf16"), "'half' or 'full'"),
        (lambda: define(discontinuous=True), "'gradient' or 'value'"),
        (lambda: define(version=0), "count from 1"),
        (lambda: define(sharding="x -> y"), "not a sharding rule"),
        (lambda: define(sharding="weights: d -> d"), "did you mean 'weight'"),
        (lambda: define(dropout="p"), "not an argument of mine.scaled"),
        (lambda: define(flops=lambda weigth: 0), "did you mean 'weight'"),
        (lambda: define().implementation()(lambda y: y), "not an argument"),
        (lambda: define().implementation(lambda x: x), "parentheses"),
        (lambda: define().implementation(device="gpu"), "'cuda' or 'cpu'"),
        (lambda: define().pattern("mul"), "sg.Pattern"),
        (lambda: samples(torch.relu), "takes an op"),
        (lambda: samples(define(), reference=lambda y: y), "'y', which is not an argument"),
    ],
)
def test_mistakes_in_a_registration(mistake, message):
    with pytest.raises(sg.StepgraphError, match=message):
        mistake()


@torch.library.custom_op("tests::wrongly_faked", mutates_args=())
def wrongly_faked(x: torch.Tensor) -> torch.Tensor:
    return x.t().contiguous().t()


wrongly_faked.register_fake(lambda x: x.new_empty(x.shape))
wrongly_faked.register_autograd(lambda ctx, cotangent: cotangent)
CALLS = iter(range(10**6))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, weight: x * weight * 2.001, "off by 5.0e-04 in result 0"),
        (lambda x, weight: x * weight.detach() * 2, "gradient of trained tensor 1"),
        (lambda x, weight: (x * weight * 2).detach(), "do not both give the gradient"),
        (lambda x, weight: (x * weight * 2).double(), r"returns \[f64"),
        (lambda x, weight: x * weight * (2 + 1e-6 * next(CALLS)), "other bits"),
        (lambda x, weight: x * weight * (2 + 0 * x.detach().numpy()[0, 0]), "cannot be traced"),
        (lambda x, weight: wrongly_faked(x) * weight * 2, "fails test_faketensor"),
    ],
)
def test_a_faulty_implementation_is_caught(function, message):
    op = sampled(define())
    op.implementation("faulty", device="cpu")(function)
    with pytest.raises(AssertionError, match=message):
        assert_op_works(op, device="cpu")


def test_false_traits_and_samples_that_test_nothing_are_caught():
    idle, named = sampled(define()), define()
    for op in idle, named:
        op.implementation("idle", device="cpu", unsupported=lambda: "it is shy")(lambda x: x)
    samples(named, served_by="idle")(lambda: [Sample(torch.ones(1), torch.ones(1))])
    for op, message in [
        (define(), "has no samples"),
        (idle, "No sample of mine.scaled tests its idle: it is shy"),
        (named, "does not serve it: it is shy"),
        (sampled(define(sharding="x: ... -> ...")), "wrong along dimension 1"),
        (sampled(define(flops=lambda x: x.numel())), "flops is 12, and not 0"),
    ]:
        with pytest.raises(AssertionError, match=message):
            assert_op_works(op, device="cpu")
