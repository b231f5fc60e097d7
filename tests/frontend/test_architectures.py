"""Real architectures go through `P.training` as they are, and match eager PyTorch."""

import pytest
import torch

import stepgraph as sg
from stepgraph import passes as P
from tests.support.eager import eager_step
from tests.support.zoo import ZOO

RATE = 0.01
# These run in CI, and the others with the slow tests.
QUICK = {"resnet", "vit", "unet", "lstm", "bert", "gpt2", "bloom", "mixtral", "whisper", "lora"}


def assert_near(found, expected, tolerance):
    """Each tensor by its norm. A gradient that is zero in theory is judged against the others."""
    assert found.keys() == expected.keys()
    gradients = [x.double().norm() for name, x in expected.items() if name.endswith("@GRAD")]
    floor = 0.01 * max(gradients, default=1e-3)
    for name, wanted in expected.items():
        assert (found[name].dtype, found[name].shape) == (wanted.dtype, wanted.shape), name
        error = (found[name].cpu().double() - wanted.cpu().double()).norm()
        assert error <= tolerance * (wanted.double().norm() + floor), name


def assert_trains_like_eager(name, batches, device, backend, tolerance):
    architecture = ZOO[name]
    model = architecture.model().to(device)
    forward = architecture.export(model)
    program = forward.apply(*P.training(P.Sgd(RATE), precision="fp32"))
    exe = sg.Executor(program, device=device, backend=backend)
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for sizes in batches:
        batch = {feed: x.to(device) for feed, x in architecture.batch(*sizes).items()}
        expected = eager_step(model, batch, architecture.fn)
        optimizer.step()
        assert_near(exe.run(batch, fetch=list(expected)), expected, tolerance)
        assert_near(exe.state_dict(), model.state_dict(), tolerance)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in ZOO]
)
def test_matches_eager_at_other_sizes_and_at_batch_one(name):
    assert_trains_like_eager(name, [(3, 7), (1, 5)], "cpu", "reference", 1e-4)


@pytest.mark.slow
def test_image_tokens_in_a_text():
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            num_hidden_layers=2, image_size=8, patch_size=4, **sizes
        ),
        text_config=transformers.LlamaConfig(num_hidden_layers=1, vocab_size=9, **sizes),
        image_token_index=2,
    )
    model = transformers.LlavaForConditionalGeneration(config).train()

    def batch(*starts):
        ids = torch.randint(3, 9, (len(starts), 10))
        for row, start in zip(ids, starts, strict=True):
            row[start : start + 4] = 2
        return {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(len(ids), 3, 8, 8)}

    exe = sg.Executor(sg.export(model, batch(1, 1)).apply(P.Backward()), device="cpu")
    expected = eager_step(model, other := batch(5, 2))
    assert_near(exe.run(other, fetch=list(expected)), expected, 1e-4)
    with pytest.raises(sg.StepgraphError, match="modeling_llava"):
        exe.run(batch(1, 8))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet", "vit", "unet", "bert", "bloom", "llama"])
def test_matches_eager_when_compiled(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert_trains_like_eager(name, [(3, 7)] * 3, "cuda", "compiled", 2e-3)
