"""`state="bf16"` and `"int8"`: the CUDA kernels on a GPU, and their definition on a CPU."""

import dataclasses
import functools

import pytest
import torch

import stepgraph as sg
from samples.weight_average import WeightAverage
from stepgraph import passes as P
from stepgraph._runtime.checkpoints.reader import read_checkpoint
from tests.ops.optim.displace import Misalign
from tests.ops.optim.programs import CHUNK, beyond_lambs_slots
from tests.support.models import Mlp, mlp_batch
from tests.support.updates import (
    as_feed,
    assert_near_float64,
    assert_same_bits,
    fed_program,
    in_float64,
    random_like,
    run_updates,
    state_of,
)

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
SIZES = (0, 1, 5, 31, 33, 1021, CHUNK, 2 * CHUNK + 77)
RULES = {"adamw": P.AdamW, "lamb": P.Lamb, "adam": P.Adam}
widths = pytest.mark.parametrize("width", ["int8", "bf16"])


def tensors_of(sizes, dtype=BF16):
    return {f"p{index}": torch.randn(size).to(dtype) for index, size in enumerate(sizes)}


def fused(tensors, *passes):
    return fed_program(tensors, *passes, P.FuseOptimizer())


@pytest.mark.quick(6)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("rule", RULES)
@widths
def test_it_follows_float64_to_its_width(width, rule, dtype, device):
    tensors = tensors_of(SIZES[3:], dtype)
    passes = [P.ClipByGlobalNorm(10.0), RULES[rule](0.05, weight_decay=0.001, state=width)]
    runs = [random_like(tensors, scale) for scale in (1.0, 0.05, 0.5, 0.04)]
    exe = run_updates(fused(tensors, *passes), runs, device)
    rtol = {"int8": 0.07, "bf16": 0.008}[width]
    assert_near_float64(exe.scope, in_float64(tensors, passes, runs), tensors, rtol)


def assert_rounds_as_the_baseline(program, tensors, device, steps=3):
    """The kernels' last bits differ, which tips a few roundings the other way."""
    fast, plain = (
        sg.Executor(p, device=device, backend="reference") for p in (program, program.baseline())
    )
    for _ in range(steps):
        feed = as_feed(random_like(tensors))
        fast.run(feed), plain.run(feed)
        for name in (name + suffix for name in tensors for suffix in ("", "@m", "@v")):
            found, expected = fast.scope[name], plain.scope[name]
            differs = ~torch.isclose(found, expected, rtol=1e-6, atol=2e-7 * ("@" not in name))
            assert differs.sum() <= (device == "cuda") * (2 + found.numel() / 30), name
            most = 0.15 if "@" in name else 1e-4
            torch.testing.assert_close(found, expected, rtol=most, atol=most / 100)
            plain.scope[name] = found
    return fast


@pytest.mark.quick(4)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("rule", RULES)
@widths
def test_it_rounds_as_its_baseline(width, rule, dtype, device):
    tensors = tensors_of(SIZES, dtype)
    program = fused(tensors, Misalign(1, dtype), RULES[rule](0.01, state=width))
    exe = assert_rounds_as_the_baseline(program, tensors, device)
    for copy, stored in exe._storage.tensors.items():
        if copy.startswith("p") and copy.endswith("16"):
            assert torch.equal(stored, exe.scope[copy.partition("@")[0]].to(dtype))


@pytest.mark.gpu
@widths
def test_lambs_second_pass(width):
    tensors = tensors_of([beyond_lambs_slots(), 77])
    assert_rounds_as_the_baseline(fused(tensors, P.Lamb(0.01, state=width)), tensors, "cuda", 2)


@pytest.mark.parametrize(("width", "size"), [("fp32", 14), ("bf16", 8), ("int8", 5 + 1 / 16)])
def test_bytes_in_memory_and_in_a_checkpoint(width, size, tmp_path):
    count = 2**17
    exe = sg.Executor(fused(tensors_of([count]), P.AdamW(0.1, state=width)), device="cpu")
    memory = {
        x.untyped_storage().data_ptr(): x.untyped_storage() for x in exe._storage.tensors.values()
    }
    assert sum(x.nbytes() for x in memory.values()) == pytest.approx(size * count, rel=0.001)
    parts = sg.estimate_memory(exe.program).parts
    held = sum(
        x
        for name, x in parts.items()
        if "parameters" in name or "copies" in name or "state" in name
    )
    assert held == pytest.approx(size * count, rel=0.001)
    exe.save(tmp_path)
    on_disk = sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file())
    assert on_disk == pytest.approx(min(size, 12) * count, rel=0.02)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@widths
def test_updates_far_below_the_last_bit_add_up(width, dtype, device):
    """bf16's last bit is 2**-7 here, and that of a correction in int8 is 2**-15."""
    tensors, lr, steps = {"p": (1 + torch.rand(2048)).to(dtype)}, 2.0**-21, 40
    program = fused(tensors, P.Adam(lr, state=width))
    exe = run_updates(program, [{"p": torch.ones(2048, dtype=dtype)}] * steps, device)
    moved = tensors["p"].double() - exe.scope["p"].cpu().double()
    assert moved.mean() == pytest.approx(lr * steps, rel=0.05)


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@widths
def test_a_rate_of_zero_leaves_masters_of_any_size_as_they_are(width, dtype, device):
    tensors = tensors_of([4096], dtype)
    exe = sg.Executor(fused(tensors, P.AdamW(0.0, state=width)), device=device, backend="reference")
    values = torch.randn(4096) * 2 ** (13 - 60 * torch.rand(4096))
    exe.scope["p0"] = torch.cat([values[:-99], torch.zeros(9), 2 ** torch.arange(-80.0, 10)])
    before = exe.scope["p0"]
    exe.run(as_feed(random_like(tensors)))
    assert torch.equal(exe.scope["p0"], before)


@widths
def test_a_second_moment_decays_however_slowly(width, device):
    tensors, steps = tensors_of([2048]), 50
    exe = sg.Executor(fused(tensors, P.Adam(0.0, state=width)), device=device, backend="reference")
    exe.scope["p0@v"] = 1 + torch.rand(2048)
    start = exe.scope["p0@v"]
    for _ in range(steps):
        exe.run(as_feed(random_like(tensors, 0.0)))
    assert 1 - (exe.scope["p0@v"] / start).mean().item() == pytest.approx(
        1 - 0.999**steps, rel=0.05
    )
    assert torch.equal(exe.scope["p0"].cpu(), tensors["p0"].float())


@widths
def test_no_step_is_huge_beside_a_much_larger_gradient(width, device):
    """Gradients span twelve decades within each group, and come and go."""
    tensors, scales = {"p": torch.zeros(2048)}, 10 ** (-12 * torch.rand(2048))
    program = fused(tensors, P.Adam(1.0, eps=1e-20, state=width))
    exe, before = sg.Executor(program, device=device, backend="reference"), tensors["p"]
    for _ in range(30):
        exe.run({"p@GRAD": scales * torch.randn(2048) * (torch.rand(2048) < 0.3)})
        before, step = exe.scope["p"].cpu(), exe.scope["p"].cpu() - before
        assert step.abs().max() < 2


@widths
def test_a_skipped_update_changes_nothing(width, device):
    tensors = tensors_of(SIZES)
    exe = run_updates(fused(tensors, P.Lamb(0.1, state=width)), [random_like(tensors)], device)
    before = {name: x for name, x in state_of(exe).items() if name.startswith("p")}
    exe.run(as_feed(random_like(tensors) | {"p1": torch.tensor([torch.inf], dtype=BF16)}))
    assert exe.scope["@skipped"]
    assert_same_bits({name: exe.scope[name].cpu() for name in before}, before)


@widths
def test_the_scope_reads_and_assigns_fp32(width, device):
    tensors = {"p": torch.randn(7, 11).to(BF16)}
    exe = sg.Executor(fused(tensors, P.AdamW(0.0, state=width)), device=device)
    given = {name: 1 + torch.rand(7, 11) for name in ("p", "p@m", "p@v")}
    for name, value in given.items():
        exe.scope[name] = value
    for name, value in given.items():
        rtol = {"int8": (2e-5, 0.032), "bf16": (2e-7, 0.004)}[width]["@" in name]
        torch.testing.assert_close(exe.scope[name].cpu(), value, rtol=rtol, atol=0)
    assert torch.equal(exe.state_dict()["p"].cpu(), given["p"].to(BF16))


def mlp_program(width, **options):
    torch.manual_seed(0)
    forward = sg.export(Mlp(40), mlp_batch())
    return forward.apply(*P.training(P.AdamW(0.01, state=width), precision="bf16", **options))


def train(exe, steps):
    for step in steps:
        torch.manual_seed(step)
        exe.run({name: x[exe.data_rank :: exe.data_size] for name, x in mlp_batch().items()})
    return state_of(exe)


@pytest.mark.quick(1)
@widths
def test_a_resume_is_bit_equal_and_a_checkpoint_loads_in_any_width(width, tmp_path, device):
    mlp_program(width).save(tmp_path / "program.sgp")
    program, options = sg.load(tmp_path / "program.sgp"), {"device": device, "backend": "reference"}
    exe, resumed = (sg.Executor(program, **options) for _ in range(2))
    saved = train(exe, range(3))
    exe.save(tmp_path / "narrow")
    resumed.load(tmp_path / "narrow")
    assert_same_bits(train(resumed, range(3, 5)), train(exe, range(3, 5)))
    assert_same_bits(read_checkpoint(tmp_path / "narrow"), saved)

    wide = sg.Executor(mlp_program("fp32"), **options)
    wide.load(tmp_path / "narrow")
    assert_same_bits(state_of(wide), saved)
    wide.save(tmp_path / "wide")
    resumed.load(tmp_path / "wide")
    assert_same_bits(state_of(resumed), saved)

    other = sg.Executor(mlp_program({"int8": "bf16", "bf16": "int8"}[width]), **options)
    other.load(tmp_path / "narrow")
    for name, value in saved.items():
        assert (
            other.scope[name].cpu().double() - value.double()
        ).norm() <= 0.03 * value.double().norm()


def test_it_compares_equal():
    sg.testing.assert_matches_baseline(mlp_program("int8", max_norm=1.0), device="cpu")


def updated_on_ranks(passes, device, load=None, save=None):
    torch.manual_seed(0)
    tensors = tensors_of((3, 200, 1021))
    runs = [random_like(tensors) for _ in range(4)]
    program = fed_program(tensors, P.AllReduce(), *passes)
    exe = sg.Executor(program, device=device, backend="reference")
    if load:
        exe.load(load)
    for gradients in runs[int(exe.scope["@step"]) :]:
        exe.run(as_feed(gradients))
        if save and exe.scope["@step"] == 2:
            exe.save(save)
    return {name: x for name, x in state_of(exe).items() if name.startswith("p")}


@pytest.mark.quick(1)
@pytest.mark.parametrize(
    ("rule", "sharding"),
    [
        (P.AdamW(0.01, state="int8"), P.FuseOptimizer()),
        (P.AdamW(0.01, state="bf16"), P.ShardParameters()),
        (P.Lamb(0.01, state="int8"), P.ShardParameters()),
    ],
    ids=["int8", "bf16-zero3", "lamb-zero3"],
)
def test_ranks_round_alike_and_resume_on_other_ranks(rule, sharding, on_ranks, device, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    run = functools.partial(updated_on_ranks, [rule, sharding], device)
    expected, (first, second) = run(save=one), on_ranks(2, run, None, two)
    assert_same_bits(first, second)
    for found in first, run(load=two), on_ranks(2, run, one)[1]:
        if isinstance(rule, P.Lamb):  # ranks sum its norms in another order
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-7)
        else:
            assert_same_bits(found, expected)


def test_a_group_has_a_width_of_its_own_and_a_master_that_is_read_stays_whole(device):
    tensors = tensors_of((100, 100))
    rule = P.AdamW(0.1, state="int8", groups=[{"params": "p1", "state": "fp32"}])
    runs = [random_like(tensors) for _ in range(2)]
    exe = run_updates(fused(tensors, rule, WeightAverage(0.5)), runs, device)
    expected = in_float64(tensors, [rule], runs)
    assert_near_float64(exe.scope, expected, tensors, 0.07)
    assert_near_float64(exe.scope, {n: x for n, x in expected.items() if "p1" in n}, tensors)
    assert str(exe.program).count(" as ") == 2


@dataclasses.dataclass(frozen=True)
class ReadsMoment(sg.Pass):
    defining = True

    def rewrite(self, draft):
        draft.add_state("p0@seen", 0.0, like="p0")
        draft.assign("p0@seen", draft.emit(torch.abs, draft.read("p0@m")))


def test_refusals(tmp_path):
    with pytest.raises(sg.StepgraphError, match=r"ONNX has no ops .* state='int8'"):
        sg.to_onnx(fused(tensors_of([3]), P.AdamW(0.1, state="int8")), tmp_path / "step.onnx")
    with pytest.raises(sg.StepgraphError, match=r"state.*'fp8'"):
        P.AdamW(0.1, state="fp8")
    with pytest.raises(sg.StepgraphError, match="state='int8' narrows fp32 state, but 'p0' is f64"):
        fused(tensors_of([3], torch.float64), P.AdamW(0.1, state="int8"))
    with pytest.raises(sg.StepgraphError, match=r"state='bf16'.*uses the moments of p0"):
        fused(tensors_of([3]), P.AdamW(0.1, state="bf16"), ReadsMoment())
