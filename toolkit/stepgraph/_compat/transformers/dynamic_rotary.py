"""The dynamic NTK rotary of transformers, which keeps the longest length so far in Python."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from stepgraph._compat.hooks import BUFFERS
from stepgraph._compat.patches import Patches

_LONGEST = "max_seq_len_cached"
_kept: weakref.WeakKeyDictionary[nn.Module, dict[str, Any]] = weakref.WeakKeyDictionary()


def _prefixes(module: nn.Module) -> list[str]:
    """Of the names of its attributes, for each kind of layer that has such a rotary."""
    kinds = vars(module).get("rope_type")
    if not type(module).__module__.startswith("transformers.") or kinds is None:
        return []
    kinds = {f"{k}_": x for k, x in kinds.items()} if isinstance(kinds, dict) else {"": kinds}
    has_length = _LONGEST in vars(module) and "original_max_seq_len" in vars(module)
    return [prefix for prefix, kind in kinds.items() if kind == "dynamic" and has_length]


def state_for(module: nn.Module) -> dict[str, Any]:
    """That length as state for a program. The module's own calls keep theirs."""
    if not (prefixes := _prefixes(module)):
        return {}
    names = [prefix + _LONGEST for prefix in prefixes]
    lengths = {name: vars(module).get(name, vars(module)[_LONGEST]) for name in names}
    return _kept.setdefault(module, {name: torch.tensor(int(n)) for name, n in lengths.items()})


def choose_with_torch(patches: Patches, model: nn.Module) -> None:
    states = {module: state for module in model.modules() if (state := state_for(module))}
    for kind in {type(module) for module in states}:
        patches.wrap(kind, "forward", functools.partial(_forward, states))


def _forward(
    states: dict[nn.Module, dict[str, Any]],
    forward: Callable[..., Any],
    module: Any,
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> Any:
    """The frequencies grow with the longest length, and start anew at one below the original."""
    prefix, options = (f"{layer_type}_", {"layer_type": layer_type}) if layer_type else ("", {})
    if (kept := states.get(module, {}).get(prefix + _LONGEST)) is None:
        return forward(module, x, position_ids, **options)
    length, original = position_ids.max() + 1, module.original_max_seq_len
    longest = torch.where(length < original, original, length.maximum(kept.to(length.device)))
    kept.copy_(longest)
    scaled = sys.modules["transformers.modeling_rope_utils"].ROPE_INIT_FUNCTIONS["dynamic"]
    grown, _ = scaled(module.config, device=length.device, seq_len=longest, **options)
    buffers, name = vars(module)[BUFFERS], f"{prefix}inv_freq"
    before = module.rope_type, buffers[name]
    usual = getattr(module, f"{prefix}original_inv_freq")
    buffers[name] = torch.where(longest > original, grown, usual)
    module.rope_type = {layer_type: "default"} if layer_type else "default"
    try:
        return forward(module, x, position_ids, **options)
    finally:
        module.rope_type, buffers[name] = before
