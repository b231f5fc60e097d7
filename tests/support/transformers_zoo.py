"""Tiny Hugging Face transformers, with weights large enough that every gradient tells."""

import torch
import transformers as hf

ROWS, LENGTH, WIDTH, VOCABULARY = 3, 6, 32, 101


def _bloom(head, dropout):
    config = hf.BloomConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        n_layer=1,
        n_head=4,
        pad_token_id=3,
        attention_dropout=dropout,
        hidden_dropout=dropout,
        use_cache=False,
    )
    return head(config)


def _gpt2(dropout):
    drops = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    sizes = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_layer": 1, "n_head": 4}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **drops, bos_token_id=0, eos_token_id=0))


def _sizes(dropout):
    return {
        "hidden_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "intermediate_size": 48,
        "hidden_dropout_prob": dropout,
        "attention_probs_dropout_prob": dropout,
    }


def _bert(dropout):
    config = hf.BertConfig(vocab_size=VOCABULARY, pad_token_id=60, **_sizes(dropout))
    return hf.BertForMaskedLM(config)


def _llama(dropout):
    config = hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **_sizes(dropout))
    return hf.LlamaForCausalLM(config)


def _t5(dropout):
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
    config = hf.T5Config(
        vocab_size=VOCABULARY, dropout_rate=dropout, decoder_start_token_id=0, **sizes
    )
    return hf.T5ForConditionalGeneration(config)


def _vit(dropout):
    return hf.ViTForImageClassification(hf.ViTConfig(image_size=8, patch_size=4, **_sizes(dropout)))


MODELS = {
    "bloom": lambda p: _bloom(hf.BloomModel, p),
    "bloom-lm": lambda p: _bloom(hf.BloomForCausalLM, p),
    "bloom-sequence": lambda p: _bloom(hf.BloomForSequenceClassification, p),
    "bloom-token": lambda p: _bloom(hf.BloomForTokenClassification, p),
    "bloom-qa": lambda p: _bloom(hf.BloomForQuestionAnswering, p),
    "gpt2": _gpt2,
    "bert": _bert,
    "llama": _llama,
    "t5": _t5,
    "vit": _vit,
}


def make_model(name, dropout=0.0):
    """In training mode. Biases are not zero, so that one added twice shows."""
    torch.manual_seed(0)
    model = MODELS[name](dropout).train()
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            is_gain = parameter.dim() == 1 and key.endswith("weight")
            parameter.normal_(float(is_gain), 0.15)
    return model


def make_batch(name, rows=ROWS):
    """Padded tokens, and labels of which some are ignored."""
    if name == "vit":
        return {"pixel_values": torch.randn(rows, 3, 8, 8), "labels": torch.randint(2, (rows,))}
    ids = torch.randint(4, VOCABULARY, (rows, LENGTH))
    ids[0, :4] = torch.tensor([VOCABULARY - 1, 50, 51, 60])  # the ends of the ranks' shares
    mask = torch.ones_like(ids)
    mask[-1, -2:], ids[-1, -2:] = 0, 3
    targets = {
        "bloom": {"direction": torch.randn(rows, LENGTH, WIDTH)},
        "bloom-sequence": {"labels": torch.randint(2, (rows,))},
        "bloom-token": {"labels": torch.randint(2, (rows, LENGTH))},
        "bloom-qa": {f"{x}_positions": torch.randint(LENGTH, (rows,)) for x in ("start", "end")},
    }
    labels = {"labels": ids.masked_fill(mask == 0, -100)}
    return {"input_ids": ids, "attention_mask": mask, **targets.get(name, labels)}


def step(model, direction=None, **inputs):
    """The model's outputs. A model without a head is scored along a random direction."""
    outputs = {k: v for k, v in model(**inputs).items() if isinstance(v, torch.Tensor)}
    if direction is not None:
        outputs["loss"] = (outputs["last_hidden_state"] * direction).sum(-1).mean()
    return outputs
