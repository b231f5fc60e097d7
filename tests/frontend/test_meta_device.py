"""A model on the meta device gives a program without values."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import stepgraph as sg
from stepgraph import passes as P
from tests.support.distributed import error_of

X = {"x": torch.arange(8.0).view(2, 4)}


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("gain", torch.arange(4.0), persistent=False)
        self.register_buffer("unused", torch.ones(2), persistent=False)

    def forward(self, x):
        return (self.second(self.first(x)) * self.gain.to(x.device)).square().mean()


def on_meta(make, *args):
    with torch.device("meta"):
        return make(*args)


def test_it_is_transformed_and_stored_without_values_and_says_what_it_lacks(tmp_path):
    real, passes = Scaled(), P.training(P.Adam(0.1), precision="fp32")
    sg.export(on_meta(Scaled), X).apply(*passes).save(tmp_path / "empty.sgp")
    program = sg.load(tmp_path / "empty.sgp")
    assert "did not check" in str(program) and "without values: first.weight" in str(program)
    assert sg.estimate_memory(program).peak_bytes
    for call in (sg.Executor, sg.compare):
        assert "no values for 'first.weight', 'first.bias'" in error_of(call, program)

    file = tmp_path / "weights.safetensors"
    save_file({k: x for k, x in real.state_dict().items() if k != "first.weight"}, file)
    for weights in (file, lambda name, shape, dtype: torch.ones(shape)):
        assert "with_state({'gain': tensor})" in error_of(sg.Executor, program.with_state(weights))
    exe = sg.Executor(program.with_state(file).with_state({"gain": real.gain}), device="cpu")
    torch.testing.assert_close(exe.run(X)["loss"], real(**X))
    assert sg.Executor(program, device="cpu", scope=exe.scope).run(X)


def test_a_selection_by_data_needs_no_values_nor_do_passes_under_the_meta_device():
    def loss(model, x):
        return (y := model(x))[y > 0].mean()

    with torch.device("meta"):
        forward = sg.export(nn.Linear(4, 4), X, fn=loss)
        program = forward.apply(P.Backward(), P.LossScale(), P.Sgd(0.1))
    real = nn.Linear(4, 4)
    exe = sg.Executor(program.with_state(real.state_dict()), device="cpu")
    torch.testing.assert_close(exe.run(X)["loss"], loss(real, **X))


def test_what_cannot_do_without_values_says_so():
    model = on_meta(Scaled)
    step = sg.TrainStep
    assert "with_state" in error_of(lambda: step(model, torch.optim.SGD(model.parameters()))(X))
    assert "branches on data" in error_of(sg.export, model, X, fn=lambda m, x: m(x) or x.sum())
    model.table = torch.ones(4, device="meta")
    assert 'device="cpu"' in error_of(sg.export, model, X, fn=lambda m, x: m(x * m.table))
    model.first.bias = nn.Parameter(model.second.bias.detach())
    assert "share memory" in error_of(sg.export, model, X)


@pytest.mark.quick(1)
@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Bert", "GPTJ", "Phi3", "Qwen3"])
def test_the_unsaved_buffers_of_transformers_are_those_of_a_real_model(family, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    more = {"num_key_value_heads": 2, "head_dim": 8, "rotary_dim": 4, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(
        **sizes, **more, num_hidden_layers=1, use_cache=False
    )
    make = transformers.AutoModelForCausalLM.from_config
    real, empty = make(config).eval(), on_meta(make, config).eval()
    real.save_pretrained(tmp_path)
    feed = {"input_ids": torch.tensor([[1, 5, 2], [3, 3, 8]])}
    drawn = torch.get_rng_state()
    program = sg.export(empty, feed).with_state(tmp_path)
    assert torch.get_rng_state().equal(drawn) and all(x.is_meta for x in empty.buffers())
    exe = sg.Executor(program, device="cpu")
    torch.testing.assert_close(exe.run(feed)["logits"], real(**feed).logits)
    for name, buffer in real.named_buffers():
        assert name not in exe.scope or exe.scope[name].equal(buffer)
