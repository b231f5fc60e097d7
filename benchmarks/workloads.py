"""The models and batches. All train with LAMB (decay 0.01), a clip at 1.0, and their dropout."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = dict[str, Tensor]
LEARNING_RATE, WEIGHT_DECAY, MAX_NORM = 1e-3, 0.01, 1.0
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Workload:
    model: Callable[[], nn.Module]
    batch: Callable[[], Batch]
    loss: Callable[..., Tensor]
    precision: str = "bf16"

    def build(self) -> tuple[nn.Module, Batch]:
        """On the GPU, with the same random weights and data every time."""
        torch.manual_seed(0)
        with torch.device("cuda"):
            return self.model().train(), self.batch()


def _vision(name: str) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import torchvision

        return torchvision.models.get_model(name)

    return build


def _transformer(model: str, config: str, **options: Any) -> Callable[[], nn.Module]:
    def build() -> nn.Module:
        import transformers

        return getattr(transformers, model)(getattr(transformers, config)(**options))

    return build


def images() -> Batch:
    return {"image": torch.randn(64, 3, 224, 224), "label": torch.randint(1000, (64,))}


def masked_tokens(length: int = 128) -> Batch:
    tokens = torch.randint(30522, (32, length))
    return {"input_ids": tokens, "labels": tokens.where(torch.rand(32, length) < 0.15, -100)}


def padded_tokens() -> Batch:
    batch, present = masked_tokens(), torch.arange(128) < torch.randint(64, 129, (32, 1))
    return batch | {
        "labels": batch["labels"].where(present, -100),
        "attention_mask": present.long(),
    }


def next_tokens() -> Batch:
    tokens = torch.randint(32000, (8, 1024))
    return {"input_ids": tokens, "labels": tokens.clone()}


def classifier_loss(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    return F.cross_entropy(model(image), label)


def image_loss(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    return model(pixel_values=image, labels=label).loss


def own_loss(model: nn.Module, **batch: Tensor) -> Tensor:
    return model(**batch).loss


_BERT = _transformer("BertForMaskedLM", "BertConfig")
_LARGE = {
    "hidden_size": 1024,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "intermediate_size": 4096,
}
_SMALL_LLAMA = {
    "hidden_size": 768,
    "intermediate_size": 2048,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "use_cache": False,
}
WORKLOADS = {
    "resnet18": Workload(_vision("resnet18"), images, classifier_loss),
    "bert": Workload(_BERT, masked_tokens, own_loss),
    "gpt2": Workload(
        _transformer("GPT2LMHeadModel", "GPT2Config", use_cache=False), next_tokens, own_loss
    ),
    "bert-fp16": Workload(_BERT, masked_tokens, own_loss, "fp16"),
    "bert-padded": Workload(_BERT, padded_tokens, own_loss),
    "bert-large": Workload(
        _transformer("BertForMaskedLM", "BertConfig", **_LARGE), masked_tokens, own_loss
    ),
    "llama": Workload(
        _transformer("LlamaForCausalLM", "LlamaConfig", **_SMALL_LLAMA), next_tokens, own_loss
    ),
    # Nothing was tuned on these two.
    "resnet50": Workload(_vision("resnet50"), images, classifier_loss),
    "vit": Workload(
        _transformer("ViTForImageClassification", "ViTConfig", num_labels=1000), images, image_loss
    ),
}
