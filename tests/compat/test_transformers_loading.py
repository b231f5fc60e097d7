"""`with_state` reads a folder as `from_pretrained` does, whatever names the files use."""

import pickle
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import stepgraph as sg
from tests.support.distributed import assert_identical, error_of

hf = pytest.importorskip("transformers")
SIZES = {"hidden_size": 8, "intermediate_size": 6, "num_attention_heads": 2, "vocab_size": 9}
SIZES |= {"num_hidden_layers": 1, "num_key_value_heads": 2, "use_cache": False}


def program_of(model):
    """It has all of the model's state, and spares the trace."""
    first = next(iter(dict(model.named_parameters())))
    return sg.export(model, {"x": torch.ones(1)}, fn=lambda m, x: x * m.get_parameter(first).sum())


def started(program):
    return sg.Executor(pickle.loads(pickle.dumps(program)), device="cpu").state_dict()


def ones(name, shape, dtype):
    return torch.ones(shape)


def on_meta(kind, config):
    with torch.device("meta"):
        return kind(config)


def test_experts_that_are_stored_one_by_one_are_joined(tmp_path):
    config = hf.MixtralConfig(**SIZES, num_local_experts=11)
    (saved := hf.MixtralForCausalLM(config)).save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    assert stored.keys() != saved.state_dict().keys()
    program = program_of(on_meta(type(saved), config))
    assert_identical(started(program.with_state(tmp_path)), dict(saved.state_dict()))
    save_file({key: x for key, x in stored.items() if "experts.3." not in key}, file)
    assert "has shape [10, " in error_of(program.with_state, tmp_path)


def test_old_names_and_another_head(tmp_path):
    config = hf.BertConfig(**SIZES)
    (saved := hf.BertForMaskedLM(config)).save_pretrained(tmp_path)
    stored = load_file(file := tmp_path / "model.safetensors")
    save_file({k.replace("Norm.weight", "Norm.gamma"): x for k, x in stored.items()}, file)
    base = on_meta(lambda config: hf.BertModel(config, add_pooling_layer=False), config)
    with pytest.warns(UserWarning, match="no use for 'cls."):
        program = program_of(base).with_state(tmp_path)
    assert_identical(started(program), dict(saved.bert.state_dict()))


def test_a_wrapped_model_with_adapters_but_not_two_of_them(tmp_path):
    peft, config = pytest.importorskip("peft"), hf.LlamaConfig(**SIZES)
    (saved := hf.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    adapted = peft.get_peft_model(on_meta(type(saved), config), peft.LoraConfig(r=2))
    program = program_of(adapted).with_state(ones)
    assert "lacks 'base_model.model.model.layers.0" in error_of(program.with_state, tmp_path)
    found = started(program.with_state(tmp_path, strict=False))
    frozen = {k.replace(".base_layer", "")[17:]: x for k, x in found.items() if "lora" not in k}
    assert_identical(frozen, dict(saved.state_dict()))
    pair = nn.ModuleDict({name: on_meta(type(saved), config) for name in ("teacher", "student")})
    assert "lacks 'teacher." in error_of(program_of(pair).with_state, tmp_path, strict=False)


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.quick(1)
def test_a_base_and_then_an_adapter_with_a_module_that_it_trained_whole(tmp_path, dora):
    peft, config = pytest.importorskip("peft"), hf.LlamaConfig(**SIZES)
    options = {"r": 2, "modules_to_save": ["lm_head"], "use_dora": dora}
    (base := hf.LlamaForCausalLM(config)).save_pretrained(tmp_path / "base")
    real, blank = (
        peft.get_peft_model(model, peft.LoraConfig(**options))
        for model in (base, hf.LlamaForCausalLM(config))
    )
    program = program_of(blank).with_state(tmp_path / "base", strict=False)
    heads = {key: x for key, x in started(program).items() if "lm_head" in key}
    assert len(heads) == 2 and all(x.equal(real.state_dict()[key]) for key, x in heads.items())
    for parameter in (p for p in real.parameters() if p.requires_grad):
        parameter.data.normal_()
    real.save_pretrained(tmp_path / "adapter")
    program = program.with_state(tmp_path / "adapter", strict=False)
    assert_identical(started(program), dict(real.state_dict()))


def test_a_tied_head_is_read_though_the_exported_model_has_lost_the_tie(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    config = hf.LlamaConfig(**SIZES, tie_word_embeddings=True)
    (saved := hf.LlamaForCausalLM(config)).save_pretrained(tmp_path)
    with accelerate.init_empty_weights():
        empty = hf.LlamaForCausalLM(config)
    assert "model.tie_weights()" in error_of(program_of, empty)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        program_of(on_meta(hf.LlamaModel, config)).with_state(tmp_path)
    program = program_of(empty.requires_grad_(False)).with_state(ones)
    assert_identical(started(program.with_state(tmp_path, strict=False)), dict(saved.state_dict()))


@pytest.mark.parametrize(
    ("names", "options"),
    [(["default", "reference"], {"modules_to_save": ["norm"]}), (["mine"], {"use_dora": True})],
)
def test_an_adapter_with_a_name_is_read_from_the_folder_of_that_name(tmp_path, names, options):
    peft, config = pytest.importorskip("peft"), hf.LlamaConfig(**SIZES)
    model = peft.get_peft_model(hf.LlamaForCausalLM(config), peft.LoraConfig(**options), names[0])
    for name in names[1:]:
        model.add_adapter(name, peft.LoraConfig(**options))
    program = program_of(model)
    for key, parameter in model.named_parameters():
        if f".{names[-1]}." in key:
            parameter.data.normal_()
    model.save_pretrained(tmp_path)
    program = program.with_state(tmp_path / names[-1], strict=False)
    assert_identical(started(program), dict(model.state_dict()))


def test_an_embedding_of_which_peft_trains_some_rows(tmp_path):
    peft, config = pytest.importorskip("peft"), hf.LlamaConfig(**SIZES)
    (base := hf.LlamaForCausalLM(config)).save_pretrained(tmp_path / "base")
    real, blank = (
        peft.get_peft_model(model, peft.LoraConfig(trainable_token_indices=[3, 4]))
        for model in (base, hf.LlamaForCausalLM(config))
    )
    real.save_pretrained(tmp_path / "adapter")
    program = program_of(blank).with_state(tmp_path / "base", strict=False)
    program = program.with_state(tmp_path / "adapter", strict=False)
    assert_identical(started(program), dict(real.state_dict()))
