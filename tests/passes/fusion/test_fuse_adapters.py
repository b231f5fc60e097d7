import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.kernels import imagining_a_gpu
from tests.support.eager import eager_step
from tests.support.fusions import Net, assert_equals_eager
from tests.support.lowering import notes

PASSES = P.FuseAdapters(), P.FuseLinears()


class Adapted(nn.Module):
    def __init__(self, inputs, outputs, rank=2, scale=0.7, dropout=0.0):
        super().__init__()
        self.base, self.scale, self.dropout = nn.Linear(inputs, outputs), scale, dropout
        self.a, self.b = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        self.base.weight.requires_grad_(False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(F.dropout(x, self.dropout))) * self.scale


def fused(function, device="cpu", **parts):
    model = Net(function, **parts or {"fc": Adapted(8, 16)})
    return assert_equals_eager(model, {"x": torch.randn(3, 5, 8)}, *PASSES, device=device)


SPELLINGS = {
    "peft": lambda m, x: m(x),
    "matmuls": lambda m, x: (x @ m.a.weight.t() @ m.b.weight.t()) / 3 + m.base(x),
    "alpha": lambda m, x: torch.add(m.base(x), m.b(2 * m.a(x)), alpha=-0.3),
    "rows": lambda m, x: m.base(x.view(-1, 8)).view(-1, 5, 16) + m.b(m.a(x)),
    "another input": lambda m, x: m.base(x) + m.b(m.a(x.sin())),
}


@pytest.mark.quick(3)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_layer_and_its_adapter_become_one(name, device):
    counts = fused(lambda m, x: SPELLINGS[name](m.fc, x), device).op_counts()
    assert (counts["adapted_linear"], counts["add"]) == (1, 0)


LEFT_ALONE = {
    "an activation": lambda m, x: m.base(x) + m.b(m.a(x).tanh()),
    "a scaled layer": lambda m, x: torch.add(m.b(m.a(x)), m.base(x), alpha=2),
    "a layer that is read twice": lambda m, x: ((y := m.base(x)) + m.b(m.a(x))) * y,
    "a broadcast": lambda m, x: m.base(x) + m.b(m.a(x[:, :1])),
    "a bias in the adapter": lambda m, x: m.base(x) + F.linear(m.a(x), m.b.weight, m.base.bias),
}


@pytest.mark.parametrize("name", LEFT_ALONE)
def test_what_is_no_adapter_is_left_alone(name):
    assert fused(lambda m, x: LEFT_ALONE[name](m.fc, x)).op_counts()["adapted_linear"] == 0


@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_siblings_merge_with_other_ranks_or_no_adapter(dropout):
    plain = nn.Linear(8, 8).requires_grad_(False)
    parts = {"q": Adapted(8, 16, 3, 2, dropout), "k": plain, "v": Adapted(8, 8)}
    counts = fused(lambda m, x: m.q(x)[..., 8:] * m.k(x) * m.v(x), **parts).op_counts()
    assert (counts["adapted_linear"], counts["linear"]) == (1, 2 if dropout else 0)


@pytest.mark.parametrize("read_whole", [False, True])
def test_a_layer_that_the_model_cuts_keeps_its_fusions_behind_pefts_cast(read_whole):
    def function(m, x):
        heads = m.qkv(x).float().unflatten(2, (3, 1, 8)).permute(2, 0, 3, 1, 4)
        both = m.up(F.scaled_dot_product_attention(*heads.unbind())).float()
        gate, value = both.chunk(2, -1)
        return m.down(F.silu(gate) * value) + (both.sum() if read_whole else 0)

    model = Net(function, qkv=Adapted(8, 24), up=Adapted(8, 32), down=Adapted(16, 8))
    passes = P.Amp("fp16"), P.Simplify(), *PASSES, P.FuseAttention(), P.Backward()
    program = sg.export(model, feed := {"x": torch.randn(3, 5, 8)}).apply(*passes)
    counts = program.op_counts()
    assert (counts["packed_attention"], counts["gated_mlp"]) == (1, not read_whole)
    expected = eager_step(model, feed)
    found = sg.Executor(program, device="cpu").run(feed, list(expected))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02, check_dtype=False)


def test_a_sibling_whose_adapter_reads_the_other_is_not_merged():
    def function(m, x):
        return m.k.base(x) + m.k.b(m.k.a(m.q(x)))

    assert fused(function, q=Adapted(8, 8), k=Adapted(8, 8)).op_counts()["adapted_linear"] == 2


def test_an_mlp_takes_its_adapters_along(device):
    parts = {"up": Adapted(8, 16), "down": Adapted(16, 8)}
    counts = fused(lambda m, x: m.down(F.gelu(m.up(x))), device, **parts).op_counts()
    assert (counts["mlp"], counts["adapted_linear"]) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "dropout"),
    [
        (torch.bfloat16, 0.0),
        pytest.param(torch.float32, 0.0, marks=pytest.mark.slow),
        pytest.param(torch.float32, 0.1, marks=pytest.mark.slow),
    ],
)
def test_a_llama_with_lora_keeps_its_fusions_and_copies_no_frozen_weight(dtype, dropout, tmp_path):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=64, num_hidden_layers=1, use_cache=False,
        num_attention_heads=2, num_key_value_heads=1,
    )  # fmt: skip
    lora = peft.LoraConfig(
        r=4, target_modules="all-linear", lora_dropout=dropout, init_lora_weights=False
    )
    model = peft.get_peft_model(transformers.LlamaForCausalLM(config).to(dtype), lora).train()
    tokens = torch.randint(32, (2, 8))
    forward = sg.export(model, {"ids": tokens}, fn=lambda m, ids: m(ids, labels=ids).loss)
    program = forward.apply(*P.training(P.AdamW(1e-3), precision="bf16"))
    counts = program.op_counts()
    assert counts["packed_attention"] == counts["rotary"] == counts["linear_cross_entropy"] == 1
    assert (counts["gated_mlp"], counts["adapted_linear"]) == ((0, 4) if dropout else (1, 2))
    program.save(tmp_path / "lora.sgp")
    program = sg.load(tmp_path / "lora.sgp")
    with imagining_a_gpu():
        assert sg.lower(program, device="cpu").kernels["add_norm"] == "CUDA kernel"
    joins = notes(sg.lower(program, device="cpu"))["ReadJoinsInPlace"]
    assert joins.startswith("2 " if dropout else "4 ")
    sg.testing.assert_matches_baseline(program)
