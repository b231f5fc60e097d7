"""What transformers' `from_pretrained` does beyond copying tensors by name."""

from __future__ import annotations

import copy
import importlib.util
import json
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph._compat.hooks import BUFFERS, CHILDREN, PARAMETERS

_INITIALIZED = "_is_hf_initialized"


def recomputed_buffers(model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    """Those of these buffers, which no file holds, that transformers computes from the config.

    Its initialization runs on two copies of the model whose buffers start out unlike. What they
    then agree on was wholly written, and not drawn.
    """
    if not (names and _pretrained_parts(model)):
        return {}
    with torch.random.fork_rng([]):
        first, second = (_initialized(model, names, fill) for fill in (0, 1))
    return {name: x for name, x in first.items() if name in second and x.equal(second[name])}


def _initialized(model: nn.Module, names: Collection[str], fill: int) -> dict[str, Tensor]:
    wanted = {id(model.get_buffer(name)) for name in names}

    def stand_in(tensor: Tensor | None) -> Tensor | None:
        if id(tensor) in wanted:
            return torch.full_like(tensor, fill, device="cpu")  # type: ignore[arg-type]
        return None if tensor is None else torch.empty_like(tensor, device="meta")

    def hollow(module: nn.Module) -> nn.Module:
        made, own = object.__new__(type(module)), vars(module)
        vars(made).update({key: x for key, x in own.items() if key != _INITIALIZED})
        for table in (PARAMETERS, BUFFERS):
            vars(made)[table] = {key: stand_in(x) for key, x in own[table].items()}
        vars(made)[CHILDREN] = {k: x if x is None else hollow(x) for k, x in own[CHILDREN].items()}
        return made

    twin = hollow(model)
    try:
        for part in _pretrained_parts(twin).values():
            part.initialize_weights()
    except (NotImplementedError, RuntimeError):  # it reads weights, which have no values
        return {}
    return {name: x for name in names if not (x := twin.get_buffer(name)).is_meta}


def _pretrained_parts(model: nn.Module) -> dict[str, Any]:
    """By path, the outermost first."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return {path: part for path, part in model.named_modules() if isinstance(part, kind)}


@dataclass(frozen=True)
class Conversion:
    """Makes tensors of the model, by name, from those that files hold under the `sources`."""

    sources: dict[str, str | None]  # each with the converter's pattern that it has matched
    target: str
    converter: Any  # None if the one source is only renamed
    model: Any

    def __call__(self, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: tensors[0]}
        converter = copy.deepcopy(self.converter)
        for (source, pattern), tensor in zip(self.sources.items(), tensors, strict=True):
            converter.add_tensor(self.target, source, pattern, tensor)
        made = converter.convert(self.target, model=self.model, config=self.model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}


def conversions(folder: Path, keys: Collection[str]) -> tuple[list[Conversion], str]:
    """How the model that the folder's config names would read these keys; and its base's prefix.

    There are none unless that model is one of the installed transformers' own.
    """
    if not ((folder / "config.json").exists() and importlib.util.find_spec("transformers")):
        return [], ""
    import transformers
    from transformers import conversion_mapping
    from transformers import core_model_loading as loading

    try:
        name, *_ = json.loads((folder / "config.json").read_bytes())["architectures"]
        kind = getattr(transformers, name)
    except (AttributeError, LookupError, TypeError, ValueError):  # another library's file
        return [], ""
    with torch.device("meta"), torch.random.fork_rng([]):
        model = kind(kind.config_class.from_pretrained(folder, local_files_only=True))
    own, prefix = model.state_dict(keep_vars=True), model.base_model_prefix
    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [each for each in mapping if isinstance(each, loading.WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, loading.WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    found: dict[str, Conversion] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(key, renamings, converters, prefix, own)
        if target not in own:
            target, pattern = loading.rename_source_key(key, [], [], prefix, own)
        converter = by_pattern[pattern] if pattern else None
        found.setdefault(target, Conversion({}, target, converter, converter and model))
        found[target].sources[key] = pattern
    # A tied tensor is stored under one of its names, and the exported model may have lost the tie.
    stored = {id(own[name]): x for name, x in found.items() if name in own and not x.converter}
    for name, tensor in own.items():
        if name not in found and id(tensor) in stored:
            found[name] = replace(stored[id(tensor)], target=name)
    return list(found.values()), prefix
