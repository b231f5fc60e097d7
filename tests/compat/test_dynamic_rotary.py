"""A dynamic NTK rotary follows the lengths as transformers' own code does."""

import copy

import pytest
import torch
import transformers
from transformers.models.gemma3.modeling_gemma3 import Gemma3RotaryEmbedding
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

import stepgraph as sg

DYNAMIC = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
SIZES = {"head_dim": 8, "max_position_embeddings": 8}


def llama():
    config = transformers.LlamaConfig(rope_parameters=dict(DYNAMIC), **SIZES)
    return LlamaRotaryEmbedding(config), ()


def for_one_kind_of_layer():
    usual = {"rope_type": "default", "rope_theta": 10.0}
    kinds = {"full_attention": dict(DYNAMIC), "sliding_attention": usual}
    config = transformers.Gemma3TextConfig(rope_parameters=kinds, **SIZES)
    return Gemma3RotaryEmbedding(config), ("full_attention",)


@pytest.mark.quick(1)
@pytest.mark.parametrize("make", [llama, for_one_kind_of_layer])
def test_it_grows_stays_and_starts_anew(make):
    rotary, options = make()

    def fn(module, positions):
        return module(torch.ones(1), positions, *options)[1]

    def feed(length):
        return {"positions": torch.arange(length)[None]}

    eager = copy.deepcopy(rotary)
    program = sg.export(rotary, feed(6), fn=fn, dynamic={"positions": [None, "seq"]})
    exe = sg.Executor(program, device="cpu")
    for length in (12, 20, 10, 8, 7, 8, 9):
        torch.testing.assert_close(exe.run(feed(length))["output"], fn(eager, **feed(length)))
    assert rotary.max_seq_len_cached == 8
