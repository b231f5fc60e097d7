"""TensorParallel on adapters, and on the decoders whose heads do not lie in one even run."""

import pytest
import torch
import transformers as hf

import stepgraph as sg
from stepgraph import passes as P
from tests.support import sharding
from tests.support.distributed import assert_identical
from tests.support.transformers_zoo import VOCABULARY, make_batch, step

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "use_cache": False}
SIZES |= {"vocab_size": VOCABULARY, "pad_token_id": 3, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48, **SIZES}
CONFIGS = {
    "phi3": lambda: hf.Phi3Config(**GROUPED),
    "phi3+lora": lambda: hf.Phi3Config(**GROUPED),
    "llama+lora": lambda: hf.LlamaConfig(**GROUPED),
    "falcon-7b": lambda: hf.FalconConfig(**SIZES),
    "falcon-biased": lambda: hf.FalconConfig(**SIZES, bias=True),
    "falcon-biased+lora": lambda: hf.FalconConfig(**SIZES, bias=True),
    "falcon-40b": lambda: hf.FalconConfig(**SIZES, new_decoder_architecture=True, num_kv_heads=2),
    "falcon-rw": lambda: hf.FalconConfig(**SIZES, multi_query=False, alibi=True, bias=True),
    "bigcode": lambda: hf.GPTBigCodeConfig(**SIZES, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0),
    "olmo2": lambda: hf.Olmo2Config(**GROUPED),
    "stablelm": lambda: hf.StableLmConfig(**GROUPED, qk_layernorm=True, use_qkv_bias=True),
}


def make_model(name):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]())
    if "lora" in name:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.normal_(float(parameter.dim() == 1 and key.endswith("weight")), 0.15)
    return model.train()


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGS)
def test_every_matrix_is_split_and_the_result_equals_eager(on_ranks, name):
    model, batch = make_model(name), make_batch(name, rows=4)
    forward = sg.export(model, make_batch(name), fn=step, check=False)
    program = forward.apply(P.TensorParallel(2), P.Backward())
    observed = on_ranks(2, sharding.observe, program, batch)
    sharding.assert_all_ranks_match(observed, sharding.eager(model, batch, step))
    split = sharding.split_parameters(model, observed)
    matrices = {key for key, x in model.named_parameters() if x.dim() == 2 and "wpe" not in key}
    adapters = {key for key in matrices if "lora_" in key}
    assert matrices - adapters <= split, program.history[0]
    assert len(adapters & split) == len(adapters) // 2  # the other matrix has only the small rank


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi3+lora", "falcon-7b", "olmo2", "stablelm"])
def test_a_fused_step_in_bf16_and_its_checkpoint(on_ranks, name, tmp_path):
    forward = sg.export(make_model(name), make_batch(name), fn=step, check=False)
    recipe = P.training(P.Sgd(0.1), precision="bf16", max_norm=1.0)
    forward.apply(recipe[0], P.TensorParallel(2), *recipe[1:]).save(tmp_path / "step.sgp")
    program, batches = sg.load(tmp_path / "step.sgp"), [make_batch(name)] * 2
    assert program.history[1].count("with rows of") == 2
    found = on_ranks(2, sharding.train, program, batches, None, tmp_path / "saved")[0]
    expected = sharding.train(forward.apply(*recipe), batches)
    torch.testing.assert_close(found, expected, atol=3e-3, rtol=0.03)
    reader = sg.Executor(forward, device="cpu")
    reader.load(tmp_path / "saved")
    assert_identical(reader.state_dict() | {"norms": found["norms"]}, found)
