"""A cast must not push a constant out of range, and reductions run in fp32."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.passes.precision.autocast import DTYPES, dtypes_of
from tests.support.updates import as_feed, fed_program

LOWEST = torch.finfo(torch.float32).min
HIDDEN = torch.ones(4, 4).triu(1).bool().index_fill(0, torch.tensor(0), True)  # all of row 0


class Attention(nn.Module):
    """Spells one mask in the ways that models do."""

    def __init__(self, value):
        super().__init__()
        self.qkv, self.value = nn.Linear(8, 24), value
        self.register_buffer("stored", HIDDEN * value)
        self.frozen = nn.Parameter(HIDDEN * value, requires_grad=False)

    def forward(self, x, hidden, fed):
        q, k, v = self.qkv(x).chunk(3, -1)
        scores, made = q @ k.mT, hidden.float() * self.value
        weights = {
            "filled": scores.masked_fill(hidden, self.value),
            "filled with an int": scores.masked_fill(hidden, max(int(self.value), -(2**62))),
            "filled with a tensor": scores.masked_fill(hidden, torch.tensor(self.value)),
            "where": torch.where(hidden, self.value, scores),
            "where with a tensor": torch.where(hidden, torch.full([], self.value), scores),
            "added": scores + made,
            "buffer": scores + self.stored,
            "frozen": scores + self.frozen,
            "like the scores": scores + torch.full_like(scores, self.value) * hidden,
            "typed as the scores": scores + made.type_as(scores),
            "baddbmm of a feed": torch.baddbmm(fed, q, k.mT),
        }
        results = {name: masked.softmax(-1) @ v for name, masked in weights.items()}
        for name, mask in {"made": made, "buffer": self.stored[None], "feed": fed}.items():
            heads = (t[:, None] for t in (q, k, v, mask))
            results[f"sdpa of {name}"] = F.scaled_dot_product_attention(*heads)[:, 0]
        results = {f"{name} out".replace(" ", "_"): y for name, y in results.items()}
        return {"loss": sum(y.square().mean() for y in results.values()), **results}


@functools.cache
def exported(value):
    model = Attention(value)
    hidden = HIDDEN.expand(2, 4, 4)
    batch = {"x": torch.randn(2, 4, 8), "hidden": hidden, "fed": hidden * value}
    # The example masks nothing, so Amp cannot learn from it what the feed may hold.
    return model, batch, sg.export(model, batch | {"fed": torch.zeros(2, 4, 4)})


@pytest.mark.quick(1)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [-1e9, LOWEST])
def test_a_fully_masked_row_stays_finite(value, dtype, level, device):
    model, batch, forward = exported(value)
    program = forward.apply(P.Amp(dtype, level=level), P.Backward())
    for op in ("linear", "matmul", "baddbmm", "scaled_dot_product_attention"):
        assert set(dtypes_of(program, op)) == {DTYPES[dtype]}
    exe = sg.Executor(program, device=device, backend="reference")
    found = exe.run(batch, [*program.outputs, "qkv.weight@GRAD", "qkv.bias@GRAD"])
    assert [name for name, y in found.items() if not y.isfinite().all()] == []
    tolerance = 8 * torch.finfo(DTYPES[dtype]).eps
    for name, y in model(**batch).items():
        if name != "loss":
            assert (found[name].cpu() - y)[:, 1:].abs().max() < tolerance, name


@pytest.mark.parametrize(
    "function",
    [
        lambda h, linear: linear(h * 1e6) / 1e6,  # exact, neither inf nor clamped
        lambda h, linear: h.clamp(max=1e9),
        lambda h, linear: h * 0 / (h.abs() * 0 + 1e-12),
        lambda h, linear: (h * 0).clamp(min=1e-10).log(),
        lambda h, linear: torch.maximum(h * 0, torch.tensor(1e-10)).log(),
        lambda h, linear: h * 0 / ((h * 0).std() + 1e-12),
    ],
    ids=["scaled-up", "limit", "epsilon", "floor", "floor-tensor", "scalar-epsilon"],
)
def test_other_constants_beyond_fp16_keep_their_meaning(function):
    model, batch = nn.Linear(4, 4), {"x": torch.randn(3, 4)}
    forward = sg.export(model, batch, fn=lambda model, x: function(model(x), model))
    program = forward.apply(P.Amp("fp16"))
    assert "constants beyond fp16" in program.history[-1]
    found = sg.Executor(program, device="cpu").run(batch)["output"]
    torch.testing.assert_close(found, function(model(batch["x"]), model), rtol=0, atol=5e-3)


def test_sizes_and_limits_do_not_keep_later_matmuls_in_fp32():
    def step(model, x):
        h = model(model(x)[:, : 10**9].repeat(1, 10**4).view(-1, 10**4, 4)[:, 0])
        return model(h.clamp(max=1e9))

    program = sg.export(nn.Linear(4, 4), {"x": torch.randn(3, 4)}, fn=step).apply(P.Amp("fp16"))
    assert dtypes_of(program, "linear") == [torch.float16] * 3
    assert program.history[-1].endswith("keep some clamp in fp32")


GRADIENT_PASSES = [P.GradientMerge(2), P.AllReduce(), P.ClipByGlobalNorm(1.0)]


@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
def test_a_norm_whose_square_is_beyond_fp16_in_any_order_of_passes(fuse, device):
    start = fed_program({"w": torch.zeros(1000, dtype=torch.float16)})
    for order in itertools.permutations(GRADIENT_PASSES):
        program = start.apply(*order, P.Sgd(1.0), *fuse)
        exe = sg.Executor(program, device=device, backend="reference")
        for _ in range(2):
            feed = as_feed({"w": torch.full([1000], 400.0, dtype=torch.float16)})
            report = exe.run(feed, ["@grad_norm", "@skipped"])
        assert not report["@skipped"]
        assert report["@grad_norm"].item() == pytest.approx(400 * 1000**0.5)
        assert exe.scope["w"].norm().item() == pytest.approx(1.0, rel=1e-5)


@pytest.mark.parametrize("fuse", [[], [P.FuseOptimizer()]], ids=["unfused", "fused"])
@pytest.mark.parametrize(
    ("dtype", "values"), [(torch.float16, [60_000, 60_000, 1]), (torch.bfloat16, [256, 1, 1])]
)
def test_a_merge_neither_overflows_nor_rounds_in_half_precision(dtype, values, fuse, device):
    passes = (P.GradientMerge(3, avg=False), P.Sgd(1.0), *fuse)
    program = fed_program({"w": torch.zeros(3, dtype=dtype)}, *passes)
    exe = sg.Executor(program, device=device, backend="reference")
    for value in values:
        exe.run(as_feed({"w": torch.full([3], value, dtype=dtype)}))
    assert exe.scope["w"].tolist() == [-sum(values)] * 3
