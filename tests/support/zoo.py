"""Small, randomly initialised versions of real architectures, built by their own libraries.

    architecture = ZOO["bert"]
    model = architecture.model()
    program = architecture.export(model)
    batch = architecture.batch(rows=3, length=7)

Dropout is off, so that any two ways to run a model can be compared.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import nn

import stepgraph as sg

VOCABULARY, CLASSES = 48, 5
SEQUENCES = {"input_ids": ["batch", "seq"]}


@dataclass(frozen=True)
class Architecture:
    build: Callable
    inputs: Callable  # (rows, length) -> feeds
    fn: Callable | None = None
    dynamic: dict = field(default_factory=dict)

    def model(self):
        torch.manual_seed(0)
        model = self.build().train()
        with torch.no_grad():  # a layer that starts at zero would hide the gradients behind it
            for parameter in model.parameters():
                if parameter.abs().max() < 1e-4:
                    parameter.normal_(std=0.05)
        return model

    def batch(self, rows=2, length=6):
        return self.inputs(rows, length if self.dynamic else 6)

    def export(self, model, rows=2):
        return sg.export(model, self.batch(rows), fn=self.fn, dynamic=self.dynamic)


def classify(model, image, label):
    logits = model(image)
    return {"loss": F.cross_entropy(logits, label), "logits": logits}


def _vision(build, side=32):
    def images(rows, length):
        return {"image": torch.randn(rows, 3, side, side), "label": torch.randint(CLASSES, (rows,))}

    return Architecture(build, images, classify)


def _tokens(rows, length):
    ids = torch.randint(3, VOCABULARY, (rows, length))
    mask = torch.ones_like(ids)
    mask[0, -1] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _hugging_face(kind, head, **options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, **options)
    for name, value in config.to_dict().items():
        if isinstance(value, float) and ("dropout" in name or name.endswith("pdrop")):
            setattr(config, name, 0.0)
    return getattr(transformers, f"AutoModelFor{head}").from_config(config)


_SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = _SMALL | _IDS | {"intermediate_size": 32, "num_key_value_heads": 1}
_TWO_STACKS = _IDS | {"d_model": 16, "decoder_start_token_id": 1}
for _stack in ("encoder", "decoder"):
    _TWO_STACKS |= {f"{_stack}_layers": 1, f"{_stack}_attention_heads": 2, f"{_stack}_ffn_dim": 32}


def _text(kind, head, **options):
    return Architecture(lambda: _hugging_face(kind, head, **options), _tokens, dynamic=SEQUENCES)


def _translation(kind, **options):
    def pairs(rows, length):
        return _tokens(rows, length) | {"labels": _tokens(rows, length - 2)["labels"]}

    dynamic = SEQUENCES | {"labels": ["batch", "target"]}
    return Architecture(lambda: _hugging_face(kind, "Seq2SeqLM", **options), pairs, None, dynamic)


def _whisper():
    sizes = {"num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 16}
    return _hugging_face("whisper", "SpeechSeq2Seq", **_TWO_STACKS, **sizes)


def _speech(rows, length):
    return {"input_features": torch.randn(rows, 8, 20), "labels": _tokens(rows, length)["labels"]}


def _lora():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(_hugging_face("llama", "CausalLM", **_DECODER), config)


def _prompt_tuning():
    import peft

    config = peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM")
    return peft.get_peft_model(_hugging_face("llama", "CausalLM", **_DECODER), config)


def _resnet():
    from timm.models.resnet import BasicBlock, ResNet

    return ResNet(BasicBlock, (1, 1, 1, 1), CLASSES, channels=(8, 8, 16, 16))


def _mobilenet():
    from torchvision.models.mobilenetv3 import InvertedResidualConfig, MobileNetV3

    blocks = [(8, 3, 8, 8, True, "RE", 2), (8, 5, 24, 8, True, "HS", 1)]
    settings = [InvertedResidualConfig(*block, 1, 1.0) for block in blocks]
    return MobileNetV3(settings, 16, CLASSES, dropout=0.0)


def _efficientnet():
    from torchvision.models.efficientnet import EfficientNet, FusedMBConvConfig, MBConvConfig

    settings = [FusedMBConvConfig(2, 3, 2, 8, 8, 1), MBConvConfig(4, 5, 1, 8, 8, 1)]
    return EfficientNet(settings, 0.0, stochastic_depth_prob=0.0, num_classes=CLASSES)


def _convnext():
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(8, 16, 1), CNBlockConfig(16, None, 1)], num_classes=CLASSES)


def _densenet():
    from torchvision.models import DenseNet

    return DenseNet(4, (2, 1), 8, num_classes=CLASSES)


def _vit():
    from timm.models import VisionTransformer

    return VisionTransformer(32, 8, num_classes=CLASSES, embed_dim=16, depth=2, num_heads=2)


def _swin():
    from torchvision.models import SwinTransformer

    options = {"stochastic_depth_prob": 0.0, "num_classes": CLASSES}
    return SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], **options)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(before, after):
            conv = nn.Conv2d(before, after, 3, padding=1, bias=False)
            return nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU(inplace=True))

        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 8)])
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(8, 8, 2, 2), nn.Upsample(None, 2, "bilinear")]
        )
        self.up = nn.ModuleList([block(16, 8), block(12, 4)])
        self.head = nn.Conv2d(4, CLASSES, 1)

    def forward(self, image, label):
        skips = [self.down[0](image)]
        for down in self.down[1:]:
            skips.append(down(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, up in zip(self.grow, self.up, strict=True):
            x = up(torch.cat([grow(x), skips.pop()], 1))
        return F.cross_entropy(self.head(x), label)


def _pictures(rows, length):
    shape = (rows, 8, 4 * length)
    return {"image": torch.randn(rows, 3, *shape[1:]), "label": torch.randint(CLASSES, shape)}


class Recurrent(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(16, VOCABULARY)
        self.cell = cell(8, 8, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask, labels):
        states, _ = self.cell(self.embed(input_ids) * attention_mask.unsqueeze(2))
        return F.cross_entropy(self.head(states).flatten(0, 1), labels.flatten())


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY)
        self.core = nn.Transformer(16, 2, 1, 1, 32, dropout=0.0, batch_first=True)
        self.head.weight = self.embed.weight

    def forward(self, input_ids, attention_mask, labels):
        x = self.embed(input_ids)
        future = nn.Transformer.generate_square_subsequent_mask(x.shape[1], device=x.device)
        padding = attention_mask == 0
        y = self.core(x, x, tgt_mask=future, src_key_padding_mask=padding, tgt_is_causal=True)
        return F.cross_entropy(self.head(y).transpose(1, 2), labels)


ZOO = {
    "resnet": _vision(_resnet, side=64),
    "mobilenet_v3": _vision(_mobilenet),
    "efficientnet": _vision(_efficientnet),
    "convnext": _vision(_convnext),
    "densenet": _vision(_densenet),
    "vit": _vision(_vit),
    "swin": _vision(_swin),
    "unet": Architecture(UNet, _pictures),
    "lstm": Architecture(lambda: Recurrent(nn.LSTM), _tokens, dynamic=SEQUENCES),
    "gru": Architecture(lambda: Recurrent(nn.GRU), _tokens),
    "transformer": Architecture(Translator, _tokens, dynamic=SEQUENCES),
    "bert": _text("bert", "MaskedLM", **_SMALL, intermediate_size=32),
    "roberta": _text("roberta", "MaskedLM", **_SMALL, intermediate_size=32),
    "distilbert": _text("distilbert", "MaskedLM", **_SMALL, hidden_dim=32),
    "gpt2": _text("gpt2", "CausalLM", **_SMALL, **_IDS),
    "bloom": _text("bloom", "CausalLM", **_SMALL),
    "opt": _text("opt", "CausalLM", **_SMALL, ffn_dim=32, word_embed_proj_dim=16),
    "llama": _text("llama", "CausalLM", **_DECODER),
    "mixtral": _text("mixtral", "CausalLM", **_DECODER, num_local_experts=4),
    "t5": _translation("t5", **_SMALL, d_kv=8, d_ff=32, decoder_start_token_id=0),
    "bart": _translation("bart", **_TWO_STACKS),
    "whisper": Architecture(_whisper, _speech, dynamic={"labels": ["batch", "seq"]}),
    "prompt_tuning": Architecture(_prompt_tuning, _tokens, dynamic=SEQUENCES),
    "lora": Architecture(_lora, _tokens, dynamic=SEQUENCES),
}
