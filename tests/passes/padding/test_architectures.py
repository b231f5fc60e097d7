"""Real architectures, as transformers builds them, through the whole of `P.training`."""

import functools
import itertools

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ir.body import Budget
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph._runtime import lowered
from tests.passes.padding.batches import (
    ANY_SHAPE,
    KINDS,
    LENGTH,
    ROWS,
    WORDS,
    assert_as_eager,
    cases,
    eager,
    padded,
)

transformers = pytest.importorskip("transformers")
SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SMALL | {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 16}
WINDOW = DECODER | {"sliding_window": 5}
ENCODER = SMALL | {"intermediate_size": 16}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 16, "num_layers": 1, "num_heads": 2}
EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 16}
MODELS = {
    "llama": ("llama", "CausalLM", DECODER),
    "lora": ("llama", "CausalLM", DECODER),
    "qwen3": ("qwen3", "CausalLM", DECODER),
    "gpt2": ("gpt2", "CausalLM", SMALL),
    "gemma3": ("gemma3_text", "CausalLM", WINDOW),
    "gemma2": ("gemma2", "CausalLM", WINDOW | {"attn_implementation": "eager"}),
    "mixtral": ("mixtral", "CausalLM", EXPERTS | {"output_router_logits": True}),
    "llama4": ("llama4_text", "CausalLM", EXPERTS | {"num_experts_per_tok": 1}),
    "bert": ("bert", "MaskedLM", ENCODER),
    "pooled bert": ("bert", "SequenceClassification", ENCODER),
    "pooled llama": ("llama", "SequenceClassification", DECODER | {"pad_token_id": 0}),
    "t5": ("t5", "Seq2SeqLM", T5 | {"decoder_start_token_id": 0}),
}
SPELLED_OUT = ("gemma2",)  # its attention is one op only in half precision


def own_loss(model, **batch):
    return model(**batch).loss


def built(name):
    kind, head, options = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS, use_cache=False, **options)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    if name == "lora":
        peft = pytest.importorskip("peft")
        settings = peft.LoraConfig(
            r=8, target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False
        )
        model = peft.get_peft_model(model, settings)
    return model


def batches(name, kinds=KINDS, lengths=(LENGTH,)):
    found = [padded(kind, length=n) for kind, n in zip(kinds, itertools.cycle(lengths))]
    for batch in found if name.startswith("pooled") else ():
        batch["labels"] = batch["input_ids"][:, 0] % 2
        batch["input_ids"] = batch["input_ids"] * batch["attention_mask"]
    return found


def trained(model, name, precision, **options):
    forward = sg.export(model, batches(name)[0], fn=own_loss, check=False, **options)
    program = forward.apply(*P.training(P.Sgd(0.0), precision=precision))
    (note,) = (line for line in program.history if line.startswith("SkipPadding"))
    assert "products compute" in note and "all tokens" not in note, note
    return program


@pytest.mark.slow
@pytest.mark.parametrize("name", cases([n for n in MODELS if n not in SPELLED_OUT], "llama"))
def test_gradients_are_those_of_eager(name, device):
    model = built(name).eval()
    program = trained(model, name, "fp32")
    sizes = assert_as_eager(
        program, model, own_loss, batches(name), tolerance=1e-4, device=device, backend="reference"
    )
    assert sizes[0]["tokens"] <= ROWS * LENGTH // 2


@pytest.mark.quick(0)
@pytest.mark.parametrize("name", cases(MODELS, "pooled bert"))
def test_fused_forms_with_dropout_match_the_baseline(name, device):
    program = trained(built(name).train(), name, "bf16")
    backend = "lowered" if device == "cuda" else "reference"
    given = batches(name, ("left", "label on padding", "holes"))
    sg.testing.assert_matches_baseline(program, given, device=device, backend=backend)


@pytest.mark.gpu
def test_changing_lengths_share_their_code_and_replay_graphs():
    model = built("llama").eval()
    exe = sg.Executor(trained(model, "llama", "bf16"))
    given = [padded(kind, seed=seed) for kind in KINDS for seed in range(2)]
    name = "model.layers.0.self_attn.v_proj.weight@GRAD"
    expected = [eager(model, own_loss, batch) for batch in given]
    for device in ("cpu", "cuda"):
        for batch, wanted in zip(given, expected, strict=True):
            found = exe.run({n: x.to(device) for n, x in batch.items()}, ["loss", name])
            assert all(
                (x.cpu() - wanted[n]).norm() < 0.03 * wanted[n].norm() for n, x in found.items()
            )
    (codes,) = exe._backend.lowered.values()
    assert len(codes) == 1 and len(exe._backend.graphs._captured) > 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases(["lora", "gpt2", "gemma3", "pooled bert"], "lora"))
def test_batches_of_any_shape_replay_a_few_graphs(name):
    model, given = built(name).eval(), batches(name, KINDS * 3, range(17, 38))
    dynamic = {key: ["batch", "seq"][: x.dim()] for key, x in given[0].items()}
    exe = sg.Executor(trained(model, name, "bf16", dynamic=dynamic))
    for batch in given:
        wanted = eager(model, own_loss, batch)
        found = exe.run(batch, list(wanted))
        ours, theirs = (torch.cat([x[n].cpu().flatten() for n in wanted]) for x in (found, wanted))
        assert (ours - theirs).norm() < 0.02 * theirs.norm()
        assert (ours - theirs)[1:].norm() < 0.04 * theirs[1:].norm()  # the gradients alone
    ((code,),) = exe._backend.lowered.values()
    assert code.uncaptured_dims == {"batch", "seq"}
    assert 1 <= len(exe._backend.graphs._captured) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lora", "gpt2", "gemma3", "mixtral", "bert"])
def test_no_layer_depends_on_the_shape_of_the_batch(name, monkeypatch):
    """Not even by its dropout."""
    program = trained(built(name).train(), name, "bf16", dynamic=ANY_SHAPE)
    symbolic = functools.partial(lowered.expand, symbols=["batch", "seq", "tokens"])
    monkeypatch.setattr(lowered, "expand", symbolic)
    with imagining_a_gpu():
        graph = sg.lower(program, device="cpu")._graph
    assert graph.uncaptured_dims == {"batch", "seq"}
    outside = (str(node.target) for node in graph.nodes if node.meta.get("uncaptured"))
    assert not [name for name in outside if name.startswith(("stepgraph.", "aten.mm"))]


@pytest.mark.slow
@pytest.mark.parametrize(("nbytes", "uncaptured"), [(2**30, {"batch", "seq"}), (2**12, set())])
def test_a_tight_budget_has_no_room_for_copies_between_graphs(nbytes, uncaptured, monkeypatch):
    program = trained(built("lora"), "lora", "bf16", dynamic=ANY_SHAPE)
    program._body.budget = Budget(nbytes, binding=False)
    symbolic = functools.partial(lowered.expand, symbols=["batch", "seq", "tokens"])
    monkeypatch.setattr(lowered, "expand", symbolic)
    with imagining_a_gpu():
        assert sg.lower(program, device="cpu")._graph.uncaptured_dims == uncaptured
