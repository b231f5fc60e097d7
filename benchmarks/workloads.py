"""The models and batches. All have random weights, their own dropout and no key-value cache."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]
LEARNING_RATE, WEIGHT_DECAY, MAX_NORM = 1e-3, 0.01, 1.0
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPES["fp8"] = torch.bfloat16  # around the matmuls


def own_loss(model: nn.Module, **batch: Tensor) -> Tensor:
    return model(**batch).loss


def classifier_loss(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(model(image), label)


def image_loss(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    return model(pixel_values=image, labels=label).loss


def denoising_loss(
    model: nn.Module, latent: Tensor, timestep: Tensor, label: Tensor, noise: Tensor
) -> Tensor:
    return F.mse_loss(model(latent, timestep, label).sample.float(), noise)


@dataclass(frozen=True)
class Workload:
    model: Callable[[int], nn.Module]  # from its number of layers
    batch: Callable[[], Batch]
    layers: int
    # The most GPU memory that any contestant needs, with one layer and with all. Contestants share
    # the GPU by these estimates; one that runs out of memory starts again alone.
    gigabytes: tuple[float, float]
    loss: Callable[..., Tensor] = own_loss
    optimizer: str = "adamw"
    precision: str = "bf16"
    exporting: float = 0.7  # the memory that sg.export needs, as a share of the most
    decoder: bool = False  # a causal language model of transformers, without dropout
    nf4_within: float | None = None  # its frozen base is in 4 bits, and it trains in so many GiB

    def build(self) -> tuple[nn.Module, Batch]:
        """On the GPU, with the same random weights and data every time."""
        with torch.device("cuda"):
            torch.manual_seed(0)
            batch = self.batch()
            return self.model(self.layers).train(), batch

    def with_layers(self, layers: int) -> Workload:
        if layers >= self.layers:
            return self
        least, most = self.gigabytes
        needed = least + (most - least) * (layers - 1) / (self.layers - 1)
        return replace(self, layers=layers, gigabytes=(least, needed))


def _vision(name: str, layers: int) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


def _transformer(model: str, config: str, layers: int, **options: Any) -> nn.Module:
    import transformers

    settings = getattr(transformers, config)(num_hidden_layers=layers, **options)
    return getattr(transformers, model)(settings)


def _t5(layers: int) -> nn.Module:
    import transformers

    config = transformers.T5Config(
        num_layers=layers,
        feed_forward_proj="gated-gelu",
        d_ff=1024,
        decoder_start_token_id=0,
        use_cache=False,
    )
    return transformers.T5ForConditionalGeneration(config)


def _whisper(layers: int) -> nn.Module:
    import transformers

    sizes = {"layers": layers, "attention_heads": 8, "ffn_dim": 2048}
    both = {f"{side}_{name}": x for side in ("encoder", "decoder") for name, x in sizes.items()}
    config = transformers.WhisperConfig(d_model=512, use_cache=False, **both)
    return transformers.WhisperForConditionalGeneration(config)


def _dit(layers: int) -> nn.Module:
    import diffusers

    return diffusers.DiTTransformer2DModel(
        num_layers=layers, num_attention_heads=12, attention_head_dim=64
    )


def _unet(layers: int) -> nn.Module:
    import diffusers

    return diffusers.UNet2DModel(
        in_channels=4,
        out_channels=4,
        block_out_channels=(128, 256, 256, 256),
        layers_per_block=layers,
        attention_head_dim=64,
        num_class_embeds=1000,
    )


def _decoder(family: str, sizes: tuple[int, ...], layers: int, **options: Any) -> nn.Module:
    import transformers

    names = (
        *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
        *("head_dim", "vocab_size"),
    )
    options = {"tie_word_embeddings": True, **dict(zip(names, sizes, strict=True)), **options}
    config = transformers.AutoConfig.for_model(
        family, num_hidden_layers=layers, max_position_embeddings=8192, use_cache=False, **options
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def _with_lora(base: Callable[..., nn.Module], layers: int) -> nn.Module:
    import peft

    model = peft.get_peft_model(
        base(layers, dtype=torch.bfloat16), peft.LoraConfig(r=16, target_modules="all-linear")
    )
    # As after some training. While B is zero, so is A's gradient, and a check would not see it.
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.02)
    return model


def images() -> Batch:
    return {"image": torch.randn(64, 3, 224, 224), "label": torch.randint(1000, (64,))}


def latents() -> Batch:
    latent, noise = (torch.randn(32, 4, 32, 32) for _ in range(2))
    timestep, label = (torch.randint(1000, (32,)) for _ in range(2))
    return {"latent": latent, "timestep": timestep, "label": label, "noise": noise}


def masked_tokens(length: int = 128) -> Batch:
    tokens = torch.randint(30522, (32, length))
    return {"input_ids": tokens, "labels": tokens.where(torch.rand(32, length) < 0.15, -100)}


def translations() -> Batch:
    return {"input_ids": torch.randint(32000, (32, 512)), "labels": torch.randint(32000, (32, 128))}


def transcripts() -> Batch:
    return {"input_features": torch.randn(16, 80, 3000), "labels": torch.randint(32000, (16, 128))}


def next_tokens(rows: int, length: int) -> Batch:
    tokens = torch.randint(32000, (rows, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _padded(batch: Batch, shortest: int) -> Batch:
    rows, length = batch["labels"].shape
    present = torch.arange(length) < torch.randint(shortest, length + 1, (rows, 1))
    return batch | {
        "labels": batch["labels"].where(present, -100),
        "attention_mask": present.long(),
    }


def packed_documents(length: int = 8192) -> Batch:
    chooser, positions = random.Random(0), list[int]()
    while len(positions) < length:
        positions += range(chooser.randint(65, 1023))
    batch, position_ids = next_tokens(1, length), torch.tensor([positions[:length]])
    labels = batch["labels"].where(position_ids > 0, -100)
    return batch | {"labels": labels, "position_ids": position_ids}


_QWEN3_SIZES = (1024, 3072, 16, 8, 128, 151_936)
_QWEN3 = partial(_decoder, "qwen3", _QWEN3_SIZES)
_QWEN3_MOE = partial(
    *(_decoder, "qwen3_moe", _QWEN3_SIZES),
    num_experts=64,
    num_experts_per_tok=8,
    moe_intermediate_size=384,
    dtype=torch.bfloat16,
)
_SMOL = partial(_decoder, "llama", (960, 2560, 15, 5, 64, 49_152))
_LLAMA_1B = partial(_decoder, "llama", (2048, 8192, 32, 8, 64, 128_256))
_LLAMA_8B = partial(
    _decoder, "llama", (4096, 14336, 32, 8, 128, 128_256), tie_word_embeddings=False
)
_SMALL_LLAMA = partial(
    _decoder, "llama", (768, 2048, 12, 12, 64, 32_000), tie_word_embeddings=False
)
_GEMMA3 = partial(_decoder, "gemma3_text", (1152, 6912, 4, 1, 256, 262_144), sliding_window=512)
_BERT = partial(_transformer, "BertForMaskedLM", "BertConfig")
_BERT_LARGE = partial(_BERT, hidden_size=1024, num_attention_heads=16, intermediate_size=4096)
_GPT2 = partial(_transformer, "GPT2LMHeadModel", "GPT2Config", use_cache=False)
_VIT = partial(_transformer, "ViTForImageClassification", "ViTConfig", num_labels=1000)

_decoding, _with_lamb = partial(Workload, decoder=True), partial(Workload, optimizer="lamb")
_4_BY_2048, _8_BY_1024 = partial(next_tokens, 4, 2048), partial(next_tokens, 8, 1024)

# What a run measures unless it is given names.
STANDARD = {
    "qwen3-0.6b": _decoding(_QWEN3, _4_BY_2048, 28, (9, 27)),
    "qwen3-packed": _decoding(_QWEN3, packed_documents, 28, (9, 27), exporting=2.1),
    "smol-padded": _decoding(_SMOL, lambda: _padded(_8_BY_1024(), 128), 32, (4, 18)),
    "llama-1b": _decoding(_LLAMA_1B, _4_BY_2048, 16, (10, 36)),
    "gemma3-1b": _decoding(_GEMMA3, _4_BY_2048, 26, (14, 39)),
    "llama-1b-lora": _decoding(
        partial(_with_lora, _LLAMA_1B), _4_BY_2048, 16, (7, 18), exporting=1
    ),
    "llama-8b-lora": _decoding(
        partial(_with_lora, _LLAMA_8B), partial(next_tokens, 2, 2048), 32, (7, 38), exporting=1.1
    ),
    "llama-8b-slice": _decoding(
        _LLAMA_8B, partial(next_tokens, 1, 8192), 4, (18, 40), exporting=1.15
    ),
    "qwen3-moe": _decoding(_QWEN3_MOE, _4_BY_2048, 8, (8, 26)),
    "t5": Workload(_t5, translations, 6, (4, 7)),
    "dit": Workload(_dit, latents, 12, (2, 7), denoising_loss),
    "bert": _with_lamb(_BERT, masked_tokens, 12, (2, 5)),
    "gpt2": _with_lamb(_GPT2, _8_BY_1024, 12, (4, 10)),
    "resnet18": _with_lamb(partial(_vision, "resnet18"), images, 1, (3, 3), classifier_loss),
}
WORKLOADS = STANDARD | {
    "bert-fp16": replace(STANDARD["bert"], precision="fp16"),
    "bert-padded": replace(STANDARD["bert"], batch=lambda: _padded(masked_tokens(), 64)),
    "llama-8b-slice-fp8": replace(STANDARD["llama-8b-slice"], precision="fp8"),
    "llama-8b-qlora": replace(
        STANDARD["llama-8b-lora"], gigabytes=(7, 30), exporting=1.4, nf4_within=12
    ),
    "bert-large": _with_lamb(_BERT_LARGE, masked_tokens, 24, (3, 14)),
    "llama": _with_lamb(_SMALL_LLAMA, _8_BY_1024, 12, (3, 7), decoder=True),
    "resnet50": _with_lamb(partial(_vision, "resnet50"), images, 1, (5, 5), classifier_loss),
    "efficientnet": Workload(
        partial(_vision, "efficientnet_b0"), images, 1, (4, 4), classifier_loss
    ),
    "mobilenet": Workload(
        partial(_vision, "mobilenet_v3_large"), images, 1, (4, 4), classifier_loss
    ),
    "swin": Workload(partial(_vision, "swin_t"), images, 1, (6, 6), classifier_loss),
    "whisper": Workload(_whisper, transcripts, 6, (4, 8)),
    "unet": Workload(_unet, latents, 2, (2, 3), denoising_loss),
    "vit": _with_lamb(_VIT, images, 12, (2, 7), image_loss),
}
