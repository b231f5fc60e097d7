"""Our Triton kernels are compiled before the first run launches them."""

import pytest
import torch
import transformers

import stepgraph as sg
from stepgraph import passes as P
from stepgraph._ops.kernels import imagining_a_gpu
from stepgraph._runtime.backends.compiled import triton_kernels

triton = pytest.importorskip("triton")


def qwen(width):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 64, "head_dim": width}
    heads = {"num_attention_heads": 3, "num_key_value_heads": 1}
    config = transformers.Qwen3Config(num_hidden_layers=2, use_cache=False, **sizes, **heads)
    batch = dict.fromkeys(("input_ids", "labels"), torch.randint(64, (2, 48)))
    forward = sg.export(transformers.Qwen3ForCausalLM(config), batch, check=False)
    return forward.apply(*P.training(P.Sgd(0.1), precision="bf16")), batch


@pytest.mark.slow
def test_each_distinct_launch_is_found_without_a_gpu():
    with imagining_a_gpu():
        graph = sg.lower(qwen(64)[0], device="cpu")._graph
        found = {each.args[0].__module__ for each in triton_kernels.compilations(graph)}
        assert "stepgraph._ops.rotary.triton_heads" in found
        calls = [node for node in graph.nodes if str(node.target).startswith("stepgraph.norm_rot")]
        assert len(calls) == 4 and len(triton_kernels.compilations(graph)) < 2 + len(calls)


@pytest.mark.gpu
def test_the_first_run_finds_them_compiled(monkeypatch):
    (program, batch), compiled = qwen(32), []

    def note(*, fn, is_manual_warmup, **_):
        compiled.append((fn.module, is_manual_warmup))

    monkeypatch.setenv("STEPGRAPH_CACHE", "")
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    assert sg.Executor(program, backend="compiled").run(batch)["loss"].isfinite()
    assert ("stepgraph._ops.rotary.triton_heads", True) in compiled
    assert all(is_ahead for module, is_ahead in compiled if module.endswith("triton_heads"))
