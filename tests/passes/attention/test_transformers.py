"""The masks and scores of real architectures, as transformers builds them."""

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph.ir import arguments
from stepgraph.ops import fused_attention, packed_attention
from tests.support.lowering import notes

transformers = pytest.importorskip("transformers")
FUSIONS = (P.Amp("bf16"), P.Simplify(), P.FuseLinears(), P.FuseAttention())
SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
DECODER = SMALL | {"intermediate_size": 16, "num_key_value_heads": 1, "head_dim": 16}
WINDOW = DECODER | {"sliding_window": 5}
EAGER = {"attn_implementation": "eager"}
T5 = {"d_model": 32, "d_kv": 16, "d_ff": 16, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}


def padded(rows, length):
    """On the left, on the right, and with a hole."""
    ids, mask = torch.randint(3, 40, (rows, length)), torch.ones(rows, length, dtype=torch.int64)
    mask[0, :3] = mask[1, -2:] = mask[1, 2] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def packed(rows, length):
    ids = torch.randint(3, 40, (rows, length))
    positions = torch.arange(length).repeat(rows, 1) % (length // 3 + 1)
    return {"input_ids": ids, "position_ids": positions, "labels": ids}


# The head, the configuration, the batches, and what the first attention must be given.
MODELS = {
    "qwen3": ("CausalLM", DECODER | {"num_hidden_layers": 2}, packed, "ranges"),
    "gemma2": ("CausalLM", WINDOW | EAGER, padded, "ranges fill softcap"),
    "llama": ("CausalLM", DECODER, padded, "ranges"),
    "gemma3_text": ("CausalLM", WINDOW, padded, "ranges"),
    "t5": ("Seq2SeqLM", T5 | {"decoder_start_token_id": 0}, padded, "bias"),
    "bloom": ("CausalLM", SMALL, padded, "ranges bias fill"),
    "mpt": ("CausalLM", {"d_model": 32, "n_layers": 1, "n_heads": 2}, padded, "ranges bias fill"),
    "gptj": ("CausalLM", SMALL | EAGER | {"rotary_dim": 8}, padded, "ranges fill"),
    "mpnet": ("MaskedLM", SMALL | {"intermediate_size": 16}, padded, "bias"),
}


def fused(kind):
    """The program, once all its attention is known to be fused without a dense mask."""
    head, options, batch, expected = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, vocab_size=40, use_cache=False, **options)
    model, example = getattr(transformers, f"AutoModelFor{head}").from_config(config), batch(2, 9)
    dynamic = {name: ["batch", "seq"] for name in example}
    forward = sg.export(
        model.train(), example, fn=lambda m, **x: m(**x).loss, dynamic=dynamic, check=False
    )
    program = forward.apply(*FUSIONS)
    assert not program.op_counts().keys() & {"softmax", "scaled_dot_product_attention"}
    nodes = program._body.graph.nodes
    calls = [arguments(n) for n in nodes if n.target in (fused_attention, packed_attention)]
    assert all(calls[0][name] for name in expected.split()) and not any(c["mask"] for c in calls)
    return program


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_it_computes_what_the_model_does(kind, device):
    program, batch = fused(kind).apply(P.Backward()), MODELS[kind][2]
    sg.testing.assert_matches_baseline(program, [batch(3, 70)], device=device, backend="reference")


@pytest.mark.slow
def test_packed_documents_are_mapped_once_for_all_layers(device):
    program = fused("qwen3")
    if device == "cuda":
        assert notes(sg.lower(program))["ShareTileMaps"] == "2 attentions share 1 maps"
