"""Whole transformers, wide enough for the kernels, on the sizes at which those change course."""

import json

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.kernels import KERNEL, without_hopper
from tests.support.zoo import SEQUENCES

VOCABULARY = 2**14 + 3  # enough for the matmuls of linear_cross_entropy
WIDE = {"hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "bert": ("MaskedLM", {"intermediate_size": 256}),
    "gpt2": ("CausalLM", {"use_cache": False, "bos_token_id": 1, "eos_token_id": 2}),
    "llama": ("CausalLM", {"use_cache": False, "intermediate_size": 256}),
}
SIZES = [(3, 20), (4, 129), (2, 2), (5, 63), (2, 64), (7, 65), (3, 127), (2, 128), (2, 300), (9, 3)]


def tokens(rows, length, padded):
    ids = torch.randint(3, VOCABULARY, (rows, length))
    if not padded:
        return {"input_ids": ids, "labels": ids.clone()}
    present = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": ids, "labels": ids.where(present, -100), "attention_mask": present.long()}


@pytest.mark.gpu
@pytest.mark.parametrize("padded", [False, True], ids=["full", "padded"])
@pytest.mark.parametrize("kind", MODELS)
def test_symbolic_code_and_its_graphs_agree_with_the_baseline(kind, padded):
    import transformers

    head, options = MODELS[kind]
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **WIDE, **options)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
    batches = [tokens(*size, padded) for size in SIZES * 2]  # the second time, each is replayed
    forward = sg.export(model, batches[0], fn=lambda m, **x: m(**x).loss, dynamic=SEQUENCES)
    program = forward.apply(*P.training(P.Lamb(1e-3), precision="bf16", max_norm=1.0))
    report = sg.compare(program, batches, device="cuda")
    assert report.ok, report
    kernels = json.loads(report.to_json())["kernels"]
    assert kernels["CUDA graph"] == "yes"
    assert kernels["add_norm"] == KERNEL and "plain torch" not in kernels["linear_cross_entropy"]
    if not without_hopper():
        assert kernels["packed_attention"] == "Hopper kernel"
        assert kernels["linear_cross_entropy"] == "Hopper kernel"
