"""transformers' mixtures of experts follow eager, with no code of their own."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import stepgraph as sg
from stepgraph import passes as P
from tests.onnx.files import train, written
from tests.support.experts import (
    PUBLISHED,
    adapted,
    assert_follows_eager,
    fused,
    language_loss,
    padded,
    published,
    tokens_for,
)

FORMS = [(name, None) for name in PUBLISHED] + [
    ("mixtral", "eager"),
    ("gpt_oss", "eager"),
    ("deepseek_v3", "batched_mm"),
]


def routers(model):
    return [x for n, x in model.named_parameters() if n.endswith(("gate.weight", "router.weight"))]


@pytest.mark.quick(1)
@pytest.mark.parametrize(("name", "implementation"), FORMS)
def test_loss_and_gradients(name, implementation, device):
    model, batches = published(name, implementation), [padded(), padded(1)]
    program = fused(sg.export(model, batches[0], fn=language_loss))
    assert program.op_counts()["expert_mlp"] == 1
    assert "fused into expert_mlp by FuseMoe" in program.explain()
    assert_follows_eager(program, model, batches, language_loss, device=device)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe", "llama4_text"])
def test_tied_scores_send_all_tokens_to_the_same_experts(name):
    model, batch = published(name), tokens_for()
    for weight in routers(model):
        torch.nn.init.zeros_(weight)
    program = fused(sg.export(model, batch, fn=language_loss))
    assert_follows_eager(program, model, [batch], language_loss, backend="lowered")


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_training_on_padded_batches_passes_compare(precision, device):
    model, batches = published("qwen3_moe", output_router_logits=False), [padded(), padded()]
    passes = P.training(P.AdamW(1e-2), precision=precision, max_norm=1.0)
    program = sg.export(model, batches[0], fn=language_loss).apply(*passes)
    assert {"expert_mlp", "pack_tokens"} <= program.op_counts().keys()
    report = sg.compare(program, batches, device=device)
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("implementation", [None, "eager"])
def test_a_train_step_with_checkpointing_at_any_length(implementation):
    models = [published("mixtral", implementation, output_router_logits=False) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    models[0].gradient_checkpointing_enable()
    step = sg.TrainStep(models[0], optimizers[0], fn=language_loss, precision="fp32")
    for sizes in (2, 7), (3, 5), (2, 9):
        step(batch := tokens_for(*sizes))
        language_loss(models[1], **batch).backward()
        optimizers[1].step(), optimizers[1].zero_grad()
    assert step.program.op_counts()["expert_mlp"] == 2  # one of them in the backward
    torch.testing.assert_close(*(model.state_dict() for model in models))


@pytest.mark.slow
def test_jetmoe_fuses_its_mlp_and_says_what_its_attention_keeps():
    model, batches = published("jetmoe", kv_channels=4, num_local_experts=4), [padded(), padded(1)]
    program = fused(sg.export(model, batches[0], fn=language_loss))
    assert (program.op_counts()["expert_mlp"], program.op_counts()["expert_linear"]) == (1, 2)
    assert program.explain().count("not fused by FuseMoe") == 2
    assert program.explain().count("each of its experts is a single linear layer") == 2
    assert_follows_eager(program, model, batches, language_loss)


def with_router_losses(model, **batch):
    return model(**batch, output_router_logits=True).loss


@pytest.mark.slow
def test_switch_transformers_drops_what_exceeds_its_capacity():
    model, batches = (
        published("switch", dropout_rate=0.0, router_jitter_noise=0.0),
        [padded(), padded(2)],
    )
    program = fused(sg.export(model, batches[0], fn=with_router_losses))
    assert program.op_counts()["expert_mlp"] == 2
    assert_follows_eager(program, model, batches, with_router_losses, tol=1e-4)


@pytest.mark.slow
def test_switch_transformers_with_its_dropout():
    batches = [tokens_for(), tokens_for()]
    forward = sg.export(published("switch"), batches[0], fn=language_loss)
    program = forward.apply(*P.training(P.AdamW(1e-2), precision="fp32"))
    assert program.op_counts()["expert_mlp"] == 2
    report = sg.compare(program, batches, device="cpu")
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_experts_never_touches_their_whole_weights(name, device):
    model, batch = adapted(name), tokens_for()
    forward = sg.export(model, batch, fn=language_loss)
    program = fused(forward)
    assert program.op_counts()["expert_mlp"] == 1
    assert not {"baddbmm", "einsum"} & program.op_counts().keys()
    assert_follows_eager(program, model, [batch], language_loss, device=device)
    exe = sg.Executor(program.apply(P.Backward(), P.Sgd(0.1)), device="cpu", backend="reference")
    with FlopCounterMode(display=False) as ours:
        exe.run(batch)
    assert ours.get_flop_counts()["Global"][torch.ops.stepgraph.within_groups] == 2 * 28 * 2 * (
        (16 + 16 + 8 + 16) if name == "qwen3_moe" else (16 + 48 + 24 + 16)
    )


@pytest.mark.slow
def test_a_training_step_as_an_onnx_file(tmp_path):
    batches = [tokens_for(), tokens_for(rows=1)]
    forward = sg.export(published("gpt_oss"), batches[0], fn=language_loss)
    program = fused(forward).apply(P.Backward(), P.Sgd(0.1))
    _, state = train(written(program, tmp_path / "experts.onnx"), batches)
    exe = sg.Executor(program, device="cpu")
    for batch in batches:
        exe.run(batch)
    torch.testing.assert_close(state, {name: exe.scope[name] for name in state})
