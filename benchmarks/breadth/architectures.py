"""Every architecture that the four libraries list, and how to call a small version of each.

Nothing here names a model. Each library proposes configurations and inputs, the smallest first,
and the first with which eager PyTorch can train is taken.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from . import shrinking
from .shrinking import CLASSES, COUNTS, SIDE, SPECIAL_TOKENS, VOCABULARY, WIDTH, WIDTHS, limited

ROWS, LENGTH = 4, 32
_MOST_PARAMETERS = 200e6
# A model type with several heads gets the first of these.
_TASKS = {
    "CTC": "CTC",
    "SEQ_TO_SEQ_CAUSAL_LM": "Seq2SeqLM",
    "SPEECH_SEQ_2_SEQ": "SpeechSeq2Seq",
    "MASKED_LM": "MaskedLM",
    "CAUSAL_LM": "CausalLM",
    "IMAGE_CLASSIFICATION": "ImageClassification",
    "AUDIO_CLASSIFICATION": "AudioClassification",
}
_SIZE_WORDS = "zepto|atto", "femto|pico|nano|xxs", "tiny|_ti?(_|$)|_xs", "small|_s(_|$)|[a-z]0"
_NEEDED = re.compile(
    r"head_dim|vocab_size|num_key_value_heads|\w+_experts\w*"
)  # which some leave None by default

Batch = dict[str, Tensor]
Proposal = tuple[Callable[[], nn.Module], Callable[[Any], list[Callable[[], Batch]]]]


@dataclass(frozen=True)
class Case:
    model: nn.Module
    loss: Callable[..., Tensor]  # of the model and a batch's entries
    batch: Callable[[], Batch]  # another each time


class NotBuilt(Exception):
    """Eager PyTorch trains none of the proposed versions."""


def names() -> list[str]:
    """In a fixed, shuffled order, so that the first n are a fair sample."""
    found = [f"{name}/{model}" for name, (listed, *_) in _LIBRARIES.items() for model in listed()]
    return sorted(found, key=lambda name: zlib.crc32(name.encode()))


def build(name: str, device: torch.device) -> Case:
    library, _, architecture = name.partition("/")
    _, proposals, loss = _LIBRARIES[library]
    errors: list[Exception] = []

    def attempt(make: Callable[[], Any]) -> Any:
        try:
            return make()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            errors.append(error)

    def case_of(model: nn.Module, batch: Callable[[], Batch]) -> Case:
        case = Case(model, loss, lambda: {n: x.to(device) for n, x in batch().items()})
        shrinking.drop_repeats(model, lambda: loss(model, **case.batch()))
        loss(model, **case.batch()).backward()
        if not sum(p.grad.sum() for p in model.parameters() if p.grad is not None).isfinite():
            raise FloatingPointError("its gradients are not finite")
        model.zero_grad()
        return case

    for make, inputs in attempt(lambda: list(proposals(architecture))) or ():
        torch.manual_seed(0)
        model = attempt(functools.partial(_made, make, device))
        for batch in (model is not None and attempt(functools.partial(inputs, model))) or ():
            if case := attempt(functools.partial(case_of, model, batch)):
                return case
    raise NotBuilt("; ".join(dict.fromkeys(f"{type(e).__name__}: {e}"[:120] for e in errors)))


def _size(make: Callable[[], nn.Module]) -> int:
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in make().parameters())


def _made(make: Callable[[], nn.Module], device: torch.device) -> nn.Module:
    return shrinking.prepare(make()).to(device)


def _if_small(make: Callable[[], nn.Module]) -> nn.Module:
    if (size := _size(make)) > _MOST_PARAMETERS:
        raise MemoryError(f"it still has {size / 1e6:.0f}M parameters")
    return make()


def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


# timm and torchvision: one classifier from each source file.


def _classify(model: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    heads = [x for x in tree_leaves(model(image)) if x is not None]
    return functools.reduce(torch.add, (F.cross_entropy(logits, label) for logits in heads))


def _images(side: int) -> Batch:
    return {"image": torch.randn(2 * ROWS, 3, side, side), "label": _labels(2 * ROWS)}


def _labels(*shape: int) -> Tensor:
    return torch.randint(1, CLASSES, shape)


def _smallest_first(builders: list[Callable[..., nn.Module]]) -> list[Callable[..., nn.Module]]:
    """By the words of their names, and then as their file lists them."""

    def rank(builder: Callable[..., nn.Module]) -> tuple[list[bool], int]:
        lacks = [not re.search(words, builder.__name__) for words in _SIZE_WORDS]
        return lacks, inspect.unwrap(builder).__code__.co_firstlineno

    return sorted(builders, key=rank)


def _timm_names() -> list[str]:
    import timm

    return timm.list_modules()


def _timm(module: str) -> Iterator[Proposal]:
    import timm

    def inputs(model: Any) -> list[Callable[[], Batch]]:
        sides = SIDE, model.pretrained_cfg["input_size"][-1]
        return [functools.partial(_images, side) for side in sides]

    builders = list(map(timm.models.model_entrypoint, timm.list_models(module=module)))
    for options in ({"img_size": SIDE}, {}):
        make = functools.partial(_smallest_first(builders)[0], num_classes=CLASSES, **options)
        yield from ((each, inputs) for each in (functools.partial(shrinking.shallow, make), make))


def _torchvision_builders() -> dict[str, list[Callable[..., nn.Module]]]:
    from torchvision import models

    found: dict[str, list[Callable[..., nn.Module]]] = {}
    for builder in map(models.get_model_builder, models.list_models(models)):
        found.setdefault(builder.__module__.rpartition(".")[2], []).append(builder)
    return found


def _torchvision(module: str) -> Iterator[Proposal]:
    builder = _smallest_first(_torchvision_builders()[module])[0]
    batches = [functools.partial(_images, side) for side in (SIDE, 224, 299)]
    make = functools.partial(builder, num_classes=CLASSES)
    for each in functools.partial(shrinking.shallow, make), make:
        yield each, lambda model: [*batches]


# transformers: each model type that has a head with a loss.


def _own_loss(model: nn.Module, **batch: Tensor) -> Tensor:
    return model(**batch).loss


def _tasks() -> dict[str, str]:
    from transformers.models.auto import modeling_auto

    mappings = {task: vars(modeling_auto)[f"MODEL_FOR_{task}_MAPPING_NAMES"] for task in _TASKS}
    return {kind: _TASKS[task] for task in reversed(_TASKS) for kind in mappings[task]}


def _small_options(config: Any, limits: Mapping[str, int]) -> dict[str, Any]:
    given = {f.name: f.default for f in dataclasses.fields(config)}
    # Those that default to None follow from the others.
    options = {n: x for n, x in vars(config).items() if given.get(n) is not None}
    unset = [n for n in given if vars(config).get(n, 0) is None and _NEEDED.fullmatch(n)]
    options |= dict.fromkeys(unset, 2**20)
    small = limited(options, limits) | shrinking.without_chance(options)
    for name, value in vars(config).items():
        if name in config.sub_configs and value is not None:
            small[name] = type(value)(**_small_options(value, limits))
        elif re.search("_(token_id|token_index|idx)$", name) and name in given and value:
            small[name] = value % SPECIAL_TOKENS if isinstance(value, int) else 2
        elif re.fullmatch("init(ializer)?_(range|std)", name) and value == 0.02:
            small[name] = 0.06  # or attention is uniform at this width
        elif re.search("norm_eps(ilon)?$", name) and name in given and value == 1e-6:
            small[name] = 1e-5  # so that more models find their compiled code in the cache
    for name in ("pad_token_id", "decoder_start_token_id"):
        if getattr(config, name, None) not in range(SPECIAL_TOKENS):
            small[name] = 0
    if options.get("image_size") in range(SIDE, 1024) and limits is not COUNTS:
        small["image_size"] = SIDE
    return small | _one_layer_of_each_kind(config)


def _one_layer_of_each_kind(config: Any) -> dict[str, Any]:
    depth = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    count = vars(config).get(depth)
    lists = {n: x for n, x in vars(config).items() if isinstance(x, list) and len(x) == count}
    if not lists or count <= 4:
        return {}
    kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
    kept = sorted({*map(kinds.index, kinds)})[:4] if len({*kinds}) > 1 else [0, 1]
    return {depth: len(kept)} | {name: [x[i] for i in kept] for name, x in lists.items()}


def _tokens(length: int, vocabulary: int) -> Batch:
    ids = torch.randint(min(SPECIAL_TOKENS, vocabulary // 2), vocabulary, (ROWS, length))
    mask = (
        torch.arange(length) < torch.tensor([[length], [length - 3], [length // 2], [9]])
    ).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _transformers(kind: str) -> Iterator[Proposal]:
    import transformers

    task, config_class = _tasks()[kind], transformers.CONFIG_MAPPING[kind]

    def make(limits: Mapping[str, int]) -> nn.Module:
        options = _small_options(config_class(), limits)
        options |= {"num_labels": CLASSES} if task.endswith("Classification") else {}
        auto = getattr(transformers, f"AutoModelFor{task}")
        model = _if_small(lambda: auto.from_config(config_class(**options)))
        shrinking.limit_defaults(sys.modules[type(model).__module__])
        return model

    def signal(name: str, *shape: int) -> Batch:
        labels = _labels(ROWS) if task.endswith("Classification") else _labels(ROWS, 6)
        return {name: torch.randn(ROWS, *shape), "labels": labels}

    def inputs(model: Any) -> list[Callable[[], Batch]]:
        name, config = model.main_input_name, model.config
        if name == "input_ids":
            known = min(VOCABULARY // 2, getattr(config, "vocab_size", None) or VOCABULARY)
            return [functools.partial(_tokens, length, known) for length in (LENGTH, 128)]
        side = getattr(getattr(config, "vision_config", config), "image_size", SIDE)
        shapes = [(3, n, n) for n in (side if isinstance(side, int) else SIDE, SIDE, 224)]
        if name != "pixel_values":
            bins = getattr(config, "num_mel_bins", 80)
            frames = getattr(config, "max_length", None) or 128
            shapes = [(8000,), (frames, bins), (frames, 2 * bins), (bins, 3000), (frames, 320)]
        return [functools.partial(signal, name, *shape) for shape in shapes]

    # Heads that the other widths depend on, and widths that depend on each other, may have to stay.
    equal_heads = {pattern: most for pattern, most in WIDTHS.items() if "key_value" not in pattern}
    for limits in (COUNTS | WIDTHS, COUNTS | {r"\w+_value_heads": 4} | equal_heads, COUNTS):
        yield functools.partial(make, limits), inputs


# diffusers: each denoiser and autoencoder, scored against a fixed pattern.


def _denoise(model: nn.Module, **batch: Tensor) -> Tensor:
    result = model(**batch)
    output = (result if isinstance(result, Tensor) else result[0]).float().flatten(1)
    pattern = torch.arange(output.shape[1], device=output.device).cos()
    return F.mse_loss(output, pattern.expand_as(output))


def _diffusers_names() -> list[str]:
    from diffusers import models

    files = models._import_structure.items()
    kinds = "transformers.", "unets.", "autoencoders."
    found = (name for file, listed in files if file.startswith(kinds) for name in listed)
    return [name for name in found if "Flax" not in name]


def _diffusers(name: str) -> Iterator[Proposal]:
    import diffusers

    model_class = getattr(diffusers.models, name)
    options = _defaults(model_class.__init__)
    head = options.get("attention_head_dim")
    width = 2 * head if isinstance(head, int) and "num_attention_heads" in options else WIDTH
    limits = {
        shrinking.DEPTH: 1 if "block_out_channels" in options else 2,
        "num_attention_heads": 2,
        r"(cross|joint)_attention_dim|(caption|pooled)_\w+|text_(embed_)?dim": width,
        r"ffn_dim|(\w+_)?block_out_channels": WIDTH,
        "sample_(size|height|width)": 16,
    }
    small = limited(options, limits) | shrinking.without_chance(options)
    small |= {"sample_size": 16} if options.get("sample_size", 0) is None else {}

    def batch(model: Any, shape: tuple[int, ...], optional: bool) -> Batch:
        text, tokens = 8, shape[0]
        known = {
            "timestep": torch.randint(1000, (ROWS,)),
            "class_labels": _labels(ROWS),
            "encoder_hidden_states": torch.randn(ROWS, text, width),
            "encoder_attention_mask": torch.ones(ROWS, text),
            "pooled_projections": torch.randn(ROWS, width),
            "guidance": torch.rand(ROWS),
            "img_ids": torch.randint(8, (tokens, 3)).float(),
            "txt_ids": torch.zeros(text, 3),
        }
        (first, _), *rest = _defaults(model.forward).items()
        needed = [n for n, default in rest if optional or default is inspect.Parameter.empty]
        if not model.config.get("guidance_embeds"):
            del known["guidance"]
        return {first: torch.randn(ROWS, *shape)} | {n: known[n] for n in needed if n in known}

    def inputs(model: Any) -> list[Callable[[], Batch]]:
        c = model.config.get("in_channels") or 3
        side = 32 if "block_out_channels" in options else 16
        shapes = (c, side, side), (c, 1, side, side), (c, 2, 16, 16), (1, c, 16, 16), (16, c)
        choices = itertools.product((False, True), shapes)
        return [functools.partial(batch, model, shape, optional) for optional, shape in choices]

    yield lambda: _if_small(lambda: model_class(**small)), inputs


_LIBRARIES: dict[str, tuple[Callable[[], Any], Callable[[str], Iterator[Proposal]], Any]] = {
    "transformers": (_tasks, _transformers, _own_loss),
    "timm": (_timm_names, _timm, _classify),
    "torchvision": (_torchvision_builders, _torchvision, _classify),
    "diffusers": (_diffusers_names, _diffusers, _denoise),
}
