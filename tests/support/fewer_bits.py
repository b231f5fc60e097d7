"""A decoder that is just wide enough for Float8, with and without adapters."""

import torch
import transformers as hf

from stepgraph import passes as P


def llama(layers=1, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 160}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    config = hf.LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes | heads | options)
    return hf.LlamaForCausalLM(config).train()


def with_lora(model, **options):
    import peft

    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear", **options})
    model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # or A would have no gradient
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def tokens(rows=2, length=9):
    ids = torch.randint(160, (rows, length), generator=torch.Generator().manual_seed(rows))
    return {"input_ids": ids, "labels": ids.clone()}


def own_loss(model, **batch):
    return model(**batch).loss


def training(forward, *first, precision="bf16", **options):
    return forward.apply(*first, *P.training(P.AdamW(1e-3), precision=precision, **options))


def note(program, name):
    """What the pass of that name says it did."""
    return next(line for line in program.history if line.startswith(name)).partition(": ")[2]
