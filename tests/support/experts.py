"""Tiny mixtures of experts from transformers."""

import peft
import torch
import transformers

import stepgraph as sg
from stepgraph import passes as P

_COMMON = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "use_cache": False,
    "pad_token_id": 0,
}
_GROUPED = {
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 8,
    "first_k_dense_replace": 0,
}
_LATENT = dict.fromkeys(
    ("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8
)
PUBLISHED = {
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 8, "output_router_logits": True},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "deepseek_v3": _GROUPED | _LATENT,
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "swiglu_limit": 1.0},
    "glm4_moe": _GROUPED | {"head_dim": 8},
    "llama4_text": {"num_local_experts": 4, "head_dim": 8, "intermediate_size_mlp": 24},
}
_SWITCH = {
    **dict.fromkeys(("num_layers", "num_decoder_layers"), 1),
    **dict.fromkeys(("num_sparse_encoder_layers", "num_sparse_decoder_layers"), 1),
    **{"d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2, "num_experts": 4},
    **{"vocab_size": 50, "expert_capacity": 2, "decoder_start_token_id": 0, "use_cache": False},
}


def published(name, implementation=None, **changes):
    torch.manual_seed(0)
    if name == "switch":
        config = transformers.SwitchTransformersConfig(**_SWITCH | changes)
        return transformers.SwitchTransformersForConditionalGeneration(config)
    config = transformers.AutoConfig.for_model(name, **_COMMON | PUBLISHED.get(name, {}) | changes)
    chosen = {"experts_implementation": implementation} if implementation else {}
    model = transformers.AutoModelForCausalLM.from_config(config, **chosen)
    for key, tensor in model.state_dict().items():
        if key.endswith("bias"):
            tensor.normal_(std=0.1)
    return model


def adapted(name):
    targets = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    config = peft.LoraConfig(r=2, lora_alpha=6, target_modules=[], target_parameters=targets)
    model = peft.get_peft_model(published(name), config)
    for key, parameter in model.named_parameters():
        if "lora_B" in key:
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def tokens_for(rows=2, length=7):
    ids = torch.randint(1, 50, (rows, length))
    return {"input_ids": ids, "labels": ids.clone()}


def padded(rows=3):
    batch = tokens_for(rows=rows)
    mask = torch.arange(7) < torch.tensor([7, 2, 4])[:rows, None]
    return batch | {"attention_mask": mask.long(), "labels": batch["labels"].where(mask, -100)}


def language_loss(model, **batch):
    return model(**batch).loss


def assert_follows_eager(
    program, model, batches, fn, *, device="cpu", backend="reference", tol=1e-5
):
    """In the loss and all gradients. An idle expert's, which eager leaves out, must be zeros."""
    exe = sg.Executor(program.apply(P.Backward()), device=device, backend=backend)
    trained = {f"{n}@GRAD": x for n, x in model.named_parameters() if x.requires_grad}
    for batch in batches:
        loss = fn(model, **batch)
        gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        expected = {"loss": loss.detach(), **dict(zip(trained, gradients, strict=True))}
        found = exe.run(batch, list(expected))
        torch.testing.assert_close(found, expected, rtol=10 * tol, atol=tol, check_device=False)


def fused(program):
    return program.apply(P.Simplify(), P.FuseMoe())
