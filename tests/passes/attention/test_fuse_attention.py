from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.kernels import HOPPER_KERNEL, without_hopper
from tests.support.fusions import Net

FUSIONS = (P.Amp("bf16"), P.Simplify(), P.FuseLinears(), P.FuseAttention())
KINDS = ("packed_attention", "fused_attention", "scaled_dot_product_attention")


def cut(x, width=16):
    return x.reshape(*x.shape[:2], -1, width).transpose(1, 2)


class Attention(nn.Module):
    def __init__(self, key_width=32, bias=True, change=lambda *heads: heads, **options):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, n, bias) for n in (32, key_width, key_width))
        self.change, self.options = change, options

    def forward(self, x, mask=None):
        heads = self.change(cut(self.q(x)), cut(self.k(x)), cut(self.v(x)))
        y = F.scaled_dot_product_attention(*heads, mask, **self.options)
        return x + y.transpose(1, 2).flatten(2)


def batch(rows=3, length=70):
    present = torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    return {"x": torch.randn(rows, length, 32), "present": present}


def with_loss(layer, mask_of):
    return Net(lambda m, x, present: m.layer(x, mask_of(present)).square(), layer=layer)


def exported(layer, mask_of=lambda present: None):
    model, sizes = with_loss(layer, mask_of), ["batch", "length"]
    return model, sg.export(model, batch(), dynamic={"x": sizes, "present": sizes}, check=False)


def padding(present):
    return present[:, None, None]


def kind(program):
    (found,) = (name for name in KINDS if program.op_counts()[name])
    return found


def assert_near_eager(model, exe, feed):
    model.zero_grad()
    expected = model(**feed)
    expected.pop("loss").backward()
    expected |= {f"{n}@GRAD": p.grad for n, p in model.named_parameters()}
    for name, found in exe.run(feed, list(expected)).items():
        # Against the largest of its sort, since the gradient of the keys' bias is 0.
        size = max(x.norm() for x in expected.values() if x.dim() == found.dim())
        error = (found.cpu() - expected[name]).norm() / size
        assert error < 0.04, f"{name} is off by {error:.1e}"


def swap_by_slices(x):
    return torch.cat([-x[..., 8:], x[..., :8]], -1)


def swap_by_chunks(x):
    low, high = x.chunk(2, -1)
    return torch.cat([-high, low], -1)


def turned(x, swap=swap_by_slices, speed=0.01, lead=lambda angles: angles):
    angles = lead(torch.arange(x.shape[2])[:, None] * torch.arange(16) * speed)
    return angles.cos() * x + swap(x) * angles.sin()


def rotating(**options):
    return {"change": lambda q, k, v: (turned(q, **options), turned(k, **options), v)}


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def llama_heads(q, k, v):
    rows = torch.arange(q.shape[0])[:, None, None, None] + 1
    q, k = (turned(x, lead=lambda angles: angles * rows) for x in (q, k))
    return q, repeated(k), repeated(v)


def sharing(repeat):
    return {"key_width": 16, "change": lambda q, k, v: (q, repeat(k), repeat(v))}


def repeated_by_position(x, copies_after=3):
    """As in Meta's Llama, while the positions come before the heads."""
    sizes = [2 if dim == copies_after else -1 for dim in range(5)]
    return x.transpose(1, 2).unsqueeze(copies_after).expand(sizes).flatten(2, 3).transpose(1, 2)


PACKED, APART = KINDS[:2]
CASES = {
    "rotary": (PACKED, rotating()),
    "rotary by chunks": (PACKED, rotating(swap=swap_by_chunks)),
    "as in Llama": (PACKED, {"key_width": 16, "change": llama_heads, "is_causal": True}),
    "repeated heads": (PACKED, sharing(repeated)),
    "interleaved heads": (PACKED, sharing(lambda x: x.repeat_interleave(2, 1))),
    "only the query turns": (APART, {"change": lambda q, k, v: (turned(q), k, v)}),
    "other angles": (APART, {"change": lambda q, k, v: (turned(q), turned(k, speed=0.1), v)}),
    "angles of each head": (APART, rotating(lead=lambda a: torch.stack([a, 3 * a]))),
    "the other way": (APART, rotating(swap=lambda x: torch.cat([-x[..., :8], x[..., 8:]], -1))),
    "in pairs": (APART, rotating(swap=lambda x: torch.cat([-x[..., 1::2], x[..., ::2]], -1))),
    "turned and read again": (
        APART,
        {"change": lambda q, k, v: (turned(q), key := turned(k), v + key)},
    ),
    "plain": ("packed_attention", {}),
    "no bias": ("packed_attention", {"bias": False, "is_causal": True, "scale": 0.5}),
    "shared heads": ("packed_attention", {"key_width": 16, "enable_gqa": True}),
    "rotated": ("fused_attention", {"change": lambda q, k, v: (q.roll(1, -1), k, v)}),
    "reordered": ("fused_attention", {"change": lambda q, k, v: (k, q, v)}),
    "read twice": ("fused_attention", {"change": lambda q, k, v: (q, k, v + k)}),
    "fewer keys": ("fused_attention", {"change": lambda q, k, v: (q, k[:, :, :9], v[:, :, :9])}),
    "narrow": (KINDS[2], {"change": lambda q, k, v: (q[..., :4], k[..., :4], v)}),
    "broadcast": (KINDS[2], {"change": lambda q, k, v: (q, k[:1], v[:1])}),
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("case", CASES)
def test_what_is_fused_still_computes_what_the_model_does(case, device):
    expected, options = CASES[case]
    model, forward = exported(Attention(**options))
    program = forward.apply(*FUSIONS, P.Backward())
    assert kind(program) == expected
    exe = sg.Executor(program, device=device, backend="reference")
    for feed in (batch(), batch(2, 131)):
        assert_near_eager(model, exe, feed)


@pytest.mark.parametrize(("copies_after", "expected"), [(3, PACKED), (2, APART)])
def test_heads_may_be_repeated_before_they_are_transposed(copies_after, expected):
    def function(m, x):
        q = cut(m.q(x) * 3, 8)
        k, v = (repeated_by_position(cut(layer(x), 8), copies_after) for layer in (m.k, m.v))
        return F.scaled_dot_product_attention(q, k, v)

    model = Net(function, q=nn.Linear(32, 32), k=nn.Linear(32, 16), v=nn.Linear(32, 16))
    feed = {"x": torch.randn(3, 9, 32)}
    program = sg.export(model, feed).apply(*FUSIONS, P.Backward())
    assert kind(program) == expected
    assert_near_eager(model, sg.Executor(program, device="cpu"), feed)


RANKS = {
    "one head": (APART, lambda h, p: (h, h.cos(), h.sin(), p[:, None])),
    "windows": (
        APART,
        lambda h, p: (*[cut(h).unflatten(2, (7, 10))] * 3, p.view(-1, 1, 7, 1, 10) * 2.0),
    ),
    "heads in the batch": (
        APART,
        lambda h, p: (*[cut(h).flatten(0, 1)] * 3, p.repeat_interleave(2, 0)[:, None]),
    ),
    "keys for all rows": (KINDS[2], lambda h, p: (h, h[:1], h[:1])),
}


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", RANKS)
def test_operands_of_three_or_five_dimensions_get_four(name, device):
    def function(m, x, present):
        return F.scaled_dot_product_attention(*RANKS[name][1](m.fc(x), present)).square()

    model = Net(function, fc=nn.Linear(32, 32))
    program = sg.export(model, batch(), check=False).apply(*FUSIONS, P.Backward())
    assert kind(program) == RANKS[name][0]
    assert_near_eager(model, sg.Executor(program, device=device, backend="reference"), batch(2))


def test_heads_that_are_tiled_are_not_taken_for_shared_ones():
    def function(m, x):
        k = cut(m.k(x), 8)
        tiled = k[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)
        return F.scaled_dot_product_attention(cut(x, 8) * 3, tiled, tiled)

    model, feed = Net(function, k=nn.Linear(32, 16)), {"x": torch.randn(3, 9, 32)}
    program = sg.export(model, feed).apply(*FUSIONS, P.Backward())
    assert_near_eager(model, sg.Executor(program, device="cpu"), feed)


def test_keys_that_are_also_kept_are_not_rotated_twice():
    kept = []
    layer = Attention(change=lambda q, k, v: (turned(q), kept.append(turned(k)) or kept[-1], v))
    model = Net(lambda m, x: m.layer(x) + kept.pop().sum(), layer=layer)
    assert kind(sg.export(model, {"x": torch.randn(3, 9, 32)}).apply(*FUSIONS)) == APART


@pytest.mark.quick(1)
@pytest.mark.parametrize("case", ["repeated heads", "as in Llama", "apart"])
def test_later_passes_still_find_a_module_that_it_took_in(case):
    class Change(nn.Module):
        def forward(self, q, k, v):
            if case == "apart":
                return q * 2, repeated(k), repeated(v)
            return CASES[case][1]["change"](q, k, v)

    forward = exported(Attention(key_width=16, change=Change()))[1]
    program = forward.apply(*FUSIONS, P.Backward(), P.Recompute("layer.change"))
    assert "run again" in program.history[-1]


def test_trained_angles_get_their_gradient(device):
    layer = Attention()
    layer.speed = nn.Parameter(torch.tensor(0.01))
    layer.change = lambda q, k, v: (turned(q, speed=layer.speed), turned(k, speed=layer.speed), v)
    model, forward = exported(layer)
    program = forward.apply(*FUSIONS, P.Backward())
    assert kind(program) == PACKED
    assert_near_eager(model, sg.Executor(program, device=device, backend="reference"), batch())


@pytest.mark.quick(1)
@pytest.mark.parametrize("mask_of", [padding, lambda x: padding(x) * 2.0], ids=["mask", "bias"])
def test_a_mask_or_a_bias_is_taken(mask_of, device):
    model, forward = exported(Attention(), mask_of)
    program = forward.apply(*FUSIONS, P.Backward())
    assert kind(program) == "packed_attention"
    assert_near_eager(model, sg.Executor(program, device=device, backend="reference"), batch())


@pytest.mark.parametrize(
    ("passes", "options", "reason"),
    [
        ([P.FuseAttention()], {}, "not in half precision"),
        (FUSIONS, {"scale": -0.5}, "scale is not positive"),
        (FUSIONS, {"dropout_p": 0.99}, "dropout is above"),
    ],
)
def test_the_history_says_what_is_left_to_torch(passes, options, reason):
    program = exported(Attention(**options))[1].apply(*passes)
    assert kind(program) == KINDS[2] and reason in program.history[-1]


def test_tensor_parallel_must_come_first():
    fused = exported(Attention())[1].apply(P.Amp("bf16"), P.FuseAttention())
    with pytest.raises(sg.StepgraphError, match="move TensorParallel before FuseAttention"):
        fused.apply(P.TensorParallel(2))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "rotated", "rotary", "repeated heads"])
@pytest.mark.parametrize("recompute", [(), ("layer",)], ids=["kept", "recomputed"])
def test_it_passes_the_comparison_with_its_dropout_on(case, recompute, device):
    forward = exported(Attention(dropout_p=0.3, **CASES[case][1]), padding)[1]
    program = forward.apply(*FUSIONS, P.Backward(), P.Recompute(modules=recompute), P.Sgd(0.1))
    report = sg.compare(program, device=device)
    assert report, report
    assert "off in all tests" not in str(report)
    if device == "cuda" and not without_hopper():
        assert HOPPER_KERNEL in str(report) and "plain torch" not in str(report)


class Stored(nn.Module):
    """What version1-attention.sgp was exported from, through FUSIONS and Backward."""

    def __init__(self):
        super().__init__()
        self.packed = Attention(key_width=16, enable_gqa=True, scale=0.5)
        self.apart = Attention(is_causal=True, **CASES["rotated"][1])

    def forward(self, x, mask):
        return self.apart(self.packed(x, mask))


def test_version_1_still_computes_what_its_model_does():
    program = sg.load(Path(__file__).parents[2] / "data" / "version1-attention.sgp")
    assert program.op_counts().keys() >= set(KINDS[:2])
    model, exe = with_loss(Stored(), padding), sg.Executor(program, device="cpu")
    model.load_state_dict(exe.state_dict())
    assert_near_eager(model, exe, batch())


@pytest.mark.quick(1)
@pytest.mark.parametrize("case", ["plain", "rotary", "repeated heads"])
def test_onnx_runtime_gives_the_same(case):
    pytest.importorskip("onnxruntime")
    model, forward = exported(Attention(**CASES[case][1]), padding)
    program = forward.apply(P.Amp("fp16"), *FUSIONS[1:], P.Backward())
    assert_near_eager(model, sg.Executor(program, backend="onnxruntime"), batch(2, 9))


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", "rotated", "rotary"])
def test_compiled_for_sizes_that_change(case):
    model, forward = exported(Attention(**CASES[case][1]), padding)
    exe = sg.Executor(forward.apply(*FUSIONS, P.Backward()), device="cuda")
    for sizes in [(3, 70), (2, 131), (5, 64), (4, 16)]:
        for _ in range(4):  # until it is a CUDA graph
            assert_near_eager(model, exe, batch(*sizes))
    # For the first shape, and then for all: the number of tiles does not matter.
    assert [len(compilations) for compilations in exe._backend.lowered.values()] == [2]


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew_and_a_seed_repeats_them():
    forward, feed = exported(Attention(dropout_p=0.3))[1], batch()
    exe = sg.Executor(forward.apply(*FUSIONS, P.Backward()), device="cuda")

    def losses():
        torch.manual_seed(1)
        return [exe.run(feed)["loss"].item() for _ in range(5)]

    losses()
    assert len(set(first := losses())) == 5 and losses() == first


@pytest.mark.gpu
def test_recompute_keeps_no_projection():
    layers = nn.Sequential(*(Attention(dropout_p=0.1) for _ in range(12)))
    feed = {"x": torch.randn(256, 128, 32)}
    forward = sg.export(Net(lambda m, x: m.layers(x), layers=layers), feed)

    def peak(*recompute):
        program = forward.apply(*FUSIONS, P.Backward(), *recompute)
        exe = sg.Executor(program, device="cuda", backend="lowered")
        exe.run(feed, ["layers.0.q.weight@GRAD"])
        torch.cuda.reset_peak_memory_stats()
        exe.run(feed, ["layers.0.q.weight@GRAD"])
        return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()

    # A layer keeps its fp32 input and attention's bf16 result. The projection would double that.
    kept, projection = feed["x"].numel() * (4 + 2), 3 * feed["x"].numel() * 2
    assert peak(P.Recompute(modules=["layers.*"])) < min(peak(), 12 * kept + 6 * projection)
