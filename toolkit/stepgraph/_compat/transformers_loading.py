"""What transformers' `from_pretrained` does beyond copying tensors by name."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from .hooks import BUFFERS, CHILDREN, PARAMETERS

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

    copy = hollow(model)
    try:
        for part in _pretrained_parts(copy).values():
            part.initialize_weights()
    except (NotImplementedError, RuntimeError):  # it reads weights, which have no values
        return {}
    return {name: x for name in names if not (x := copy.get_buffer(name)).is_meta}


def _pretrained_parts(model: nn.Module) -> dict[str, Any]:
    """By path, the outermost first."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return {path: part for path, part in model.named_modules() if isinstance(part, kind)}
